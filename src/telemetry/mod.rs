//! Request records, metrics, the audit log and the operator's log.
//!
//! Each request has an [`OpenRecord`], which is filled in as it proceeds. When the request is over,
//! its listener's [`RequestRecorder`] writes it, once, to the process's [`RecordSinks`].

pub mod audit;
pub mod log;
pub mod metrics;
mod recent;
mod record;
mod recorder;
mod run_stats;
mod sinks;
mod usage;

use std::sync::Arc;

use http::Method;
use tracing::debug;

pub use self::recent::RecentActivity;
use self::record::RequestRecord;
pub use self::record::{ANONYMOUS, CacheSavings, RequestOutcome};
pub use self::recorder::OpenRecord;
pub use self::run_stats::{HostCounts, RunStats, RunUpdate};
pub use self::sinks::RecordSinks;
pub use self::usage::{MeteredHost, Usage};
use crate::rules::target::Target;
use crate::support::log_throttle::LogThrottle;
use crate::support::text::printable;

/// Opens a record for each request of one listener, and writes it out when the request is over.
pub struct RequestRecorder {
    sinks: Arc<RecordSinks>,
    /// Set for the listener of a `run`, which shows a status line and a summary.
    stats: Option<Arc<RunStats>>,
    log_throttle: LogThrottle,
}

impl RequestRecorder {
    pub fn new(sinks: Arc<RecordSinks>, stats: Option<Arc<RunStats>>) -> Self {
        Self {
            sinks,
            stats,
            log_throttle: LogThrottle::default(),
        }
    }

    pub fn open(self: &Arc<Self>, method: Option<Method>) -> Arc<OpenRecord> {
        Arc::new(OpenRecord::new(self.clone(), method))
    }

    fn record(&self, record: &RequestRecord) {
        self.sinks.record(record);
        if let Some(stats) = &self.stats {
            stats.record(record);
        }
        if let (Some(method), Some(Target { origin, path })) = (&record.method, &record.target) {
            let ending = record
                .refusal()
                .map_or(record.outcome.label(), |refusal| refusal.reason.name());
            debug!(
                "{} {method} {origin}{} {ending}",
                record.client(),
                printable(path.path())
            );
        }
    }
}
