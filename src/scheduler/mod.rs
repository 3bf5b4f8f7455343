//! Pacing: when each host may be asked for something, and by whom.

mod fleet;
mod host;
mod journal;
mod lease;
mod site;
mod status;
#[cfg(test)]
mod tests;
mod ticket;

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use dashmap::DashMap;
use parking_lot::Mutex;

pub use self::fleet::FleetSnapshot;
pub use self::host::HostScheduler;
pub use self::lease::Lease;
pub use self::site::{Site, pace_key};
pub use self::status::HostStatus;
pub use self::ticket::Ticket;
use crate::rules::pace::IDLE_RETENTION;
use crate::rules::pace::outcome::Jitter;
use crate::rules::pace_key::PaceKey;
use crate::rules::refusal::{Reason, Refusal};
use crate::store::{RestoredState, Store};
use crate::support::clock;
use crate::support::periodic::spawn_periodic;
use crate::support::time::Moment;
use crate::telemetry::Usage;

const SWEEP_INTERVAL: Duration = Duration::from_mins(5);
/// A full table is searched for idle hosts no more often than this.
const CROWDED_SWEEP_INTERVAL: Duration = Duration::from_millis(100);

/// Every host's gate.
pub struct Pacer {
    schedulers: DashMap<PaceKey, Arc<HostScheduler>>,
    pub store: Arc<Store>,
    /// The last start after a crash, until which any host may have had a request.
    unrecorded_until: Moment,
    /// The size of `schedulers`, whose own count would lock every shard.
    count: AtomicUsize,
    max_hosts: usize,
    next_crowded_sweep: Mutex<Moment>,
    /// Of hosts that were forgotten before the metrics showed it.
    forgotten_usage: Mutex<Usage>,
}

impl Pacer {
    pub fn new(max_hosts: usize, store: Arc<Store>, restored: RestoredState) -> Arc<Self> {
        let pacer = Arc::new(Self {
            schedulers: DashMap::new(),
            store,
            unrecorded_until: restored.unclean_start.map(clock::ago).unwrap_or_default(),
            count: AtomicUsize::new(0),
            max_hosts,
            next_crowded_sweep: Mutex::default(),
            forgotten_usage: Mutex::default(),
        });
        for (pace_key, row) in restored.hosts {
            pacer.insert(PaceKey::named(&pace_key)).restore(&row);
        }
        spawn_periodic(SWEEP_INTERVAL, &pacer, |pacer| {
            pacer.forget_idle_for(IDLE_RETENTION);
        });
        if let Some(valkey) = pacer.store.valkey.clone() {
            tokio::spawn(fleet::refill_after_outages(Arc::downgrade(&pacer), valkey));
        }
        pacer
    }

    pub fn find(&self, pace_key: &PaceKey) -> Option<Arc<HostScheduler>> {
        self.schedulers
            .get(pace_key)
            .map(|scheduler| scheduler.clone())
    }

    pub fn scheduler(&self, pace_key: PaceKey) -> Result<Arc<HostScheduler>, Refusal> {
        if let Some(scheduler) = self.find(&pace_key) {
            return Ok(scheduler);
        }
        if self.is_full() {
            self.make_room()?;
        }
        Ok(self.insert(pace_key))
    }

    pub fn each_scheduler(&self, mut visit: impl FnMut(&HostScheduler)) {
        for scheduler in &self.schedulers {
            visit(&scheduler);
        }
    }

    pub fn take_forgotten_usage(&self) -> Usage {
        std::mem::take(&mut self.forgotten_usage.lock())
    }

    /// Saves the gaps that are still running, so that the next start need not guess them.
    pub async fn close(&self) {
        if self.store.valkey.is_some() {
            self.publish_to_fleet().await;
        }
        let Some(disk) = &self.store.disk else {
            return;
        };
        let (now, mut live) = (clock::now(), Vec::new());
        for scheduler in &self.schedulers {
            let is_live = scheduler.inspect(|inner| {
                inner.state.in_flight() > 0 || inner.state.history.worth_keeping_until() > now
            });
            live.extend(is_live.then(|| scheduler.clone()));
        }
        // In batches, since the disk's queue is bounded.
        for batch in live.chunks(1000) {
            let write = |scheduler: &Arc<HostScheduler>| {
                scheduler.inspect(|inner| journal::write(disk, &scheduler.pace_key, &inner.state))
            };
            if let Some(commit) = batch.iter().map(write).collect::<Vec<_>>().pop() {
                commit.settled().await;
            }
        }
        disk.close().await;
    }

    fn insert(&self, pace_key: PaceKey) -> Arc<HostScheduler> {
        let scheduler = self.schedulers.entry(pace_key.clone()).or_insert_with(|| {
            self.count.fetch_add(1, Ordering::Relaxed);
            let scheduler = HostScheduler::new(pace_key, self.store.clone());
            scheduler.inspect(|inner| inner.state.history.unrecorded_until = self.unrecorded_until);
            Arc::new(scheduler)
        });
        scheduler.clone()
    }

    fn is_full(&self) -> bool {
        self.count.load(Ordering::Relaxed) >= self.max_hosts
    }

    fn make_room(&self) -> Result<(), Refusal> {
        let mut next_sweep = self.next_crowded_sweep.lock();
        if clock::now() >= *next_sweep {
            self.forget_idle_for(Duration::ZERO);
            if self.is_full() {
                *next_sweep = clock::now() + CROWDED_SWEEP_INTERVAL;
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
        let (now, keeps_learned_gaps) = (clock::now(), !idle.is_zero());
        self.schedulers.retain(|_, scheduler| {
            // Every ticket, lease and timer holds its gate, and the shard's lock bars new ones.
            let idle_from = (Arc::strong_count(scheduler) == 1)
                .then(|| {
                    scheduler.inspect(|inner| {
                        inner.state.idle_from().filter(|_| {
                            !keeps_learned_gaps || inner.state.history.learned_gap_expires() <= now
                        })
                    })
                })
                .flatten();
            let is_idle = idle_from.is_some_and(|from| from + idle <= now);
            if is_idle {
                self.count.fetch_sub(1, Ordering::Relaxed);
                *self.forgotten_usage.lock() += scheduler.take_unreported_usage();
            }
            !is_idle
        });
    }
}

fn random_jitter() -> Jitter {
    Jitter::new(fastrand::u8(..=Jitter::MAX))
}
