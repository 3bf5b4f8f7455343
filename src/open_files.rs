//! How many files this process may have open. Every held request keeps one.

use std::sync::LazyLock;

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
