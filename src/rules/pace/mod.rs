//! Pacing: when a host may be sent its next request, and whose request that is.

mod adaptive_gaps;
mod breaker;
mod denial;
pub mod feedback;
pub mod fleet;
pub mod history;
mod learned_gap;
pub mod outcome;
pub mod queue;
pub mod quota;
pub mod request;
pub mod retry;
mod retry_after;
mod round_robin;
pub mod state;
#[cfg(test)]
mod tests;
mod url_key;

use std::time::Duration;

pub use self::denial::Denial;
pub use self::history::{Gap, GapSource, PauseCause};
pub use self::outcome::{Outcome, ResponseSignals};
pub use self::request::{QueueRequest, RobotsTiming};
pub use self::state::Purpose;
pub use self::url_key::UrlKey;
use crate::support::duration::HOUR;

/// How long an idle host's strikes and successes are remembered while there is room.
pub const IDLE_RETENTION: Duration = HOUR;
