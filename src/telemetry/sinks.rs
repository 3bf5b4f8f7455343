//! The books that all the listeners of a process share.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwapOption;
use http::StatusCode;

use super::audit::{self, Action, Attempt, AuditLog, Line};
use super::metrics::METRICS;
use super::recent::Recent;
use super::record::{Entry, Sending};
use crate::app::Error;
use crate::rules::refusal::Refusal;
use crate::scheduler::Usage;
use crate::support::clock::{Moment, Shift};

pub struct Ledger {
    audit: ArcSwapOption<AuditLog>,
    pub recent: Arc<Recent>,
}

impl Ledger {
    pub fn start() -> Self {
        Self {
            audit: ArcSwapOption::empty(),
            recent: Recent::start(),
        }
    }

    pub fn audit_to(&self, path: Option<&Path>) -> Result<(), Error> {
        if self.audit.load().as_ref().map(|log| &*log.path) != path {
            self.audit
                .store(path.map(AuditLog::open).transpose()?.map(Arc::new));
        }
        Ok(())
    }

    pub fn flush(&self) {
        if let Some(log) = &*self.audit.load() {
            log.flush();
        }
    }

    /// An operator's `pause`, with its length, or `resume`.
    pub fn record_action(&self, action: &str, host: &str, length: Option<Duration>) {
        if let Some(log) = &*self.audit.load() {
            log.append(&Action {
                v: audit::VERSION,
                time: Moment::now().date(Shift::to_wall()),
                client: "admin",
                kind: action,
                host,
                length: length.as_ref().map(Duration::as_secs_f64),
            });
        }
    }

    pub(super) fn record(&self, entry: &Entry) {
        METRICS
            .requests
            .with_label_values(&[entry.client(), entry.fate.outcome()])
            .inc();
        if let Some(refusal) = entry.refusal() {
            METRICS
                .refusals
                .with_label_values(&[refusal.reason.name()])
                .inc();
            self.recent.note(entry, refusal);
        }
        if let Some(gate) = &entry.gate {
            METRICS.wait.observe(entry.waited.as_secs_f64());
            let is_throttled = |sending: &&Sending| {
                matches!(
                    sending.status,
                    Some(StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE)
                )
            };
            gate.count(Usage {
                requests: 1,
                refused: entry.refusal().is_some().into(),
                sent: entry.sendings.len() as u64,
                throttled: entry.sendings.iter().filter(is_throttled).count() as u64,
            });
        }
        if let Some(log) = &*self.audit.load() {
            append(log, entry);
        }
    }
}

fn append(log: &AuditLog, entry: &Entry) {
    let wall = Shift::to_wall();
    let attempt = |sending: &Sending| Attempt {
        sent: sending.sent.date(wall),
        ended: sending.ended.date(wall),
        status: sending.status.map(u16::from),
        paused_until: sending.paused_until.map(|until| until.date(wall)),
    };
    log.append(&Line {
        v: audit::VERSION,
        time: entry.arrived.date(wall),
        client: entry.client(),
        method: entry.method.as_ref().map(http::Method::as_str),
        url: entry.target.as_ref().map(audit::redacted).as_deref(),
        host: entry
            .target
            .as_ref()
            .map(|target| target.origin.host.as_str()),
        outcome: entry.fate.outcome(),
        status: entry.fate.status().map(u16::from),
        reason: entry.refusal().map(|refusal| refusal.reason.name()),
        rule: entry.refusal().and_then(Refusal::rule),
        waited: (entry.waited.as_secs_f64() * 1e3).round() / 1e3,
        attempts: &entry.sendings.iter().map(attempt).collect::<Vec<_>>(),
    });
}
