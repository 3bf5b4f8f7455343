//! Keeps a [`DomainLimit`] for each registered domain that has answered 429 lately.
//!
//! Each replica of a fleet counts a domain's 429s for itself.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tracing::warn;

use crate::rules::pace::domain_limit::{DomainLimit, HOSTS, MAX_SHARED_PAUSE};
use crate::rules::pace::history::Pause;
use crate::rules::pace_key::PaceKey;
use crate::rules::target::Host;
use crate::support::atomic_moment::AtomicMoment;
use crate::support::clock;
use crate::support::lru::LruCache;
use crate::support::time::Moment;

const MAX_DOMAINS: usize = 10_000;

pub struct DomainLimits {
    domains: LruCache<PaceKey, Arc<Mutex<DomainLimit>>>,
    /// When a domain was last paused. It spares nearly every turn the search for its domain.
    last_paused: AtomicMoment,
}

impl Default for DomainLimits {
    fn default() -> Self {
        Self {
            domains: LruCache::new(MAX_DOMAINS),
            last_paused: AtomicMoment::default(),
        }
    }
}

impl DomainLimits {
    /// Takes in a 429 that has paused `host` for `pause`.
    pub fn record(&self, now: Moment, host: &Host, pause: Duration) {
        let domain = PaceKey::domain_of(host);
        let limit = self
            .domains
            .get_or_insert_with(domain.clone(), Arc::default);
        let shared = limit.lock().record(now, host, pause);
        if let Some(length) = shared {
            self.last_paused.store(now);
            warn!(
                "{HOSTS} hosts of {domain} answered 429: its other hosts are paused {}",
                clock::until(length)
            );
        }
    }

    /// The pause that `host` now shares with the rest of its domain, if any.
    pub fn pause_of(&self, host: &Host) -> Option<Pause> {
        let last_paused = self.last_paused.load();
        let now = (last_paused != Moment::EPOCH).then(clock::now);
        let now = now.filter(|now| *now < last_paused + MAX_SHARED_PAUSE)?;
        let limit = self.domains.get(&PaceKey::domain_of(host))?;
        limit.lock().pause_of(now, host)
    }
}
