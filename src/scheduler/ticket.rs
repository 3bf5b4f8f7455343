//! A request's hold on a host: a [`Ticket`] while it waits, a [`Lease`] while it is sent.
//! Both are guards, so a request that is dropped at any point leaves the host in order.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use super::host::{HostScheduler, Inner};
use crate::rules::pace::outcome::{Jitter, Outcome, ResponseSignals, Retry, RetryState};
use crate::rules::pace::queue::{Denial, Queue, Rank, TicketId, Waiter};
use crate::rules::pace::state::{LeaseId, Purpose, Share};
use crate::rules::policy::SitePolicy;
use crate::rules::target::Origin;
use crate::support::clock;
use crate::support::time::Moment;

/// How long robots.txt may take on an open host before even the shortest `max_wait` runs out.
/// Without it, `Courtesy-Max-Wait: 0` could never reach a new host.
const ROBOTS_GRACE: Duration = Duration::from_secs(1);

/// What a request asks of a host.
pub struct QueueRequest<'a> {
    pub client: Arc<str>,
    pub origin: &'a Origin,
    pub purpose: Purpose,
    pub policy: Arc<SitePolicy>,
    pub max_wait: Duration,
    pub timing: Option<RobotsTiming>,
}

/// What robots.txt asks of a request that it allows.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct RobotsTiming {
    pub gap: Duration,
    pub not_before: Moment,
}

pub struct Ticket {
    scheduler: Arc<HostScheduler>,
    id: TicketId,
    waiter: Waiter,
    max_wait: Duration,
    /// The time spent in the queue before `held_since`.
    waited: Duration,
    held_since: Option<Moment>,
    retry_state: RetryState,
    /// A turn that it got as it joined, without going through the queue.
    immediate_grant: Option<(LeaseId, Duration)>,
}

impl Ticket {
    /// Joins a host's queue. Without terms, the request keeps its place until it is given some.
    pub fn join(scheduler: Arc<HostScheduler>, request: QueueRequest<'_>) -> Result<Self, Denial> {
        let QueueRequest {
            origin,
            purpose,
            timing,
            ..
        } = request;
        scheduler.clone().change(|inner, now| {
            let waiter = Waiter {
                client: request.client,
                endpoint: (origin.scheme, origin.port),
                purpose,
                policy: request.policy,
                rank: if purpose == Purpose::Robots {
                    Rank::Robots
                } else {
                    Rank::InTurn
                },
                gap: timing.map(|timing| timing.gap),
                arrived: now,
                not_before: timing.unwrap_or_default().not_before,
                deadline: now,
                has_fallback: false,
            };
            let mut ticket = Self {
                id: inner.queue.admit(now, &inner.state, &waiter)?,
                scheduler,
                waiter,
                max_wait: request.max_wait,
                waited: Duration::ZERO,
                held_since: None,
                retry_state: RetryState::default(),
                immediate_grant: None,
            };
            let Waiter {
                gap, not_before, ..
            } = ticket.waiter;
            if gap.is_some()
                && not_before <= now
                && inner.queue.is_empty()
                && inner.fleet_sync.is_none()
            {
                let pace = ticket.waiter.pace();
                ticket.immediate_grant = inner
                    .state
                    .acquire(now, pace, purpose)
                    .map(|lease| (lease, inner.state.gap(pace)));
            }
            if ticket.immediate_grant.is_none() {
                ticket.hold(inner, now);
            }
            Ok(ticket)
        })
    }

    /// Waits for a turn. Cancel-safe.
    pub async fn turn(&mut self) -> Result<Lease, Denial> {
        let (decision, gap) = poll_fn(|context| {
            if let Some((lease, gap)) = self.immediate_grant.take() {
                return Poll::Ready((Ok(lease), gap));
            }
            self.scheduler.inspect(|inner| {
                let Some(decision) = inner.grants.decided.remove(&self.id) else {
                    inner.grants.wakers.insert(self.id, context.waker().clone());
                    return Poll::Pending;
                };
                Poll::Ready((decision, inner.state.gap(self.waiter.pace())))
            })
        })
        .await;
        self.waited += self
            .held_since
            .take()
            .map_or(Duration::ZERO, |since| clock::now() - since);
        Ok(Lease {
            id: decision?,
            scheduler: self.scheduler.clone(),
            policy: self.waiter.policy.clone(),
            may_pause: self.retry_state.may_pause_host(),
            is_spaced_by_start: self.waiter.pace().concurrency > 1 && !gap.is_zero(),
        })
    }

    /// Waits in the same place on new terms, or for new ones. A lease that the request holds is
    /// dropped after this, or the next in line would take its turn.
    pub fn set_timing(&mut self, timing: Option<RobotsTiming>) {
        self.scheduler.clone().change(|inner, now| {
            // A refusal that is on its way stands.
            if !inner.grants.decided.contains_key(&self.id) {
                self.waiter.gap = timing.map(|timing| timing.gap);
                self.waiter.not_before = timing.unwrap_or_default().not_before;
                self.hold(inner, now);
            }
        });
    }

    /// Waits in the same place again, after a turn that came to nothing.
    pub fn rejoin(&mut self) {
        self.scheduler
            .clone()
            .change(|inner, now| self.hold(inner, now));
    }

    /// Lines the request up again if `outcome` calls for it and its retries and time allow it.
    pub fn retry(&mut self, outcome: Outcome) -> bool {
        let policy = &self.waiter.policy.backoff;
        let Some(retry) = self.retry_state.next(outcome, policy, Jitter::random()) else {
            return false;
        };
        self.scheduler.clone().change(|inner, now| {
            let waiter = &mut self.waiter;
            let (rank, wait) = match retry {
                Retry::First => (Rank::First, Duration::ZERO),
                Retry::After(wait) => (Rank::InTurn, wait),
            };
            waiter.not_before = now + wait;
            waiter.deadline = now + self.max_wait.saturating_sub(self.waited);
            if waiter.purpose != Purpose::Robots {
                (waiter.rank, waiter.has_fallback) = (rank, true);
            }
            // The lease is still out, so the gap that it is about to start isn't in the state yet.
            let is_too_slow = waiter.policy.pace.concurrency == 1
                && now + inner.state.gap(waiter.pace()) > waiter.deadline;
            let waits = !is_too_slow && Queue::is_worth_waiting(&inner.state, waiter);
            if waits {
                self.hold(inner, now);
            }
            waits
        })
    }

    fn hold(&mut self, inner: &mut Inner, now: Moment) {
        let since = *self.held_since.get_or_insert(now);
        let mut waiter = self.waiter.clone();
        waiter.deadline = since + self.max_wait.saturating_sub(self.waited);
        if waiter.gap.is_none() && inner.state.closed_until() <= now {
            waiter.deadline = waiter.deadline.max(waiter.arrived + ROBOTS_GRACE);
        }
        inner.queue.hold(now, self.id, waiter);
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        if let Some((lease, _)) = self.immediate_grant {
            self.scheduler
                .change(|inner, now| inner.state.release(now, lease));
        }
        if self.held_since.is_none() {
            return;
        }
        self.scheduler.change(|inner, now| {
            inner.queue.remove(self.id);
            inner.grants.wakers.remove(&self.id);
            let claimed = inner
                .fleet_sync
                .as_mut()
                .and_then(|fleet_sync| fleet_sync.member.withdraw(self.id));
            if let Some(lease) = inner
                .grants
                .decided
                .remove(&self.id)
                .and_then(Result::ok)
                .or(claimed)
            {
                inner.state.release(now, lease);
            }
        });
    }
}

/// One turn on a host. Dropping it starts the gap, unless the site saw nothing of it.
pub struct Lease {
    scheduler: Arc<HostScheduler>,
    id: LeaseId,
    policy: Arc<SitePolicy>,
    may_pause: bool,
    is_spaced_by_start: bool,
}

impl Lease {
    /// From here on the site may hear from us, so a long gap goes on record first.
    pub async fn dial(&self) {
        self.scheduler.change(|inner, _| inner.state.dial(self.id));
        self.stored().await;
    }

    pub async fn stored(&self) {
        self.scheduler.stored().await;
    }

    /// Whether the host is still open and the turn still ours, asked just before the request is written.
    pub fn confirm(&self) -> bool {
        self.scheduler.inspect(|inner| {
            let now = clock::now();
            let leases_are_valid = matches!(inner.state.share, Share::OneOf(_))
                || inner
                    .fleet_sync
                    .as_ref()
                    .is_none_or(|fleet_sync| fleet_sync.member.leases_are_valid(now));
            inner.state.confirm(now, self.id) && leases_are_valid
        })
    }

    /// Whether the next request is waiting to hear that this one is [`written`](Self::written).
    pub fn is_spaced_by_start(&self) -> bool {
        self.is_spaced_by_start
    }

    pub fn written(&self) {
        self.scheduler
            .change(|inner, now| inner.state.written(now, self.id));
    }

    /// Returns the end of the pause, if the answer began one.
    pub fn report(&self, signals: ResponseSignals) -> Option<Moment> {
        self.scheduler
            .record(Some(self.id), signals, self.may_pause, &self.policy)
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.scheduler
            .change(|inner, now| inner.state.release(now, self.id));
    }
}
