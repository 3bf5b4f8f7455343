//! The files that a scraper's variables name.

use std::fs;
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use crate::support::secret::Sha256;

/// Stores one file as [`store_all`] does, and returns its path.
pub fn store(folder: &Path, name: &str, content: &[u8]) -> io::Result<String> {
    let path = store_all(folder, &[(name, content)])?.join(name);
    Ok(path.to_string_lossy().into_owned())
}

/// Writes files, given as relative paths and contents, into a subfolder that is named by their hash,
/// so that no run changes another's files. Returns the subfolder.
pub fn store_all(folder: &Path, files: &[(&str, &[u8])]) -> io::Result<PathBuf> {
    let parts = files
        .iter()
        .flat_map(|(name, content)| [name.as_bytes(), content]);
    let hash = Sha256::of(parts.collect::<Vec<_>>().concat());
    let folder = folder.join(format!("{:.16}", hash.to_string()));
    for (name, content) in files {
        let path = folder.join(name);
        if fs::read(&path).is_ok_and(|found| found == *content) {
            continue;
        }
        fs::create_dir_all(path.parent().unwrap_or(&folder))?;
        let mut file = tempfile::NamedTempFile::new_in(&folder)?;
        file.write_all(content)?;
        // A wgetrc may hold passwords. The rest may be read by a scraper that runs as another user.
        if *name != "wgetrc" {
            fs::set_permissions(file.path(), fs::Permissions::from_mode(0o644))?;
        }
        file.persist(&path)?;
    }
    Ok(folder)
}
