//! Which headers cross the proxy. Those that do keep their order and their bytes.

use std::time::Duration;

use http::header::{self, HeaderMap, HeaderName, HeaderValue};

use crate::duration;
use crate::refusal::{Reason, Refusal};

const MAX_WAIT: HeaderName = HeaderName::from_static("courtesy-max-wait");
const WAITED: HeaderName = HeaderName::from_static("courtesy-waited");
const ATTEMPTS: HeaderName = HeaderName::from_static("courtesy-attempts");

/// The client's `Courtesy-Max-Wait`.
pub fn max_wait(headers: &HeaderMap) -> Result<Option<Duration>, Refusal> {
    let read = |value: &HeaderValue| {
        value
            .to_str()
            .ok()
            .and_then(duration::seconds)
            .ok_or_else(|| {
                Reason::BadRequest
                    .because("Courtesy-Max-Wait takes a number of seconds, like 0 or 2.5.")
            })
    };
    headers.get(MAX_WAIT).map(read).transpose()
}

/// Removes what is meant for us, and what would tell the site another story about who is asking.
pub fn clean_request(headers: &mut HeaderMap) {
    let takes_trailers = has_token(headers, &header::TE, "trailers");
    clean(headers, |name| {
        name.starts_with("proxy-")
            || name.starts_with("sec-ch-ua")
            || matches!(name, "from" | "forwarded" | "x-forwarded-for")
    });
    if takes_trailers {
        headers.insert(header::TE, HeaderValue::from_static("trailers"));
    }
}

/// Trailers must not smuggle in what the head may not say.
pub fn clean_request_trailers(trailers: &mut HeaderMap) {
    clean_request(trailers);
    trailers.remove(header::USER_AGENT);
}

pub fn clean_response(headers: &mut HeaderMap) {
    clean(headers, |name| {
        name.starts_with("proxy-") && name != "proxy-status"
    });
}

pub fn add_receipt(headers: &mut HeaderMap, waited: Duration, attempts: u32) {
    let (seconds, millis) = (waited.as_secs(), waited.subsec_millis());
    if let Ok(value) = format!("{seconds}.{millis:03}").try_into() {
        headers.insert(WAITED, value);
    }
    headers.insert(ATTEMPTS, attempts.into());
}

/// Whether a header that is a comma-separated list has `token` in it.
pub fn has_token(headers: &HeaderMap, name: &HeaderName, token: &str) -> bool {
    let mut items = (headers.get_all(name).iter())
        .flat_map(|value| value.as_bytes().split(|byte| *byte == b','));
    items.any(|item| item.trim_ascii().eq_ignore_ascii_case(token.as_bytes()))
}

/// Drops hop-by-hop headers (RFC 9110, section 7.6.1), ours, and those that `is_private`.
fn clean(headers: &mut HeaderMap, is_private: impl Fn(&str) -> bool) {
    let is_unwanted = |name: &HeaderName| match name.as_str() {
        "connection" | "keep-alive" | "te" | "transfer-encoding" | "upgrade" => true,
        // Beside Transfer-Encoding a length is a lie (RFC 9112, section 6.3).
        "content-length" => headers.contains_key(header::TRANSFER_ENCODING),
        name => {
            name.starts_with("courtesy-")
                || is_private(name)
                || has_token(headers, &header::CONNECTION, name)
        }
    };
    if !headers.keys().any(is_unwanted) {
        return;
    }
    // Built anew, because removing from a `HeaderMap` reorders it.
    let mut kept = HeaderMap::with_capacity(headers.len() + 2);
    for (name, value) in headers.iter().filter(|(name, _)| !is_unwanted(name)) {
        kept.append(name, value.clone());
    }
    *headers = kept;
}
