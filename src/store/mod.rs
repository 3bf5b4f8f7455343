//! Where hosts' state and robots.txt copies outlive the process. It stores bytes, and knows no rules.

mod database;
mod disk;
mod valkey;

use std::sync::Arc;
use std::time::Duration;

pub use self::database::{Commit, Database, DatabaseError, Format};
pub use self::disk::{Disk, RestoredState};
pub use self::valkey::{Link, Valkey};
use crate::config::OnOutage;
use crate::rules::target::Origin;

/// The default stores nothing.
#[derive(Default)]
pub struct Store {
    pub disk: Option<Arc<Disk>>,
    /// Only in a fleet.
    pub valkey: Option<Arc<Valkey>>,
}

pub struct StoredValue {
    pub value: Vec<u8>,
    /// By the store's own clock.
    pub age: Duration,
}

impl Store {
    pub fn is_up(&self) -> bool {
        self.disk.as_ref().is_none_or(|disk| disk.is_healthy())
            && self.valkey.as_ref().is_none_or(|valkey| valkey.is_up())
    }

    /// Whether requests are held for want of the shared store.
    pub fn holds_requests(&self) -> bool {
        self.valkey
            .as_ref()
            .is_some_and(|valkey| !valkey.is_up() && valkey.settings.on_outage == OnOutage::Hold)
    }

    pub async fn settled(&self) {
        if let Some(valkey) = &self.valkey {
            valkey.settled().await;
        }
    }

    pub async fn load_robots(&self, origin: &Origin) -> Option<StoredValue> {
        match self.working_valkey() {
            Some(valkey) => Box::pin(valkey.load_robots(&origin.to_string())).await,
            None => self.disk.as_ref()?.load_robots(origin.to_string()).await,
        }
    }

    pub async fn save_robots(
        &self,
        origin: &Origin,
        value: impl FnOnce() -> Vec<u8> + Send + 'static,
    ) {
        if let Some(valkey) = self.working_valkey() {
            Box::pin(valkey.save_robots(&origin.to_string(), &value())).await;
        } else if let Some(disk) = &self.disk {
            disk.save_robots(origin.to_string(), value).settled().await;
        }
    }

    fn working_valkey(&self) -> Option<&Valkey> {
        self.valkey.as_deref().filter(|valkey| valkey.is_up())
    }
}
