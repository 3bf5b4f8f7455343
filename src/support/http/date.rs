//! Dates in HTTP headers.

use std::time::SystemTime;

use http::{HeaderMap, header};

/// Dates are read against the site's own clock, so that it doesn't matter whose is wrong.
pub fn site_time(headers: &HeaderMap, now: SystemTime) -> SystemTime {
    headers
        .get(header::DATE)
        .and_then(|value| parse(value.to_str().ok()?))
        .unwrap_or(now)
}

pub fn parse(text: &str) -> Option<SystemTime> {
    // Sites also write `UTC`, `+0000` or the wrong weekday, and mean it no less.
    let lenient = jiff::fmt::rfc2822::DateTimeParser::new().relaxed_weekday(true);
    httpdate::parse_http_date(text).ok().or_else(|| {
        let date = lenient
            .parse_timestamp(text)
            .or_else(|_| text.parse())
            .ok()?;
        date.try_into().ok()
    })
}
