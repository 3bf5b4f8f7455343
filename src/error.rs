//! What ends a command early. Each reads as one sentence that names the cause and the mend.

use std::io;

use crate::ca::CaError;
use crate::config::ConfigError;
use crate::listener::ListenError;
use crate::log::LevelError;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Config(#[from] ConfigError),
    #[error(transparent)]
    LogLevel(#[from] LevelError),
    #[error("{0}")]
    Usage(String),
    #[error(transparent)]
    Ca(#[from] CaError),
    #[error(transparent)]
    Listen(#[from] ListenError),
    #[error(
        "sites' certificates can't be verified: {0}; install the system's CA certificates, or list some in upstream.extra_roots"
    )]
    Roots(#[from] rustls::Error),
    #[error(transparent)]
    Io(#[from] io::Error),
}

impl Error {
    /// Whether the user's own input is at fault, not the machine.
    pub fn is_usage(&self) -> bool {
        matches!(self, Self::Config(_) | Self::LogLevel(_) | Self::Usage(_))
    }
}
