//! What the operator's settings ask for on one site, and the defaults.

use std::time::Duration;

use super::pace_key::PaceKey;
use super::refusal::{Reason, Refusal};
use super::robots_txt::Pattern;
use super::target::Host;
use crate::support::duration::{DAY, HOUR, MINUTE};

#[derive(Debug, Clone, Default, PartialEq)]
pub struct SitePolicy {
    pub robots: RobotsPolicy,
    pub pace: PacePolicy,
    pub backoff: BackoffPolicy,
    pub cache: CachePolicy,
    /// Paths that the owner has allowed, whatever robots.txt says.
    pub permit: Vec<Pattern>,
    pub block: bool,
    /// The scraper's own service, which gets no manners and no interception.
    pub passthrough: bool,
    pub reason: Option<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum AllowOrDeny {
    Allow,
    Deny,
}

#[derive(Debug, Clone, PartialEq)]
pub struct RobotsPolicy {
    pub ttl: Duration,
    pub timeout: Duration,
    pub on_forbidden: AllowOrDeny,
    pub on_unreachable: AllowOrDeny,
    pub visit_time: bool,
}

#[derive(Debug, Clone, PartialEq)]
pub struct PacePolicy {
    pub delay: Duration,
    pub concurrency: usize,
    pub max_wait: Duration,
    pub max_queue: usize,
    pub group: Grouping,
    pub latency_factor: f64,
    pub learn: bool,
}

/// Which hosts keep one pace together.
#[derive(Debug, Clone, PartialEq)]
pub enum Grouping {
    Host,
    Domain,
    Ip,
    /// All those of one `[[site]]` entry.
    Shared(PaceKey),
}

#[derive(Debug, Clone, PartialEq)]
pub struct BackoffPolicy {
    pub retries: u32,
    pub initial: Duration,
    pub pause: Duration,
    pub max_pause: Duration,
    pub breaker_urls: usize,
    pub breaker_pause: Duration,
    pub replay_post: bool,
}

#[derive(Debug, Clone, PartialEq)]
pub struct CachePolicy {
    pub enabled: bool,
    /// Of the whole cache, so a `[[site]]` can't set it.
    pub max_size: u64,
    pub keep: Duration,
    pub ignore_cookies: bool,
}

impl Default for RobotsPolicy {
    fn default() -> Self {
        Self {
            ttl: HOUR,
            timeout: Duration::from_secs(10),
            on_forbidden: AllowOrDeny::Allow,
            on_unreachable: AllowOrDeny::Deny,
            visit_time: false,
        }
    }
}

impl Default for PacePolicy {
    fn default() -> Self {
        Self {
            delay: Duration::from_secs(1),
            concurrency: 1,
            max_wait: Duration::from_secs(150),
            max_queue: 10_000,
            group: Grouping::Host,
            latency_factor: 0.0,
            learn: true,
        }
    }
}

impl Default for BackoffPolicy {
    fn default() -> Self {
        Self {
            retries: 5,
            initial: Duration::from_secs(1),
            pause: MINUTE,
            max_pause: DAY,
            breaker_urls: 5,
            breaker_pause: MINUTE,
            replay_post: false,
        }
    }
}

impl Default for CachePolicy {
    fn default() -> Self {
        Self {
            enabled: false,
            max_size: 5 << 30,
            keep: Duration::ZERO,
            ignore_cookies: false,
        }
    }
}

impl SitePolicy {
    pub fn check_block(&self, host: &Host) -> Result<(), Refusal> {
        if !self.block {
            return Ok(());
        }
        let why = self.reason.as_deref().unwrap_or("no reason given");
        let detail = format!("A [[site]] entry blocks {host} ({why}). Leave it out of the crawl.");
        Err(Reason::SiteBlocked.because(detail))
    }

    /// This policy, made no less polite than `other`.
    pub(super) fn tightened_by(&self, other: &Self) -> Self {
        let mut policy = self.clone();
        policy.pace.delay = self.pace.delay.max(other.pace.delay);
        policy.pace.concurrency = self.pace.concurrency.min(other.pace.concurrency);
        policy.pace.latency_factor = self.pace.latency_factor.max(other.pace.latency_factor);
        policy.pace.learn |= other.pace.learn;
        policy.cache.max_size = other.cache.max_size;
        // One set of gates serves both, so both must agree on what a host belongs to.
        policy.pace.group = other.pace.group.clone();
        if other.block {
            policy.block = true;
            policy.passthrough = false;
            policy.reason.clone_from(&other.reason);
        }
        policy
    }
}
