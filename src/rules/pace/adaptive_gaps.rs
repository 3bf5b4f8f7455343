//! The gaps that a host's own answers call for. Pure: time is an argument.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::history::{Gap, GapSource};
use super::learned_gap::LearnedGap;
use super::quota::Quota;
use crate::support::time::Moment;

/// Part of a stored format.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct AdaptiveGaps {
    #[serde(rename = "lesson")]
    pub learned_gap: LearnedGap,
    #[serde(rename = "quota")]
    pub quota: Quota,
    /// A multiple of the last response time, and when that was taken.
    #[serde(rename = "latency")]
    pub latency: (Moment, Duration),
}

impl AdaptiveGaps {
    /// The gap from `last`, which is the start or the end of a request that began at `start`.
    pub fn gap(&self, start: Moment, last: Moment) -> Gap {
        let quota_gap = self.quota.interval(start).saturating_sub(last - start);
        let gaps = [
            (self.learned_gap.gap(last), GapSource::Learned),
            (quota_gap, GapSource::RateLimit),
            (self.latency.1, GapSource::Latency),
        ];
        gaps.into_iter()
            .map(|(length, source)| Gap { length, source })
            .max()
            .unwrap_or_default()
    }

    pub fn merge(&mut self, other: &Self) {
        if other.learned_gap.progress() > self.learned_gap.progress() {
            self.learned_gap = other.learned_gap;
        }
        if other.quota.revised > self.quota.revised {
            self.quota = other.quota;
        }
        self.latency = self.latency.max(other.latency);
    }

    pub fn moments(&mut self) -> impl Iterator<Item = &mut Moment> {
        self.learned_gap
            .moments()
            .into_iter()
            .chain(self.quota.moments())
            .chain([&mut self.latency.0])
    }
}
