//! Stands in for connection capture on the systems that lack it. What goes around is still counted.

mod direct;
#[allow(dead_code, reason = "a part of it serves only capture")]
mod failed_dials;
mod mode;
#[allow(dead_code, reason = "a part of it serves only capture")]
mod scope;

use std::ffi::OsString;

pub use self::mode::Capture;

#[derive(Debug, thiserror::Error)]
#[error("can't capture, because that needs Linux on x86-64, ARM64 or RISC-V")]
pub struct CaptureError;

fn intercept<T>(_: &Capture, _: &[OsString], _: impl FnOnce() -> T) -> Result<T, CaptureError> {
    Err(CaptureError)
}

/// Nothing is traced here.
#[cfg(unix)]
fn resume<T, S>(_thread: T, _status: S, _: &direct::DirectConnections) -> Result<(), CaptureError> {
    Err(CaptureError)
}
