//! Which headers cross the proxy. Those that do keep their order and their bytes.

use std::time::Duration;

use http::header::{self, HeaderMap, HeaderName, HeaderValue};
use http::{Response, StatusCode, Version};
use hyper::body::Body as _;

use crate::identity::signing;
use crate::rules::refusal::{Reason, Refusal};
use crate::support::duration;
use crate::support::http::body::{self, Body};
use crate::support::http::header_list::has_token;

const MAX_WAIT: HeaderName = HeaderName::from_static("courtesy-max-wait");
const WAITED: HeaderName = HeaderName::from_static("courtesy-waited");
const ATTEMPTS: HeaderName = HeaderName::from_static("courtesy-attempts");

/// How long a request may be held: its `Courtesy-Max-Wait`, but at most `limit`.
pub fn max_wait(headers: &HeaderMap, limit: Duration) -> Result<Duration, Refusal> {
    let Some(value) = headers.get(MAX_WAIT) else {
        return Ok(limit);
    };
    let asked = value.to_str().ok().and_then(duration::seconds);
    asked.map(|asked| asked.min(limit)).ok_or_else(|| {
        Reason::BadRequest.because("Courtesy-Max-Wait takes a number of seconds, like 0 or 2.5.")
    })
}

/// Removes what is meant for us, and what would tell the site another story about who is asking.
pub fn clean_request(headers: &mut HeaderMap) {
    cross(headers, |name| {
        name.starts_with("sec-ch-ua") || matches!(name, "from" | "forwarded" | "x-forwarded-for")
    });
}

/// For a passthrough host, which is the client's own.
pub fn clean_own_request(headers: &mut HeaderMap) {
    cross(headers, |_| false);
}

fn cross(headers: &mut HeaderMap, is_private: impl Fn(&str) -> bool) {
    let takes_trailers = has_token(headers, &header::TE, "trailers");
    // No other upgrade is passed on: after `h2c`, requests would reach the site unjudged.
    let wants_websocket = has_token(headers, &header::CONNECTION, "upgrade")
        && has_token(headers, &header::UPGRADE, "websocket");
    clean(headers, |name| {
        name.starts_with("proxy-") || is_private(name)
    });
    if takes_trailers {
        headers.insert(header::TE, HeaderValue::from_static("trailers"));
    }
    if wants_websocket {
        name_websocket(headers);
    }
}

fn name_websocket(headers: &mut HeaderMap) {
    headers.insert(header::CONNECTION, HeaderValue::from_static("Upgrade"));
    headers.insert(header::UPGRADE, HeaderValue::from_static("websocket"));
}

/// Trailers must not smuggle in what the head may not say.
pub fn clean_request_trailers(trailers: &mut HeaderMap) {
    clean_request(trailers);
    trailers.remove(header::USER_AGENT);
    for name in signing::HEADERS {
        trailers.remove(name);
    }
}

/// Makes a site's response fit for a client that speaks HTTP/1.1.
pub fn clean_response(mut response: Response<Body>) -> Response<Body> {
    let is_private = |name: &str| name.starts_with("proxy-") && name != "proxy-status";
    clean(response.headers_mut(), is_private);
    if response.status() == StatusCode::SWITCHING_PROTOCOLS {
        name_websocket(response.headers_mut());
    }
    let was_http2 = std::mem::replace(response.version_mut(), Version::HTTP_11) == Version::HTTP_2;
    if !response.headers().contains_key(header::TRAILER) || response.body().is_end_stream() {
        return response;
    }
    // HTTP/1.1 has trailers only in a body of unstated length, which an edited body is.
    if was_http2 {
        response.headers_mut().remove(header::CONTENT_LENGTH);
    }
    response.map(|body| body::edit_trailers(body, move |trailers| clean(trailers, is_private)))
}

pub fn add_wait_headers(headers: &mut HeaderMap, waited: Duration, attempts: u32) {
    let (seconds, millis) = (waited.as_secs(), waited.subsec_millis());
    if waited.is_zero() {
        headers.insert(WAITED, HeaderValue::from_static("0.000"));
    } else if let Ok(value) = format!("{seconds}.{millis:03}").try_into() {
        headers.insert(WAITED, value);
    }
    headers.insert(
        ATTEMPTS,
        if attempts == 1 {
            HeaderValue::from_static("1")
        } else {
            attempts.into()
        },
    );
}

pub fn take_wait_headers(headers: &mut HeaderMap) -> HeaderMap {
    let take = |name: HeaderName| headers.remove(&name).map(|value| (name, value));
    [WAITED, ATTEMPTS].into_iter().filter_map(take).collect()
}

/// Drops hop-by-hop headers (RFC 9110, section 7.6.1), ours, and those that `is_private`.
fn clean(headers: &mut HeaderMap, is_private: impl Fn(&str) -> bool) {
    // Mostly Connection names no header but Keep-Alive, which spares a search for each.
    let connection = headers.get_all(header::CONNECTION);
    let names_headers = connection
        .iter()
        .any(|value| !value.as_bytes().eq_ignore_ascii_case(b"keep-alive"));
    let is_unwanted = |name: &HeaderName| match name.as_str() {
        "connection" | "keep-alive" | "te" | "transfer-encoding" | "upgrade" => true,
        // Beside Transfer-Encoding a length is a lie (RFC 9112, section 6.3).
        "content-length" => headers.contains_key(header::TRANSFER_ENCODING),
        name => {
            name.starts_with("courtesy-")
                || is_private(name)
                || (names_headers && has_token(headers, &header::CONNECTION, name))
        }
    };
    let Some((position, first)) = headers
        .keys()
        .enumerate()
        .find(|(_, name)| is_unwanted(name))
    else {
        return;
    };
    // Removing from a `HeaderMap` moves its last header into the gap, which reorders any between.
    let mut later = headers.keys().skip(position + 1);
    if later.len() <= 1 && !later.any(is_unwanted) {
        headers.remove(first.clone());
        return;
    }
    let mut kept = HeaderMap::with_capacity(headers.len() + 2);
    for (name, value) in headers.iter().filter(|(name, _)| !is_unwanted(name)) {
        kept.append(name, value.clone());
    }
    *headers = kept;
}
