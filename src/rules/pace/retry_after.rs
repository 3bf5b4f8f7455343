//! Reads `Retry-After` (RFC 9110, section 10.2.3): how long a site wants to be left alone.
//!
//! The wait becomes a pause of the whole host in [`super::feedback`].

use std::time::{Duration, SystemTime};

use http::header::{self, HeaderMap, HeaderValue};

use crate::support::duration;
use crate::support::http::date;

/// The wait that a response asks for, as seconds or as a date. Of several values, the longest wins.
///
/// A date is compared with the response's own `Date`, or with `now` if it has none.
pub fn parse(headers: &HeaderMap, now: SystemTime) -> Option<Duration> {
    let now = date::site_time(headers, now);
    let wait = |value: &HeaderValue| match date::parse(value.to_str().ok()?) {
        Some(date) => Some(date.duration_since(now).unwrap_or_default()),
        // Proxies join repeated headers with commas.
        None => value
            .to_str()
            .ok()?
            .split(',')
            .map(|number| duration::seconds(number.trim()))
            .try_fold(Duration::ZERO, |longest, wait| Some(longest.max(wait?))),
    };
    headers
        .get_all(header::RETRY_AFTER)
        .iter()
        .filter_map(wait)
        .max()
}

#[cfg(test)]
mod tests {
    use super::*;

    const DATE: &str = "Sun, 06 Nov 1994 08:49:37 GMT";

    fn wait(values: &[&str]) -> Option<Duration> {
        let mut headers = HeaderMap::new();
        headers.insert(header::DATE, DATE.parse().unwrap());
        for value in values {
            headers.append(header::RETRY_AFTER, value.parse().unwrap());
        }
        parse(&headers, SystemTime::UNIX_EPOCH)
    }

    #[test]
    fn retry_after_is_read_in_every_spelling() {
        for (values, millis) in [
            (&["120"][..], 120_000),
            (&["0.503"], 503),
            (&["0"], 0),
            (&["9999999999"], 9_999_999_999_000),
            (&["5, 7"], 7000),
            (&["9", "soon", "3"], 9000),
            (&["Sun, 06 Nov 1994 08:49:47 GMT"], 10_000),
            (&["Sunday, 06-Nov-94 08:49:47 GMT"], 10_000),
            (&["Sun Nov  6 08:49:47 1994"], 10_000),
            (&["Mon, 6 Nov 1994 09:49:47 +0100"], 10_000),
            (&["1994-11-06T08:49:47Z"], 10_000),
            (&["Sat, 05 Nov 1994 08:49:37 GMT"], 0),
        ] {
            assert_eq!(
                wait(values),
                Some(Duration::from_millis(millis)),
                "{values:?}"
            );
        }
        assert_eq!(wait(&[&"9".repeat(400)]), Some(Duration::MAX));
    }

    #[test]
    fn an_unreadable_retry_after_counts_as_absent() {
        for value in ["", "soon", "-5", "inf", "NaN", "Sun, 31 Feb 1994"] {
            assert_eq!(wait(&[value]), None, "{value:?}");
        }
    }

    #[test]
    fn a_date_is_read_against_our_clock_only_when_the_site_gives_none() {
        let headers = HeaderMap::from_iter([(header::RETRY_AFTER, DATE.parse().unwrap())]);
        let now = httpdate::parse_http_date(DATE).unwrap() - Duration::from_secs(3);
        assert_eq!(parse(&headers, now), Some(Duration::from_secs(3)));
    }
}
