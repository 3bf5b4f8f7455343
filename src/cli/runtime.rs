//! Builds the tokio runtime, and chooses its number of threads.

use std::num::NonZeroU8;

use tokio::runtime::{Builder, Runtime};

use crate::app::Error;

const VARIABLE: &str = "COURTESY_THREADS";
/// By default there is one thread for this many cores. One thread carries thousands of requests a
/// second, and handing work between several costs CPU, so only a large machine gets more.
const CORES_A_THREAD: usize = 4;

pub fn build() -> Result<Runtime, Error> {
    let threads = match std::env::var(VARIABLE)
        .ok()
        .filter(|text| !text.trim().is_empty())
    {
        Some(text) => {
            let wrong = |_| {
                Error::Usage(format!(
                    "{VARIABLE}: {text:?} will not do; give a number from 1 to 255"
                ))
            };
            text.trim()
                .parse::<NonZeroU8>()
                .map_err(wrong)?
                .get()
                .into()
        }
        None => std::thread::available_parallelism().map_or(1, usize::from) / CORES_A_THREAD,
    };
    let runtime = match threads {
        0 | 1 => Builder::new_current_thread().enable_all().build(),
        _ => Builder::new_multi_thread()
            .worker_threads(threads)
            .enable_all()
            .build(),
    };
    Ok(runtime?)
}
