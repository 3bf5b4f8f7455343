//! What a site's answer means for its pace and for the request that drew it.

use std::time::{Duration, SystemTime};

use http::StatusCode;
use http::header::HeaderMap;

use super::quota::Allowance;
use super::retry_after;
use crate::rules::challenge::is_challenge;
use crate::rules::policy::BackoffPolicy;
use crate::support::duration::doubled;

/// All that an attempt says about its host.
#[derive(Debug, Clone, Copy)]
pub struct ResponseSignals {
    pub outcome: Outcome,
    pub allowance: Option<Allowance>,
}

impl ResponseSignals {
    /// `now` stands in for the response's Date when it has none.
    pub fn of(status: StatusCode, headers: &HeaderMap, now: SystemTime) -> Self {
        let mut outcome = Outcome::of(status, headers, now);
        let mut allowance = Allowance::of(headers, now);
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
    fn of(status: StatusCode, headers: &HeaderMap, now: SystemTime) -> Self {
        match status.as_u16() {
            _ if is_challenge(headers) => Self::Challenge {
                status,
                retry_after: retry_after::parse(headers, now),
            },
            429 | 503 => Self::Throttled {
                status,
                retry_after: retry_after::parse(headers, now),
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
    pub fn backoff(self, policy: &BackoffPolicy, repeats: u32, jitter: Jitter) -> Duration {
        let wait = if self.is_failure() {
            jitter.stretch(doubled(policy.initial, repeats))
        } else {
            doubled(policy.pause, repeats)
        };
        wait.min(policy.max_pause)
    }
}

/// Up to a tenth more, so that requests that failed together don't return together.
#[derive(Debug, Clone, Copy, Default)]
pub struct Jitter(u8);

impl Jitter {
    /// The most that a wait is stretched by, in thousandths.
    pub const MAX: u8 = 100;

    /// The caller picks `thousandths` at random, so that the rules stay deterministic.
    pub fn new(thousandths: u8) -> Self {
        Self(thousandths.min(Self::MAX))
    }

    fn stretch(self, wait: Duration) -> Duration {
        wait.saturating_add(wait / 1000 * u32::from(self.0))
    }
}
