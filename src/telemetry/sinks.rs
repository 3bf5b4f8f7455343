//! Writes finished request records to the metrics, the dashboard's history and the audit log.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwapOption;
use http::StatusCode;

use super::Usage;
use super::audit::{self, AuditAction, AuditAttempt, AuditLine, AuditLog, AuditLogError};
use super::metrics::METRICS;
use super::recent::RecentLog;
use super::record::{AttemptRecord, RequestRecord};
use crate::rules::refusal::Refusal;
use crate::support::clock;

/// The destinations for records that all the listeners of a process share.
pub struct RecordSinks {
    /// Empty if no audit log is configured. A reload may replace it.
    audit: ArcSwapOption<AuditLog>,
    pub recent: Arc<RecentLog>,
}

impl RecordSinks {
    pub fn start() -> Self {
        Self {
            audit: ArcSwapOption::empty(),
            recent: RecentLog::start(),
        }
    }

    /// Switches the audit log to `path`, or turns it off. If the path is unchanged, it stays open.
    pub fn audit_to(&self, path: Option<&Path>) -> Result<(), AuditLogError> {
        if self.audit.load().as_ref().map(|log| &*log.path) != path {
            let log = path.map(AuditLog::open).transpose()?;
            self.audit.store(log.map(Arc::new));
        }
        Ok(())
    }

    pub fn flush(&self) {
        if let Some(log) = &*self.audit.load() {
            log.flush();
        }
    }

    /// Writes an operator's `pause` (with its length) or `resume` to the audit log.
    pub fn record_action(&self, action: &str, host: &str, length: Option<Duration>) {
        if let Some(log) = &*self.audit.load() {
            log.append(&AuditAction {
                v: audit::VERSION,
                time: clock::now().date(clock::wall_offset()),
                client: "admin",
                kind: action,
                host,
                length: length.as_ref().map(Duration::as_secs_f64),
            });
        }
    }

    pub(super) fn record(&self, record: &RequestRecord) {
        METRICS
            .requests
            .with_label_values(&[record.client(), record.outcome.label()])
            .inc();
        if let Some(refusal) = record.refusal() {
            METRICS
                .refusals
                .with_label_values(&[refusal.reason.name()])
                .inc();
            if !refusal.reason.is_harmless() {
                self.recent.add_refusal(record, refusal);
            }
        }
        if let Some(host) = &record.host {
            METRICS.wait.observe(record.waited.as_secs_f64());
            let is_throttled = |attempt: &&AttemptRecord| {
                matches!(
                    attempt.status,
                    Some(StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE)
                )
            };
            host.count(Usage {
                requests: 1,
                refused: record.refusal().is_some().into(),
                sent: record.attempts.len() as u64,
                throttled: record.attempts.iter().filter(is_throttled).count() as u64,
            });
        }
        if let Some(log) = &*self.audit.load() {
            append(log, record);
        }
    }
}

/// Writes a request's line to the audit log.
fn append(log: &AuditLog, record: &RequestRecord) {
    let wall = clock::wall_offset();
    let attempt = |attempt: &AttemptRecord| AuditAttempt {
        sent: attempt.sent.date(wall),
        ended: attempt.ended.date(wall),
        status: attempt.status.map(u16::from),
        paused_until: attempt.paused_until.map(|until| until.date(wall)),
    };
    log.append(&AuditLine {
        v: audit::VERSION,
        time: record.arrived.date(wall),
        client: record.client(),
        method: record.method.as_ref().map(http::Method::as_str),
        url: record.target.as_ref().map(audit::redacted).as_deref(),
        host: record
            .target
            .as_ref()
            .map(|target| target.origin.host.as_str()),
        outcome: record.outcome.label(),
        status: record.outcome.status().map(u16::from),
        reason: record.refusal().map(|refusal| refusal.reason.name()),
        rule: record.refusal().and_then(Refusal::rule),
        waited: (record.waited.as_secs_f64() * 1e3).round() / 1e3,
        attempts: &record.attempts.iter().map(attempt).collect::<Vec<_>>(),
    });
}
