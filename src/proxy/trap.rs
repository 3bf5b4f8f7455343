//! Remembers the deep paths that each client has fetched, for [`crate::rules::trap`].

use std::sync::Arc;

use super::context::RequestContext;
use crate::rules::refusal::Refusal;
use crate::rules::trap::{DeepPath, PathKey};
use crate::support::lru::LruCache;

/// A trap whose last path has been forgotten is noticed one step later.
const MAX_PATHS: usize = 100_000;

/// Each is kept with the name of its client.
pub struct DeepPaths(LruCache<(Arc<str>, PathKey), ()>);

impl Default for DeepPaths {
    fn default() -> Self {
        Self(LruCache::new(MAX_PATHS))
    }
}

impl RequestContext {
    /// Refuses a request that has followed a trap. It counts as fetched, so that the paths which
    /// grow from it are refused too.
    pub fn check_trap(&self) -> Result<(), Refusal> {
        let Some(path) = DeepPath::of(&self.target, &self.site.policy) else {
            return Ok(());
        };
        let fetched = &self.proxy.deep_paths.0;
        let was_fetched = |key| fetched.get(&(self.client.name.clone(), key)).is_some();
        let checked = path.check(&self.site.policy, was_fetched);
        checked.inspect_err(|_| self.note_path_fetched())
    }

    pub fn note_path_fetched(&self) {
        if let Some(path) = DeepPath::of(&self.target, &self.site.policy) {
            let key = (self.client.name.clone(), path.key());
            self.proxy.deep_paths.0.insert(key, ());
        }
    }
}
