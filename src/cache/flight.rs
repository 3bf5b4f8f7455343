//! Lets identical requests wait for the first of them.

use std::sync::Arc;
use std::time::Duration;

use dashmap::{DashMap, Entry};
use tokio::sync::watch;
use tokio::time::timeout;

use super::key::CacheKey;

/// A body may never end, so the others wait no longer than this for it.
const BODY_TIMEOUT: Duration = Duration::from_secs(30);

/// Each says whether the site has answered. There is at most one for each open request.
#[derive(Default)]
pub struct Flights(Arc<DashMap<CacheKey, watch::Sender<bool>>>);

/// The first request's. The others go on when it is dropped.
pub struct Flight {
    flights: Flights,
    key: CacheKey,
}

pub struct Follower(watch::Receiver<bool>);

impl Flights {
    pub fn follow(&self, key: CacheKey) -> Option<Follower> {
        self.0.get(&key).map(|flight| Follower(flight.subscribe()))
    }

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
    pub fn answered(&self) {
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
    /// Waits for the flight to end, and says whether the site answered it.
    pub async fn finished(mut self) -> bool {
        let is_answered = self.0.wait_for(|is_answered| *is_answered).await.is_ok();
        timeout(BODY_TIMEOUT, self.0.changed()).await.ok();
        is_answered
    }
}
