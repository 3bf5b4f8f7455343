//! The record of what became of each request. It is written once, when the request is over.

pub mod audit;
pub mod log;
pub mod metrics;
mod recent;
mod record;
mod recorder;
mod run_stats;
mod sinks;

use std::sync::Arc;

use http::Method;
use tracing::debug;

pub use self::recent::Lately;
use self::record::Entry;
pub use self::record::{Fate, Saving};
pub use self::recorder::Receipt;
pub use self::run_stats::{Counts, Tally, Update};
pub use self::sinks::Ledger;
use crate::rules::target::Target;
use crate::support::log_throttle::Throttle;
use crate::support::text::printable;

/// Everywhere that the requests of one listener are recorded.
pub struct Books {
    ledger: Arc<Ledger>,
    tally: Option<Arc<Tally>>,
    mentioned: Throttle,
}

impl Books {
    pub fn new(ledger: Arc<Ledger>, tally: Option<Arc<Tally>>) -> Self {
        Self {
            ledger,
            tally,
            mentioned: Throttle::default(),
        }
    }

    pub fn open(self: &Arc<Self>, method: Option<Method>) -> Arc<Receipt> {
        Arc::new(Receipt::new(self.clone(), method))
    }

    fn record(&self, entry: &Entry) {
        self.ledger.record(entry);
        if let Some(tally) = &self.tally {
            tally.record(entry);
        }
        if let (Some(method), Some(Target { origin, path })) = (&entry.method, &entry.target) {
            let fate = entry
                .refusal()
                .map_or(entry.fate.outcome(), |refusal| refusal.reason.name());
            debug!(
                "{} {method} {origin}{} {fate}",
                entry.client(),
                printable(path.path())
            );
        }
    }
}
