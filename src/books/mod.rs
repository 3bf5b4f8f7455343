//! The record of what became of each request. It is written once, when the request is over.

mod tally;

use std::sync::Arc;
use std::time::Duration;

use http::{Method, StatusCode};
use parking_lot::Mutex;
use tracing::{debug, info};

pub use self::tally::{Counts, Tally, Update};
use crate::charter::Site;
use crate::clock::Moment;
use crate::log::Throttle;
use crate::refusal::{Reason, Refusal};
use crate::target::Target;
use crate::text::printable;

#[derive(Debug, Clone, Default)]
pub enum Fate {
    /// Its client left before the answer.
    #[default]
    Abandoned,
    Forwarded(StatusCode),
    /// Answered from a copy, without asking the site.
    Cached(StatusCode),
    Tunnelled(StatusCode),
    Refused(Refusal),
}

#[derive(Debug, Default)]
pub struct Entry {
    /// None for a request too malformed to have one.
    pub method: Option<Method>,
    pub target: Option<Target>,
    pub fate: Fate,
    pub waited: Duration,
    pub sent: u64,
}

/// Everywhere that the requests of one listener are recorded.
pub struct Books {
    tally: Option<Arc<Tally>>,
    mentioned: Throttle,
}

impl Books {
    pub fn new(tally: Option<Arc<Tally>>) -> Self {
        Self {
            tally,
            mentioned: Throttle::default(),
        }
    }

    pub fn open(self: &Arc<Self>, method: Option<Method>) -> Arc<Receipt> {
        Arc::new(Receipt {
            books: self.clone(),
            entry: Mutex::new(Entry {
                method,
                ..Entry::default()
            }),
        })
    }

    fn record(&self, entry: &Entry) {
        if let Some(tally) = &self.tally {
            tally.record(entry);
        }
        if let (Some(method), Some(Target { origin, path })) = (&entry.method, &entry.target) {
            let fate = match &entry.fate {
                Fate::Abandoned => "abandoned",
                Fate::Forwarded(status) | Fate::Cached(status) | Fate::Tunnelled(status) => {
                    status.as_str()
                }
                Fate::Refused(refusal) => refusal.reason.name(),
            };
            debug!("{method} {origin}{} {fate}", printable(path.path()));
        }
    }
}

/// One request's entry while it is being written. It goes into the books when its last holder
/// lets go, so no way of ending can skip that.
pub struct Receipt {
    books: Arc<Books>,
    entry: Mutex<Entry>,
}

impl Receipt {
    pub fn bound_for(&self, target: &Target) {
        self.entry.lock().target = Some(target.clone());
    }

    pub fn visiting(&self, site: &Site) {
        if let Some(tally) = &self.books.tally {
            tally.watch(site);
        }
    }

    /// Counts the request as held until the guard drops.
    pub fn hold(&self) -> Held<'_> {
        if let Some(tally) = &self.books.tally {
            tally.change_held(1);
        }
        Held {
            receipt: self,
            since: Moment::now(),
        }
    }

    pub fn waited(&self) -> Duration {
        self.entry.lock().waited
    }

    pub fn sending(&self) {
        self.entry.lock().sent += 1;
    }

    pub fn settle(&self, fate: Fate) {
        let mut entry = self.entry.lock();
        // The first of a kind for a site is logged, since a scraper may never show its own.
        // A robots.txt that fails has a line already.
        if let Fate::Refused(Refusal { reason, detail, .. }) = &fate
            && *reason != Reason::RobotsUnreachable
            && (self.books.mentioned)
                .is_news((entry.target.as_ref().map(|target| &target.origin), reason))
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
        if let Some(tally) = &self.receipt.books.tally {
            tally.change_held(-1);
        }
    }
}
