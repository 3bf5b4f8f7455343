//! Request collapsing (single-flight): the first of several identical requests, the leader, goes to
//! the site, and the others follow by waiting for its response to be stored.

use std::sync::Arc;
use std::time::Duration;

use dashmap::{DashMap, Entry};
use tokio::sync::watch;
use tokio::time::timeout;

use super::key::CacheKey;

/// How long followers wait for the leader's body once its head has arrived. A body may never end.
const BODY_TIMEOUT: Duration = Duration::from_secs(30);

/// The flights in progress, by key. Each one's channel says whether the site has answered yet. The
/// map is bounded, because each open request leads at most one flight.
#[derive(Default)]
pub struct Flights(Arc<DashMap<CacheKey, watch::Sender<bool>>>);

/// The leader's guard. Dropping it ends the flight, and wakes the followers.
pub struct Flight {
    flights: Flights,
    key: CacheKey,
}

/// A follower's subscription to a flight.
pub struct Follower(watch::Receiver<bool>);

impl Flights {
    /// Subscribes to the flight for `key`, if there is one.
    pub fn follow(&self, key: CacheKey) -> Option<Follower> {
        self.0.get(&key).map(|flight| Follower(flight.subscribe()))
    }

    /// Starts a flight for `key`, or subscribes to the one that is in progress.
    pub fn lead(&self, key: CacheKey) -> Result<Flight, Follower> {
        match self.0.entry(key) {
            Entry::Occupied(flight) => Err(Follower(flight.get().subscribe())),
            Entry::Vacant(vacancy) => {
                vacancy.insert(watch::Sender::new(false));
                Ok(Flight {
                    flights: Self(self.0.clone()),
                    key,
                })
            }
        }
    }
}

impl Flight {
    /// Tells the followers that the head of the site's response has arrived.
    pub fn mark_answered(&self) {
        if let Some(flight) = self.flights.0.get(&self.key) {
            flight.send_replace(true);
        }
    }
}

impl Drop for Flight {
    fn drop(&mut self) {
        self.flights.0.remove(&self.key);
    }
}

impl Follower {
    /// Waits for the flight to end, or for [`BODY_TIMEOUT`] after its answer. Returns whether the
    /// site answered it.
    pub async fn finished(mut self) -> bool {
        let is_answered = self.0.wait_for(|is_answered| *is_answered).await.is_ok();
        // Nothing more is sent, so `changed` returns only when the flight is dropped.
        timeout(BODY_TIMEOUT, self.0.changed()).await.ok();
        is_answered
    }
}
