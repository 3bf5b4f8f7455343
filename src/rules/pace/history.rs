//! The part of a host's state that outlives a request, and so is stored and shared. Pure.
//!
//! Its JSON is a stored format: a field may be added, but none renamed or removed.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::IDLE_RETENTION;
use super::adaptive_gaps::AdaptiveGaps;
use super::breaker::Breaker;
use crate::support::time::{ClockOffset, Moment};

/// Requests at a gap up to this leave no trace on disk. After a crash, every host waits one.
pub const BRIEF_GAP: Duration = Duration::from_secs(10);

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct History {
    #[serde(rename = "last_start")]
    pub last_start: Moment,
    #[serde(rename = "last_end")]
    pub last_end: Moment,
    /// The gap of the last page, which is how long an idle host must be remembered.
    #[serde(rename = "last_gap")]
    pub last_gap: Duration,
    /// Until then, requests at a brief gap may have gone unrecorded.
    #[serde(rename = "blind_until")]
    pub unrecorded_until: Moment,
    /// What robots.txt asks of the top-level identity. It is only shown.
    #[serde(rename = "asked")]
    pub asked: Gap,
    #[serde(rename = "pause")]
    pub pause: Pause,
    /// When an operator last reopened the host.
    #[serde(rename = "resumed")]
    pub resumed: Moment,
    #[serde(rename = "conduct")]
    pub failures: FailureState,
    /// Most hosts never give any.
    #[serde(rename = "advice", skip_serializing_if = "Option::is_none")]
    pub adaptive_gaps: Option<Box<AdaptiveGaps>>,
}

/// What the host's answers have added up to.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct FailureState {
    #[serde(rename = "revised")]
    pub revised: Moment,
    /// Counts pauses. An answer to a request sent before the latest one belongs to it.
    #[serde(rename = "incidents")]
    pub incidents: u64,
    /// Pauses since the last success that named no time, after 429s and after 503s.
    #[serde(rename = "strikes")]
    pub strikes: [u32; 2],
    #[serde(rename = "forbidden_streak")]
    pub forbidden_streak: u32,
    #[serde(rename = "breaker")]
    pub breaker: Breaker,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pause {
    #[serde(rename = "since")]
    pub since: Moment,
    #[serde(rename = "until")]
    pub until: Moment,
    #[serde(rename = "cause")]
    pub cause: PauseCause,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum PauseCause {
    #[default]
    #[serde(rename = "operator")]
    Operator,
    #[serde(rename = "status")]
    Status(u16),
    /// Its rate-limit headers say that the quota is spent.
    #[serde(rename = "rate_limit")]
    RateLimit,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Gap {
    #[serde(rename = "length")]
    pub length: Duration,
    #[serde(rename = "source")]
    pub source: GapSource,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum GapSource {
    #[default]
    #[serde(rename = "delay")]
    Delay,
    #[serde(rename = "request_rate")]
    RequestRate,
    #[serde(rename = "crawl_delay")]
    CrawlDelay,
    #[serde(rename = "learnt")]
    Learned,
    #[serde(rename = "rate_limit")]
    RateLimit,
    #[serde(rename = "latency")]
    Latency,
}

impl History {
    /// The end of the pause or of the open breaker, whichever is later.
    pub fn closed_until(&self) -> Moment {
        self.pause.until.max(self.failures.breaker.open_until())
    }

    /// The gap that the host's answers call for after a request at `last`.
    pub fn adaptive_gap(&self, last: Moment) -> Gap {
        self.adaptive_gaps
            .as_ref()
            .map(|adaptive_gaps| adaptive_gaps.gap(self.last_start, last))
            .unwrap_or_default()
    }

    /// The gap that runs since the last page.
    pub fn running_gap(&self) -> Duration {
        self.last_gap.max(self.adaptive_gap(self.last_end).length)
    }

    /// From when forgetting it would break no promise.
    pub fn obligations_end(&self) -> Moment {
        self.closed_until().max(self.last_end + self.running_gap())
    }

    /// Until when it says anything, what was learnt included.
    pub fn worth_keeping_until(&self) -> Moment {
        self.obligations_end().max(self.learned_gap_expires())
    }

    pub fn learned_gap_expires(&self) -> Moment {
        self.adaptive_gaps
            .as_ref()
            .map_or(Moment::EPOCH, |adaptive_gaps| {
                adaptive_gaps.learned_gap.expires()
            })
    }

    /// How long a store keeps it.
    pub fn keep_for(&self, now: Moment) -> Duration {
        (self.worth_keeping_until() - now).max(self.last_gap) + IDLE_RETENTION
    }

    /// Of overlapping pauses, the later end holds.
    pub fn pause(&mut self, now: Moment, length: Duration, cause: PauseCause) {
        if now + length > self.pause.until {
            self.pause = Pause {
                since: now,
                until: now + length,
                cause,
            };
        }
    }

    pub fn resume(&mut self, now: Moment) {
        self.pause = Pause::default();
        self.resumed = now;
        self.failures.strikes = [0; 2];
        self.failures.revised = now;
        self.failures.breaker.reset();
        if let Some(adaptive_gaps) = &mut self.adaptive_gaps {
            adaptive_gaps.quota.forget(now);
        }
    }

    /// Takes in another account of the same host. No wait that either knows of is lost, unless an
    /// operator has ended it since. Taking in the same account twice changes nothing.
    pub fn merge(&mut self, mut other: Self) {
        if other.last_end > self.last_end {
            self.last_end = other.last_end;
            self.last_gap = other.last_gap;
            self.asked = other.asked;
        } else if self.last_end == Moment::EPOCH {
            self.asked = self.asked.max(other.asked);
        }
        self.last_start = self.last_start.max(other.last_start);
        self.unrecorded_until = self.unrecorded_until.max(other.unrecorded_until);
        self.resumed = self.resumed.max(other.resumed);

        let unresumed_pauses = [other.pause, self.pause]
            .into_iter()
            .filter(|pause| pause.since >= self.resumed);
        self.pause = unresumed_pauses
            .max_by_key(|pause| pause.until)
            .unwrap_or_default();

        if let Some(adaptive_gaps) = &other.adaptive_gaps {
            self.adaptive_gaps
                .get_or_insert_default()
                .merge(adaptive_gaps);
        }
        if other.failures.revised > self.failures.revised {
            std::mem::swap(&mut self.failures, &mut other.failures);
        }
        let newer = &mut self.failures;
        let older = other.failures;
        newer.incidents = newer.incidents.max(older.incidents);
        // The newer answer came while the older breaker was open, so it was a straggler's.
        let is_older_open_longer =
            older.breaker.open_until() > newer.revised.max(newer.breaker.open_until());
        if is_older_open_longer && older.revised >= self.resumed {
            newer.breaker = older.breaker;
        }
    }

    /// The same history on another clock.
    pub fn shifted(mut self, offset: ClockOffset) -> Self {
        let own = [
            &mut self.last_start,
            &mut self.last_end,
            &mut self.unrecorded_until,
            &mut self.pause.since,
            &mut self.pause.until,
            &mut self.resumed,
            &mut self.failures.revised,
        ];
        let adaptive = self
            .adaptive_gaps
            .iter_mut()
            .flat_map(|adaptive_gaps| adaptive_gaps.moments());
        for moment in own
            .into_iter()
            .chain(self.failures.breaker.moments())
            .chain(adaptive)
        {
            *moment = moment.shifted(offset);
        }
        self
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(seconds: u64) -> Moment {
        Moment::EPOCH + Duration::from_secs(seconds)
    }

    fn paused(since: u64, length: u64) -> History {
        let mut history = History {
            last_end: at(since),
            ..History::default()
        };
        history.pause(
            at(since),
            Duration::from_secs(length),
            PauseCause::Status(429),
        );
        history
    }

    #[test]
    fn the_latest_closure_that_no_operator_has_ended_holds_in_any_order() {
        let mut resumed = History::default();
        resumed.resume(at(20));
        for (histories, closed_until) in [
            (vec![paused(10, 900), paused(30, 60)], 910),
            (vec![paused(10, 900), resumed.clone()], 0),
            (vec![paused(10, 900), resumed, paused(30, 60)], 90),
        ] {
            let merged = |histories: &mut dyn Iterator<Item = &History>| {
                histories.fold(History::default(), |mut sum, history| {
                    sum.merge(history.clone());
                    sum
                })
            };
            let once = merged(&mut histories.iter());
            assert_eq!(once.closed_until(), at(closed_until));
            assert_eq!(once, merged(&mut histories.iter().rev().chain(&histories)));
        }
    }
}
