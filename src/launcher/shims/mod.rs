//! Shims: short scripts that Python and Node load at start-up, for the libraries that no variable
//! can point at the proxy.
//!
//! `sitecustomize.py` runs `python/A_B.py` once the module `A.B` has been imported. `preload.cjs`
//! runs every file in `node/`.

use std::io;
use std::path::{Path, PathBuf};

use super::{browsers, files};

/// Whether a scraper gets the shims.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Shims {
    Included,
    LeftOut,
}

/// A shim's path within the folder of shims, and its source.
pub type Shim = (&'static str, &'static [u8]);

/// Embeds the shims at these paths, which are relative to the calling file.
macro_rules! embed {
    ($($path:literal),* $(,)?) => { &[$(($path, include_bytes!($path))),*] };
}
pub(super) use embed;

const LIBRARY_SHIMS: &[Shim] = embed![
    "sitecustomize.py",
    "python/aiohttp_client.py",
    "preload.cjs",
    "node/old_node.cjs",
];

/// Writes all the shims below `folder`, and returns the folder that holds them.
pub fn store(folder: &Path) -> io::Result<PathBuf> {
    files::store_all(folder, &[LIBRARY_SHIMS, browsers::SHIMS].concat())
}
