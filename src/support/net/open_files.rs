//! How many files this process may have open. Every held request keeps one.

use std::io;
use std::sync::LazyLock;

use rustix::io::Errno;

const MAX_CLIENTS: usize = 100_000;
/// The listeners, the store, the logs and the runtime.
const OWN_FILES: usize = 24;
/// More than any bound of ours can use.
const WANTED: u64 = 1 << 20;
/// What most systems grant when they can't be asked for more.
const USUAL: u64 = 1024;

/// The limit, after raising the soft one as far as the hard one lets it go.
pub fn limit() -> usize {
    static LIMIT: LazyLock<u64> =
        LazyLock::new(|| rlimit::increase_nofile_limit(WANTED).unwrap_or(USUAL));
    usize::try_from(*LIMIT).unwrap_or(usize::MAX)
}

/// How many clients' connections are served at once. The rest is for connections to sites.
pub fn for_clients() -> usize {
    (limit() / 8 * 5)
        .saturating_sub(OWN_FILES)
        .clamp(1, MAX_CLIENTS)
}

pub fn ran_out(error: &io::Error) -> bool {
    matches!(
        Errno::from_io_error(error),
        Some(Errno::MFILE | Errno::NFILE)
    )
}
