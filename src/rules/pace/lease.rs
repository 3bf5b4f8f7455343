//! The leases that a host has out, and the stages that each goes through.
//!
//! A lease goes through these calls: [`HostState::acquire`], [`HostState::mark_dialling`],
//! [`HostState::confirm`], [`HostState::written`], [`HostState::record`] and
//! [`HostState::release`]. It may be released at any point on the way.
//!
//! A request that *stays open* stops counting as in flight, because its client may not finish it
//! until another request to the host has been answered. Its lease stays out, so that its answer is
//! still recorded, and so that its client can't keep more and more requests open.

use std::ops::AddAssign;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::feedback::{AttemptContext, Feedback, HostEvents};
use super::queue::Waiter;
use super::quota::QuotaSelector;
use super::state::{HostState, RequestKind};
use crate::rules::policy::SitePolicy;
use crate::support::time::Moment;

/// How long after it was sent a request is taken to stay open.
const OPEN_AFTER: Duration = Duration::from_secs(30);
/// A client with this many requests that stay open on a host gets no further turn there. Each
/// replica of a fleet counts them for itself.
pub(super) const MAX_OPEN: usize = 4;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct LeaseId(u64);

/// How far a lease's attempt has got. The stages are in order, and are compared with `<`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Stage {
    /// The site has seen nothing yet, so releasing the lease starts no gap.
    Granted,
    /// A connection is being made or taken from the pool. The site may have noticed us.
    Dialling,
    /// The request has been sent, and its response is awaited.
    Written,
    /// The attempt's result has been recorded, and the body may still be arriving.
    Streaming,
}

/// A lease that has been granted and not yet released.
#[derive(Debug, Clone)]
pub(super) struct LeaseState {
    id: LeaseId,
    kind: RequestKind,
    /// Whose request it is. See [`Waiter::fairness_key`].
    fairness_key: Arc<str>,
    stage: Stage,
    stays_open: bool,
    is_probe: bool,
    /// Whether it is for an asset that was exempt from the gap when the lease was granted.
    is_exempt: bool,
    /// The host's count of pauses when the request was sent. If the count is higher when the
    /// response arrives, the request predates the latest pause.
    incidents_at_send: u64,
    /// When the request was handed to its connection. See [`HostState::confirm`].
    sent: Option<Moment>,
    base_gap: Duration,
    quota: QuotaSelector,
}

impl LeaseState {
    /// Whether the next page's gap runs from this attempt.
    fn starts_gap(&self) -> bool {
        !self.kind.is_robots() && !self.is_exempt
    }
}

/// A summary of the leases that are out. Replicas share it, so it is part of the stored format.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Load {
    #[serde(rename = "in_flight")]
    pub in_flight: usize,
    /// How many of those are for exempt assets.
    #[serde(rename = "assets")]
    pub assets: usize,
    /// Whether a page has a lease but has not been sent yet.
    #[serde(rename = "has_unwritten")]
    pub has_unwritten: bool,
    #[serde(rename = "has_probe")]
    pub has_probe: bool,
    /// Whether robots.txt is being fetched.
    #[serde(rename = "has_robots")]
    pub has_robots: bool,
}

impl AddAssign for Load {
    fn add_assign(&mut self, other: Self) {
        self.in_flight = self.in_flight.saturating_add(other.in_flight);
        self.assets = self.assets.saturating_add(other.assets);
        self.has_unwritten |= other.has_unwritten;
        self.has_probe |= other.has_probe;
        self.has_robots |= other.has_robots;
    }
}

impl HostState {
    /// How many exempt assets are in flight, the other replicas' included.
    pub(super) fn assets_in_flight(&self) -> usize {
        let own = self
            .leases_in_flight()
            .filter(|lease| lease.is_exempt)
            .count();
        own.saturating_add(self.peers.load.assets)
    }

    /// How many requests in flight that may draw on these quotas have been sent and not answered.
    pub(super) fn unanswered(&self, quota: QuotaSelector) -> usize {
        let counts =
            |lease: &&LeaseState| lease.stage == Stage::Written && lease.quota.overlaps(quota);
        self.leases_in_flight().filter(counts).count()
    }

    /// Sums up this process's own leases.
    pub fn load(&self) -> Load {
        let mut load = Load::default();
        for lease in self.leases_in_flight() {
            load += Load {
                in_flight: 1,
                assets: lease.is_exempt.into(),
                has_unwritten: lease.starts_gap() && lease.stage < Stage::Written,
                has_probe: lease.is_probe,
                has_robots: lease.kind.is_robots(),
            };
        }
        load
    }

    /// Grants a lease if a request may start now.
    ///
    /// Turns are never booked ahead, because the next 429 would invalidate the bookings.
    pub fn acquire(&mut self, now: Moment, waiter: &Waiter) -> Option<LeaseId> {
        let (pace, kind) = (waiter.pace(), waiter.kind);
        if !self.may_start(now, pace, kind) || waiter.is_client_held(self) {
            return None;
        }
        self.leases_granted += 1;
        let id = LeaseId(self.leases_granted);
        if !kind.is_robots() {
            self.history.last_gap = pace.gap;
        }
        // An empty vector would make room for four.
        self.leases.reserve_exact(1);
        self.leases.push(LeaseState {
            id,
            kind,
            fairness_key: waiter.fairness_key.clone(),
            stage: Stage::Granted,
            stays_open: false,
            is_probe: self.breaker().is_tripped() && !kind.is_robots(),
            is_exempt: self.is_exempt(pace),
            incidents_at_send: self.history.failures.incidents,
            sent: None,
            base_gap: pace.gap,
            quota: pace.quota,
        });
        Some(id)
    }

    /// Notes that the attempt is about to connect. From here on, releasing the lease starts a gap.
    pub fn mark_dialling(&mut self, id: LeaseId) {
        if let Some(lease) = self.lease_mut(id) {
            lease.stage = Stage::Dialling;
        }
    }

    /// Whether the lease's URL has used up its retries. Its request then can't risk a pooled
    /// connection, since the site may be closing that, and the request would have to be sent again.
    pub fn needs_new_connection(&self, now: Moment, id: LeaseId, error_retries: u32) -> bool {
        let counts = &self.history.url_retries;
        let mut urls = self
            .leases
            .iter()
            .filter(|it| it.id == id)
            .filter_map(|it| it.kind.url());
        !counts.is_empty() && urls.any(|url| counts.used(now, url) >= error_retries.max(1))
    }

    /// Notes that the request is about to be written, and returns whether it may still go. The host
    /// may have closed, or the request's quota run out, while the connection was being made.
    pub fn confirm(&mut self, now: Moment, id: LeaseId) -> bool {
        let incidents = self.history.failures.incidents;
        let mut quota = QuotaSelector::None;
        if let Some(lease) = self.lease_mut(id) {
            lease.incidents_at_send = incidents;
            lease.sent = Some(now);
            quota = lease.quota;
        }
        now >= self.unavailable_until().max(self.quota_spent_until(quota))
    }

    /// Notes that the request has been sent. A page starts the start-to-start gap, and a page or an
    /// asset uses one request of its quota. A repeated call does nothing.
    pub fn written(&mut self, now: Moment, id: LeaseId) {
        if let Some(lease) = self
            .lease_mut(id)
            .filter(|lease| lease.stage < Stage::Written)
        {
            lease.stage = Stage::Written;
            let quota = lease.quota;
            if lease.starts_gap() {
                self.history.last_start = self.history.last_start.max(now);
            }
            if let Some(quotas) = self.history.quotas_mut() {
                quotas.spend(now, quota);
            }
        }
    }

    /// Applies the result of an attempt to the host's history. The lease stays out.
    pub fn record(
        &mut self,
        now: Moment,
        id: LeaseId,
        feedback: Feedback<'_>,
        policy: &SitePolicy,
    ) -> HostEvents {
        let mut attempt = AttemptContext::default();
        // The host's first quota may have come since the lease was granted.
        let known_quota = self.history.quotas().zip(feedback.requester);
        let quota = known_quota.map_or(QuotaSelector::All, |(quotas, requester)| {
            quotas.select(requester)
        });
        if let Some(lease) = self
            .lease_mut(id)
            .filter(|lease| lease.quota == QuotaSelector::All)
        {
            lease.quota = quota;
        }
        // If the caller didn't report the write, use the time at which the request was handed
        // to its connection.
        let sent = self.lease_mut(id).and_then(|lease| lease.sent);
        self.written(sent.unwrap_or(now), id);
        let incidents = self.history.failures.incidents;
        if let Some(lease) = self.lease_mut(id) {
            lease.stage = Stage::Streaming;
            attempt = AttemptContext {
                page: lease.kind.url(),
                is_probe: lease.is_probe,
                predates_pause: lease.incidents_at_send < incidents,
                sent: lease.sent,
                base_gap: lease.base_gap,
                unanswered: 0,
            };
        }

        if feedback.signals.allowance().is_some() {
            attempt.unanswered = self
                .unanswered(quota)
                .saturating_add(self.peers.load.in_flight);
        }
        self.history.record(now, attempt, feedback, policy)
    }

    /// Ends a lease. If the site may have seen a page's attempt, the gap starts now, whether the
    /// attempt succeeded or not.
    pub fn release(&mut self, now: Moment, id: LeaseId) {
        let Some(position) = self.leases.iter().position(|lease| lease.id == id) else {
            return;
        };
        let lease = self.leases.swap_remove(position);
        if lease.stage > Stage::Granted {
            self.start_gap_after(now, &lease);
        }
    }

    fn start_gap_after(&mut self, now: Moment, lease: &LeaseState) {
        if lease.is_exempt {
            self.history.last_asset_end = self.history.last_asset_end.max(now);
        } else if let RequestKind::Robots(url) = lease.kind {
            self.history.last_robots =
                self.history
                    .last_robots
                    .followed_by(now, url, lease.base_gap);
        } else {
            self.history.last_end = self.history.last_end.max(now);
            if lease.stage < Stage::Written {
                self.history.last_start = now;
            }
        }
    }

    /// Marks the requests that were sent [`OPEN_AFTER`] ago as staying open. Returns the earliest
    /// time at which another may have to be.
    pub fn expire(&mut self, now: Moment) -> Option<Moment> {
        loop {
            let leases = self.leases_in_flight();
            let leases = leases.map(|lease| (lease.sent.unwrap_or(now), lease.id));
            let (sent, id) = leases.min_by_key(|(sent, _)| *sent)?;
            let expires = sent + OPEN_AFTER;
            if expires > now {
                return Some(expires);
            }
            self.mark_open(expires, id);
        }
    }

    /// Like [`Self::expire`], but looks through the leases only when one may be due.
    pub(super) fn expire_if_due(&mut self, now: Moment) {
        if now >= self.next_expiry {
            self.next_expiry = self.expire(now).unwrap_or(now + OPEN_AFTER);
        }
    }

    /// Notes that the request stays open, which lets the next one go a gap after `now`. A repeated
    /// call does nothing.
    pub fn mark_open(&mut self, now: Moment, id: LeaseId) {
        let sent = self.lease_mut(id).and_then(|lease| lease.sent);
        self.written(sent.unwrap_or(now), id);
        if let Some(lease) = self.lease_mut(id).filter(|lease| !lease.stays_open) {
            lease.stays_open = true;
            let lease = lease.clone();
            self.start_gap_after(now, &lease);
        }
    }

    /// Whether a client must wait until one of its requests that stay open has ended.
    pub(super) fn has_too_many_open(&self, fairness_key: &str) -> bool {
        let counts = |lease: &&LeaseState| lease.stays_open && *lease.fairness_key == *fairness_key;
        self.leases.iter().filter(counts).count() >= MAX_OPEN
    }

    /// From when the host can be forgotten without cutting a gap or a pause short. None while a
    /// lease is out.
    pub fn idle_from(&self) -> Option<Moment> {
        self.leases
            .is_empty()
            .then(|| self.history.obligations_end())
    }

    pub fn release_memory(&mut self) {
        self.leases.shrink_to_fit();
    }

    pub fn is_lease_exempt(&self, id: LeaseId) -> bool {
        self.leases
            .iter()
            .any(|lease| lease.id == id && lease.is_exempt)
    }

    pub fn in_flight(&self) -> usize {
        self.leases_in_flight().count()
    }

    fn leases_in_flight(&self) -> impl Iterator<Item = &LeaseState> {
        self.leases.iter().filter(|lease| !lease.stays_open)
    }

    /// Whether a request has been sent whose answer has yet to be recorded.
    pub fn awaits_answer(&self) -> bool {
        let is_unanswered =
            |lease: &LeaseState| lease.sent.is_some() && lease.stage <= Stage::Written;
        self.leases.iter().any(is_unanswered)
    }

    /// Whether the site may be working on a page for us.
    pub fn has_page_in_flight(&self) -> bool {
        self.leases
            .iter()
            .any(|lease| lease.starts_gap() && lease.stage > Stage::Granted)
    }

    fn lease_mut(&mut self, id: LeaseId) -> Option<&mut LeaseState> {
        self.leases.iter_mut().find(|lease| lease.id == id)
    }
}
