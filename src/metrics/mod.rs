//! The process's Prometheus metrics. Every label has a bounded set of values.

use std::sync::LazyLock;

use prometheus::core::Collector;
use prometheus::{IntCounter, IntCounterVec, Opts, Registry};

pub static METRICS: LazyLock<Metrics> = LazyLock::new(Metrics::new);

pub struct Metrics {
    registry: Registry,
    robots_fetches: IntCounterVec,
    pub audit_lines_lost: IntCounter,
    pub store_errors: IntCounter,
    pub reload_failures: IntCounter,
}

impl Metrics {
    fn new() -> Self {
        let registry = Registry::new();
        let counter = |name, help| register(&registry, IntCounter::with_opts(options(name, help)));
        let counters = |name, help, labels: &[&str]| {
            register(&registry, IntCounterVec::new(options(name, help), labels))
        };
        Self {
            robots_fetches: counters(
                "robots_fetches_total",
                "Attempts to fetch a robots.txt, by result.",
                &["result"],
            ),
            audit_lines_lost: counter(
                "audit_lines_lost_total",
                "Lines that could not be written to the audit log.",
            ),
            store_errors: counter("store_errors_total", "Operations that failed on a store."),
            reload_failures: counter(
                "reload_failures_total",
                "Reloads that kept the old settings.",
            ),
            registry,
        }
    }

    pub fn count_robots_fetch(&self, result: &str) {
        self.robots_fetches.with_label_values(&[result]).inc();
    }

    pub fn render(&self) -> String {
        prometheus::TextEncoder
            .encode_to_string(&self.registry.gather())
            .unwrap_or_default()
    }
}

fn options(name: &str, help: &str) -> Opts {
    Opts::new(name, help).namespace("courtesy")
}

#[expect(
    clippy::expect_used,
    reason = "the names are constants, and every test of a metric would fail"
)]
fn register<C: Collector + Clone + 'static>(
    registry: &Registry,
    metric: prometheus::Result<C>,
) -> C {
    let metric = metric.expect("a valid metric");
    registry
        .register(Box::new(metric.clone()))
        .expect("a metric with a name of its own");
    metric
}
