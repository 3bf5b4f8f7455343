//! Rate limiting for log lines, so that an event that happens a thousand times is logged once.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::Duration;

use moka::policy::EvictionPolicy;

/// How long a topic is suppressed after it has been logged.
const QUIET_PERIOD: Duration = Duration::from_mins(10);
const MAX_TOPICS: u64 = 10_000;

/// Remembers the hashes of the topics that were logged recently.
pub struct LogThrottle(moka::sync::Cache<u64, ()>);

impl Default for LogThrottle {
    fn default() -> Self {
        let topics = moka::sync::Cache::builder()
            .max_capacity(MAX_TOPICS)
            .eviction_policy(EvictionPolicy::lru())
            .time_to_live(QUIET_PERIOD);
        Self(topics.build())
    }
}

impl LogThrottle {
    /// Whether a line about `topic` may be logged. It is true once in each [`QUIET_PERIOD`].
    pub fn allow(&self, topic: impl Hash) -> bool {
        let mut hasher = DefaultHasher::new();
        topic.hash(&mut hasher);
        self.0.entry(hasher.finish()).or_insert(()).is_fresh()
    }
}
