//! One request's passage through a host's queue: its place, its deadline and its retries.

use std::sync::Arc;
use std::time::Duration;

use super::UrlKey;
use super::denial::Denial;
use super::lease::LeaseId;
use super::outcome::Jitter;
use super::queue::{LazyQueue, Queue, Rank, TicketId, Waiter};
use super::quota::{QuotaSelector, Requester};
use super::retry::{AttemptEnd, Replay, Retry, RetryState};
use super::state::{HostState, Pace, RequestKind};
use crate::rules::directives::Restrictions;
use crate::rules::policy::SitePolicy;
use crate::rules::target::Origin;
use crate::support::time::Moment;

/// How long a request may always wait for robots.txt on an open host, however short its `max_wait`.
/// Without it, `Courtesy-Max-Wait: 0` could never reach a new host.
const ROBOTS_GRACE: Duration = Duration::from_secs(1);

/// What a host's queue needs to know about a new request.
pub struct QueueRequest<'a> {
    /// Requests with different keys take turns, round-robin.
    pub fairness_key: Arc<str>,
    pub origin: &'a Origin,
    pub kind: RequestKind,
    pub policy: Arc<SitePolicy>,
    /// None for a request of our own, which draws on no quota.
    pub requester: Option<Requester>,
    /// How long it may be held in all, over all of its attempts.
    pub max_wait: Duration,
    /// See [`Waiter::outwaits_refusals`].
    pub outwaits_refusals: bool,
    /// None until robots.txt has allowed the request. Until then it keeps its place, but gets no
    /// turn.
    pub timing: Option<RobotsTiming>,
}

/// When robots.txt lets an allowed request go.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct RobotsTiming {
    /// The least time since the host's last request.
    pub gap: Duration,
    /// Whether robots.txt or the operator has named a pace. If not, the gap is our own default.
    pub is_gap_named: bool,
    /// [`Moment::EPOCH`] unless a Visit-time has closed the site.
    pub not_before: Moment,
}

/// A request that has been admitted to a host's queue. It keeps its place across retries.
pub struct PacedRequest {
    pub id: TicketId,
    waiter: Waiter,
    max_wait: Duration,
    /// The time that it has spent in the queue, not counting the wait that began at `held_since`.
    waited: Duration,
    held_since: Option<Moment>,
    was_held: bool,
    /// The end of its backoff or of another wait of its own, which new timing doesn't shorten.
    postponed_until: Moment,
    retry_state: RetryState,
}

impl PacedRequest {
    /// Gives a request its place in arrival order, unless the queue is full. It is not held yet.
    pub fn admit(
        now: Moment,
        request: QueueRequest<'_>,
        host: &HostState,
        queue: &mut LazyQueue,
    ) -> Result<Self, Denial> {
        let is_redirect = |requester: &Requester| {
            let url = || UrlKey::decoded(request.origin, requester.path());
            host.redirects.lead_to(now, &request.fairness_key, url)
        };
        let mut waiter = Waiter {
            follows_redirect: request.requester.as_ref().is_some_and(is_redirect),
            fairness_key: request.fairness_key,
            endpoint: (request.origin.scheme, request.origin.port),
            kind: request.kind,
            requester: request.requester.filter(|_| request.policy.pace.quota),
            quota: QuotaSelector::None,
            policy: request.policy,
            rank: match request.kind {
                RequestKind::Robots(_) => Rank::Robots,
                RequestKind::Page(_) | RequestKind::Asset(_) => Rank::InTurn,
            },
            gap: request.timing.map(|timing| timing.gap),
            is_gap_named: request.timing.unwrap_or_default().is_gap_named,
            arrived: now,
            not_before: request.timing.unwrap_or_default().not_before,
            deadline: now,
            has_fallback: false,
            restrictions: Restrictions::default(),
            outwaits_refusals: request.outwaits_refusals,
        };
        waiter.select_quota(host);
        Ok(Self {
            id: queue.admit(now, host, &waiter)?,
            waiter,
            max_wait: request.max_wait,
            waited: Duration::ZERO,
            held_since: None,
            was_held: false,
            postponed_until: Moment::EPOCH,
            retry_state: RetryState::default(),
        })
    }

    /// Takes a turn without entering the queue, if nobody is waiting and the host is free.
    pub fn start_at_once(
        &self,
        now: Moment,
        host: &mut HostState,
        queue: &Queue,
    ) -> Option<LeaseId> {
        let is_ready = self.waiter.gap.is_some() && self.waiter.not_before <= now;
        host.expire_if_due(now);
        (is_ready && queue.is_empty()).then(|| host.acquire(now, &self.waiter))?
    }

    /// Holds the request in the queue for what is left of its `max_wait`.
    pub fn hold(&mut self, now: Moment, host: &HostState, queue: &mut Queue) {
        let since = *self.held_since.get_or_insert(now);
        self.was_held = true;
        self.waiter.select_quota(host);
        let mut waiter = self.waiter.clone();
        waiter.deadline = since + self.time_left();
        if waiter.gap.is_none() && host.unavailable_until() <= now {
            waiter.deadline = waiter.deadline.max(waiter.arrived + ROBOTS_GRACE);
        }
        queue.hold(now, self.id, waiter);
    }

    /// Gives a request that is not held a place in another host's queue, unless that is full.
    pub fn move_to(
        &mut self,
        now: Moment,
        host: &HostState,
        queue: &mut LazyQueue,
    ) -> Result<(), Denial> {
        self.id = queue.admit(now, host, &self.waiter)?;
        self.hold(now, host, queue);
        Ok(())
    }

    /// Keeps the request from getting a turn before `moment`, from the next [`Self::hold`] on.
    pub fn postpone(&mut self, moment: Moment) {
        self.postponed_until = self.postponed_until.max(moment);
        self.waiter.not_before = self.waiter.not_before.max(moment);
    }

    /// Notes that the queue has granted or denied the request's turn.
    pub fn stop_waiting(&mut self, now: Moment) {
        if let Some(since) = self.held_since.take() {
            self.waited += now - since;
        }
    }

    /// Changes what robots.txt asks of the request. It takes effect with the next [`Self::hold`].
    pub fn set_timing(&mut self, timing: Option<RobotsTiming>) {
        self.waiter.gap = timing.map(|timing| timing.gap);
        self.waiter.is_gap_named = timing.unwrap_or_default().is_gap_named;
        self.waiter.not_before = self
            .postponed_until
            .max(timing.unwrap_or_default().not_before);
    }

    /// Takes on what other settings make of the request, from the next [`Self::hold`] on. It keeps
    /// its place and its retries. `request.max_wait` counts from `now`.
    pub fn renew(&mut self, now: Moment, request: QueueRequest<'_>) {
        self.stop_waiting(now);
        self.max_wait = self.waited.saturating_add(request.max_wait);
        self.waiter.fairness_key = request.fairness_key;
        self.waiter.kind = request.kind;
        self.waiter.requester = request.requester.filter(|_| request.policy.pace.quota);
        self.waiter.policy = request.policy;
        self.set_timing(request.timing);
    }

    /// Takes on what operators ask, from the next [`Self::hold`] on. Returns whether that is new.
    pub fn restrict(&mut self, restrictions: Restrictions) -> bool {
        std::mem::replace(&mut self.waiter.restrictions, restrictions) != restrictions
    }

    pub fn client(&self) -> &str {
        &self.waiter.fairness_key
    }

    /// Makes the base gap at least `gap`, from the next [`Self::hold`] on. Returns whether it was less.
    pub fn widen_gap(&mut self, gap: Duration) -> bool {
        let is_wider = self.waiter.gap.is_some_and(|kept| kept < gap);
        if is_wider {
            self.waiter.gap = Some(gap);
        }
        is_wider
    }

    /// The retry that an attempt's end calls for, if any. See [`RetryState::next`].
    pub fn next_retry(
        &mut self,
        end: AttemptEnd,
        replay: Replay<'_>,
        jitter: Jitter,
    ) -> Option<Retry> {
        self.retry_state
            .next(end, replay, &self.waiter.policy.backoff, jitter)
    }

    /// Notes that the answer redirects the request's client to `location`, a
    /// [decoded](UrlKey::decoded) key.
    pub fn redirected(&self, now: Moment, location: UrlKey, host: &mut HostState) {
        let fairness_key = self.waiter.fairness_key.clone();
        host.redirects.insert(now, fairness_key, location);
    }

    /// Holds the request for `retry`, unless its URL has [no retries left](super::url_retries), or its
    /// turn can't come within its `max_wait`. Call it before the last attempt's lease is released.
    /// Returns whether the request is held.
    pub fn hold_for_retry(
        &mut self,
        now: Moment,
        (end, retry): (AttemptEnd, Retry),
        host: &mut HostState,
        queue: &mut Queue,
    ) -> bool {
        // The site may have read a request that found its connection closed. It is always sent again,
        // as any client would, but see `HostState::needs_new_connection`.
        let is_counted = end.is_error() || end == AttemptEnd::BadConnection { is_unsent: false };
        let Some(url) = self.waiter.kind.url().filter(|_| is_counted) else {
            return self.hold_in_time(now, retry, host, queue);
        };
        let (counts, allowance) = (
            &mut host.history.url_retries,
            self.waiter.policy.backoff.error_retries,
        );
        let has_retry = counts.has_room_for(now, url) && counts.used(now, url) < allowance;
        let is_held = (has_retry || !end.is_error()) && self.hold_in_time(now, retry, host, queue);
        if is_held {
            host.history.url_retries.count(now, url);
        }
        is_held
    }

    fn hold_in_time(
        &mut self,
        now: Moment,
        retry: Retry,
        host: &HostState,
        queue: &mut Queue,
    ) -> bool {
        let (rank, backoff) = match retry {
            Retry::First => (Rank::First, Duration::ZERO),
            Retry::After(backoff) => (Rank::InTurn, backoff),
            Retry::SamePlace => {
                self.hold(now, host, queue);
                return true;
            }
        };
        self.waiter.select_quota(host);
        self.postponed_until = now + backoff;
        self.waiter.not_before = now + backoff;
        self.waiter.deadline = now + self.time_left();
        if !self.waiter.kind.is_robots() {
            self.waiter.rank = rank;
            self.waiter.has_fallback = true;
        }
        // The gap starts only when the lease is released, so the host's state doesn't show it yet.
        let is_gap_too_long =
            self.pace().concurrency == 1 && now + host.gap(self.pace()) > self.waiter.deadline;
        let has_time = !is_gap_too_long && Queue::is_worth_waiting(host, &self.waiter);
        if has_time {
            self.hold(now, host, queue);
        }
        has_time
    }

    /// Whether the next request's gap runs from the moment at which this one is written.
    pub fn is_spaced_by_start(&self, host: &HostState) -> bool {
        self.pace().concurrency > 1 && host.waits_for_writes(self.pace())
    }

    /// The least time for which its connection will lie idle. A page may follow robots.txt at once.
    pub fn gap_after(&self) -> Duration {
        match self.waiter.kind {
            RequestKind::Page(_) => self.pace().gap,
            RequestKind::Robots(_) | RequestKind::Asset(_) => Duration::ZERO,
        }
    }

    pub fn is_held(&self) -> bool {
        self.held_since.is_some()
    }

    /// False if it has only had the turn that it took [at once](Self::start_at_once).
    pub fn was_held(&self) -> bool {
        self.was_held
    }

    /// See [`RetryState::may_pause_host`].
    pub fn may_pause_host(&self) -> bool {
        self.retry_state.may_pause_host()
    }

    pub fn pace(&self) -> Pace {
        self.waiter.pace()
    }

    /// None for a request of our own, or if its policy ignores quotas.
    pub fn requester(&self) -> Option<&Requester> {
        self.waiter.requester.as_ref()
    }

    pub fn kind(&self) -> RequestKind {
        self.waiter.kind
    }

    pub fn policy(&self) -> &Arc<SitePolicy> {
        &self.waiter.policy
    }

    fn time_left(&self) -> Duration {
        self.max_wait.saturating_sub(self.waited)
    }
}
