//! What is known of one request.

use std::ops::AddAssign;
use std::sync::Arc;
use std::time::Duration;

use http::{Method, StatusCode};

use super::MeteredHost;
use crate::rules::refusal::Refusal;
use crate::rules::target::Target;
use crate::support::time::Moment;

/// Everyone, where no client is configured; elsewhere, whoever fails to prove a name.
pub const ANONYMOUS: &str = "anonymous";

#[derive(Debug, Clone, Default)]
pub enum RequestOutcome {
    /// Its client left before the answer.
    #[default]
    Abandoned,
    Forwarded(StatusCode),
    /// Answered from a copy, without asking the site.
    Cached(StatusCode),
    Tunnelled(StatusCode),
    Refused(Refusal),
}

impl RequestOutcome {
    pub const LABELS: [&str; 5] = ["forwarded", "cached", "tunnelled", "refused", "abandoned"];

    pub fn label(&self) -> &'static str {
        match self {
            Self::Abandoned => "abandoned",
            Self::Forwarded(_) => "forwarded",
            Self::Cached(_) => "cached",
            Self::Tunnelled(_) => "tunnelled",
            Self::Refused(_) => "refused",
        }
    }

    pub fn status(&self) -> Option<StatusCode> {
        match self {
            Self::Abandoned => None,
            Self::Forwarded(status) | Self::Cached(status) | Self::Tunnelled(status) => {
                Some(*status)
            }
            Self::Refused(refusal) => Some(refusal.reason.status()),
        }
    }
}

/// An attempt that went out to the site.
#[derive(Debug, Clone, Copy, Default)]
pub struct AttemptRecord {
    pub sent: Moment,
    pub ended: Moment,
    pub status: Option<StatusCode>,
    pub paused_until: Option<Moment>,
}

/// What the cache spared the site.
#[derive(Debug, Clone, Copy, Default, serde::Serialize, serde::Deserialize)]
#[serde(default)]
pub struct CacheSavings {
    pub requests: u64,
    pub bytes: u64,
    /// Requests that it would have spared too, but for their cookies.
    pub lost_to_cookies: u64,
}

impl AddAssign for CacheSavings {
    fn add_assign(&mut self, other: Self) {
        self.requests += other.requests;
        self.bytes += other.bytes;
        self.lost_to_cookies += other.lost_to_cookies;
    }
}

#[derive(Default)]
pub struct RequestRecord {
    pub arrived: Moment,
    pub client: Option<Arc<str>>,
    /// None for a request too malformed to have one.
    pub method: Option<Method>,
    pub target: Option<Target>,
    pub host: Option<Arc<dyn MeteredHost>>,
    pub outcome: RequestOutcome,
    pub waited: Duration,
    pub attempts: Vec<AttemptRecord>,
    pub saving: CacheSavings,
}

impl RequestRecord {
    pub fn client(&self) -> &str {
        self.client.as_deref().unwrap_or(ANONYMOUS)
    }

    pub fn refusal(&self) -> Option<&Refusal> {
        match &self.outcome {
            RequestOutcome::Refused(refusal) => Some(refusal),
            _ => None,
        }
    }
}
