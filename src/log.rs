//! The operator's log, on standard error.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, IsTerminal};
use std::time::Duration;

use moka::policy::EvictionPolicy;
use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

/// How long one line stands for all its like.
const QUIET_PERIOD: Duration = Duration::from_mins(10);
const MAX_TOPICS: u64 = 10_000;

#[derive(Debug, thiserror::Error)]
#[error("COURTESY_LOG: {0:?} is not a log level; write off, error, warn, info or debug")]
pub struct LevelError(String);

pub fn start() -> Result<(), LevelError> {
    let level = match std::env::var("COURTESY_LOG").unwrap_or_default().trim() {
        "" => LevelFilter::INFO,
        name => name.parse().map_err(|_| LevelError(name.to_owned()))?,
    };
    let in_colour = io::stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none();
    let lines = tracing_subscriber::fmt::layer()
        .with_writer(io::stderr)
        .with_ansi(in_colour)
        .with_target(false)
        .log_internal_errors(false);
    // Libraries stay silent at every level: their traces hold headers, and so secrets.
    let ours = Targets::new().with_target(env!("CARGO_CRATE_NAME"), level);
    tracing_subscriber::registry().with(lines).with(ours).init();
    Ok(())
}

/// Keeps something that happens a thousand times to one line.
pub struct Throttle(moka::sync::Cache<u64, ()>);

impl Default for Throttle {
    fn default() -> Self {
        let topics = moka::sync::Cache::builder()
            .max_capacity(MAX_TOPICS)
            .eviction_policy(EvictionPolicy::lru())
            .time_to_live(QUIET_PERIOD);
        Self(topics.build())
    }
}

impl Throttle {
    /// Whether `topic` has gone unmentioned lately.
    pub fn is_news(&self, topic: impl Hash) -> bool {
        let mut hasher = DefaultHasher::new();
        topic.hash(&mut hasher);
        self.0.entry(hasher.finish()).or_insert(()).is_fresh()
    }
}
