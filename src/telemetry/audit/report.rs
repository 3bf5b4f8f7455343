//! Summarises from audit logs what each site was sent, for answering a site owner's complaint.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use jiff::Timestamp;
use serde::Serialize;

use super::line::{AuditAttempt, ParsedLine, VERSION};
use crate::rules::target::Host;
use crate::support::duration::Human;
use crate::support::text::printable;

/// Collects audit lines, in any order, into one report for each host.
#[derive(Default)]
pub struct ReportBuilder {
    /// If set, the lines of all other hosts are ignored.
    only: Option<Host>,
    hosts: BTreeMap<String, HostLines>,
}

/// What has been read of one host so far.
#[derive(Default)]
struct HostLines {
    report: HostReport,
    attempts: Vec<AuditAttempt>,
    /// When an operator resumed the host, which ends a pause early.
    resumes: Vec<Timestamp>,
}

/// One host's report, and the JSON object of `report --json`. Lengths of time are in seconds.
#[derive(Default, Serialize)]
pub struct HostReport {
    host: String,
    /// The requests that clients made.
    requests: u64,
    /// The requests that the site received, retries included.
    sent: usize,
    first_sent: Option<Timestamp>,
    last_sent: Option<Timestamp>,
    /// The shortest time from the end of a response to the next request; 0 if any overlapped.
    smallest_gap: Option<f64>,
    /// The shortest time from the start of one request to the start of the next.
    smallest_interval: Option<f64>,
    statuses: BTreeMap<String, u64>,
    refusals: BTreeMap<String, u64>,
    pauses_obeyed: u64,
    /// The pauses during which a request was sent all the same.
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

    /// Adds one line of a log. If the line can't be used, the error says why.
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

/// Formats counts as `name (count), name (count)`.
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
