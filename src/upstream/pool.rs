//! Idle connections, kept so that sites are spared handshakes.

use std::sync::Arc;
use std::time::Duration;

use dashmap::DashMap;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::Connection;
use crate::rules::target::Origin;
use crate::support::clock;
use crate::support::time::Moment;

const MAX_IDLE: usize = 2048;
/// Under the minute after which many servers and load balancers hang up.
const IDLE_TIMEOUT: Duration = Duration::from_secs(50);

struct Idle {
    connection: Connection,
    expires: Moment,
    _slot: OwnedSemaphorePermit,
}

impl Idle {
    fn is_usable(&self, now: Moment) -> bool {
        now < self.expires && !self.connection.is_closed()
    }
}

pub struct Pool {
    idle: DashMap<Origin, Vec<Idle>>,
    slots: Arc<Semaphore>,
}

impl Pool {
    /// Idle connections take at most a quarter of `open_files`.
    pub fn new(open_files: usize) -> Self {
        Self {
            idle: DashMap::new(),
            slots: Arc::new(Semaphore::new(MAX_IDLE.min(open_files / 4))),
        }
    }

    /// The connection used last, which is the least likely to have been closed.
    pub fn take(&self, origin: &Origin) -> Option<Connection> {
        let (mut idle, now) = (self.idle.get_mut(origin)?, clock::now());
        let usable = std::iter::from_fn(|| idle.pop()).find(|idle| idle.is_usable(now));
        usable.map(|idle| idle.connection)
    }

    pub fn put(&self, mut connection: Connection) {
        let take_slot = || self.slots.clone().try_acquire_owned();
        let Ok(slot) = take_slot().or_else(|_| {
            self.drop_oldest();
            take_slot()
        }) else {
            return;
        };
        connection.is_reused = true;
        self.idle
            .entry(connection.origin.clone())
            .or_default()
            .push(Idle {
                connection,
                expires: clock::now() + IDLE_TIMEOUT,
                _slot: slot,
            });
    }

    pub fn sweep(&self) {
        self.keep_those_usable_at(clock::now());
    }

    /// A quarter at a time, so that the search is rare. Else hosts that a crawl has left behind
    /// would fill the pool, and those that it is at would pay a handshake for each request.
    fn drop_oldest(&self) {
        let mut ends = Vec::new();
        for idle in &self.idle {
            ends.extend(idle.iter().map(|idle| idle.expires));
        }
        ends.sort_unstable();
        if let Some(end) = ends.get(ends.len() / 4) {
            self.keep_those_usable_at(*end);
        }
    }

    fn keep_those_usable_at(&self, moment: Moment) {
        self.idle.retain(|_, idle| {
            idle.retain(|idle| idle.is_usable(moment));
            !idle.is_empty()
        });
    }
}
