//! Time as the rules of etiquette see it: a plain number that they are handed.

use std::fmt;
use std::ops::{Add, Neg, Sub};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicI64, Ordering};
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::duration::Human;

/// The wall clock is read once, so that setting it back or forward never shortens a wait.
static ANCHOR: LazyLock<(Instant, Moment)> = LazyLock::new(|| {
    let start = Instant::from_std(std::time::Instant::now());
    (start, Moment::EPOCH + since_epoch())
});

/// Nanoseconds since the Unix epoch, on a clock that never steps. Arithmetic saturates.
#[derive(
    Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct Moment(u64);

impl Moment {
    pub const EPOCH: Self = Self(0);

    pub fn now() -> Self {
        let (start, moment) = *ANCHOR;
        moment + start.elapsed()
    }

    pub fn ago(age: Duration) -> Self {
        Self::EPOCH + (Self::now() - Self::EPOCH).saturating_sub(age)
    }

    /// The same moment on another clock. The epoch stands for "never" on all of them.
    pub fn shifted(self, offset: ClockOffset) -> Self {
        if self == Self::EPOCH {
            self
        } else {
            Self(self.0.saturating_add_signed(offset.0))
        }
    }

    /// As a date, to the microsecond. `offset` is [`Shift::to_wall`].
    pub fn date(self, offset: ClockOffset) -> jiff::Timestamp {
        let micros = (self.shifted(offset).0 / 1000).cast_signed();
        jiff::Timestamp::from_microsecond(micros).unwrap_or(jiff::Timestamp::MAX)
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

/// How far another clock is ahead of ours, in nanoseconds.
#[derive(Debug, Clone, Copy)]
pub struct ClockOffset(i64);

impl ClockOffset {
    pub fn distance(self, other: Self) -> Duration {
        Duration::from_nanos(self.0.abs_diff(other.0))
    }

    /// The wall clock drifts from ours when it is set, and while a laptop sleeps.
    pub fn to_wall() -> Self {
        static WALL: RemoteClock = RemoteClock(AtomicI64::new(0));
        WALL.observe(Moment::now(), Moment::EPOCH + since_epoch(), Moment::now())
    }
}

impl Neg for ClockOffset {
    type Output = Self;

    fn neg(self) -> Self {
        Self(self.0.saturating_neg())
    }
}

/// Our best knowledge of another clock.
#[derive(Default)]
pub struct RemoteClock(AtomicI64);

impl RemoteClock {
    pub fn offset(&self) -> ClockOffset {
        ClockOffset(self.0.load(Ordering::Relaxed))
    }

    /// Takes in that it read `signals` at some time between two moments of ours. The shift moves
    /// only if that proves it wrong, so a moment that goes there and back stays the same.
    pub fn observe(&self, before: Moment, signals: Moment, after: Moment) -> ClockOffset {
        let ahead_of = |ours: Moment| signals.0.wrapping_sub(ours.0).cast_signed();
        let old = self.0.load(Ordering::Relaxed);
        let new = old.max(ahead_of(after)).min(ahead_of(before));
        if new != old {
            self.0.store(new, Ordering::Relaxed);
        }
        ClockOffset(new)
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
