//! Pacing: when a host may be sent its next request, and whose request that is.

pub mod adaptive_gaps;
pub mod breaker;
pub mod feedback;
pub mod fleet;
pub mod history;
pub mod learned_gap;
pub mod outcome;
pub mod queue;
pub mod quota;
pub mod round_robin;
pub mod state;
#[cfg(test)]
mod tests;
mod url_key;

use std::time::Duration;

pub use self::history::{Gap, GapSource, PauseCause};
pub use self::outcome::{Outcome, ResponseSignals};
pub use self::queue::{Denial, DenialCause};
pub use self::state::Purpose;
pub use self::url_key::UrlKey;
use crate::support::duration::HOUR;

/// How long an idle host's strikes and successes are remembered while there is room.
pub const IDLE_RETENTION: Duration = HOUR;
