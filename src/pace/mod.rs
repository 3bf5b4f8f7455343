//! Pacing: when each host may be asked for something, and by whom.

mod breaker;
mod gate;
mod outcome;
mod queue;
mod rotation;
mod state;
#[cfg(test)]
mod tests;
mod ticket;

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use dashmap::DashMap;
use parking_lot::Mutex;

pub use self::gate::Gate;
pub use self::outcome::Outcome;
pub use self::queue::{Cause, Denial};
pub use self::state::Purpose;
pub use self::ticket::{Application, Lease, Terms, Ticket};
use crate::chores;
use crate::clock::{Moment, Until};
use crate::duration::{HOUR, Human};
use crate::refusal::{Reason, Refusal};
use crate::target::{Host, Target};

/// How long an idle host's strikes and successes are remembered while there is room.
const MEMORY: Duration = HOUR;
const SWEEP_INTERVAL: Duration = Duration::from_mins(5);
/// A full table is searched for idle hosts no more often than this.
const CROWDED_SWEEP_INTERVAL: Duration = Duration::from_millis(100);

/// Tells URLs apart without keeping them.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct UrlKey(u64);

impl From<&Target> for UrlKey {
    fn from(target: &Target) -> Self {
        let mut hasher = DefaultHasher::new();
        target.hash(&mut hasher);
        Self(hasher.finish())
    }
}

/// Every host's gate.
pub struct Pacer {
    gates: DashMap<Host, Arc<Gate>>,
    /// The size of `gates`, whose own count would lock every shard.
    count: AtomicUsize,
    max_hosts: usize,
    next_crowded_sweep: Mutex<Moment>,
}

impl Pacer {
    pub fn new(max_hosts: usize) -> Arc<Self> {
        let pacer = Arc::new(Self {
            gates: DashMap::new(),
            count: AtomicUsize::new(0),
            max_hosts,
            next_crowded_sweep: Mutex::default(),
        });
        chores::every(SWEEP_INTERVAL, &pacer, |pacer| {
            pacer.forget_idle_for(MEMORY);
        });
        pacer
    }

    pub fn gate(&self, host: &Host) -> Result<Arc<Gate>, Refusal> {
        if let Some(gate) = self.gates.get(host) {
            return Ok(gate.clone());
        }
        if self.is_full() {
            self.make_room()?;
        }
        let gate = self.gates.entry(host.clone()).or_insert_with(|| {
            self.count.fetch_add(1, Ordering::Relaxed);
            Arc::new(Gate::new(host.clone()))
        });
        Ok(gate.clone())
    }

    fn is_full(&self) -> bool {
        self.count.load(Ordering::Relaxed) >= self.max_hosts
    }

    fn make_room(&self) -> Result<(), Refusal> {
        let mut next_sweep = self.next_crowded_sweep.lock();
        if Moment::now() >= *next_sweep {
            self.forget_idle_for(Duration::ZERO);
            if self.is_full() {
                *next_sweep = Moment::now() + CROWDED_SWEEP_INTERVAL;
            }
        }
        if self.is_full() {
            return Err(Reason::Overloaded.because(format!(
                "All {} hosts in memory are busy or paused. Try again later, or raise server.max_hosts.",
                self.max_hosts
            )));
        }
        Ok(())
    }

    fn forget_idle_for(&self, idle: Duration) {
        let now = Moment::now();
        self.gates.retain(|_, gate| {
            // Every ticket, lease and timer holds its gate, and the shard's lock bars new ones.
            let idle_from = (Arc::strong_count(gate) == 1)
                .then(|| gate.inspect(|inner| inner.state.idle_from()))
                .flatten();
            let is_idle = idle_from.is_some_and(|from| from + idle <= now);
            self.count
                .fetch_sub(usize::from(is_idle), Ordering::Relaxed);
            !is_idle
        });
    }
}

impl Denial {
    pub fn refusal(self, host: &Host) -> Refusal {
        let (closed, wait) = (Until(self.retry_after), Human(self.retry_after));
        let refusal = match self.cause {
            Cause::Paused => Reason::HostPaused.because(format!(
                "{host} asked for a rest and is paused {closed}, which is longer than this request may wait. \
                 Try again then, or raise pace.max_wait."
            )),
            Cause::Failing => Reason::HostFailing.because(format!(
                "One URL after another has failed on {host}, so it is left alone {closed}. Try again then."
            )),
            Cause::WaitExceeded => Reason::WaitExceeded.because(format!(
                "This request waited as long as it may for a turn on {host}. \
                 Try again in {wait}, send fewer requests at once, or raise pace.max_wait."
            )),
            Cause::QueueFull => Reason::QueueFull.because(format!(
                "The queue for {host} is full. Send fewer requests at once, or raise pace.max_queue."
            )),
        };
        refusal.retry_after(self.retry_after)
    }
}
