//! Dates in HTTP headers.

use std::time::SystemTime;

use http::{HeaderMap, header};

/// The time on the site's own clock: its `Date` header, or else `now`. The site's other dates are
/// compared with this, so that it doesn't matter whether its clock or ours is wrong.
pub fn site_time(headers: &HeaderMap, now: SystemTime) -> SystemTime {
    headers
        .get(header::DATE)
        .and_then(|value| parse(value.to_str().ok()?))
        .unwrap_or(now)
}

/// Parses an HTTP date, or failing that an RFC 2822 or RFC 3339 one.
pub fn parse(text: &str) -> Option<SystemTime> {
    // Sites also write `UTC`, `+0000` or the wrong weekday. Such a date is still to be obeyed.
    let lenient = jiff::fmt::rfc2822::DateTimeParser::new().relaxed_weekday(true);
    httpdate::parse_http_date(text).ok().or_else(|| {
        let date = lenient
            .parse_timestamp(text)
            .or_else(|_| text.parse())
            .ok()?;
        date.try_into().ok()
    })
}
