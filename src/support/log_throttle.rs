//! Rate limiting for log lines, so that an event that happens a thousand times is logged once.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::Duration;

use super::lru::{Expiry, LruCache};

/// How long a topic is suppressed after it has been logged.
const QUIET_PERIOD: Duration = Duration::from_mins(10);
const MAX_TOPICS: usize = 10_000;

/// Remembers the hashes of the topics that were logged recently.
pub struct LogThrottle(LruCache<u64, ()>);

impl Default for LogThrottle {
    fn default() -> Self {
        Self(LruCache::new(MAX_TOPICS).expiring(Expiry::AfterWrite(QUIET_PERIOD)))
    }
}

impl LogThrottle {
    /// Whether a line about `topic` may be logged. It is true once in each [`QUIET_PERIOD`].
    pub fn allow(&self, topic: impl Hash) -> bool {
        let mut hasher = DefaultHasher::new();
        topic.hash(&mut hasher);
        let mut is_new = false;
        self.0.get_or_insert_with(hasher.finish(), || is_new = true);
        is_new
    }
}
