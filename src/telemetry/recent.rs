//! The last few minutes of request counts, and the latest refusals, for the dashboard.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use parking_lot::Mutex;
use serde::Serialize;

use super::audit;
use super::metrics::METRICS;
use super::record::RequestRecord;
use crate::rules::refusal::Refusal;
use crate::support::periodic::spawn_periodic;

const SAMPLE_INTERVAL: Duration = Duration::from_secs(2);
/// Enough to span ten minutes.
const MAX_SAMPLES: usize = 301;
const MAX_REFUSALS: usize = 100;
/// URLs and details are cut to this many bytes.
const MAX_TEXT: usize = 1000;

/// The history as the admin API serves it. Both lists have the oldest item first.
#[derive(Default, Clone, Serialize)]
pub struct RecentActivity {
    timeline: VecDeque<Sample>,
    refusals: VecDeque<RecentRefusal>,
}

/// One point of the timeline. Its figures are totals since the process started.
#[derive(Clone, Serialize)]
struct Sample {
    time: Timestamp,
    outcomes: BTreeMap<String, f64>,
    /// The seconds for which requests were held.
    waited: f64,
    /// The number of requests that `waited` is summed over.
    waits: u64,
}

#[derive(Clone, Serialize)]
struct RecentRefusal {
    time: Timestamp,
    client: String,
    host: Option<String>,
    url: Option<String>,
    reason: &'static str,
    rule: Option<String>,
    detail: String,
}

/// Keeps [`RecentActivity`] up to date, by sampling the metrics every [`SAMPLE_INTERVAL`].
#[derive(Default)]
pub struct RecentLog(Mutex<RecentActivity>);

impl RecentLog {
    pub fn start() -> Arc<Self> {
        let recent = Arc::new(Self::default());
        recent.sample();
        spawn_periodic(SAMPLE_INTERVAL, &recent, Self::sample);
        recent
    }

    pub fn snapshot(&self) -> RecentActivity {
        self.0.lock().clone()
    }

    pub(super) fn add_refusal(&self, record: &RequestRecord, refusal: &Refusal) {
        let cut = |text: &str| text[..text.floor_char_boundary(MAX_TEXT)].to_owned();
        let refused = RecentRefusal {
            time: Timestamp::now(),
            client: record.client().to_owned(),
            host: record
                .target
                .as_ref()
                .map(|target| target.origin.host.to_string()),
            url: record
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
        let waited = METRICS.wait.get_sample_sum();
        let waits = METRICS.wait.get_sample_count();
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

/// Appends to a ring buffer of `limit` items, dropping the oldest if it is full.
fn push<T>(ring: &mut VecDeque<T>, item: T, limit: usize) {
    if ring.len() == limit {
        ring.pop_front();
    }
    ring.push_back(item);
}
