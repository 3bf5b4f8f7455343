//! Pacing: when each host may be asked for something, and by whom.

mod fleet;
mod host;
mod journal;
mod status;
#[cfg(test)]
mod tests;
mod ticket;

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use dashmap::DashMap;
use parking_lot::Mutex;

pub use self::fleet::Survey;
pub use self::host::Gate;
pub use self::status::{Status, Usage};
pub use self::ticket::{Application, Lease, Terms, Ticket};
use crate::rules::pace::{Cause, Denial, MEMORY};
use crate::rules::pace_key::Unit;
use crate::rules::refusal::{Reason, Refusal};
use crate::rules::target::Host;
use crate::store::{Legacy, Store};
use crate::support::clock::{Moment, Until};
use crate::support::duration::{HOUR, Human};
use crate::support::periodic;

const SWEEP_INTERVAL: Duration = Duration::from_mins(5);
/// A full table is searched for idle hosts no more often than this.
const CROWDED_SWEEP_INTERVAL: Duration = Duration::from_millis(100);

/// Every host's gate.
pub struct Pacer {
    gates: DashMap<Unit, Arc<Gate>>,
    pub store: Arc<Store>,
    /// The last start after a crash, until which any host may have had a request.
    blind_until: Moment,
    /// The size of `gates`, whose own count would lock every shard.
    count: AtomicUsize,
    max_hosts: usize,
    next_crowded_sweep: Mutex<Moment>,
    /// Of hosts that were forgotten before the metrics showed it.
    forgotten_usage: Mutex<Usage>,
}

impl Pacer {
    pub fn new(max_hosts: usize, store: Arc<Store>, legacy: Legacy) -> Arc<Self> {
        let pacer = Arc::new(Self {
            gates: DashMap::new(),
            store,
            blind_until: legacy.unclean_start.map(Moment::ago).unwrap_or_default(),
            count: AtomicUsize::new(0),
            max_hosts,
            next_crowded_sweep: Mutex::default(),
            forgotten_usage: Mutex::default(),
        });
        for (unit, row) in legacy.hosts {
            pacer.insert(Unit::named(&unit)).restore(&row);
        }
        periodic::every(SWEEP_INTERVAL, &pacer, |pacer| {
            pacer.forget_idle_for(MEMORY);
        });
        if let Some(valkey) = pacer.store.valkey.clone() {
            tokio::spawn(fleet::refill_after_outages(Arc::downgrade(&pacer), valkey));
        }
        pacer
    }

    pub fn find(&self, unit: &Unit) -> Option<Arc<Gate>> {
        self.gates.get(unit).map(|gate| gate.clone())
    }

    pub fn gate(&self, unit: Unit) -> Result<Arc<Gate>, Refusal> {
        if let Some(gate) = self.find(&unit) {
            return Ok(gate);
        }
        if self.is_full() {
            self.make_room()?;
        }
        Ok(self.insert(unit))
    }

    pub fn each_gate(&self, mut visit: impl FnMut(&Gate)) {
        for gate in &self.gates {
            visit(&gate);
        }
    }

    pub fn take_forgotten_usage(&self) -> Usage {
        std::mem::take(&mut self.forgotten_usage.lock())
    }

    /// Saves the gaps that are still running, so that the next start need not guess them.
    pub async fn close(&self) {
        if self.store.valkey.is_some() {
            self.tell_fleet().await;
        }
        let Some(disk) = &self.store.disk else {
            return;
        };
        let (now, mut live) = (Moment::now(), Vec::new());
        for gate in &self.gates {
            let is_live = gate.inspect(|inner| {
                inner.state.in_flight() > 0 || inner.state.history.worth_keeping_until() > now
            });
            live.extend(is_live.then(|| gate.clone()));
        }
        // In batches, since the disk's queue is bounded.
        for batch in live.chunks(1000) {
            let write = |gate: &Arc<Gate>| {
                gate.inspect(|inner| journal::write(disk, &gate.unit, &inner.state))
            };
            if let Some(commit) = batch.iter().map(write).collect::<Vec<_>>().pop() {
                commit.settled().await;
            }
        }
        disk.close().await;
    }

    fn insert(&self, unit: Unit) -> Arc<Gate> {
        let gate = self.gates.entry(unit.clone()).or_insert_with(|| {
            self.count.fetch_add(1, Ordering::Relaxed);
            let gate = Gate::new(unit, self.store.clone());
            gate.inspect(|inner| inner.state.history.blind_until = self.blind_until);
            Arc::new(gate)
        });
        gate.clone()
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

    /// What was learnt of a host goes only when there is no room for it.
    fn forget_idle_for(&self, idle: Duration) {
        let (now, spares_lessons) = (Moment::now(), !idle.is_zero());
        self.gates.retain(|_, gate| {
            // Every ticket, lease and timer holds its gate, and the shard's lock bars new ones.
            let idle_from = (Arc::strong_count(gate) == 1)
                .then(|| {
                    gate.inspect(|inner| {
                        inner.state.idle_from().filter(|_| {
                            !spares_lessons || inner.state.history.lesson_expires() <= now
                        })
                    })
                })
                .flatten();
            let is_idle = idle_from.is_some_and(|from| from + idle <= now);
            if is_idle {
                self.count.fetch_sub(1, Ordering::Relaxed);
                *self.forgotten_usage.lock() += gate.take_unreported_usage();
            }
            !is_idle
        });
    }
}

impl Denial {
    pub fn refusal(self, host: &Host) -> Refusal {
        let (closed, wait) = (Until(self.retry_after), Human(self.retry_after));
        let refusal = match self.cause {
            Cause::Paused => Reason::HostPaused.because(format!(
                "{host} is paused {closed}, which is longer than this request may wait. \
                 Try again then, or raise pace.max_wait."
            )),
            Cause::Failing => Reason::HostFailing.because(format!(
                "One URL after another has failed on {host}, so it is left alone {closed}. Try again then."
            )),
            Cause::WaitExceeded => Reason::WaitExceeded.because(format!(
                "This request waited as long as it may for a turn on {host}. \
                 Try again in {wait}, send fewer requests at once, or raise pace.max_wait."
            )),
            Cause::StoreDown => Reason::StoreUnavailable.because(format!(
                "The store through which the replicas agree on turns is down, so {host} can't be asked. \
                 Try again later, or ask the operator to check it."
            )),
            Cause::QueueFull => Reason::QueueFull.because(format!(
                "The queue for {host} is full. Send fewer requests at once, or raise pace.max_queue."
            )),
        };
        refusal.retry_after(self.retry_after)
    }
}
