//! The state folder. One process owns it, and leaves a card there by which others find it.

use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::Error;

const LOCK: &str = "owner.lock";
const CARD: &str = "owner.json";

/// How to ask the owner for a door. Only its user can read it.
#[derive(Serialize, Deserialize)]
pub struct Card {
    pub address: SocketAddr,
    pub token: String,
}

impl Card {
    pub fn read(folder: &Path) -> io::Result<Self> {
        Ok(serde_json::from_slice(&fs::read(folder.join(CARD))?)?)
    }
}

/// Lasts until it is dropped or the process ends, however that ends.
pub struct Ownership {
    pub folder: PathBuf,
    _lock: File,
}

impl Ownership {
    pub fn claim(folder: &Path) -> Result<Self, Error> {
        let open = || fs::create_dir_all(folder).and_then(|()| File::create(folder.join(LOCK)));
        let lock = open().map_err(Error::writing(folder))?;
        lock.try_lock().map_err(|error| match error {
            TryLockError::WouldBlock => Error::FolderInUse(folder.to_owned()),
            TryLockError::Error(error) => Error::writing(folder)(error),
        })?;
        let ownership = Self {
            folder: folder.to_owned(),
            _lock: lock,
        };
        ownership.withdraw_card();
        Ok(ownership)
    }

    pub fn leave_card(&self, card: &Card) -> Result<(), Error> {
        let write = || {
            let mut file = tempfile::NamedTempFile::new_in(&self.folder)?;
            file.write_all(&serde_json::to_vec(card)?)?;
            file.persist(self.folder.join(CARD))?;
            Ok(())
        };
        write().map_err(Error::writing(&self.folder))
    }

    fn withdraw_card(&self) {
        // Mostly there is none.
        fs::remove_file(self.folder.join(CARD)).ok();
    }
}

impl Drop for Ownership {
    fn drop(&mut self) {
        self.withdraw_card();
    }
}
