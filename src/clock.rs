//! Time as the rules of etiquette see it: a plain number that they are handed.

use std::fmt;
use std::ops::{Add, Sub};
use std::sync::LazyLock;
use std::time::{Duration, SystemTime};

use tokio::time::Instant;

use crate::duration::Human;

/// The wall clock is read once, so that setting it back or forward never shortens a wait.
static ANCHOR: LazyLock<(Instant, Moment)> = LazyLock::new(|| {
    let start = Instant::from_std(std::time::Instant::now());
    (start, Moment::EPOCH + since_epoch())
});

/// Nanoseconds since the Unix epoch, on a clock that never steps. Arithmetic saturates.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Moment(u64);

impl Moment {
    pub const EPOCH: Self = Self(0);

    pub fn now() -> Self {
        let (start, moment) = *ANCHOR;
        moment + start.elapsed()
    }

    /// Sleeps until this moment.
    pub async fn reached(self) {
        while let wait = self - Self::now()
            && !wait.is_zero()
        {
            tokio::time::sleep(wait).await;
        }
    }
}

impl Add<Duration> for Moment {
    type Output = Self;

    fn add(self, later: Duration) -> Self {
        let nanos = u64::try_from(later.as_nanos()).unwrap_or(u64::MAX);
        Self(self.0.saturating_add(nanos))
    }
}

impl Sub for Moment {
    type Output = Duration;

    fn sub(self, earlier: Self) -> Duration {
        Duration::from_nanos(self.0.saturating_sub(earlier.0))
    }
}

/// The wall clock, for what is agreed with the world outside: dates and visiting hours.
pub fn since_epoch() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}

/// A wait that starts now, shown as `for 1m, until 2026-01-02T03:04:05Z`.
pub struct Until(pub Duration);

impl Until {
    /// `03:04:05 UTC (in 1m)`, to the second.
    pub fn time_of_day(&self) -> String {
        let left = Duration::from_secs(self.0.as_secs().saturating_add(1));
        format!("{} UTC (in {})", self.end().strftime("%T"), Human(left))
    }

    fn end(&self) -> jiff::Timestamp {
        jiff::Timestamp::now()
            .checked_add(self.0)
            .unwrap_or(jiff::Timestamp::MAX)
    }
}

impl fmt::Display for Until {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "for {}, until {:.0}", Human(self.0), self.end())
    }
}
