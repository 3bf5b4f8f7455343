//! What we owe one host: its gap, its pause and its breaker. Pure: time is an argument.

use std::ops::AddAssign;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::UrlKey;
use super::breaker::Breaker;
use super::feedback::{AttemptContext, Feedback, HostEvents};
use super::history::{BRIEF_GAP, History};
use crate::rules::policy::SitePolicy;
use crate::support::time::Moment;

/// How long a response counts as in flight after its headers.
const STREAMING_LIMIT: Duration = Duration::from_secs(30);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Pace {
    pub gap: Duration,
    pub concurrency: usize,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    /// Waits for the gap, but starts none.
    Robots,
    Page(UrlKey),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct LeaseId(u64);

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Stage {
    /// The site has seen nothing, so giving the lease back costs no gap.
    Granted,
    Dialling,
    Written,
    Streaming {
        expires: Moment,
    },
}

/// The right to one attempt.
#[derive(Debug, Clone)]
struct LeaseState {
    id: LeaseId,
    purpose: Purpose,
    stage: Stage,
    is_probe: bool,
    /// The count of incidents when its request went out.
    incidents_at_send: u64,
    sent: Option<Moment>,
    /// The gap that the settings and robots.txt gave it.
    base_gap: Duration,
}

/// The requests that are out. Replicas share it, so it is a stored format.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Load {
    #[serde(rename = "in_flight")]
    pub in_flight: usize,
    /// Whether a page has yet to reach the site.
    #[serde(rename = "has_unwritten")]
    pub has_unwritten: bool,
    #[serde(rename = "has_probe")]
    pub has_probe: bool,
    #[serde(rename = "has_robots")]
    pub has_robots: bool,
}

impl AddAssign for Load {
    fn add_assign(&mut self, other: Self) {
        self.in_flight = self.in_flight.saturating_add(other.in_flight);
        self.has_unwritten |= other.has_unwritten;
        self.has_probe |= other.has_probe;
        self.has_robots |= other.has_robots;
    }
}

/// The other replicas of a fleet.
#[derive(Debug, Clone, Copy, Default)]
pub struct Peers {
    pub load: Load,
    /// How many of them have waited longer than we have.
    pub ahead: usize,
}

/// How much of a host's pace is this process's to give out.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Share {
    /// An equal part among so many processes.
    OneOf(u32),
    /// Each turn that the fleet agrees to.
    Agreed,
    /// The fleet can't be asked.
    Nothing,
}

impl Default for Share {
    fn default() -> Self {
        Self::OneOf(1)
    }
}

#[derive(Debug, Clone, Default)]
pub struct HostState {
    pub peers: Peers,
    pub share: Share,
    leases: Vec<LeaseState>,
    leases_granted: u64,
    pub history: History,
}

impl HostState {
    pub fn paused_until(&self) -> Moment {
        self.history.pause.until
    }

    pub fn breaker(&self) -> &Breaker {
        &self.history.failures.breaker
    }

    pub fn closed_until(&self) -> Moment {
        self.history.closed_until()
    }

    /// The gap that requests at this pace really keep.
    pub fn gap(&self, pace: Pace) -> Duration {
        let last = if pace.concurrency == 1 {
            self.history.last_end
        } else {
            self.history.last_start
        };
        pace.gap
            .max(self.history.adaptive_gap(last).length)
            .saturating_mul(self.share_count())
    }

    /// No request starts before this. Requests in flight may push it further.
    pub fn earliest_start(&self, pace: Pace) -> Moment {
        let gap = self.gap(pace);
        let gap_ends = if pace.concurrency == 1 {
            self.history.last_end + gap
        } else {
            // Two requests may reach the site a little closer together than they left.
            let margin = (gap / 20).min(Duration::from_millis(5));
            self.history.last_start + gap + margin
        };
        let unrecorded_gap_ends = self.history.unrecorded_until + gap.min(BRIEF_GAP);
        self.closed_until().max(gap_ends).max(unrecorded_gap_ends)
    }

    /// Whether the requests in flight, and the replicas that go before us, leave room for another.
    fn has_room(&self, pace: Pace, purpose: Purpose) -> bool {
        let Peers {
            load: peer_load,
            ahead,
        } = self.peers;
        // Until the site has named its next quota, one request finds out what it is.
        let awaits_new_quota = self
            .history
            .adaptive_gaps
            .as_ref()
            .is_some_and(|adaptive_gaps| adaptive_gaps.quota.has_lapsed(self.history.last_start));
        let concurrency = if awaits_new_quota {
            1
        } else {
            (pace.concurrency / self.share_count() as usize).max(1)
        };
        let occupied = self
            .leases
            .len()
            .saturating_add(peer_load.in_flight)
            .saturating_add(ahead);
        if self.share == Share::Nothing || occupied >= concurrency {
            return false;
        }
        // The gap must hold at the site, so it can't be measured until the last request is out.
        let is_start_pending = || ahead > 0 || peer_load.has_unwritten || self.load().has_unwritten;
        let keeps_gap = self.gap(pace).is_zero() || !is_start_pending();
        let is_probing =
            self.breaker().is_tripped() && (peer_load.has_probe || self.load().has_probe);
        // Another replica may be fetching the very file.
        let is_duplicate_fetch = purpose == Purpose::Robots && peer_load.has_robots;
        keeps_gap && !is_probing && !is_duplicate_fetch
    }

    fn share_count(&self) -> u32 {
        match self.share {
            Share::OneOf(count) => count,
            Share::Agreed | Share::Nothing => 1,
        }
    }

    pub fn load(&self) -> Load {
        let mut load = Load::default();
        for lease in &self.leases {
            let has_robots = lease.purpose == Purpose::Robots;
            load += Load {
                in_flight: 1,
                has_unwritten: !has_robots && lease.stage < Stage::Written,
                has_probe: lease.is_probe,
                has_robots,
            };
        }
        load
    }

    /// Grants only what is due now. A slot booked ahead would be void after the next 429.
    pub fn acquire(&mut self, now: Moment, pace: Pace, purpose: Purpose) -> Option<LeaseId> {
        if now < self.earliest_start(pace) || !self.has_room(pace, purpose) {
            return None;
        }
        self.leases_granted += 1;
        let id = LeaseId(self.leases_granted);
        if purpose != Purpose::Robots {
            self.history.last_gap = pace.gap;
        }
        self.leases.push(LeaseState {
            id,
            purpose,
            stage: Stage::Granted,
            is_probe: self.breaker().is_tripped() && purpose != Purpose::Robots,
            incidents_at_send: self.history.failures.incidents,
            sent: None,
            base_gap: pace.gap,
        });
        Some(id)
    }

    pub fn dial(&mut self, id: LeaseId) {
        if let Some(lease) = self.lease_mut(id) {
            lease.stage = Stage::Dialling;
        }
    }

    /// Whether the request may still go: the host may have closed while it was dialling.
    pub fn confirm(&mut self, now: Moment, id: LeaseId) -> bool {
        let incidents = self.history.failures.incidents;
        if let Some(lease) = self.lease_mut(id) {
            lease.incidents_at_send = incidents;
            lease.sent = Some(now);
        }
        now >= self.closed_until()
    }

    pub fn written(&mut self, now: Moment, id: LeaseId) {
        if let Some(lease) = self
            .lease_mut(id)
            .filter(|lease| lease.stage < Stage::Written)
        {
            lease.stage = Stage::Written;
            if lease.purpose != Purpose::Robots {
                self.history.last_start = self.history.last_start.max(now);
                if let Some(adaptive_gaps) = &mut self.history.adaptive_gaps {
                    adaptive_gaps.quota.spend(now);
                }
            }
        }
    }

    /// Takes in how an attempt went. Without a lease, it was a step of a robots.txt redirect.
    pub fn record(
        &mut self,
        now: Moment,
        id: Option<LeaseId>,
        feedback: Feedback,
        policy: &SitePolicy,
    ) -> HostEvents {
        let mut attempt = AttemptContext::default();
        if let Some(id) = id {
            // Unless its writing was watched, it counts from when it was handed over.
            let sent = self.lease_mut(id).and_then(|lease| lease.sent);
            self.written(sent.unwrap_or(now), id);
            let incidents = self.history.failures.incidents;
            if let Some(lease) = self.lease_mut(id) {
                lease.stage = Stage::Streaming {
                    expires: now + STREAMING_LIMIT,
                };
                attempt = AttemptContext {
                    page: if let Purpose::Page(url) = lease.purpose {
                        Some(url)
                    } else {
                        None
                    },
                    is_probe: lease.is_probe,
                    predates_pause: lease.incidents_at_send < incidents,
                    sent: lease.sent,
                    base_gap: lease.base_gap,
                    unanswered: 0,
                };
            }
        }
        let is_unanswered = |lease: &&LeaseState| lease.stage == Stage::Written;
        if feedback.signals.allowance.is_some() {
            attempt.unanswered = self
                .leases
                .iter()
                .filter(is_unanswered)
                .count()
                .saturating_add(self.peers.load.in_flight);
        }
        self.history.record(now, attempt, feedback, policy)
    }

    /// However an attempt ends, the gap starts then.
    pub fn release(&mut self, now: Moment, id: LeaseId) {
        let Some(position) = self.leases.iter().position(|lease| lease.id == id) else {
            return;
        };
        let lease = self.leases.swap_remove(position);
        if lease.purpose != Purpose::Robots && lease.stage > Stage::Granted {
            self.history.last_end = self.history.last_end.max(now);
            if lease.stage < Stage::Written {
                self.history.last_start = now;
            }
        }
    }

    /// Ends the leases of responses that have streamed for too long, and says when the next does.
    pub fn expire(&mut self, now: Moment) -> Option<Moment> {
        loop {
            let streams = self.leases.iter().filter_map(|lease| match lease.stage {
                Stage::Streaming { expires } => Some((expires, lease.id)),
                _ => None,
            });
            match streams.min_by_key(|(expires, _)| *expires)? {
                (expires, id) if expires <= now => self.release(expires, id),
                (expires, _) => return Some(expires),
            }
        }
    }

    /// Since when forgetting this host would break nothing, if ever.
    pub fn idle_from(&self) -> Option<Moment> {
        self.leases
            .is_empty()
            .then(|| self.history.obligations_end())
    }

    pub fn release_memory(&mut self) {
        self.leases.shrink_to_fit();
    }

    pub fn in_flight(&self) -> usize {
        self.leases.len()
    }

    /// Whether the site may be working on a page for us.
    pub fn has_page_out(&self) -> bool {
        self.leases
            .iter()
            .any(|lease| lease.purpose != Purpose::Robots && lease.stage > Stage::Granted)
    }

    fn lease_mut(&mut self, id: LeaseId) -> Option<&mut LeaseState> {
        self.leases.iter_mut().find(|lease| lease.id == id)
    }
}
