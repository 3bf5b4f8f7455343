//! Reading text files, and the error for a state folder that can't be written.

use std::path::{Path, PathBuf};
use std::{fs, io};

use super::text;

#[derive(Debug, thiserror::Error)]
#[error("can't write to {path}: {source}; name a folder that you may write to with --state-dir")]
pub struct StateFolderError {
    path: PathBuf,
    source: io::Error,
}

impl StateFolderError {
    /// Makes the function to give to `map_err` after a write to `path`.
    pub fn at(path: &Path) -> impl Fn(io::Error) -> Self {
        move |source| Self {
            path: path.to_owned(),
            source,
        }
    }
}

/// Reads a text file as any editor may have saved it: UTF-8 or UTF-16, with LF or CRLF line ends.
pub fn read_text(path: &Path) -> io::Result<String> {
    Ok(text::decode(&fs::read(path)?).replace("\r\n", "\n"))
}
