//! Keeps each origin's robots.txt in memory, with the store behind it.

use std::sync::Arc;

use dashmap::DashMap;
use moka::policy::EvictionPolicy;
use tokio::sync::watch;

use super::fetcher::FetchProgress;
use super::{RobotsCopy, stored};
use crate::rules::robots::state::RobotsState;
use crate::rules::target::Origin;
use crate::store::{Link, Store, Valkey};
use crate::support::clock;
use crate::support::time::Moment;

/// What the copies in memory may take. The rest are read from the store again, which is quick.
const MAX_BYTES: u64 = 192 * 1024 * 1024;
/// The least that a copy counts for, so that there are never more than 12,288.
const LEAST_WEIGHT: usize = 16 * 1024;

pub struct RobotsCache {
    pub(super) states: moka::sync::Cache<Origin, RobotsState<RobotsCopy>>,
    /// Apart from the records, which may be evicted at any time.
    pub(super) fetches: DashMap<Origin, watch::Sender<FetchProgress>>,
    pub(super) store: Arc<Store>,
}

impl RobotsCache {
    pub fn new(store: Arc<Store>) -> Self {
        let weigh = |_: &Origin, state: &RobotsState<RobotsCopy>| {
            let file = state.copy().map_or(0, |copy| copy.bytes.len());
            // The rules compiled from a file take about as much again.
            u32::try_from(LEAST_WEIGHT.max(2 * file)).unwrap_or(u32::MAX)
        };
        let robots = Self {
            states: moka::sync::Cache::builder()
                .max_capacity(MAX_BYTES)
                .weigher(weigh)
                .eviction_policy(EvictionPolicy::lru())
                .build(),
            fetches: DashMap::new(),
            store,
        };
        if let Some(valkey) = robots.store.valkey.clone() {
            tokio::spawn(refill_when_emptied(robots.states.clone(), valkey));
        }
        robots
    }

    /// The last copy in memory, however old, without asking the site.
    pub fn remembered(&self, origin: &Origin) -> Option<Arc<RobotsCopy>> {
        self.states.get(origin)?.copy().cloned()
    }

    /// The same, or else the one in the store.
    pub async fn last_known(&self, origin: &Origin) -> Option<Arc<RobotsCopy>> {
        match self.remembered(origin) {
            None => self.stored(origin).await.map(|(_, copy)| copy),
            copy => copy,
        }
    }

    /// The copy in the store, and when the site vouched for it.
    pub(super) async fn stored(&self, origin: &Origin) -> Option<(Moment, Arc<RobotsCopy>)> {
        let kept = self.store.load_robots(origin).await?;
        Some((
            clock::ago(kept.age),
            RobotsCopy::new(stored::decode(&kept.value)?),
        ))
    }

    pub(super) fn remember(&self, origin: &Origin, state: &RobotsState<RobotsCopy>) {
        self.states.insert(origin.clone(), state.clone());
    }
}

/// Or a replica that is new to a site would ask again, and might be refused what we know.
async fn refill_when_emptied(
    states: moka::sync::Cache<Origin, RobotsState<RobotsCopy>>,
    valkey: Arc<Valkey>,
) {
    let (mut links, mut known_epoch) = (valkey.links(), None);
    while links.changed().await.is_ok() {
        let Link::Up(session) = valkey.link() else {
            continue;
        };
        if known_epoch.replace(session.store_epoch) == Some(session.store_epoch) {
            continue;
        }
        for (origin, state) in states.iter().collect::<Vec<_>>() {
            if let Some((copy, age)) = state.confirmed_copy(clock::now()) {
                valkey
                    .restore_robots(&origin.to_string(), &stored::encode(copy), age)
                    .await;
            }
        }
    }
}
