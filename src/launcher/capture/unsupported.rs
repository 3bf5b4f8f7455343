//! Stands in for connection capture on the systems that lack it.

use tokio_util::sync::CancellationToken;

use super::Gateway;
use crate::config::Settings;

#[derive(Debug, thiserror::Error)]
#[error(
    "--capture needs Linux on x86-64, ARM64 or RISC-V; leave it out, \
     or run the scraper in a Linux container"
)]
pub struct CaptureError;

/// It has no values, because [`Capture::prepare`] always fails.
pub enum Capture {}

impl Capture {
    pub fn prepare(_: &[u16], _: &Gateway, _: &Settings) -> Result<Self, CaptureError> {
        Err(CaptureError)
    }

    pub fn apply_to<T>(
        self,
        _: impl FnOnce() -> T,
    ) -> Result<(T, CancellationToken), CaptureError> {
        match self {}
    }
}
