//! Runs one host's state and queue against the clock, and wakes the requests they decide on.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::task::Waker;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tracing::{info, warn};

use super::outcome::{Jitter, Outcome};
use super::queue::{Decision, Queue, TicketId};
use super::state::{FORBIDDEN_STREAK, HostState, LeaseId, News, Report};
use crate::clock::{Moment, Until};
use crate::config::BackoffPolicy;
use crate::target::Host;

pub struct Gate {
    host: Host,
    inner: Mutex<Inner>,
    alarm_moved: Notify,
}

#[derive(Default)]
pub(super) struct Inner {
    pub state: HostState,
    pub queue: Queue,
    /// Decisions that their tickets have yet to collect.
    pub decided: BTreeMap<TicketId, Decision>,
    pub wakers: BTreeMap<TicketId, Waker>,
    /// When the queue must next be settled.
    alarm: Option<Moment>,
    has_timer: bool,
}

impl Gate {
    pub(super) fn new(host: Host) -> Self {
        Self {
            host,
            inner: Mutex::default(),
            alarm_moved: Notify::new(),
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
    pub fn overhear(self: &Arc<Self>, outcome: Outcome, policy: &BackoffPolicy) {
        self.record(None, outcome, true, policy);
    }

    pub(super) fn record(
        self: &Arc<Self>,
        lease: Option<LeaseId>,
        outcome: Outcome,
        may_pause: bool,
        policy: &BackoffPolicy,
    ) {
        let report = Report {
            outcome,
            may_pause,
            jitter: Jitter::random(),
        };
        let news = self.change(|inner, now| inner.state.record(now, lease, report, policy));
        self.announce(news);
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

        let alarm = inner
            .queue
            .settle(now, &mut inner.state, |ticket, decision| {
                inner.decided.insert(ticket, decision);
                if let Some(waker) = inner.wakers.remove(&ticket) {
                    waker.wake();
                }
            });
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
        let host = &self.host;
        if let Some((status, pause)) = news.paused {
            warn!(
                "{host} answered {}: paused {}",
                status.as_u16(),
                Until(pause)
            );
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
