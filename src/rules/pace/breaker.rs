//! A host's circuit breaker: it stops requests to a host on which one URL after another fails.
//!
//! The breaker *trips* when `breaker_urls` different URLs fail with no success between, and is then
//! *open* for `breaker_pause`. After that it is still tripped (half-open), and lets one probe
//! through. A failed probe opens it for twice as long, and a successful one resets it.

use std::collections::BTreeSet;
use std::time::Duration;

use super::UrlKey;
use crate::rules::policy::BackoffPolicy;
use crate::support::duration::{HOUR, doubled};
use crate::support::time::Moment;

/// How long a host must keep failing to count as dead. Requests for a dead host are refused after a
/// short wait, instead of being held for the next probe.
const DEAD_AFTER: Duration = Duration::from_mins(15);
/// How many failed URLs are remembered beyond those that tripped the breaker.
const MAX_FAILED_PROBES: usize = 64;

#[derive(Debug, Clone, Default, PartialEq, serde::Serialize, serde::Deserialize)]
#[serde(default)]
pub struct Breaker {
    /// The URLs that have failed since the last success.
    #[serde(rename = "failed")]
    failed: BTreeSet<UrlKey>,
    /// The time of the first failure since the last success.
    #[serde(rename = "failing_since")]
    failing_since: Option<Moment>,
    /// Whether the host has ever had a success. One that hasn't is dead from its first failure.
    #[serde(rename = "has_succeeded")]
    has_succeeded: bool,
    /// How many times the breaker has opened since the last success.
    #[serde(rename = "trips")]
    trips: u32,
    #[serde(rename = "open_until")]
    open_until: Moment,
}

impl Breaker {
    pub fn open_until(&self) -> Moment {
        self.open_until
    }

    /// Whether the breaker is open or half-open: it has opened, and no probe has succeeded since.
    pub fn is_tripped(&self) -> bool {
        self.trips > 0
    }

    pub fn has_failed(&self, url: UrlKey) -> bool {
        self.failed.contains(&url)
    }

    /// From when the host counts as dead if it goes on failing. None if it isn't failing.
    pub fn dead_from(&self) -> Option<Moment> {
        let since = self.failing_since?;
        Some(if self.has_succeeded {
            since + DEAD_AFTER
        } else {
            since
        })
    }

    /// Every time that this holds, for converting to another clock.
    pub fn moments(&mut self) -> impl Iterator<Item = &mut Moment> {
        self.failing_since.iter_mut().chain([&mut self.open_until])
    }

    pub fn reset(&mut self) {
        *self = Self {
            has_succeeded: self.has_succeeded,
            ..Self::default()
        };
    }

    pub fn succeed(&mut self, is_probe: bool) {
        // While the breaker is tripped, any success but a probe's is for a request that was sent
        // before it opened, and says nothing about the host now.
        if is_probe || !self.is_tripped() {
            self.reset();
        }
        self.has_succeeded = true;
    }

    /// Records a failure of `url`. If that opens the breaker, returns for how long.
    pub fn fail(
        &mut self,
        now: Moment,
        url: UrlKey,
        is_probe: bool,
        policy: &BackoffPolicy,
    ) -> Option<Duration> {
        self.failing_since.get_or_insert(now);
        if self.failed.len() < policy.breaker_urls + MAX_FAILED_PROBES {
            self.failed.insert(url);
        }
        let opens = is_probe || (!self.is_tripped() && self.failed.len() >= policy.breaker_urls);
        opens.then(|| {
            let longest = HOUR.max(policy.breaker_pause);
            let pause = doubled(policy.breaker_pause, self.trips).min(longest);
            self.trips = self.trips.saturating_add(1);
            self.open_until = now + pause;
            pause
        })
    }
}
