//! Parses the values of the timing lines: Crawl-delay, Request-rate and Visit-time.

use std::time::Duration;

use crate::support::duration::{self, DAY, split_while};

/// Parses a delay such as `10`, `.5`, `0,5`, `10s` or `1e30`.
pub fn crawl_delay(value: &str) -> Option<Duration> {
    let value = value.replace(',', ".");
    let (number, rest) = split_while(&value, |c| c.is_ascii_digit() || ".eE+-".contains(c));
    duration::scale(leading_unit(rest)?, number.parse().ok()?)
}

/// Parses a rate such as `1/5`, `10/1m`, `1/h` or `1/10s 0800-1700` into the interval between
/// requests. A time window after the rate is ignored.
pub fn request_interval(value: &str) -> Option<Duration> {
    let (requests, period) = value.split_once('/')?;
    let requests: f64 = requests.trim().parse().ok()?;
    let period = period.trim_start();
    let period = if period.starts_with(char::is_alphabetic) {
        leading_unit(period)?
    } else {
        crawl_delay(period)?
    };
    duration::scale(period, 1.0 / requests).filter(|_| requests.is_normal())
}

/// The unit that `text` starts with; seconds when it names none.
fn leading_unit(text: &str) -> Option<Duration> {
    match split_while(text.trim_start(), char::is_alphabetic).0 {
        "" => Some(Duration::from_secs(1)),
        name => duration::unit(name),
    }
}

/// A daily window in UTC, in seconds since midnight. It may span midnight.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Window {
    opens: u64,
    closes: u64,
}

impl Window {
    /// Parses a window such as `0400-0845` or `04:00 - 08:45 UTC`.
    pub fn parse(value: &str) -> Option<Self> {
        let (opens, closes) = value.split_once('-')?;
        Some(Self {
            opens: time_of_day(opens)?,
            closes: time_of_day(closes)?,
        })
    }

    /// How long until the window opens; zero while it is open.
    pub fn opens_in(self, since_epoch: Duration) -> Duration {
        let day = DAY.as_secs();
        let since_opening = (since_epoch.as_secs() + day - self.opens) % day;
        let length = (self.closes + day - self.opens) % day;
        if length == 0 || since_opening < length {
            return Duration::ZERO;
        }
        let into_second = Duration::from_nanos(since_epoch.subsec_nanos().into());
        Duration::from_secs(day - since_opening).saturating_sub(into_second)
    }
}

/// Parses `HHMM` or `HH:MM` into seconds since midnight.
fn time_of_day(text: &str) -> Option<u64> {
    let text = text.trim().replace(':', "");
    let digits = split_while(&text, |c| c.is_ascii_digit()).0;
    let number: u64 = digits.parse().ok()?;
    let hours = number / 100 % 24;
    let minutes = number % 100;
    let is_time = matches!(digits.len(), 3 | 4) && number <= 2400 && minutes < 60;
    is_time.then(|| hours * 3600 + minutes * 60)
}
