//! The series that have a `host` label, and which hosts get one.

use std::cmp::Reverse;
use std::collections::HashSet;
use std::time::Duration;

use prometheus::{GaugeVec, IntCounterVec, IntGauge};

use crate::config::Sites;
use crate::rules::pace_key::Unit;
use crate::scheduler::{Pacer, Status, Usage};
use crate::support::clock::Moment;
use crate::telemetry::metrics::Maker;

const MAX_LABELS: usize = 200;
const OTHER: &str = "other";
/// A host that is open, and has been asked for nothing for this long, gives up its label.
const IDLE: Duration = Duration::from_mins(10);

pub struct HostMetrics {
    counters: [IntCounterVec; 4],
    gauges: [GaugeVec; 5],
    known: IntGauge,
    paused: IntGauge,
    open_breakers: IntGauge,
    labelled: HashSet<Unit>,
}

/// To a label: whether a host is in trouble, and how busy it is.
type Claim = (bool, u64);

/// One host, or several taken together.
#[derive(Default)]
struct Reading {
    /// Since the last survey.
    usage: Usage,
    waiting: usize,
    in_flight: usize,
    open_breakers: usize,
    closed_for: Duration,
    gap: Duration,
}

impl Reading {
    fn add(&mut self, other: &Self) {
        self.usage += other.usage;
        self.waiting += other.waiting;
        self.in_flight += other.in_flight;
        self.open_breakers += other.open_breakers;
        self.closed_for = self.closed_for.max(other.closed_for);
        self.gap = self.gap.max(other.gap);
    }

    /// Trouble comes first, then work. A label in hand counts double, so that labels don't churn.
    fn claim(&self, is_labelled: bool) -> Claim {
        let is_troubled = !self.closed_for.is_zero() || self.usage.throttled > 0;
        let work = self.usage.requests + (self.waiting + self.in_flight) as u64;
        (is_troubled, if is_labelled { 2 * work + 1 } else { work })
    }
}

impl HostMetrics {
    pub fn new(new: &Maker) -> Self {
        let counter = |name, help| new.counters(name, help, &["host"]);
        let gauge = |name, help| new.gauges(name, help, &["host"]);
        Self {
            counters: [
                counter("host_requests_total", "Requests of clients for a host."),
                counter(
                    "host_refusals_total",
                    "Those of them that Courtesy refused.",
                ),
                counter("host_sent_total", "Attempts that went out to a host."),
                counter(
                    "host_throttled_total",
                    "Those of them that drew a 429 or 503.",
                ),
            ],
            gauges: [
                gauge("host_waiting_requests", "Requests held for a host."),
                gauge("host_in_flight_requests", "Requests in flight to a host."),
                gauge("host_breaker_open", "Whether a host's breaker is open."),
                gauge("host_paused_seconds", "How much longer a host is closed."),
                gauge("host_gap_seconds", "The gap that a host is given."),
            ],
            known: new.gauge("known_hosts", "Hosts in memory."),
            paused: new.gauge(
                "paused_hosts",
                "Hosts that are closed by a pause or an open breaker.",
            ),
            open_breakers: new.gauge("open_breakers", "Hosts whose breaker is open."),
            labelled: HashSet::new(),
        }
    }

    pub fn survey(&mut self, pacer: &Pacer, sites: &Sites) {
        let now = Moment::now();
        let mut rest = Reading {
            usage: pacer.take_forgotten_usage(),
            ..Reading::default()
        };
        let mut chosen = Vec::new();
        let keep_best = |chosen: &mut Vec<(Reverse<Claim>, Unit, Reading)>, rest: &mut Reading| {
            chosen.sort_unstable_by(|a, b| Ord::cmp(&(&a.0, &a.1), &(&b.0, &b.1)));
            chosen
                .drain(MAX_LABELS.min(chosen.len())..)
                .for_each(|(.., reading)| rest.add(&reading));
        };
        let (mut known, mut paused, mut open_breakers) = (0, 0, 0);
        pacer.each_gate(|gate| {
            let (status, usage) = (gate.status(), gate.take_unreported_usage());
            let is_breaker_open = status.history.conduct.breaker.open_until() > now;
            let reading = Reading {
                usage,
                waiting: status.waiting,
                in_flight: status.in_flight,
                open_breakers: is_breaker_open.into(),
                closed_for: status.history.closed_until() - now,
                gap: status.gap(&sites.unit_policy(&status.unit).pace).length,
            };
            known += 1;
            paused += i64::from(!reading.closed_for.is_zero());
            open_breakers += i64::from(is_breaker_open);
            if is_idle(&status, usage, now) || status.unit.as_str() == OTHER {
                return rest.add(&reading);
            }
            chosen.push((
                Reverse(reading.claim(self.labelled.contains(&status.unit))),
                status.unit,
                reading,
            ));
            if chosen.len() > 4 * MAX_LABELS {
                keep_best(&mut chosen, &mut rest);
            }
        });
        keep_best(&mut chosen, &mut rest);

        self.known.set(known);
        self.paused.set(paused);
        self.open_breakers.set(open_breakers);
        self.relabel(chosen.iter().map(|(_, unit, _)| unit.clone()).collect());
        self.show(OTHER, &rest);
        for (_, unit, reading) in &chosen {
            self.show(unit.as_str(), reading);
        }
    }

    fn relabel(&mut self, labelled: HashSet<Unit>) {
        for label in self
            .labelled
            .difference(&labelled)
            .map(|unit| [unit.as_str()])
        {
            for counter in &self.counters {
                counter.remove_label_values(&label).ok();
            }
            for gauge in &self.gauges {
                gauge.remove_label_values(&label).ok();
            }
        }
        self.labelled = labelled;
    }

    fn show(&self, host: &str, reading: &Reading) {
        let Usage {
            requests,
            refused,
            sent,
            throttled,
        } = reading.usage;
        for (counter, count) in self
            .counters
            .iter()
            .zip([requests, refused, sent, throttled])
        {
            counter.with_label_values(&[host]).inc_by(count);
        }
        let counts = [reading.waiting, reading.in_flight, reading.open_breakers];
        let counts = counts.map(|count| f64::from(u32::try_from(count).unwrap_or(u32::MAX)));
        let lengths = [reading.closed_for, reading.gap].map(|length| length.as_secs_f64());
        for (gauge, value) in self.gauges.iter().zip(counts.into_iter().chain(lengths)) {
            gauge.with_label_values(&[host]).set(value);
        }
    }
}

fn is_idle(status: &Status, unreported: Usage, now: Moment) -> bool {
    let has_work = unreported.requests > 0 || status.waiting + status.in_flight > 0;
    !has_work && status.history.closed_until() <= now && status.last_asked + IDLE <= now
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::store::Legacy;
    use crate::support::duration::HOUR;

    #[tokio::test(start_paused = true)]
    async fn of_a_hundred_thousand_hosts_the_busy_and_troubled_have_labels_until_they_are_idle() {
        // The paused clock may start behind the one that moments are counted from.
        tokio::time::advance(HOUR).await;
        let (maker, pacer) = (
            Maker::default(),
            Pacer::new(usize::MAX, Arc::default(), Legacy::default()),
        );
        let mut metrics = HostMetrics::new(&maker);
        let mut scrape = || {
            metrics.survey(&pacer, &Sites::default());
            prometheus::TextEncoder
                .encode_to_string(&maker.0.gather())
                .unwrap()
        };
        let gate = |name: &str| pacer.gate(Unit::named(name)).unwrap();
        for index in 0..100_000 {
            gate(&format!("{index:0248}.test")).count(Usage {
                requests: 1,
                ..Usage::default()
            });
        }
        gate("busy.test").count(Usage {
            requests: 9,
            ..Usage::default()
        });
        gate("paused.test").pause(HOUR);

        let text = scrape();
        assert!(text.len() < 1_000_000);
        assert_eq!(
            text.matches("courtesy_host_requests_total{").count(),
            MAX_LABELS + 1
        );
        assert!(text.contains("courtesy_host_requests_total{host=\"busy.test\"} 9\n"));
        assert!(text.contains("courtesy_host_requests_total{host=\"other\"} 99802\n"));
        assert!(scrape().contains("busy.test"));

        tokio::time::advance(IDLE).await;
        let text = scrape();
        assert_eq!(text.matches("courtesy_host_gap_seconds{").count(), 2);
        assert!(text.contains("courtesy_host_paused_seconds{host=\"paused.test\"} 3000\n"));
    }
}
