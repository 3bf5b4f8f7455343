//! Runs one host's state and queue against the clock, and wakes the requests they decide on.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tracing::{info, warn};

use super::fleet::Uplink;
use super::journal::Journal;
use super::status::{Status, Usage};
use crate::config::SitePolicy;
use crate::rules::pace::feedback::{FORBIDDEN_STREAK, News, Report};
use crate::rules::pace::history::{Gap, History, PauseCause};
use crate::rules::pace::outcome::{Jitter, Reading};
use crate::rules::pace::queue::{Decision, LazyQueue, TicketId};
use crate::rules::pace::state::{HostState, LeaseId, Share};
use crate::rules::pace_key::Unit;
use crate::rules::target::Origin;
use crate::store::Store;
use crate::support::clock::{Moment, Until};
use crate::support::duration::Human;

/// How many of a unit's origins are remembered, to show their robots.txt.
const MAX_ORIGINS: usize = 8;

pub struct Gate {
    pub unit: Unit,
    pub(super) store: Arc<Store>,
    inner: Mutex<Inner>,
    alarm_moved: Notify,
}

#[derive(Default)]
pub(super) struct Inner {
    pub state: HostState,
    pub queue: LazyQueue,
    pub mail: Mail,
    /// Only in a fleet.
    pub uplink: Option<Box<Uplink>>,
    /// When the queue must next be settled.
    alarm: Option<Moment>,
    has_timer: bool,
    pub journal: Journal,
    /// With the gap that each one's robots.txt asks for.
    pub origins: Vec<(Origin, Gap)>,
    usage: Usage,
    /// The part of it that the metrics have yet to show.
    unreported: Usage,
    last_asked: Moment,
}

/// Decisions that their tickets have yet to collect, and the tickets that wait for one.
#[derive(Default)]
pub(super) struct Mail {
    pub decided: BTreeMap<TicketId, Decision>,
    pub wakers: BTreeMap<TicketId, Waker>,
}

impl Mail {
    pub fn deliver(&mut self, ticket: TicketId, decision: Decision) {
        self.decided.insert(ticket, decision);
        if let Some(waker) = self.wakers.remove(&ticket) {
            waker.wake();
        }
    }
}

impl Inner {
    /// Empty collections keep their room, which would be most of an idle host's memory.
    fn shed(&mut self) {
        self.queue.shed();
        self.state.shed();
        if self.mail.decided.is_empty() && self.mail.wakers.is_empty() {
            self.mail = Mail::default();
        }
    }
}

impl Gate {
    pub(super) fn new(unit: Unit, store: Arc<Store>) -> Self {
        let inner = Inner {
            uplink: store.valkey.clone().map(Uplink::new),
            ..Inner::default()
        };
        Self {
            unit,
            store,
            inner: inner.into(),
            alarm_moved: Notify::new(),
        }
    }

    pub fn status(&self) -> Status {
        let inner = &mut *self.inner.lock();
        inner.state.expire(Moment::now());
        Status {
            unit: self.unit.clone(),
            history: inner.state.history.clone(),
            waiting: inner.queue.len(),
            in_flight: inner.state.in_flight(),
            usage: inner.usage,
            last_asked: inner.last_asked,
            origins: inner
                .origins
                .iter()
                .map(|(origin, _)| origin.clone())
                .collect(),
        }
    }

    pub fn count(&self, usage: Usage) {
        let inner = &mut *self.inner.lock();
        inner.usage += usage;
        inner.unreported += usage;
        inner.last_asked = Moment::now();
    }

    pub fn take_unreported_usage(&self) -> Usage {
        std::mem::take(&mut self.inner.lock().unreported)
    }

    pub fn note_robots(&self, origin: &Origin, asked: Gap) {
        let Inner { origins, state, .. } = &mut *self.inner.lock();
        origins.retain(|(known, _)| known != origin);
        origins.truncate(MAX_ORIGINS - 1);
        origins.reserve_exact(1);
        origins.insert(0, (origin.clone(), asked));
        state.history.asked = origins
            .iter()
            .map(|(_, asked)| *asked)
            .fold(asked, Gap::max);
    }

    /// An operator's override.
    pub fn pause(self: &Arc<Self>, length: Duration) {
        self.change(|inner, now| inner.state.history.pause(now, length, PauseCause::Operator));
    }

    pub fn resume(self: &Arc<Self>) {
        self.change(|inner, now| inner.state.history.resume(now));
    }

    pub fn merge(self: &Arc<Self>, history: History) {
        self.change(|inner, _| inner.state.history.merge(history));
    }

    pub(super) fn restore(&self, row: &[u8]) {
        let inner = &mut *self.inner.lock();
        let Some(history) = inner.journal.restore(row) else {
            return warn!(
                "the stored state of {} can't be read, and is forgotten",
                self.unit
            );
        };
        if let left = history.closed_until() - Moment::now()
            && !left.is_zero()
        {
            warn!("{} is still paused {}", self.unit, Until(left));
        }
        let blind_until = std::mem::replace(&mut inner.state.history, history).blind_until;
        inner.state.history.blind_until = blind_until;
    }

    /// Returns once a crash would no longer lose what the gate knows.
    pub async fn stored(self: &Arc<Self>) {
        let (commit, has_news) = self.inspect(|inner| {
            let has_news = |uplink: &Uplink| uplink.member.has_news_of_closure(&inner.state);
            (
                inner.journal.pending(),
                inner.uplink.as_deref().is_some_and(has_news),
            )
        });
        if has_news {
            self.catch_up().await;
        }
        if let Some(commit) = commit {
            Box::pin(commit.settled()).await;
        }
    }

    pub fn paused_until(&self) -> Moment {
        self.inner.lock().state.paused_until()
    }

    /// The end of the pause or of the open breaker, whichever is later.
    pub fn closed_until(&self) -> Moment {
        self.inner.lock().state.closed_until()
    }

    /// Takes in the answer to a request that took no turn.
    pub fn overhear(self: &Arc<Self>, reading: Reading, policy: &SitePolicy) {
        self.record(None, reading, true, policy);
    }

    pub(super) fn record(
        self: &Arc<Self>,
        lease: Option<LeaseId>,
        reading: Reading,
        may_pause: bool,
        policy: &SitePolicy,
    ) -> Option<Moment> {
        let report = Report {
            reading,
            may_pause,
            jitter: Jitter::random(),
        };
        let (news, now) =
            self.change(|inner, now| (inner.state.record(now, lease, report, policy), now));
        self.announce(news);
        news.paused.map(|(_, pause)| now + pause)
    }

    /// For what can't change whose turn it is.
    pub(super) fn inspect<T>(&self, look: impl FnOnce(&mut Inner) -> T) -> T {
        look(&mut self.inner.lock())
    }

    /// Applies a change, then decides whatever it has made decidable.
    pub(super) fn change<T>(self: &Arc<Self>, change: impl FnOnce(&mut Inner, Moment) -> T) -> T {
        let inner = &mut *self.inner.lock();
        let now = Moment::now();
        let result = change(inner, now);

        if let Some(uplink) = &mut inner.uplink {
            uplink.brief(now, &mut inner.state);
        }
        let mut claimant = inner
            .uplink
            .as_mut()
            .filter(|_| inner.state.share == Share::Agreed);
        let alarm = inner.queue.in_use().and_then(|queue| {
            queue.settle(now, &mut inner.state, |ticket, waiter, decision| {
                match (&mut claimant, decision) {
                    (Some(uplink), Ok(lease)) => uplink.member.claim(now, ticket, waiter, lease),
                    _ => inner.mail.deliver(ticket, decision),
                }
            })
        });
        self.follow_up(inner, now);
        if let Some(disk) = &self.store.disk {
            inner.journal.keep_up(disk, &self.unit, &inner.state);
        }
        if inner.state.in_flight() == 0 {
            inner.shed();
        }
        // A timer that rings too early does no harm, so it is left alone then.
        let must_move = match (alarm, inner.alarm) {
            (Some(new), Some(old)) => new < old || old <= now,
            (new, old) => new != old,
        };
        if must_move {
            inner.alarm = alarm;
            if inner.has_timer {
                self.alarm_moved.notify_one();
            } else if let Ok(runtime) = tokio::runtime::Handle::try_current() {
                inner.has_timer = true;
                runtime.spawn(self.clone().keep_time());
            }
        }
        result
    }

    /// Lives for as long as anything is held.
    async fn keep_time(self: Arc<Self>) {
        while let Some(alarm) = self.inspect(|inner| {
            inner.has_timer = inner.alarm.is_some();
            inner.alarm
        }) {
            tokio::select! {
                () = alarm.reached() => self.change(|_, _| ()),
                () = self.alarm_moved.notified() => {}
            }
        }
    }

    fn announce(&self, news: News) {
        let host = &self.unit;
        match news.paused {
            Some((PauseCause::Status(status), pause)) => {
                warn!("{host} answered {status}: paused {}", Until(pause));
            }
            Some((_, pause)) => warn!(
                "{host} says that our quota is spent: paused {}",
                Until(pause)
            ),
            None => {}
        }
        if let Some(gap) = news.learnt {
            info!("{host} gets {} between requests for now", Human(gap));
        }
        if let Some(pause) = news.breaker_opened {
            warn!("{host} keeps failing: breaker open {}", Until(pause));
        }
        if news.breaker_closed {
            info!("{host} answers again: its breaker is closed");
        }
        if news.forbidden_streak {
            warn!(
                "{host} answered 403 to {FORBIDDEN_STREAK} requests in a row: it may want us to stop"
            );
        }
    }
}
