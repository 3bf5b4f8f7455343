//! The gaps that a host's own responses call for: by their 429s, rate-limit headers and latency.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::history::{Gap, GapSource};
use super::learned_gap::LearnedGap;
use super::quota::Quota;
use crate::support::time::Moment;

/// The state behind each of the three adaptive gaps. Part of the stored format.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct AdaptiveGaps {
    #[serde(rename = "lesson")]
    pub learned_gap: LearnedGap,
    #[serde(rename = "quota")]
    pub quota: Quota,
    /// When the last response time was measured, and that time multiplied by `pace.latency_factor`.
    /// The moment comes first, so that `max` picks the later measurement.
    #[serde(rename = "latency")]
    pub latency: (Moment, Duration),
}

impl AdaptiveGaps {
    /// The longest of the three gaps, measured from `last`. That is the start or the end of the
    /// previous request, which started at `start`.
    pub fn gap(&self, start: Moment, last: Moment) -> Gap {
        // The quota's interval runs from start to start, so part of it may have passed by `last`.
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

    /// Keeps the more recent state of each gap.
    pub fn merge(&mut self, other: &Self) {
        if other.learned_gap.progress() > self.learned_gap.progress() {
            self.learned_gap = other.learned_gap;
        }
        if other.quota.revised > self.quota.revised {
            self.quota = other.quota;
        }
        self.latency = self.latency.max(other.latency);
    }

    /// Every time that this holds, for converting to another clock.
    pub fn moments(&mut self) -> impl Iterator<Item = &mut Moment> {
        self.learned_gap
            .moments()
            .into_iter()
            .chain(self.quota.moments())
            .chain([&mut self.latency.0])
    }
}
