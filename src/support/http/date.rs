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

/// Parses a date in one of HTTP's three forms, in any letter case (RFC 9111, section 4.2).
pub fn parse_strictly(text: &str) -> Option<SystemTime> {
    let capitalised = |word: &str| {
        let (first, rest) = word.split_at_checked(1)?;
        Some(first.to_ascii_uppercase() + &rest.to_ascii_lowercase())
    };
    let words: Option<String> = text.split_inclusive([' ', '-']).map(capitalised).collect();
    httpdate::parse_http_date(&words?.replace("Gmt", "GMT")).ok()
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
