//! Decides whether one host can take another request now. What becomes of a turn once it is granted
//! is in [`super::lease`].

use std::time::Duration;

use super::UrlKey;
use super::assets::{ASSET_CONCURRENCY, GapExemption, MAX_PAGE_DELAY};
use super::breaker::Breaker;
use super::history::{BRIEF_GAP, History};
use super::lease::{LeaseState, Load};
use super::quota::{QuotaSelector, Quotas, Spacing};
use super::redirects::Redirects;
use crate::support::time::Moment;

/// The limits that the settings and robots.txt put on one request.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Pace {
    /// The base gap. [`HostState::gap`] gives the gap that really applies.
    pub gap: Duration,
    /// An operator's pace, which is part of `gap` too. Unlike other gaps, it has no exceptions.
    pub least_gap: Duration,
    pub concurrency: usize,
    pub exemption: GapExemption,
    pub is_robots: bool,
    pub quota: QuotaSelector,
    /// When the request arrived. The delay that assets cause it counts from no earlier than this.
    pub arrived: Moment,
}

/// What is added to a gap between starts, because network jitter can bring two requests to the site
/// closer together than they left.
pub(super) fn jitter_margin(gap: Duration) -> Duration {
    (gap / 20).min(Duration::from_millis(5))
}

/// What a turn is for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum RequestKind {
    /// A fetch of the robots.txt with this key, or a redirect of that fetch. A page can usually
    /// follow it at once: see [`RobotsAttempt`](super::history::RobotsAttempt).
    Robots(UrlKey),
    Page(UrlKey),
    /// A browser's asset. It is paced as a page unless it is [exempt](super::assets).
    Asset(UrlKey),
}

impl RequestKind {
    pub fn is_robots(self) -> bool {
        matches!(self, Self::Robots(_))
    }

    /// None for a fetch of robots.txt.
    pub fn url(self) -> Option<UrlKey> {
        match self {
            Self::Robots(_) => None,
            Self::Page(url) | Self::Asset(url) => Some(url),
        }
    }
}

/// What the other replicas of a fleet are doing on this host. Outside a fleet it is all zero.
#[derive(Debug, Clone, Copy, Default)]
pub struct Peers {
    pub load: Load,
    /// How many of them have waited longer than we have, and so get a turn before us.
    pub ahead: usize,
}

/// How much of a host's pace this process may use.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Share {
    /// An equal part among this many processes that don't coordinate: the gap is multiplied by the
    /// count, and the concurrency divided by it. The count is 1 outside a fleet.
    Split(u32),
    /// All of it, but each turn must be confirmed through the fleet's store.
    Coordinated,
    /// None of it: the fleet's store is down or not yet trusted, so no turn is granted.
    Unavailable,
}

impl Default for Share {
    fn default() -> Self {
        Self::Split(1)
    }
}

/// All that pacing knows about one host, apart from its queue.
#[derive(Debug, Clone, Default)]
pub struct HostState {
    pub peers: Peers,
    pub share: Share,
    pub(super) leases: Vec<LeaseState>,
    /// A running count, which gives each lease its id.
    pub(super) leases_granted: u64,
    /// No lease expires before this. See [`Self::expire_if_due`].
    pub(super) next_expiry: Moment,
    pub(super) redirects: Redirects,
    /// See [`Self::book_bytes`].
    pub(super) bandwidth_booked_until: Moment,
    pub history: History,
}

impl HostState {
    pub fn paused_until(&self) -> Moment {
        self.history.pause.until
    }

    /// How long ago the last page's attempt ended, or zero if there has been none.
    pub fn idle_time(&self, now: Moment) -> Duration {
        match self.history.last_end {
            Moment::EPOCH => Duration::ZERO,
            last_end => now - last_end,
        }
    }

    pub fn breaker(&self) -> &Breaker {
        &self.history.failures.breaker
    }

    /// The end of the pause or of the open breaker, whichever is later.
    pub fn unavailable_until(&self) -> Moment {
        self.history.unavailable_until()
    }

    /// Whether a request with this pace is an asset that need not wait for the gap.
    pub fn is_exempt(&self, pace: Pace) -> bool {
        pace.exemption.applies(&self.history)
    }

    /// The gap after the host's last request, whoever sent it: the longest of the base gap and the
    /// adaptive gaps, multiplied by the number of processes that split the pace.
    pub fn gap(&self, pace: Pace) -> Duration {
        if self.is_exempt(pace) {
            return Duration::ZERO;
        }
        let last = if pace.concurrency == 1 {
            self.history.last_end
        } else {
            self.history.last_start
        };
        pace.gap
            .max(self.history.adaptive_gap(last).length)
            .saturating_mul(self.share_count())
    }

    /// The time between two requests like this one: the gap, or their quota's interval if that is
    /// longer.
    pub fn interval(&self, pace: Pace) -> Duration {
        let quotas = self.history.quotas().filter(|_| !self.is_exempt(pace));
        let interval = quotas
            .map(|quotas| quotas.interval(pace.quota))
            .unwrap_or_default();
        self.gap(pace)
            .max(interval.saturating_mul(self.share_count()))
    }

    /// Until when the site has said that one of these quotas is spent.
    pub fn quota_spent_until(&self, selector: QuotaSelector) -> Moment {
        let spent_until = |quotas: &Quotas| quotas.spent_until(selector);
        self.history.quotas().map(spent_until).unwrap_or_default()
    }

    /// The earliest time at which the request's quotas let it start. An exempt asset waits only for
    /// one that is spent.
    pub fn quota_start(&self, pace: Pace) -> Moment {
        let spacing = Spacing {
            is_by_start: pace.concurrency > 1,
            shares: self.share_count(),
        };
        match self.history.quotas() {
            None => Moment::EPOCH,
            Some(quotas) if self.is_exempt(pace) => quotas.spent_until(pace.quota),
            Some(quotas) => quotas.next_start(pace.quota, spacing),
        }
    }

    /// Whether the request waits for its quota. If so, requests for other quotas may overtake it.
    pub fn is_held_by_quota(&self, now: Moment, pace: Pace) -> bool {
        now < self.quota_start(pace)
            || (self.awaits_renewal(pace) && self.unanswered(pace.quota) > 0)
    }

    /// After a quota resets, a single request goes alone to learn what the new quota is.
    fn awaits_renewal(&self, pace: Pace) -> bool {
        let quotas = self.history.quotas();
        quotas.is_some_and(|quotas| quotas.awaits_renewal(pace.quota)) && !self.is_exempt(pace)
    }

    /// Whether a request must wait until the one before it has been written. A gap must hold as the
    /// site sees it, so it can't start earlier, and a quota counts a request only then.
    pub fn waits_for_writes(&self, pace: Pace) -> bool {
        let has_quota = pace.quota != QuotaSelector::None && self.history.quotas().is_some();
        !self.gap(pace).is_zero() || (has_quota && !self.is_exempt(pace))
    }

    /// When a gap ends that runs from `last`, the end of a request that was not a page. If there
    /// has been none, that is [`Moment::EPOCH`].
    fn end_of_gap_after(&self, last: Moment, pace: Pace) -> Moment {
        if last == Moment::EPOCH {
            return last;
        }
        let adaptive_gaps = self.history.adaptive_gaps.as_ref();
        let adaptive = adaptive_gaps.map(|gaps| gaps.gap(last).length);
        let gap = pace.gap.max(adaptive.unwrap_or_default());
        last + gap.saturating_mul(self.share_count())
    }

    /// The earliest time at which the next request may start. Requests in flight may delay it.
    pub fn earliest_start(&self, pace: Pace) -> Moment {
        if self.is_exempt(pace) {
            return self.unavailable_until().max(self.quota_start(pace));
        }
        let gap = self.gap(pace);
        let gap_ends = if pace.concurrency == 1 {
            self.history.last_end + gap
        } else {
            self.history.last_start + gap + jitter_margin(gap)
        };
        // After a crash or a store outage, wait one gap in case a request was sent unrecorded.
        let unrecorded_gap_ends =
            self.history.unrecorded_until + self.interval(pace).min(BRIEF_GAP.max(pace.least_gap));
        let mut start = self
            .unavailable_until()
            .max(gap_ends)
            .max(unrecorded_gap_ends)
            .max(self.quota_start(pace));
        let robots = self.history.last_robots;
        if pace.is_robots || robots.delays_pages {
            start = start.max(self.end_of_gap_after(robots.end, pace));
        } else if robots.end != Moment::EPOCH {
            start = start.max(robots.end + pace.least_gap);
        }

        let latest = start.max(pace.arrived) + MAX_PAGE_DELAY;
        if self.assets_in_flight() > 0 {
            latest
        } else {
            self.end_of_gap_after(self.history.last_asset_end, pace)
                .clamp(start, latest)
        }
    }

    /// Whether a request may start now.
    pub(super) fn may_start(&self, now: Moment, pace: Pace, kind: RequestKind) -> bool {
        now >= self.earliest_start(pace)
            && !self.is_held_by_quota(now, pace)
            && self.has_room(pace, kind)
    }

    /// Whether the leases that are out, and the replicas ahead of us, leave room for another lease.
    fn has_room(&self, pace: Pace, kind: RequestKind) -> bool {
        let is_probing =
            self.breaker().is_tripped() && (self.peers.load.has_probe || self.load().has_probe);
        if self.share == Share::Unavailable || is_probing {
            false
        } else if self.is_exempt(pace) {
            self.assets_in_flight() < self.share_of(pace.concurrency.max(ASSET_CONCURRENCY))
        } else {
            self.has_room_for_page(pace, kind)
        }
    }

    fn has_room_for_page(&self, pace: Pace, kind: RequestKind) -> bool {
        let Peers {
            load: peer_load,
            ahead,
        } = self.peers;
        // The peers don't say whose requests they have out, so any may be the one that goes alone.
        if self.awaits_renewal(pace) && peer_load.in_flight > 0 {
            return false;
        }
        let occupied = self
            .in_flight()
            .saturating_add(peer_load.in_flight)
            .saturating_sub(self.assets_in_flight())
            .saturating_add(ahead);
        if occupied >= self.share_of(pace.concurrency) {
            return false;
        }
        // The gap after a fetch of robots.txt runs from its end, whatever the concurrency.
        let is_pending = |load: Load| load.has_unwritten || load.has_robots;
        let is_start_pending = || ahead > 0 || is_pending(peer_load) || is_pending(self.load());
        let keeps_gap = !self.waits_for_writes(pace) || !is_start_pending();
        // Another replica may be fetching the same robots.txt, and will share its copy.
        let is_duplicate_fetch = kind.is_robots() && peer_load.has_robots;
        keeps_gap && !is_duplicate_fetch
    }

    /// This process's part of a number of concurrency slots.
    fn share_of(&self, slots: usize) -> usize {
        (slots / self.share_count() as usize).max(1)
    }

    /// How many processes split the host's pace without coordinating.
    pub(super) fn share_count(&self) -> u32 {
        match self.share {
            Share::Split(count) => count,
            Share::Coordinated | Share::Unavailable => 1,
        }
    }
}
