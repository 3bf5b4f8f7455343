//! Ownership of the state folder. One process holds its lock, and writes `owner.json` there so that
//! later runs can find it and join as guests.

use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::Error;
use crate::support::files::StateFolderError;

const LOCK: &str = "owner.lock";
const OWNER_INFO: &str = "owner.json";

/// The content of `owner.json`: where guests connect, and the token that they must send. Only the
/// owner's user can read the file.
#[derive(Serialize, Deserialize)]
pub struct OwnerInfo {
    pub address: SocketAddr,
    pub token: String,
}

impl OwnerInfo {
    pub fn read(folder: &Path) -> io::Result<Self> {
        Ok(serde_json::from_slice(&fs::read(folder.join(OWNER_INFO))?)?)
    }
}

/// The exclusive lock on a state folder. It is held until it is dropped or the process ends, even
/// by a crash.
pub struct FolderLock {
    pub folder: PathBuf,
    _lock: File,
}

impl FolderLock {
    pub fn acquire(folder: &Path) -> Result<Self, Error> {
        let open = || fs::create_dir_all(folder).and_then(|()| File::create(folder.join(LOCK)));
        let lock = open().map_err(StateFolderError::at(folder))?;
        lock.try_lock().map_err(|error| match error {
            TryLockError::WouldBlock => Error::FolderInUse(folder.to_owned()),
            TryLockError::Error(error) => StateFolderError::at(folder)(error).into(),
        })?;
        let folder_lock = Self {
            folder: folder.to_owned(),
            _lock: lock,
        };
        // A previous owner that crashed has left its file behind.
        folder_lock.remove_owner_info();
        Ok(folder_lock)
    }

    pub fn write_owner_info(&self, owner_info: &OwnerInfo) -> Result<(), Error> {
        let write = || {
            let mut file = tempfile::NamedTempFile::new_in(&self.folder)?;
            file.write_all(&serde_json::to_vec(owner_info)?)?;
            file.persist(self.folder.join(OWNER_INFO))?;
            Ok(())
        };
        Ok(write().map_err(StateFolderError::at(&self.folder))?)
    }

    fn remove_owner_info(&self) {
        // Usually there is no such file, so an error is ignored.
        fs::remove_file(self.folder.join(OWNER_INFO)).ok();
    }
}

impl Drop for FolderLock {
    fn drop(&mut self) {
        self.remove_owner_info();
    }
}
