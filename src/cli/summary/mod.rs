//! A run's summary: the verdict, then what was lost and what to do, then the hosts.
//!
//! It fits on a screen, however large the run.

mod json;
mod losses;

use std::cmp::Reverse;
use std::collections::BTreeMap;

use bytesize::ByteSize;

pub use self::json::write_json;
use crate::store::RunRecord;
use crate::support::duration::Human;
use crate::support::text::counted;
use crate::telemetry::{CacheSavings, HostCounts};

/// How many lines the hosts get in a run that has lost something. A clean run gives them one.
const HOST_LINES: usize = 3;
/// How many things one line names.
const MAX_NAMED: usize = 8;

/// The lines of the summary. They hold text from sites, which the caller must make printable.
pub fn lines(record: &RunRecord) -> Vec<String> {
    let RunRecord { facts, total, .. } = record;
    let mut lines = vec![verdict(record)];
    lines.extend(caveats(record));
    lines.extend(losses::lines(record));
    if !total.went_around.is_empty() {
        lines.push(format!(
            "went around, with no rule applied: {}",
            largest(&total.went_around, MAX_NAMED)
        ));
        lines.push(
            "  Name the job's own services with --passthrough. For the rest, such as a site that \
             refused the connection, see docs/capture.md."
                .into(),
        );
    }
    let is_clean = lines.len() == 1;
    let all = sum(total.hosts.values());
    lines.extend(host_lines(
        &total.hosts,
        if is_clean { 1 } else { HOST_LINES },
    ));
    if !total.services.is_empty() {
        lines.push(format!(
            "services, not crawled: {}",
            largest(&total.services, MAX_NAMED)
        ));
    }
    if let Some((host, left)) = facts.paused.iter().max_by_key(|(_, left)| **left) {
        let others = and_more(facts.paused.len() - 1);
        lines.push(format!(
            "still paused at the end: {host} for {}{others}",
            Human(*left)
        ));
    }
    if all.paced_assets > 0 {
        lines.push(format!(
            "{} of the pages' assets each waited for a turn, as a page does. \
             To load pages faster, pass --skip image,media,font",
            all.paced_assets
        ));
    }
    if all.saving.lost_to_cookies > 0 {
        lines.push(format!(
            "Requests that missed the cache only because their cookies had changed: {}. \
             If the pages don't depend on those, set ignore_cookies = true under [cache]",
            all.saving.lost_to_cookies
        ));
    }
    if record.lost() > 0 && record.is_kept {
        lines.push(format!(
            "to list the lost URLs whole: courtesy runs lost {}",
            facts.id
        ));
    }
    lines
}

fn verdict(record: &RunRecord) -> String {
    let around = match record.total.went_around.values().sum() {
        0 if record.facts.was_captured => "no connection went around".into(),
        0 => "no connection was seen going around".into(),
        count => format!("{} went around", counted(count, "connection")),
    };
    let at_least = if record.is_complete() {
        ""
    } else {
        "at least "
    };
    let got = counted(record.facts.pages_got, "page");
    let got_at_least = record
        .facts
        .why_incomplete
        .as_ref()
        .map_or("", |_| at_least);
    format!(
        "got {got_at_least}{got}, lost {at_least}{}; {around}",
        record.lost()
    )
}

/// Why the verdict may not be the whole truth.
fn caveats(record: &RunRecord) -> Vec<String> {
    let RunRecord { facts, total, .. } = record;
    let mut lines = Vec::from_iter(facts.ended.is_none().then(|| {
        if record.is_running {
            "it is still running, so its record is incomplete".into()
        } else {
            "it was killed, so its last requests and those that it held are missing".into()
        }
    }));
    if let Some(code @ 1..) = facts.exit_code {
        lines.push(format!(
            "the scraper exited with {code}, so it may have stopped early"
        ));
    }
    if let Some(cause) = &facts.why_incomplete {
        lines.push(match facts.unlisted_losses {
            0 => format!("the record is incomplete: {cause}"),
            count => format!(
                "the record lacks {}: {cause}",
                counted(count, "lost request")
            ),
        });
    }
    let rejected = &facts.rejected_certificates;
    if rejected.count > 0 {
        let hosts = rejected.first.join(", ");
        lines.push(format!(
            "a client rejected our certificate for {hosts}: it does not trust our CA"
        ));
        lines
            .push("  Have it trust the file that SSL_CERT_FILE names; see docs/clients.md.".into());
    } else if total.hosts.is_empty() && total.services.is_empty() && record.is_complete() {
        lines.push(
            "warning: the command sent nothing through the proxy. \
             Loopback addresses go direct unless --allow-network covers them."
                .into(),
        );
        lines.extend((!facts.was_captured).then(|| {
            "  Without capture, a client that ignores the proxy variables goes direct, \
             often unseen; see docs/capture.md."
                .into()
        }));
    }
    lines
}

/// At most `limit` lines. The hosts with the most trouble come first, and the rest share the last.
fn host_lines(hosts: &BTreeMap<String, HostCounts>, limit: usize) -> Vec<String> {
    let mut hosts: Vec<_> = hosts.iter().collect();
    hosts.sort_by_cached_key(|(_, counts)| {
        let fine: u64 = counts.statuses.range(..400).map(|(_, count)| count).sum();
        Reverse((counts.requests().saturating_sub(fine), fine))
    });
    let (named, rest) = hosts.split_at(if hosts.len() > limit {
        limit - 1
    } else {
        hosts.len()
    });
    let mut lines: Vec<_> = named
        .iter()
        .map(|(host, counts)| describe(host, counts))
        .collect();
    if !rest.is_empty() {
        let more = if named.is_empty() { "" } else { " more" };
        let counts = sum(rest.iter().map(|(_, counts)| *counts));
        lines.push(describe(&format!("{}{more} hosts", rest.len()), &counts));
    }
    lines
}

fn describe(name: &str, counts: &HostCounts) -> String {
    let mut parts = vec![format!("{} sent", counts.sent)];
    if !counts.statuses.is_empty() {
        parts.push(format!(
            "answered {}",
            largest(&counts.statuses, MAX_NAMED / 2)
        ));
    }
    if !counts.refused.is_empty() {
        parts.push(format!(
            "refused by Courtesy: {}",
            largest(&counts.refused, MAX_NAMED / 2)
        ));
    }
    for (count, what) in [(counts.skipped, "skipped"), (counts.abandoned, "abandoned")] {
        parts.extend((count > 0).then(|| format!("{count} {what}")));
    }
    let size = |bytes| ByteSize(bytes).display().iec();
    let CacheSavings {
        requests, bytes, ..
    } = counts.saving;
    parts.extend(
        (requests + bytes > 0).then(|| format!("{requests} spared by the cache ({})", size(bytes))),
    );
    parts.push(format!(
        "{}, waited {}",
        size(counts.bytes),
        Human(counts.waited)
    ));
    format!(
        "{name}: {}, {}",
        counted(counts.requests(), "request"),
        parts.join("; ")
    )
}

/// The things with the highest counts, like `200 (9), 404 (1)`.
fn largest<K: std::fmt::Display>(counts: &BTreeMap<K, u64>, limit: usize) -> String {
    let mut sorted: Vec<_> = counts.iter().collect();
    sorted.sort_by_key(|(_, count)| Reverse(**count));
    let named = sorted
        .iter()
        .take(limit)
        .map(|(name, count)| format!("{name} ({count})"));
    named.collect::<Vec<_>>().join(", ") + &and_more(counts.len().saturating_sub(limit))
}

fn and_more(count: usize) -> String {
    if count == 0 {
        String::new()
    } else {
        format!(" and {count} more")
    }
}

fn sum<'a>(hosts: impl Iterator<Item = &'a HostCounts>) -> HostCounts {
    let mut all = HostCounts::default();
    hosts.for_each(|counts| all.add(counts));
    all
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::LossCount;

    #[test]
    fn ten_thousand_hosts_take_three_lines_if_all_went_well_and_a_screen_if_not() {
        let mut record = RunRecord {
            is_kept: true,
            ..RunRecord::default()
        };
        record.facts.ended = Some(jiff::Timestamp::UNIX_EPOCH);
        record.facts.exit_code = Some(0);
        let names = || (0..10_000).map(|host| format!("shop{host}.test"));
        let counts = |status| HostCounts {
            answered: 1,
            statuses: [(status, 1)].into(),
            ..HostCounts::default()
        };
        record.total.hosts = names().zip((200..400).cycle().map(counts)).collect();
        record.total.services = names().map(|name| (name, 1)).collect();
        assert_eq!(lines(&record).len(), 3);

        record.total.went_around = record.total.services.clone();
        record.facts.paused = names()
            .map(|name| (name, std::time::Duration::ZERO))
            .collect();
        for kind in [
            "abandoned",
            "block_page",
            "site_refused",
            "site_failed",
            "upstream_dns",
        ] {
            record.losses.push(LossCount {
                kind: kind.into(),
                count: 1000,
                examples: names()
                    .take(3)
                    .map(|name| format!("https://{name}/"))
                    .collect(),
            });
        }
        let lines = lines(&record);
        assert!(
            lines.len() <= 24 && lines.iter().all(|line| line.len() < 240),
            "{lines:#?}"
        );
    }
}
