//! One request's entry while it is being written.

use std::sync::Arc;
use std::time::Duration;

use http::{Method, StatusCode};
use parking_lot::Mutex;
use tracing::info;

use super::Books;
use super::metrics::METRICS;
use super::record::{Entry, Fate, Saving, Sending};
use crate::proxy::{Client, Site};
use crate::rules::refusal::{Reason, Refusal};
use crate::rules::target::Target;
use crate::support::clock::Moment;
use crate::support::text::printable;

/// It goes into the books when its last holder lets go, so no way of ending can skip that.
pub struct Receipt {
    books: Arc<Books>,
    entry: Mutex<Entry>,
}

impl Receipt {
    pub(super) fn new(books: Arc<Books>, method: Option<Method>) -> Self {
        let entry = Entry {
            arrived: Moment::now(),
            method,
            ..Entry::default()
        };
        Self {
            books,
            entry: entry.into(),
        }
    }

    pub fn bound_for(&self, target: &Target) {
        self.entry.lock().target = Some(target.clone());
    }

    pub fn sent_by(&self, client: &Client) {
        self.entry.lock().client = Some(client.name.clone());
    }

    pub fn visiting(&self, site: &Site) {
        self.entry.lock().gate = Some(site.gate.clone());
        if let Some(tally) = &self.books.tally {
            tally.watch(site);
        }
    }

    /// Counts the request as held until the guard drops.
    pub fn hold(&self) -> Held<'_> {
        if let Some(tally) = &self.books.tally {
            tally.change_held(1);
        }
        METRICS.waiting.inc();
        Held {
            receipt: self,
            since: Moment::now(),
        }
    }

    pub fn waited(&self) -> Duration {
        self.entry.lock().waited
    }

    pub fn saved(&self, saving: Saving) {
        self.entry.lock().saving += saving;
        METRICS.spared_requests.inc_by(saving.requests);
        METRICS.spared_bytes.inc_by(saving.bytes);
    }

    pub fn sending(&self) {
        self.entry.lock().sendings.push(Sending {
            sent: Moment::now(),
            ..Sending::default()
        });
    }

    pub fn answered(&self, status: StatusCode, paused_until: Option<Moment>) {
        if let Some(sending) = self.entry.lock().sendings.last_mut() {
            (sending.status, sending.paused_until) = (Some(status), paused_until);
            METRICS
                .upstream
                .observe((Moment::now() - sending.sent).as_secs_f64());
            METRICS
                .upstream_responses
                .with_label_values(&[status.as_str()])
                .inc();
        }
    }

    /// Ends the attempt that is out, if one is.
    pub fn ended(&self) {
        let sendings = &mut self.entry.lock().sendings;
        if let Some(sending) = sendings
            .last_mut()
            .filter(|sending| sending.ended == Moment::EPOCH)
        {
            sending.ended = Moment::now();
        }
    }

    pub fn settle(&self, fate: Fate) {
        let mut entry = self.entry.lock();
        // The first of a kind for a site is logged, since a scraper may never show its own.
        // A robots.txt that fails has a line already.
        if let Fate::Refused(Refusal { reason, detail, .. }) = &fate
            && *reason != Reason::RobotsUnreachable
            && let is_about_client = matches!(
                reason,
                Reason::AuthRequired
                    | Reason::ClientRateExceeded
                    | Reason::Overloaded
                    | Reason::StoreUnavailable
            )
            && let origin = entry
                .target
                .as_ref()
                .map(|target| &target.origin)
                .filter(|_| !is_about_client)
            && self.books.mentioned.is_news((origin, reason))
        {
            info!(
                "refused with {} {}: {}",
                reason.status().as_u16(),
                reason.name(),
                printable(detail)
            );
        }
        entry.fate = fate;
    }
}

impl Drop for Receipt {
    fn drop(&mut self) {
        self.books.record(self.entry.get_mut());
    }
}

pub struct Held<'a> {
    receipt: &'a Receipt,
    since: Moment,
}

impl Drop for Held<'_> {
    fn drop(&mut self) {
        self.receipt.entry.lock().waited += Moment::now() - self.since;
        METRICS.waiting.dec();
        if let Some(tally) = &self.receipt.books.tally {
            tally.change_held(-1);
        }
    }
}
