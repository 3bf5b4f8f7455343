//! The requests held for one host: which goes next, and which has waited long enough.
//! Pure: time is an argument.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::time::Duration;

use super::denial::{Denial, DenialCause};
use super::round_robin::{Endpoint, RoundRobin};
use super::state::{HostState, LeaseId, Pace, Purpose, Share};
use crate::rules::policy::SitePolicy;
use crate::support::time::Moment;

/// A request's place in arrival order. It keeps it across retries.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct TicketId(u64);

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Rank {
    Robots,
    /// A retry after the site asked for a pause.
    First,
    InTurn,
}

#[derive(Debug, Clone)]
pub struct Waiter {
    pub fairness_key: Arc<str>,
    pub endpoint: Endpoint,
    pub purpose: Purpose,
    pub policy: Arc<SitePolicy>,
    pub rank: Rank,
    /// Unknown until robots.txt has judged the request. Till then it only keeps its place.
    pub gap: Option<Duration>,
    pub arrived: Moment,
    pub not_before: Moment,
    pub deadline: Moment,
    /// It has an answer to fall back on, so it leaves as soon as waiting is seen to be in vain.
    pub has_fallback: bool,
}

impl Waiter {
    pub fn pace(&self) -> Pace {
        Pace {
            gap: self.gap.unwrap_or(self.policy.pace.delay),
            concurrency: self.policy.pace.concurrency,
        }
    }

    fn earliest_start(&self, host: &HostState) -> Moment {
        host.earliest_start(self.pace()).max(self.not_before)
    }
}

pub type Decision = Result<LeaseId, Denial>;

/// A queue that takes no room while it is empty, as most hosts' are.
#[derive(Debug, Default)]
pub struct LazyQueue {
    issued: u64,
    queue: Option<Box<Queue>>,
}

impl LazyQueue {
    /// Gives a new request its place, if there is room for it.
    pub fn admit(
        &mut self,
        now: Moment,
        host: &HostState,
        waiter: &Waiter,
    ) -> Result<TicketId, Denial> {
        if waiter.rank == Rank::InTurn && self.len() >= waiter.policy.pace.max_queue {
            return Err(Denial {
                cause: DenialCause::QueueFull,
                ..self.denial(now, host, waiter)
            });
        }
        self.issued += 1;
        Ok(TicketId(self.issued))
    }

    pub fn in_use(&mut self) -> Option<&mut Queue> {
        self.queue.as_deref_mut()
    }

    pub fn release_memory(&mut self) {
        self.queue.take_if(|queue| queue.is_empty());
    }
}

impl Deref for LazyQueue {
    type Target = Queue;

    fn deref(&self) -> &Queue {
        const EMPTY: &Queue = &Queue {
            waiters: BTreeMap::new(),
            delayed: BTreeSet::new(),
            priority: BTreeSet::new(),
            round_robin: RoundRobin::new(),
            deadlines: BTreeSet::new(),
            fallback_deadlines: BTreeSet::new(),
        };
        self.queue.as_deref().unwrap_or(EMPTY)
    }
}

impl DerefMut for LazyQueue {
    fn deref_mut(&mut self) -> &mut Queue {
        self.queue.get_or_insert_default()
    }
}

#[derive(Debug, Default)]
pub struct Queue {
    waiters: BTreeMap<TicketId, Waiter>,
    /// Each waiter is in one of these three.
    delayed: BTreeSet<(Moment, TicketId)>,
    priority: BTreeSet<(Rank, TicketId)>,
    round_robin: RoundRobin,
    deadlines: BTreeSet<(Moment, TicketId)>,
    fallback_deadlines: BTreeSet<(Moment, TicketId)>,
}

impl Queue {
    pub fn is_empty(&self) -> bool {
        self.waiters.is_empty()
    }

    pub fn len(&self) -> usize {
        self.waiters.len()
    }

    /// Holds a request, or changes the terms on which it is held.
    pub fn hold(&mut self, now: Moment, id: TicketId, waiter: Waiter) {
        self.remove(id);
        self.deadlines.insert((waiter.deadline, id));
        if waiter.has_fallback {
            self.fallback_deadlines.insert((waiter.deadline, id));
        }
        let not_before = waiter.not_before;
        self.waiters.insert(id, waiter);
        if not_before > now {
            self.delayed.insert((not_before, id));
        } else {
            self.mark_ready(id);
        }
    }

    pub fn remove(&mut self, id: TicketId) -> Option<Waiter> {
        let waiter = self.waiters.remove(&id)?;
        self.deadlines.remove(&(waiter.deadline, id));
        self.fallback_deadlines.remove(&(waiter.deadline, id));
        if !self.delayed.remove(&(waiter.not_before, id))
            && !self.priority.remove(&(waiter.rank, id))
        {
            self.round_robin
                .remove(&waiter.fairness_key, waiter.endpoint, id);
        }
        Some(waiter)
    }

    /// Decides all that can be decided now, and says when time alone next changes something.
    pub fn dispatch(
        &mut self,
        now: Moment,
        host: &mut HostState,
        mut decide: impl FnMut(TicketId, Waiter, Decision),
    ) -> Option<Moment> {
        if self.is_empty() {
            return None;
        }
        let lease_expires = host.expire(now);
        while let Some((_, id)) = self
            .delayed
            .first()
            .copied()
            .filter(|(not_before, _)| *not_before <= now)
        {
            self.delayed.pop_first();
            self.mark_ready(id);
        }

        let next_turn_at = loop {
            if let Some((id, waiter, lease)) = self.grant(now, host) {
                decide(id, waiter, Ok(lease));
            } else if let Some(id) = self.next_to_refuse(now, host)
                && let Some(waiter) = self.remove(id)
            {
                let denial = self.denial(now, host, &waiter);
                decide(id, waiter, Err(denial));
            } else {
                let next = self
                    .next(now, host)
                    .map(|(_, waiter)| waiter.earliest_start(host));
                break next
                    .or(Some(host.closed_until()))
                    .filter(|start| *start > now);
            }
        };

        let deadline = self.deadlines.first()?.0;
        let delay_ends = self.delayed.first().map(|(not_before, _)| *not_before);
        let dead_host_deadline = self.dead_host_deadline(now, host).map(|(moment, _)| moment);
        [
            Some(deadline),
            next_turn_at,
            delay_ends,
            dead_host_deadline,
            lease_expires,
        ]
        .into_iter()
        .flatten()
        .min()
    }

    fn grant(&mut self, now: Moment, host: &mut HostState) -> Option<(TicketId, Waiter, LeaseId)> {
        let (id, waiter) = self.next(now, host)?;
        let lease = host.acquire(now, waiter.pace(), waiter.purpose)?;
        let waiter = self.remove(id)?;
        if waiter.rank == Rank::InTurn {
            self.round_robin.served(&waiter.fairness_key);
        }
        Some((id, waiter, lease))
    }

    /// Who goes next, while the host is open.
    fn next(&self, now: Moment, host: &HostState) -> Option<(TicketId, &Waiter)> {
        (now >= host.closed_until()).then(|| self.first_in_turn(host))?
    }

    pub fn first_in_turn(&self, host: &HostState) -> Option<(TicketId, &Waiter)> {
        let is_allowed = |id| self.waiters[&id].gap.is_some();
        let first_where = |wanted: &dyn Fn(TicketId) -> bool| {
            let mut priority = self.priority.iter().map(|(_, id)| *id);
            priority
                .find(|id| is_allowed(*id) && wanted(*id))
                .or_else(|| self.round_robin.next(is_allowed, wanted))
        };
        // A URL that is broken in itself would keep a healthy host closed for ever.
        let is_good_probe = |id| match self.waiters[&id].purpose {
            Purpose::Robots => true,
            Purpose::Page(url) => !host.breaker().has_failed(url),
        };
        let probe = host
            .breaker()
            .is_tripped()
            .then(|| first_where(&is_good_probe));
        let id = probe.flatten().or_else(|| first_where(&|_| true))?;
        Some((id, &self.waiters[&id]))
    }

    /// A waiter that is to be turned away now.
    fn next_to_refuse(&self, now: Moment, host: &HostState) -> Option<TicketId> {
        let is_due = |(moment, _): &(Moment, TicketId)| *moment <= now;
        let cannot_make_deadline =
            |(deadline, id): &(Moment, TicketId)| self.waiters[id].earliest_start(host) > *deadline;
        let timed_out = self.deadlines.first().copied().filter(is_due);
        let found = timed_out
            .or_else(|| {
                self.fallback_deadlines
                    .first()
                    .copied()
                    .filter(cannot_make_deadline)
            })
            .or_else(|| self.dead_host_deadline(now, host).filter(is_due));
        found.map(|(_, id)| id)
    }

    /// When the oldest waiter stops waiting for a dead host.
    fn dead_host_deadline(&self, now: Moment, host: &HostState) -> Option<(Moment, TicketId)> {
        let dead_from = host.breaker().dead_from()?;
        let (id, waiter) = self.waiters.first_key_value()?;
        // The short wait keeps a scraper from burning its whole list in a second.
        let moment = (waiter.arrived + waiter.policy.backoff.initial)
            .max(dead_from)
            .max(host.paused_until());
        (moment.max(now) < host.breaker().open_until()).then_some((moment, *id))
    }

    /// Whether an impatient waiter has any chance of a turn before its deadline.
    pub fn is_worth_waiting(host: &HostState, waiter: &Waiter) -> bool {
        waiter.earliest_start(host) <= waiter.deadline
    }

    fn denial(&self, now: Moment, host: &HostState, waiter: &Waiter) -> Denial {
        let opens_in = waiter.earliest_start(host) - now;
        let (cause, retry_after) = if now < host.paused_until() {
            (DenialCause::Paused, opens_in)
        } else if host.share == Share::Nothing {
            (DenialCause::StoreDown, opens_in)
        } else if host.breaker().is_tripped() {
            (DenialCause::Failing, opens_in)
        } else {
            let is_busy = host.in_flight() + host.peers.load.in_flight > 0;
            let ahead =
                u32::try_from(self.waiters.len() + usize::from(is_busy)).unwrap_or(u32::MAX);
            let backlog = host.gap(waiter.pace()).saturating_mul(ahead);
            (DenialCause::WaitExceeded, opens_in.saturating_add(backlog))
        };
        Denial { cause, retry_after }
    }

    fn mark_ready(&mut self, id: TicketId) {
        let waiter = &self.waiters[&id];
        if waiter.rank == Rank::InTurn {
            self.round_robin
                .insert(&waiter.fairness_key, waiter.endpoint, id);
        } else {
            self.priority.insert((waiter.rank, id));
        }
    }
}
