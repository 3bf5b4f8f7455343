//! A host as an operator sees it.

use std::ops::AddAssign;

use crate::config::PacePolicy;
use crate::rules::pace::history::{Gap, GapSource, History};
use crate::rules::pace_key::PaceKey;
use crate::rules::target::Origin;
use crate::support::clock::Moment;

/// What clients have asked of a host through this process.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Usage {
    pub requests: u64,
    pub refused: u64,
    /// Attempts that reached the site, and those of them that drew a 429 or 503.
    pub sent: u64,
    pub throttled: u64,
}

impl AddAssign for Usage {
    fn add_assign(&mut self, other: Self) {
        self.requests += other.requests;
        self.refused += other.refused;
        self.sent += other.sent;
        self.throttled += other.throttled;
    }
}

#[derive(Debug, Clone)]
pub struct HostStatus {
    pub pace_key: PaceKey,
    pub history: History,
    pub waiting: usize,
    pub in_flight: usize,
    pub usage: Usage,
    pub last_asked: Moment,
    pub origins: Vec<Origin>,
}

impl HostStatus {
    /// Of a host that no client of this process has asked for.
    pub(super) fn empty(pace_key: PaceKey) -> Self {
        Self {
            pace_key,
            history: History::default(),
            waiting: 0,
            in_flight: 0,
            usage: Usage::default(),
            last_asked: Moment::EPOCH,
            origins: Vec::new(),
        }
    }

    /// The gap that a request under the top-level identity would keep.
    pub fn gap(&self, policy: &PacePolicy) -> Gap {
        let delay = Gap {
            length: policy.delay,
            source: GapSource::Delay,
        };
        let adaptive = self.history.adaptive_gap(self.history.last_end);
        let asked = [self.history.asked, adaptive]
            .into_iter()
            .filter(|gap| !gap.length.is_zero());
        asked.fold(delay, Gap::max)
    }
}
