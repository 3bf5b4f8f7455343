//! What each site was sent, from audit logs: the answer to an owner's complaint.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use jiff::Timestamp;
use serde::Serialize;

use super::line::{AuditAttempt, ParsedLine, VERSION};
use crate::rules::target::Host;
use crate::support::duration::Human;
use crate::support::text::printable;

/// Takes lines in any order.
#[derive(Default)]
pub struct ReportBuilder {
    only: Option<Host>,
    hosts: BTreeMap<String, HostLines>,
}

#[derive(Default)]
struct HostLines {
    report: HostReport,
    attempts: Vec<AuditAttempt>,
    resumes: Vec<Timestamp>,
}

/// The object of `report --json`. Lengths of time are seconds.
#[derive(Default, Serialize)]
pub struct HostReport {
    host: String,
    /// What clients asked for, and what the site got, retries included.
    requests: u64,
    sent: usize,
    first_sent: Option<Timestamp>,
    last_sent: Option<Timestamp>,
    /// From the end of a response to the next request; 0 if any overlapped.
    smallest_gap: Option<f64>,
    /// From one request to the next.
    smallest_interval: Option<f64>,
    statuses: BTreeMap<String, u64>,
    refusals: BTreeMap<String, u64>,
    pauses_obeyed: u64,
    pauses_broken: u64,
    clients: BTreeMap<String, u64>,
}

impl ReportBuilder {
    pub fn new(only: Option<Host>) -> Self {
        Self {
            only,
            ..Self::default()
        }
    }

    /// Says why, if the line is of no use.
    pub fn read(&mut self, line: &[u8]) -> Result<(), &'static str> {
        let line: ParsedLine<'_> =
            serde_json::from_slice(line).map_err(|_| "not a whole line of an audit log")?;
        if line.v > VERSION {
            return Err("written by a newer Courtesy");
        }
        let is_wanted = |host: &&str| self.only.as_ref().is_none_or(|only| only.as_str() == *host);
        let Some(host) = line.host.as_deref().filter(is_wanted) else {
            return Ok(());
        };
        let HostLines {
            report,
            attempts,
            resumes,
        } = self.hosts.entry(host.to_owned()).or_default();
        if let Some(action) = line.action {
            resumes.extend((action == "resume").then_some(line.time));
            return Ok(());
        }
        report.requests += 1;
        *report.clients.entry(line.client.into_owned()).or_default() += 1;
        if let Some(reason) = line.reason {
            *report.refusals.entry(reason).or_default() += 1;
        }
        attempts.extend(line.attempts);
        Ok(())
    }

    pub fn reports(self) -> impl Iterator<Item = HostReport> {
        self.hosts
            .into_iter()
            .map(|(host, lines)| lines.finish(host))
    }
}

impl HostLines {
    fn finish(self, host: String) -> HostReport {
        let Self {
            mut report,
            mut attempts,
            mut resumes,
        } = self;
        attempts.sort_unstable_by_key(|attempt| attempt.sent);
        resumes.sort_unstable();
        let smallest = |from: fn(&AuditAttempt) -> Timestamp| {
            let spans = attempts
                .array_windows()
                .map(|[one, next]| next.sent.duration_since(from(one)));
            spans.min().map(|span| span.as_secs_f64().max(0.0))
        };
        for attempt in &attempts {
            let status = attempt
                .status
                .map_or("none".into(), |status| status.to_string());
            *report.statuses.entry(status).or_default() += 1;
            let Some(until) = attempt.paused_until else {
                continue;
            };
            let resumed = resumes.get(resumes.partition_point(|time| *time < attempt.sent));
            let until = resumed.map_or(until, |resumed| until.min(*resumed));
            let next = attempts.get(attempts.partition_point(|other| other.sent <= attempt.ended));
            if next.is_some_and(|next| next.sent < until) {
                report.pauses_broken += 1;
            } else {
                report.pauses_obeyed += 1;
            }
        }
        HostReport {
            host,
            sent: attempts.len(),
            first_sent: attempts.first().map(|attempt| attempt.sent),
            last_sent: attempts.last().map(|attempt| attempt.sent),
            smallest_gap: smallest(|attempt| attempt.ended),
            smallest_interval: smallest(|attempt| attempt.sent),
            ..report
        }
    }
}

impl fmt::Display for HostReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}", printable(&self.host))?;
        let mut row = |label: &str, text: String| writeln!(f, "  {label:<14}{}", printable(&text));
        let span = (self.first_sent.zip(self.last_sent))
            .map(|(first, last)| format!(", from {first:.0} to {last:.0}"));
        row("sent", format!("{}{}", self.sent, span.unwrap_or_default()))?;
        if let Some((gap, interval)) = self.smallest_gap.zip(self.smallest_interval) {
            let [gap, interval] =
                [gap, interval].map(|seconds| Human(Duration::from_secs_f64(seconds)));
            row(
                "smallest gap",
                format!("{gap} after a response; {interval} from one request to the next"),
            )?;
        }
        row("answers", listed(&self.statuses))?;
        row("refused by us", listed(&self.refusals))?;
        row(
            "pauses",
            format!(
                "{} obeyed, {} broken",
                self.pauses_obeyed, self.pauses_broken
            ),
        )?;
        row("clients", listed(&self.clients))
    }
}

fn listed(counts: &BTreeMap<String, u64>) -> String {
    let items: Vec<String> = counts
        .iter()
        .map(|(name, count)| format!("{name} ({count})"))
        .collect();
    if items.is_empty() {
        "none".into()
    } else {
        items.join(", ")
    }
}
