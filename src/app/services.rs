//! What all the doors of a process share.

use std::net::SocketAddr;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use super::Error;
use crate::cache::Cache;
use crate::config::Settings;
use crate::proxy::SettingsSnapshot;
use crate::robots::Robots;
use crate::scheduler::Pacer;
use crate::store::{Disk, Store, Valkey};
use crate::telemetry::RecordSinks;
use crate::upstream::{OwnListeners, Upstream};

pub struct ProcessServices {
    pub settings: watch::Sender<Arc<Settings>>,
    pub pacer: Arc<Pacer>,
    pub robots: Arc<Robots>,
    pub sinks: Arc<RecordSinks>,
    pub listeners: OwnListeners,
    pub stopping: CancellationToken,
    cache: Mutex<Option<Arc<Cache>>>,
}

impl ProcessServices {
    /// The caller owns the state folder.
    pub fn new(settings: Arc<Settings>, listeners: Vec<SocketAddr>) -> Result<Self, Error> {
        let (server, sinks) = (&settings.server, Arc::new(RecordSinks::start()));
        sinks.audit_to(server.audit_log.as_deref())?;
        let (disk, restored) = Disk::open(&server.state_dir()?, server.max_hosts)?;
        let valkey = Valkey::start(&settings.store, &settings.upstream.extra_roots)?;
        let store = Arc::new(Store {
            disk: Some(disk),
            valkey,
        });
        Ok(Self {
            pacer: Pacer::new(server.max_hosts, store.clone(), restored),
            robots: Robots::new(store).into(),
            sinks,
            listeners: Arc::new(listeners.into()),
            settings: watch::Sender::new(settings),
            stopping: CancellationToken::new(),
            cache: Mutex::default(),
        })
    }

    pub fn settings(&self) -> Arc<Settings> {
        self.settings.borrow().clone()
    }

    /// It keeps the connections of the one `before` it, unless the way to sites has changed.
    pub fn snapshot(
        &self,
        settings: &Settings,
        before: Option<&SettingsSnapshot>,
    ) -> Result<Arc<SettingsSnapshot>, Error> {
        let upstream =
            match before.filter(|before| *before.upstream.settings() == settings.upstream) {
                Some(before) => before.upstream.clone(),
                None => Upstream::new(settings.upstream.clone(), self.listeners.clone())?.into(),
            };
        let (snapshot, mut cache) = (
            SettingsSnapshot::new(settings, self.pacer.clone(), upstream)?,
            self.cache.lock(),
        );
        if cache.is_none() && settings.sites.caches().next().is_some() {
            let own = self.settings();
            *cache = Some(
                Cache::open(&own.server.state_dir()?, own.sites.default.cache.max_size)?.into(),
            );
        }
        Ok(SettingsSnapshot {
            cache: cache.clone(),
            ..snapshot
        }
        .into())
    }
}
