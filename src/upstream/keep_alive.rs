//! How long an idle HTTP/1 connection is safe from the site's keep-alive timer.
//!
//! A request that crosses the site's close on the wire gets no answer, and nothing shows whether
//! the site acted on it. A GET is simply sent again, but a POST would be lost.

use std::time::Duration;

use http::{HeaderMap, HeaderName};

use crate::support::duration;
use crate::support::http::header_list;
use crate::support::time::Moment;

/// How long before the end of an announced timeout a connection stops being used.
const MARGIN: Duration = Duration::from_secs(2);
/// How long a connection is taken to stay open in any case. Servers' shortest timers are 1 s.
const SHORTEST: Duration = Duration::from_millis(500);

#[derive(Debug, Clone, Copy)]
pub struct KeepAlive {
    /// Until when the site is sure to keep the connection.
    safe_until: Moment,
    /// Whether the site has announced its timeout, so that it is known to close soon after that.
    is_announced: bool,
}

impl KeepAlive {
    /// Reads `Keep-Alive: timeout=5, max=100` from a response whose head arrived at `now`.
    pub fn of(now: Moment, headers: &HeaderMap) -> Self {
        const KEEP_ALIVE: HeaderName = HeaderName::from_static("keep-alive");
        let timeout = header_list::members(headers, &KEEP_ALIVE)
            .filter_map(|member| member.split_once('='))
            .find(|(name, _)| name.trim().eq_ignore_ascii_case("timeout"))
            .and_then(|(_, seconds)| duration::seconds(seconds.trim()));
        let safe_for = timeout.map_or(SHORTEST, |timeout| {
            timeout.saturating_sub(MARGIN).max(timeout / 2)
        });
        Self {
            safe_until: now + safe_for,
            is_announced: timeout.is_some(),
        }
    }

    /// Whether the connection should be used at `now`, for a request that `is_repeatable` or not.
    pub fn allows(self, now: Moment, is_repeatable: bool) -> bool {
        now < self.safe_until || (is_repeatable && !self.is_announced)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_post_needs_a_connection_that_is_sure_to_be_open() {
        for (header, idle_millis, for_post, for_get) in [
            ("timeout=5, max=100", 2900, true, true),
            ("max=100, Timeout = 5", 3000, false, false),
            ("timeout=1", 400, true, true),
            ("timeout=0", 0, false, false),
            ("timeout=99999999999999999999", 40_000, true, true),
            ("timeout=soon", 400, true, true),
            ("", 500, false, true),
        ] {
            let headers =
                HeaderMap::from_iter([("keep-alive".parse().unwrap(), header.parse().unwrap())]);
            let keep_alive = KeepAlive::of(Moment::EPOCH, &headers);
            let now = Moment::EPOCH + Duration::from_millis(idle_millis);
            let allowed = [false, true].map(|is_repeatable| keep_alive.allows(now, is_repeatable));
            assert_eq!(
                allowed,
                [for_post, for_get],
                "{header} after {idle_millis} ms"
            );
        }
    }
}
