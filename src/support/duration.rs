//! Durations as people write and read them.
//!
//! humantime can't take the place of [`parse`]. It rejects spellings that settings files may use,
//! such as `.5s` and `0.001h`, and a site's huge value makes it fail where it must saturate.

use std::fmt;
use std::time::Duration;

pub const MINUTE: Duration = Duration::from_mins(1);
pub const HOUR: Duration = Duration::from_hours(1);
pub const DAY: Duration = Duration::from_hours(24);

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "{0:?} is not a duration; write a number of seconds, or like \"250ms\", \"1.5s\", \"2m\", \
     \"1h 30m\" or \"7d\""
)]
pub struct DurationError(String);

/// Reads `90`, `250ms`, `1.5s` or `1h 30m`.
pub fn parse(text: &str) -> Result<Duration, DurationError> {
    let invalid = || DurationError(text.to_owned());
    let mut rest = text.trim();
    if let Some(duration) = seconds(rest) {
        return Ok(duration);
    }
    let mut total = Duration::ZERO;
    loop {
        let (number, after) = split_while(rest, |c| c.is_ascii_digit() || c == '.');
        let (name, after) = split_while(after.trim_start(), char::is_alphabetic);
        let part = number.parse().ok().zip(unit(name));
        let part = part.and_then(|(count, unit)| scale(unit, count));
        total = total.saturating_add(part.ok_or_else(invalid)?);
        rest = after.trim_start();
        if rest.is_empty() {
            return Ok(total);
        }
    }
}

/// Reads a bare number of seconds. A huge one saturates; `inf`, `NaN` and negatives give `None`.
pub fn seconds(text: &str) -> Option<Duration> {
    let is_numeral = text.bytes().any(|byte| byte.is_ascii_digit());
    let count = text.parse().ok().filter(|_| is_numeral)?;
    scale(Duration::from_secs(1), count)
}

/// `count` times `unit`, saturating. Returns `None` if `count` is negative or NaN.
pub fn scale(unit: Duration, count: f64) -> Option<Duration> {
    let seconds = unit.as_secs_f64() * count.abs();
    (count >= 0.0).then(|| Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX))
}

/// The length of the unit that is called `name`, such as `ms` or `hours`, in any letter case.
pub fn unit(name: &str) -> Option<Duration> {
    match name.to_ascii_lowercase().as_str() {
        "ms" | "msec" | "millisecond" | "milliseconds" => Some(Duration::from_millis(1)),
        "s" | "sec" | "secs" | "second" | "seconds" => Some(Duration::from_secs(1)),
        "m" | "min" | "mins" | "minute" | "minutes" => Some(MINUTE),
        "h" | "hr" | "hour" | "hours" => Some(HOUR),
        "d" | "day" | "days" => Some(DAY),
        _ => None,
    }
}

/// `base`, doubled `times` times, saturating.
pub fn doubled(base: Duration, times: u32) -> Duration {
    base.saturating_mul(2u32.saturating_pow(times))
}

/// Splits `text` before the first character that `keep` rejects.
pub fn split_while(text: &str, keep: impl Fn(char) -> bool) -> (&str, &str) {
    text.split_at(text.find(|c| !keep(c)).unwrap_or(text.len()))
}

/// Shows a duration in a form that [`parse`] reads, rounded to what a person cares about.
pub struct Human(pub Duration);

impl fmt::Display for Human {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // The duration as a whole number of steps of `step_millis`, rounded to the nearest.
        let rounded = |step_millis: u128| {
            let step_micros = step_millis * 1000;
            (self.0.as_micros() + step_micros / 2) / step_micros
        };
        match rounded(1) {
            0 => f.write_str("0s"),
            millis @ 1..1000 => write!(f, "{millis}ms"),
            1000..59_950 => match (rounded(100) / 10, rounded(100) % 10) {
                (seconds, 0) => write!(f, "{seconds}s"),
                (seconds, tenths) => write!(f, "{seconds}.{tenths}s"),
            },
            _ => {
                let mut left = rounded(1000);
                let mut separator = "";
                for (name, length) in [("d", 86_400), ("h", 3600), ("m", 60), ("s", 1)] {
                    if left >= length {
                        write!(f, "{separator}{}{name}", left / length)?;
                        left %= length;
                        separator = " ";
                    }
                }
                Ok(())
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_is_read() {
        for (text, millis) in [
            ("250ms", 250),
            ("1.5s", 1500),
            ("2m", 120_000),
            ("1h 30m", 5_400_000),
            ("1H30M", 5_400_000),
            ("7d", 604_800_000),
            (" 2 seconds ", 2000),
            ("0.25", 250),
            (".5s", 500),
            ("0.001h", 3600),
            ("2 milliseconds", 2),
            ("0", 0),
        ] {
            assert_eq!(parse(text), Ok(Duration::from_millis(millis)), "{text}");
        }
    }

    #[test]
    fn what_is_no_duration_is_refused() {
        for text in ["", "s", "-1", "-1s", "inf", "NaN", "1x", "1h 30", "1..2s"] {
            assert!(parse(text).is_err(), "{text:?}");
        }
    }

    #[test]
    fn huge_values_saturate() {
        assert_eq!(parse("1e400"), Ok(Duration::MAX));
        assert_eq!(parse("18446744073709551615s 1000ms"), Ok(Duration::MAX));
        assert_eq!(doubled(DAY, 99), DAY * u32::MAX);
    }

    #[test]
    fn what_is_shown_reads_back() {
        for text in ["0s", "503ms", "1s", "1.5s", "1m", "2m 30s", "1d 1h"] {
            assert_eq!(Human(parse(text).unwrap()).to_string(), text);
        }
        assert_eq!(Human(Duration::from_millis(59_990)).to_string(), "1m");
    }
}
