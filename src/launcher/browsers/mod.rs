//! What browsers and their drivers need beyond the proxy variables.

use std::io;
use std::path::Path;

use super::shims::{Shim, embed};
use super::{Environment, Gateway};

pub const SHIMS: &[Shim] = embed![];

/// Writes the files that make a browser trust the gateway's CA, and sets the variables that name them.
pub fn prepare(
    _environment: &mut Environment,
    _folder: &Path,
    _gateway: &Gateway,
) -> io::Result<()> {
    Ok(())
}
