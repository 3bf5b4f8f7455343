//! The lines of the audit log. They are a stored format: a field may be added, but none renamed
//! or removed.

use std::borrow::Cow;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::rules::target::Target;

/// The version of the format, which each line carries as `v`.
pub const VERSION: u32 = 1;
const REDACTED: &str = "REDACTED";

/// One request of a client.
#[derive(Serialize)]
pub struct AuditLine<'a> {
    pub v: u32,
    pub time: Timestamp,
    pub client: &'a str,
    pub method: Option<&'a str>,
    pub url: Option<&'a str>,
    pub host: Option<&'a str>,
    pub outcome: &'a str,
    pub status: Option<u16>,
    pub reason: Option<&'a str>,
    pub rule: Option<&'a str>,
    /// How long the request was held, in seconds.
    pub waited: f64,
    pub attempts: &'a [AuditAttempt],
}

/// One attempt: a request as it was sent to the site.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct AuditAttempt {
    pub sent: Timestamp,
    pub ended: Timestamp,
    pub status: Option<u16>,
    /// The end of the pause that its answer asked for.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub paused_until: Option<Timestamp>,
}

/// An operator's `pause` or `resume` of a host.
#[derive(Serialize)]
pub struct AuditAction<'a> {
    pub v: u32,
    pub time: Timestamp,
    pub client: &'a str,
    #[serde(rename = "action")]
    pub kind: &'a str,
    pub host: &'a str,
    /// The length of a pause, in seconds.
    #[serde(rename = "for", skip_serializing_if = "Option::is_none")]
    pub length: Option<f64>,
}

/// The fields that the report needs, from either an [`AuditLine`] or an [`AuditAction`].
#[derive(Deserialize)]
pub struct ParsedLine<'a> {
    #[serde(default)]
    pub v: u32,
    pub time: Timestamp,
    #[serde(borrow)]
    pub client: Cow<'a, str>,
    #[serde(borrow)]
    pub host: Option<Cow<'a, str>>,
    pub action: Option<String>,
    pub reason: Option<String>,
    #[serde(default)]
    pub attempts: Vec<AuditAttempt>,
}

/// The URL with its query's values hidden, since they may be API keys or session ids.
pub fn redacted(target: &Target) -> String {
    let mut url = format!("{}{}", target.origin, target.path.path());
    let fields = target
        .path
        .query()
        .into_iter()
        .flat_map(|query| query.split('&'));
    for (index, field) in fields.enumerate() {
        url.push(if index == 0 { '?' } else { '&' });
        // A field without `=` is hidden entirely.
        url.extend(field.find('=').map(|end| &field[..=end]));
        url.push_str(REDACTED);
    }
    url
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_value_of_a_query_and_no_user_info_is_kept() {
        for (url, kept) in [
            ("https://me:pw@shop.test/a", "https://shop.test/a"),
            (
                "http://shop.test:81/?key=s=t&page=2",
                "http://shop.test:81/?key=REDACTED&page=REDACTED",
            ),
            ("https://shop.test/a?secret", "https://shop.test/a?REDACTED"),
        ] {
            assert_eq!(redacted(&Target::parse(url).unwrap()), kept);
        }
    }
}
