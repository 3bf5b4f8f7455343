//! When a stored response would mislead the scraper, so that the site must be asked after all.
//!
//! `cache.keep` replays an earlier run. It is not meant to hide a change from a scraper that polls,
//! or to give one session to several workers.

use std::time::Duration;

use http::header::{self, HeaderMap};

use super::{CacheRules, CachedHead, cookies, directive, says_no_cache};

/// Under `serve`, where runs can't be told apart, a response that was used this recently is taken
/// to have been used by the same run.
const REPEAT_WINDOW: Duration = Duration::from_mins(10);

/// Whether the run that asks for a stored response has had it before.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Repeat {
    No,
    /// It was used within [`REPEAT_WINDOW`], on a listener that serves many runs.
    Likely,
    Certain,
}

impl Repeat {
    /// Times are since the Unix epoch. `run_started` is None for a listener that serves many runs.
    pub fn of(last_used: Duration, run_started: Option<Duration>, now: Duration) -> Self {
        match run_started {
            Some(start) if last_used >= start => Self::Certain,
            None if now.saturating_sub(last_used) < REPEAT_WINDOW => Self::Likely,
            _ => Self::No,
        }
    }
}

/// A stored response, and a request that matches it.
#[derive(Clone, Copy)]
pub struct Reuse<'a> {
    pub stored: &'a CachedHead,
    pub request: &'a HeaderMap,
    pub repeat: Repeat,
    /// Whether the URL looks like that of a login page.
    pub is_login_page: bool,
}

impl Reuse<'_> {
    /// Whether the response may answer the request at `now` without revalidation.
    pub fn may_serve(self, now: Duration, mut rules: CacheRules) -> bool {
        let shares_session = self.shares_session();
        if shares_session && self.stored.is_private() {
            return false;
        }
        if self.is_poll()
            || self.begins_login()
            || (shares_session && self.repeat == Repeat::Certain)
        {
            rules.keep = Duration::ZERO;
        }
        self.stored.serves(self.request, now, rules)
    }

    /// Whether the site may be asked conditionally. After a 304 the client gets the stored cookies
    /// and form token, so a request that needs its own must fetch the whole response.
    pub fn may_revalidate(self) -> bool {
        !self.shares_session() && !self.begins_login()
    }

    /// Whether the response would start a session that the run has already been given.
    fn shares_session(self) -> bool {
        self.repeat != Repeat::No && cookies::starts_session(&self.stored.headers, self.request)
    }

    /// Whether this asks for a login page before it has any session.
    fn begins_login(self) -> bool {
        self.is_login_page && !self.request.contains_key(header::COOKIE)
    }

    /// Whether the run asks again for something of which the site, or the request, says how old it
    /// may be.
    fn is_poll(self) -> bool {
        let limits_age = |headers: &HeaderMap| {
            says_no_cache(headers)
                || headers.contains_key(header::EXPIRES)
                || directive(headers, "max-age").is_some()
                || directive(headers, "must-revalidate").is_some()
        };
        self.repeat != Repeat::No && (limits_age(&self.stored.headers) || limits_age(self.request))
    }
}

#[cfg(test)]
mod tests {
    use super::super::tests::{KEEPING, stored};
    use super::*;
    use crate::support::duration::MINUTE;
    use crate::support::testing::headers;

    #[test]
    fn a_use_counts_as_a_repeat_from_the_start_of_the_run_or_else_for_a_while() {
        let now = 60 * MINUTE;
        for (last_used, run_started, repeat) in [
            (2 * MINUTE, Some(MINUTE), Repeat::Certain),
            (58 * MINUTE, Some(59 * MINUTE), Repeat::No),
            (51 * MINUTE, None, Repeat::Likely),
            (50 * MINUTE, None, Repeat::No),
        ] {
            assert_eq!(Repeat::of(last_used, run_started, now), repeat);
        }
    }

    #[test]
    fn what_keep_replays_the_first_time_and_what_it_replays_again() {
        const ONCE: [bool; 3] = [true, false, false];
        const ALWAYS: [bool; 3] = [true; 3];
        for (response, request, expected) in [
            ("", "", ALWAYS),
            ("Cache-Control: private", "", ALWAYS),
            ("Cache-Control: max-age=60", "", ALWAYS),
            ("Cache-Control: max-age=5", "", ONCE),
            ("Cache-Control: no-cache", "", ONCE),
            ("Cache-Control: must-revalidate", "", ONCE),
            ("Pragma: no-cache", "", ONCE),
            ("Expires: -1", "", ONCE),
            ("", "Cache-Control: no-cache", ONCE),
            ("", "Cache-Control: max-age=0", ONCE),
            ("Set-Cookie: id=2", "", [true, true, false]),
            ("Set-Cookie: id=2", "Cookie: id=1", ALWAYS),
            ("Set-Cookie: id=2\nCache-Control: max-age=60", "", ALWAYS),
            (
                "Set-Cookie: id=2\nCache-Control: private, max-age=60",
                "",
                ONCE,
            ),
        ] {
            let copy = stored(200, response);
            let served = [Repeat::No, Repeat::Likely, Repeat::Certain].map(|repeat| {
                let reuse = Reuse {
                    stored: &copy,
                    request: &headers(request),
                    repeat,
                    is_login_page: false,
                };
                reuse.may_serve(copy.received + Duration::from_secs(10), KEEPING)
            });
            assert_eq!(served, expected, "{response} for {request}");
        }
    }
}
