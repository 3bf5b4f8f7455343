//! The cookies that a request carries and a response sets (RFC 6265, sections 4.1 and 4.2).

use http::header::{self, HeaderMap, HeaderValue};

/// How many cookies of one message are looked at. Browsers keep fewer than this for a domain.
const MAX_COOKIES: usize = 200;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Cookie<'a> {
    pub name: &'a [u8],
    /// Without any quotes around it, since some clients add or drop those.
    pub value: &'a [u8],
}

impl<'a> Cookie<'a> {
    fn parse(pair: &'a [u8]) -> Option<Self> {
        let (name, value) = pair.split_at(memchr::memchr(b'=', pair)?);
        let value = match value[1..].trim_ascii() {
            [b'"', inner @ .., b'"'] => inner,
            bare => bare,
        };
        Some(Self {
            name: name.trim_ascii(),
            value,
        })
    }

    fn of_set_cookie(line: &'a HeaderValue) -> Option<Self> {
        Self::parse(pairs(line).next()?)
    }

    /// Whether one of `cookies` has the same name, whatever its value.
    fn is_named_in(self, cookies: &[Cookie<'_>]) -> bool {
        cookies.iter().any(|cookie| cookie.name == self.name)
    }
}

fn pairs(line: &HeaderValue) -> impl Iterator<Item = &[u8]> {
    line.as_bytes().split(|byte| *byte == b';')
}

/// The cookies that a request carries.
pub fn carried_by(request: &HeaderMap) -> Vec<Cookie<'_>> {
    let lines = request.get_all(header::COOKIE).into_iter();
    let cookies = lines.flat_map(pairs).filter_map(Cookie::parse);
    cookies.take(MAX_COOKIES).collect()
}

/// The cookies that a response sets. An empty value deletes a cookie, and is left out.
pub fn set_by(response: &HeaderMap) -> impl Iterator<Item = Cookie<'_>> {
    let lines = response.get_all(header::SET_COOKIE).into_iter();
    let cookies = lines.filter_map(Cookie::of_set_cookie).take(MAX_COOKIES);
    cookies.filter(|cookie| !cookie.value.is_empty())
}

/// Whether `response` may start a session for the sender of `request`: it sets a cookie of which
/// the sender has no value yet.
pub fn starts_session(response: &HeaderMap, request: &HeaderMap) -> bool {
    let carried = carried_by(request);
    set_by(response).any(|cookie| !cookie.is_named_in(&carried))
}

/// Removes the `Set-Cookie` lines that would overwrite a cookie of `request`. It is for a response
/// that was fetched in another session, which must not displace the client's own.
pub fn remove_overwriting(response: &mut HeaderMap, request: &HeaderMap) {
    let carried = carried_by(request);
    let overwrites = |line: &HeaderValue| {
        Cookie::of_set_cookie(line).is_some_and(|cookie| cookie.is_named_in(&carried))
    };
    let lines = response.get_all(header::SET_COOKIE).into_iter();
    let kept: Vec<HeaderValue> = lines.filter(|line| !overwrites(line)).cloned().collect();
    response.remove(header::SET_COOKIE);
    for line in kept {
        response.append(header::SET_COOKIE, line);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::support::testing::headers;

    #[test]
    fn a_cookie_is_recognised_however_the_client_spells_it() {
        let response = headers("Set-Cookie: id=\"a=b\"; Path=/\nSet-Cookie: gone=; Max-Age=0");
        let set: Vec<_> = set_by(&response).collect();
        for request in ["Cookie: id=a=b", "Cookie: flag;  id = \"a=b\" "] {
            assert_eq!(carried_by(&headers(request)), set, "{request}");
        }
    }

    #[test]
    fn only_the_cookies_that_the_client_has_are_withheld() {
        let mut response = headers("Set-Cookie: id=old\nSet-Cookie: lang=en\nSet-Cookie: b=2");
        remove_overwriting(&mut response, &headers("Cookie: id=new"));
        assert_eq!(response, headers("Set-Cookie: lang=en\nSet-Cookie: b=2"));
    }
}
