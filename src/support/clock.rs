//! Reads the clocks: the monotonic one for waits, and the wall clock for dates.
#![allow(
    clippy::missing_const_for_thread_local,
    reason = "for Windows with MinGW, clippy overlooks the `const`"
)]

use std::cell::Cell;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicI64, Ordering};
use std::time::{Duration, SystemTime};

use tokio::time::Instant;

use super::time::{ClockOffset, Moment, Until};

/// Where the monotonic clock starts. The wall clock is read only this once for it, so that setting
/// the system's time never shortens a wait.
static ANCHOR: LazyLock<(Instant, Moment)> = LazyLock::new(|| {
    let start = Instant::from_std(std::time::Instant::now());
    (start, Moment::EPOCH + exact_since_epoch())
});

/// Cached readings of the two clocks are taken at different times, so their offset may be this far off.
const CACHED_READING_TOLERANCE: Duration = Duration::from_millis(1);

/// A longer wait is slept in parts, since it might overflow an [`Instant`].
const LONGEST_SLEEP: Duration = Duration::from_hours(365 * 24);

/// The cached reading of one clock. It is disabled outside [`with_one_reading`].
#[derive(Clone, Copy)]
enum Cache<T> {
    Disabled,
    Empty,
    Filled(T),
}

thread_local! {
    static MONOTONIC: Cell<Cache<(Instant, Moment)>> = const { Cell::new(Cache::Disabled) };
    static WALL: Cell<Cache<Duration>> = const { Cell::new(Cache::Disabled) };
}

/// Runs `work`, within which each clock is read only once. It is for one poll of a client's
/// connection, where the steps of a request ask for the time a dozen times in a few microseconds.
pub fn with_one_reading<T>(work: impl FnOnce() -> T) -> T {
    /// Disables the caches even after a panic, or this thread would never read a clock again.
    struct Scope;
    impl Drop for Scope {
        fn drop(&mut self) {
            MONOTONIC.set(Cache::Disabled);
            WALL.set(Cache::Disabled);
        }
    }
    MONOTONIC.set(Cache::Empty);
    WALL.set(Cache::Empty);
    let _scope = Scope;
    work()
}

/// Calls `read`, and stores its result in `reading` unless that cache is disabled.
fn read_and_cache<T: Copy>(reading: &Cell<Cache<T>>, read: impl FnOnce() -> T) -> T {
    let value = read();
    if !matches!(reading.get(), Cache::Disabled) {
        reading.set(Cache::Filled(value));
    }
    value
}

/// The time on the monotonic clock. See [`with_one_reading`].
pub fn now() -> Moment {
    match MONOTONIC.get() {
        Cache::Filled((_, moment)) => moment,
        _ => exact_now(),
    }
}

/// The same, always read anew. A host's pace goes by this, since a gap or a pause that is counted
/// from an old reading would end early.
pub fn exact_now() -> Moment {
    #[cfg(test)]
    if let Some(simulated) = crate::runtime::simulated::SURROUNDINGS.get() {
        return Moment::EPOCH + simulated.monotonic_clock();
    }
    read_monotonic().1
}

/// [`now`] as tokio's timers take it.
pub fn instant() -> Instant {
    match MONOTONIC.get() {
        Cache::Filled((instant, _)) => instant,
        _ => read_monotonic().0,
    }
}

fn read_monotonic() -> (Instant, Moment) {
    let (start, moment) = *ANCHOR;
    let read = || {
        let instant = Instant::now();
        (instant, moment + (instant - start))
    };
    MONOTONIC.with(|reading| read_and_cache(reading, read))
}

/// The moment that lies `age` in the past.
pub fn ago(age: Duration) -> Moment {
    now().before(age)
}

pub async fn sleep_until(moment: Moment) {
    while let wait = moment - now()
        && !wait.is_zero()
    {
        tokio::time::sleep_until(instant() + wait.min(LONGEST_SLEEP)).await;
    }
}

/// The time on the wall clock, for what others read too: dates, stored times and Visit-time.
pub fn since_epoch() -> Duration {
    match WALL.get() {
        Cache::Filled(time) => time,
        _ => exact_since_epoch(),
    }
}

fn exact_since_epoch() -> Duration {
    #[cfg(test)]
    if let Some(simulated) = crate::runtime::simulated::SURROUNDINGS.get() {
        return simulated.wall_clock();
    }
    WALL.with(|it| read_and_cache(it, || SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()))
}

/// The same as a [`SystemTime`].
pub fn system_time() -> SystemTime {
    SystemTime::UNIX_EPOCH + since_epoch()
}

/// How far the wall clock is ahead of the monotonic one. They drift apart when the system's time
/// is set, and while a laptop sleeps.
pub fn wall_offset() -> ClockOffset {
    static OFFSET: OffsetEstimate = OffsetEstimate(AtomicI64::new(0));
    if !matches!(WALL.get(), Cache::Disabled) {
        let seen = ClockOffset::between(now(), Moment::EPOCH + since_epoch());
        if seen.distance(OFFSET.offset()) < CACHED_READING_TOLERANCE {
            return OFFSET.offset();
        }
    }
    OFFSET.observe(
        exact_now(),
        Moment::EPOCH + exact_since_epoch(),
        exact_now(),
    )
}

/// How far the machine's clock is ahead of this process's. Both are monotonic, but the machine's
/// shows the same time to every process, until the machine restarts.
pub fn machine_offset() -> ClockOffset {
    /// What it shows at the machine's start. It leaves room for moments that lie before that.
    const AT_BOOT: Duration = Duration::from_hours(50 * 365 * 24);
    static MACHINE: OffsetEstimate = OffsetEstimate(AtomicI64::new(0));
    MACHINE.observe(exact_now(), Moment::EPOCH + AT_BOOT + uptime(), exact_now())
}

fn uptime() -> Duration {
    #[cfg(test)]
    if let Some(simulated) = crate::runtime::simulated::SURROUNDINGS.get() {
        return simulated.monotonic_clock();
    }
    super::system::uptime()
}

/// A wait that starts now, for a message.
pub fn until(wait: Duration) -> Until {
    Until::new(since_epoch(), wait)
}

/// A running estimate of the offset of another clock, such as the shared store's.
#[derive(Default)]
pub struct OffsetEstimate(AtomicI64);

impl OffsetEstimate {
    pub fn offset(&self) -> ClockOffset {
        ClockOffset(self.0.load(Ordering::Relaxed))
    }

    /// Takes in that the other clock showed `reading` at some time between `before` and `after`.
    ///
    /// The estimate moves only if the reading proves it wrong. It is stable otherwise, so a moment
    /// that is converted to the other clock and back comes out unchanged.
    pub fn observe(&self, before: Moment, reading: Moment, after: Moment) -> ClockOffset {
        let least = ClockOffset::between(after, reading).0;
        let most = ClockOffset::between(before, reading).0;
        let old = self.0.load(Ordering::Relaxed);
        let new = old.max(least).min(most);
        if new != old {
            self.0.store(new, Ordering::Relaxed);
        }
        ClockOffset(new)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reading_is_kept_until_an_exact_one_or_the_end_of_the_work() {
        let pass_time = || std::thread::sleep(Duration::from_millis(2));
        let (last, wall) = with_one_reading(|| {
            let (first, wall) = (now(), since_epoch());
            pass_time();
            assert_eq!((now(), since_epoch()), (first, wall));
            let exact = exact_now();
            assert!(exact > first && now() == exact);
            (exact, wall)
        });
        pass_time();
        assert!(now() > last && since_epoch() > wall);
    }
}
