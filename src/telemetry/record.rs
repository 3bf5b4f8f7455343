//! What is known of one request.

use std::ops::AddAssign;
use std::sync::Arc;
use std::time::Duration;

use http::{Method, StatusCode};

use crate::proxy::ANONYMOUS;
use crate::rules::refusal::Refusal;
use crate::rules::target::Target;
use crate::scheduler::Gate;
use crate::support::clock::Moment;

#[derive(Debug, Clone, Default)]
pub enum Fate {
    /// Its client left before the answer.
    #[default]
    Abandoned,
    Forwarded(StatusCode),
    /// Answered from a copy, without asking the site.
    Cached(StatusCode),
    Tunnelled(StatusCode),
    Refused(Refusal),
}

impl Fate {
    pub const OUTCOMES: [&str; 5] = ["forwarded", "cached", "tunnelled", "refused", "abandoned"];

    pub fn outcome(&self) -> &'static str {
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
pub struct Sending {
    pub sent: Moment,
    pub ended: Moment,
    pub status: Option<StatusCode>,
    pub paused_until: Option<Moment>,
}

/// What the cache spared the site.
#[derive(Debug, Clone, Copy, Default, serde::Serialize, serde::Deserialize)]
#[serde(default)]
pub struct Saving {
    pub requests: u64,
    pub bytes: u64,
    /// Requests that it would have spared too, but for their cookies.
    pub lost_to_cookies: u64,
}

impl AddAssign for Saving {
    fn add_assign(&mut self, other: Self) {
        self.requests += other.requests;
        self.bytes += other.bytes;
        self.lost_to_cookies += other.lost_to_cookies;
    }
}

#[derive(Default)]
pub struct Entry {
    pub arrived: Moment,
    pub client: Option<Arc<str>>,
    /// None for a request too malformed to have one.
    pub method: Option<Method>,
    pub target: Option<Target>,
    pub gate: Option<Arc<Gate>>,
    pub fate: Fate,
    pub waited: Duration,
    pub sendings: Vec<Sending>,
    pub saving: Saving,
}

impl Entry {
    pub fn client(&self) -> &str {
        self.client.as_deref().unwrap_or(ANONYMOUS)
    }

    pub fn refusal(&self) -> Option<&Refusal> {
        match &self.fate {
            Fate::Refused(refusal) => Some(refusal),
            _ => None,
        }
    }
}
