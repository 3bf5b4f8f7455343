//! The operator's log, on standard error.

use std::io::{self, IsTerminal};

use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

#[derive(Debug, thiserror::Error)]
#[error("COURTESY_LOG: {0:?} is not a log level; write off, error, warn, info or debug")]
pub struct LevelError(String);

/// Installs the global logger, at the level that `COURTESY_LOG` names.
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
