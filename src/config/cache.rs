//! `[cache]`.

use std::time::Duration;

use super::ConfigError;
use super::table::Table;
use super::values::{ANY_DURATION, boolean, duration, one};
use crate::support::size;

#[derive(Debug, Clone, PartialEq)]
pub struct CachePolicy {
    pub enabled: bool,
    /// Of the whole cache, so a `[[site]]` can't set it.
    pub max_size: u64,
    pub keep: Duration,
    pub ignore_cookies: bool,
}

impl Default for CachePolicy {
    fn default() -> Self {
        Self {
            enabled: false,
            max_size: 5 << 30,
            keep: Duration::ZERO,
            ignore_cookies: false,
        }
    }
}

impl CachePolicy {
    pub(super) fn read(&mut self, table: &mut Table<'_>, is_top: bool) -> Result<(), ConfigError> {
        if let Some(keep) = table.get("keep", one(duration(ANY_DURATION)))? {
            self.keep = keep;
            self.enabled |= !keep.is_zero();
        }
        table.set("enabled", &mut self.enabled, one(boolean))?;
        if is_top {
            table.set("max_size", &mut self.max_size, one(size::parse))?;
        }
        table.set("ignore_cookies", &mut self.ignore_cookies, one(boolean))
    }
}
