//! Reads a site's rate-limit headers, and works out the gap that keeps within its quota.
//!
//! An [`Allowance`] is what one response advertises. [`Quota`] is our running estimate, which also
//! counts the requests that have been sent since.

use std::time::{Duration, SystemTime};

use http::header::{self, HeaderMap};
use serde::{Deserialize, Serialize};

use crate::support::duration;
use crate::support::http::date;
use crate::support::time::Moment;

/// A reset of at least this much is a Unix time in seconds, not a wait.
const MIN_EPOCH_SECONDS: Duration = Duration::from_secs(1_000_000_000);
/// A reset of at least this much is a Unix time in milliseconds.
const MIN_EPOCH_MILLIS: Duration = Duration::from_secs(1_000_000_000_000);
/// Most sites round their reset to a whole second, so it may be wrong by this much.
const ROUNDING: Duration = Duration::from_secs(1);

/// The quota that one response advertises.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Allowance {
    /// How many more requests the site allows before the reset.
    pub remaining: u32,
    /// How long it is until the quota is renewed.
    pub reset: Duration,
}

impl Allowance {
    /// The strictest quota in the headers, in any dialect that docs/listening.md lists. `now` is
    /// used in place of the response's `Date` if it has none.
    pub fn of(headers: &HeaderMap, now: SystemTime) -> Option<Self> {
        let is_rate_limit_header =
            |name: &str| name.starts_with("ratelimit") || name.starts_with("x-rate");
        if !headers
            .keys()
            .any(|name| is_rate_limit_header(name.as_str()))
        {
            return None;
        }
        let text = |name: &str| headers.get(name)?.to_str().ok();
        // A response from a cache describes the quota of whoever first fetched it.
        if text(header::AGE.as_str())
            .and_then(duration::seconds)
            .is_some_and(|age| !age.is_zero())
        {
            return None;
        }
        let now = date::site_time(headers, now);
        let read = |remaining: &str, reset: &str| {
            Some(Self {
                remaining: parse_remaining(remaining)?,
                reset: parse_reset(reset, now)?,
            })
        };

        let mut found = Vec::new();
        for family in ["ratelimit", "x-ratelimit", "x-rate-limit"] {
            let part = |name| text(&format!("{family}-{name}"));
            if let (Some(remaining), Some(reset)) =
                (part("remaining"), part("reset-after").or(part("reset")))
            {
                // Some sites list one value for each of their policies, with commas. A date has a
                // comma too, so the values are read both whole and split.
                found.extend(read(remaining, reset));
                found.extend(
                    remaining
                        .split(',')
                        .zip(reset.split(','))
                        .filter_map(|(remaining, reset)| read(remaining, reset)),
                );
            }
        }
        for value in headers
            .get_all("ratelimit")
            .iter()
            .filter_map(|value| value.to_str().ok())
        {
            let pair =
                |text, remaining, reset| read(parameter(text, remaining)?, parameter(text, reset)?);
            found.extend(pair(value, "remaining", "reset"));
            found.extend(value.split(',').filter_map(|policy| pair(policy, "r", "t")));
        }
        // A used-up quota is the strictest, and after that the one that needs the longest gap.
        found.into_iter().max_by_key(|allowance| {
            (
                allowance.remaining == 0,
                spread(allowance.reset, allowance.remaining),
            )
        })
    }

    /// How long to pause the host, if the quota is used up.
    pub fn pause(self) -> Option<Duration> {
        // A reset of zero means a fraction of a second that was rounded down.
        (self.remaining == 0).then_some(if self.reset.is_zero() {
            ROUNDING
        } else {
            self.reset
        })
    }
}

/// The value of `name=value` in a list that is separated by commas or semicolons.
fn parameter<'a>(text: &'a str, name: &str) -> Option<&'a str> {
    let mut pairs = text
        .split([',', ';'])
        .filter_map(|pair| pair.split_once('='));
    pairs
        .find(|(key, _)| key.trim().eq_ignore_ascii_case(name))
        .map(|(_, value)| value)
}

/// Reads a count of requests. Sites also write `598.0`, and `-1` for no limit, which gives None.
fn parse_remaining(text: &str) -> Option<u32> {
    let whole = duration::seconds(text.trim())?.as_secs();
    Some(whole.try_into().unwrap_or(u32::MAX))
}

/// Reads a reset, which may be a wait, a Unix time or a date, as a wait from `now`.
fn parse_reset(text: &str, now: SystemTime) -> Option<Duration> {
    let since_epoch = |time: SystemTime| time.duration_since(SystemTime::UNIX_EPOCH).ok();
    let date = match duration::parse(text) {
        Ok(millis) if millis >= MIN_EPOCH_MILLIS => millis / 1000,
        Ok(seconds) if seconds >= MIN_EPOCH_SECONDS => seconds,
        Ok(wait) => return Some(wait),
        Err(_) => since_epoch(date::parse(text.trim())?)?,
    };
    Some(date.saturating_sub(since_epoch(now)?))
}

/// The gap that spreads `requests` evenly over `time`, with the last one before its end.
fn spread(time: Duration, requests: u32) -> Duration {
    time / requests.saturating_add(1)
}

/// Which way a site rounds its reset. Most round up.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
enum Rounding {
    #[default]
    #[serde(rename = "unknown")]
    Unknown,
    #[serde(rename = "up")]
    Up,
    #[serde(rename = "down")]
    Down,
}

/// What one attempt tells us about the quota.
#[derive(Debug, Clone, Copy)]
pub struct QuotaObservation {
    pub allowance: Option<Allowance>,
    pub is_429: bool,
    /// When the request was sent.
    pub sent: Moment,
    /// How many other requests are in flight. The site may not have counted them yet.
    pub in_flight: usize,
}

/// Our estimate of the host's current quota. Part of the stored format.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Quota {
    /// When this last changed. In a merge the later estimate wins.
    #[serde(rename = "revised")]
    pub revised: Moment,
    /// How many more requests may be sent before `until`.
    #[serde(rename = "left")]
    left: u32,
    /// When the quota resets. [`Moment::EPOCH`] if no quota is known.
    #[serde(rename = "until")]
    until: Moment,
    #[serde(rename = "rounding")]
    rounding: Rounding,
}

impl Quota {
    /// How long after a request that started at `last` the next may start.
    pub fn interval(&self, last: Moment) -> Duration {
        let time = self.until - last;
        match (self.rounding, self.left) {
            (_, 0) => time,
            // The last request is timed for the reset itself. Its response shows which way the site
            // rounds, without risking a 429.
            (Rounding::Unknown, left) => time / left,
            // The true reset may be up to a second earlier, and any quota that is unused by then is
            // lost, so aim to use it up a second early.
            (_, left) => spread(time.saturating_sub(ROUNDING), left),
        }
    }

    /// Whether a quota is known, and `last` is at or after its reset.
    pub fn has_lapsed(&self, last: Moment) -> bool {
        self.until != Moment::EPOCH && last >= self.until
    }

    pub fn resets_at(&self) -> Moment {
        self.until
    }

    /// Counts a request that has just been sent against the quota.
    pub fn spend(&mut self, now: Moment) {
        if now < self.until {
            self.left = self.left.saturating_sub(1);
            self.revised = now.max(self.revised);
        }
    }

    /// Updates the estimate from the result of one attempt.
    pub fn observe(&mut self, now: Moment, observation: QuotaObservation) {
        let QuotaObservation {
            allowance,
            is_429,
            sent,
            in_flight,
        } = observation;
        // A request sent within a second after the advertised reset tests the rounding. If the site
        // still counted it against the old quota, the site rounds down.
        let was_sent_at_reset = self.has_lapsed(sent) && sent < self.until + ROUNDING;
        if was_sent_at_reset {
            if is_429 || allowance.is_some_and(|allowance| allowance.remaining < self.left) {
                self.rounding = Rounding::Down;
            } else if self.rounding == Rounding::Unknown {
                self.rounding = Rounding::Up;
            }
        }
        let Some(Allowance { remaining, reset }) = allowance else {
            if self.has_lapsed(now) {
                self.forget(now);
            }
            return;
        };
        if reset.is_zero() && remaining == 0 {
            self.rounding = Rounding::Down;
        }
        let margin = if self.rounding == Rounding::Down {
            ROUNDING
        } else {
            Duration::ZERO
        };
        let mut until = now + reset + margin;
        let is_same_window = now < self.until
            && until <= self.until + ROUNDING
            && remaining as usize <= in_flight.saturating_add(self.left as usize);
        if is_same_window && !is_429 {
            // With the margin, no reported reset is too early, so the earliest is the most exact.
            until = until.min(self.until);
        }
        self.left = remaining.saturating_sub(in_flight.try_into().unwrap_or(u32::MAX));
        self.until = until;
        self.revised = now;
    }

    /// Drops the estimate, but keeps what is known about the site's rounding.
    pub fn forget(&mut self, now: Moment) {
        self.left = 0;
        self.until = Moment::EPOCH;
        self.revised = now;
    }

    /// Every time that this holds, for converting to another clock.
    pub fn moments(&mut self) -> [&mut Moment; 2] {
        [&mut self.revised, &mut self.until]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Reads `lines` at Unix time 1,800,000,000 by the site's clock, and an hour earlier by ours.
    fn read(lines: &str) -> Option<(u32, f64)> {
        let lines = format!("Date: Fri, 15 Jan 2027 08:00:00 GMT\n{lines}");
        let ours = SystemTime::UNIX_EPOCH + Duration::from_hours(499_999);
        let allowance = Allowance::of(&crate::support::testing::headers(&lines), ours)?;
        Some((allowance.remaining, allowance.reset.as_secs_f64()))
    }

    #[test]
    fn every_dialect_is_read() {
        for lines in [
            "RateLimit-Remaining: 5\nRateLimit-Reset: 30",
            "RateLimit: limit=10, remaining=5, reset=30",
            "RateLimit: \"p\";r=5;t=30;pk=:YQ==:",
            "RateLimit: \"burst\";r=50;t=1, \"day, or so\"; r=5; t=30",
            "RateLimit: \"a\";r=5;t=30\nRateLimit: \"b\";r=9;t=30",
            "X-RateLimit-Remaining: 5.0\nX-RateLimit-Reset: 1800000030",
            "X-Rate-Limit-Remaining: 5\nX-Rate-Limit-Reset: 1800000030000",
            "X-RateLimit-Remaining: 5\nX-RateLimit-Reset: 1\nX-RateLimit-Reset-After: 30.0",
            "X-RateLimit-Remaining: 20, 5\nX-RateLimit-Reset: 1, 30",
            "X-Rate-Limit-Remaining: 5\nX-Rate-Limit-Reset: 2027-01-15T08:00:30Z",
            "X-RateLimit-Remaining: 5\nX-RateLimit-Reset: Fri, 15 Jan 2027 08:00:30 GMT\nAge: 0",
        ] {
            assert_eq!(read(lines), Some((5, 30.0)), "{lines}");
        }
        assert_eq!(
            read("RateLimit: \"a\";r=0;t=2, \"b\";r=1;t=60"),
            Some((0, 2.0))
        );
        assert_eq!(
            read("X-RateLimit-Remaining: 1\nX-RateLimit-Reset: 1700000000"),
            Some((1, 0.0))
        );
    }

    #[test]
    fn what_is_partial_unreadable_or_from_a_cache_is_ignored() {
        for lines in [
            "RateLimit-Remaining: 5",
            "RateLimit-Policy: \"p\";q=10;w=60",
            "RateLimit: \"p\";r=-1;t=30",
            "RateLimit: remaining=5, reset=NaN",
            "RateLimit: \"p\";r=0;t=30\nAge: 1",
        ] {
            assert_eq!(read(lines), None, "{lines}");
        }
    }
}
