//! The record of what became of each request. It is written once, when the request is over.

mod entry;
mod ledger;
mod receipt;
mod recent;
mod tally;

use std::sync::Arc;

use http::Method;
use tracing::debug;

use self::entry::Entry;
pub use self::entry::{Fate, Saving};
pub use self::ledger::Ledger;
pub use self::receipt::Receipt;
pub use self::recent::Lately;
pub use self::tally::{Counts, Tally, Update};
use crate::log::Throttle;
use crate::target::Target;
use crate::text::printable;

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
