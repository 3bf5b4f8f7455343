//! What a site's answer means for its pace and for the request that drew it.

use std::time::{Duration, SystemTime};

use http::StatusCode;
use http::header::{self, HeaderMap, HeaderValue};

use super::quota::Allowance;
use crate::rules::challenge::is_challenge;
use crate::rules::policy::BackoffPolicy;
use crate::support::duration::{self, doubled};
use crate::support::http::date;

/// All that an attempt says about its host.
#[derive(Debug, Clone, Copy)]
pub struct ResponseSignals {
    pub outcome: Outcome,
    pub allowance: Option<Allowance>,
}

impl ResponseSignals {
    /// `now` stands in for the response's Date when it has none.
    pub fn of(status: StatusCode, headers: &HeaderMap, now: impl Fn() -> SystemTime) -> Self {
        let (mut outcome, mut allowance) = (
            Outcome::of(status, headers, &now),
            Allowance::of(headers, now),
        );
        if let Outcome::Throttled { retry_after, .. } | Outcome::Challenge { retry_after, .. } =
            &mut outcome
        {
            allowance.take_if(|_| retry_after.is_some());
            *retry_after = retry_after.or(allowance.and_then(Allowance::pause));
        }
        Self { outcome, allowance }
    }
}

impl From<Outcome> for ResponseSignals {
    fn from(outcome: Outcome) -> Self {
        Self {
            outcome,
            allowance: None,
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Outcome {
    /// Any answer but 429, 5xx and a challenge.
    Success(StatusCode),
    /// 429 or 503: the site asks for a rest.
    Throttled {
        status: StatusCode,
        retry_after: Option<Duration>,
    },
    /// The site wants proof of a browser, which it won't get.
    Challenge {
        status: StatusCode,
        retry_after: Option<Duration>,
    },
    /// A failure that may pass: 500, 502, 504, or a connection that could not be had or kept.
    Transient,
    /// A failure that another try would only repeat: a timeout, a bad certificate, other 5xx.
    Lasting,
}

impl Outcome {
    fn of(status: StatusCode, headers: &HeaderMap, now: impl Fn() -> SystemTime) -> Self {
        match status.as_u16() {
            _ if is_challenge(headers) => Self::Challenge {
                status,
                retry_after: retry_after(headers, now()),
            },
            429 | 503 => Self::Throttled {
                status,
                retry_after: retry_after(headers, now()),
            },
            500 | 502 | 504 => Self::Transient,
            500..600 => Self::Lasting,
            _ => Self::Success(status),
        }
    }

    /// A challenge with the status of a call for rest is that too.
    pub fn as_throttled(self) -> Self {
        match self {
            Self::Challenge {
                status,
                retry_after,
            } if matches!(status.as_u16(), 429 | 503) => Self::Throttled {
                status,
                retry_after,
            },
            other => other,
        }
    }

    /// Whether this is a sign of a broken site, not of a working one that is busy.
    pub fn is_failure(self) -> bool {
        match self {
            Self::Success(_) => false,
            Self::Throttled {
                status,
                retry_after,
            } => status == StatusCode::SERVICE_UNAVAILABLE && retry_after.is_none(),
            Self::Challenge { .. } | Self::Transient | Self::Lasting => true,
        }
    }

    /// How long to wait when the site named no time and this has happened `before` times already.
    pub fn backoff(self, policy: &BackoffPolicy, before: u32, jitter: Jitter) -> Duration {
        let wait = if self.is_failure() {
            jitter.stretch(doubled(policy.initial, before))
        } else {
            doubled(policy.pause, before)
        };
        wait.min(policy.max_pause)
    }
}

/// Up to a tenth more, so that requests that failed together don't return together.
#[derive(Debug, Clone, Copy, Default)]
pub struct Jitter(u8);

impl Jitter {
    pub fn random() -> Self {
        Self(fastrand::u8(0..=100))
    }

    fn stretch(self, wait: Duration) -> Duration {
        wait.saturating_add(wait / 1000 * u32::from(self.0))
    }
}

/// RFC 9110, section 10.2.3. Of several values, the longest wins.
fn retry_after(headers: &HeaderMap, now: SystemTime) -> Option<Duration> {
    let now = date::site_time(headers, now);
    let wait = |value: &HeaderValue| match date::parse(value.to_str().ok()?) {
        Some(date) => Some(date.duration_since(now).unwrap_or_default()),
        // Intermediaries join repeated headers with commas.
        None => (value.to_str().ok()?.split(','))
            .map(|number| duration::seconds(number.trim()))
            .try_fold(Duration::ZERO, |longest, wait| Some(longest.max(wait?))),
    };
    headers
        .get_all(header::RETRY_AFTER)
        .iter()
        .filter_map(wait)
        .max()
}

/// One request's attempts so far.
#[derive(Debug, Clone, Copy, Default)]
pub struct RetryState {
    made: u32,
    has_paused_host: bool,
}

/// When a request goes again.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Retry {
    /// Ahead of the queue, as soon as the host reopens.
    First,
    /// Alone, while other requests go on.
    After(Duration),
}

impl RetryState {
    /// A request closes its host only once on its own say, so one bad URL can't starve the rest.
    pub fn may_pause_host(self) -> bool {
        !self.has_paused_host
    }

    pub fn next(
        &mut self,
        outcome: Outcome,
        policy: &BackoffPolicy,
        jitter: Jitter,
    ) -> Option<Retry> {
        let before = self.made;
        self.made = before.saturating_add(1);
        let retry = match outcome {
            Outcome::Success(_) | Outcome::Challenge { .. } | Outcome::Lasting => return None,
            Outcome::Throttled {
                retry_after: Some(_),
                ..
            } => Retry::First,
            Outcome::Throttled { .. } if !self.has_paused_host => {
                self.has_paused_host = true;
                Retry::First
            }
            _ => Retry::After(outcome.backoff(policy, before, jitter)),
        };
        (before < policy.retries).then_some(retry)
    }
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
        retry_after(&headers, SystemTime::now())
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
        assert_eq!(retry_after(&headers, now), Some(Duration::from_secs(3)));
    }

    #[test]
    fn retries_double_with_at_most_a_tenth_of_jitter_and_then_end() {
        let policy = BackoffPolicy::default();
        let mut retry_state = RetryState::default();
        for millis in [1100, 2200, 4400, 8800, 17_600] {
            let retry = retry_state.next(Outcome::Transient, &policy, Jitter(100));
            assert_eq!(retry, Some(Retry::After(Duration::from_millis(millis))));
        }
        assert_eq!(
            retry_state.next(Outcome::Transient, &policy, Jitter(0)),
            None
        );
    }
}
