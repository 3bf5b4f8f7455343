//! The last few minutes, for the dashboard.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use parking_lot::Mutex;
use serde::Serialize;

use super::audit;
use super::metrics::METRICS;
use super::record::Entry;
use crate::rules::refusal::Refusal;
use crate::support::periodic;

const SAMPLE_INTERVAL: Duration = Duration::from_secs(2);
const MAX_SAMPLES: usize = 301;
const MAX_REFUSALS: usize = 100;
/// URLs and details are cut to this many bytes.
const MAX_TEXT: usize = 1000;

/// The oldest come first.
#[derive(Default, Clone, Serialize)]
pub struct Lately {
    timeline: VecDeque<Sample>,
    refusals: VecDeque<Refused>,
}

/// Totals since the start.
#[derive(Clone, Serialize)]
struct Sample {
    time: Timestamp,
    outcomes: BTreeMap<String, f64>,
    waited: f64,
    waits: u64,
}

#[derive(Clone, Serialize)]
struct Refused {
    time: Timestamp,
    client: String,
    host: Option<String>,
    url: Option<String>,
    reason: &'static str,
    rule: Option<String>,
    detail: String,
}

#[derive(Default)]
pub struct Recent(Mutex<Lately>);

impl Recent {
    pub fn start() -> Arc<Self> {
        let recent = Arc::new(Self::default());
        recent.sample();
        periodic::every(SAMPLE_INTERVAL, &recent, Self::sample);
        recent
    }

    pub fn snapshot(&self) -> Lately {
        self.0.lock().clone()
    }

    pub(super) fn note(&self, entry: &Entry, refusal: &Refusal) {
        let cut = |text: &str| text[..text.floor_char_boundary(MAX_TEXT)].to_owned();
        let refused = Refused {
            time: Timestamp::now(),
            client: entry.client().to_owned(),
            host: entry
                .target
                .as_ref()
                .map(|target| target.origin.host.to_string()),
            url: entry
                .target
                .as_ref()
                .map(|target| cut(&audit::redacted(target))),
            reason: refusal.reason.name(),
            rule: refusal.rule().map(cut),
            detail: cut(&refusal.detail),
        };
        push(&mut self.0.lock().refusals, refused, MAX_REFUSALS);
    }

    fn sample(&self) {
        let mut outcomes = BTreeMap::new();
        for (outcome, count) in METRICS.request_counts().into_values().flatten() {
            *outcomes.entry(outcome).or_default() += count;
        }
        let (waited, waits) = (
            METRICS.wait.get_sample_sum(),
            METRICS.wait.get_sample_count(),
        );
        push(
            &mut self.0.lock().timeline,
            Sample {
                time: Timestamp::now(),
                outcomes,
                waited,
                waits,
            },
            MAX_SAMPLES,
        );
    }
}

fn push<T>(ring: &mut VecDeque<T>, item: T, limit: usize) {
    if ring.len() == limit {
        ring.pop_front();
    }
    ring.push_back(item);
}
