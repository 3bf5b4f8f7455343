//! One proxy listener with settings of its own. Every door of a process shares its hosts.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use tokio::task::JoinHandle;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::{Core, Error};
use crate::config::Settings;
use crate::proxy::Proxy;
use crate::server::Server;
use crate::server::ca::Authority;
use crate::support::net::listener::Listener;
use crate::telemetry::{Books, Tally};

pub struct Door {
    pub address: SocketAddr,
    pub authority: Arc<Authority>,
    pub proxy: Arc<Proxy>,
    core: Arc<Core>,
    stopping: CancellationToken,
    accepting: JoinHandle<()>,
    connections: TaskTracker,
}

impl Door {
    pub(super) fn open(
        core: &Arc<Core>,
        settings: &Settings,
        listener: Listener,
        tally: Option<Arc<Tally>>,
    ) -> Result<Self, Error> {
        let authority = Arc::new(Authority::open(&settings.server.ca_dir()?)?);
        let (stopping, connections) = (core.stopping.child_token(), TaskTracker::new());
        let proxy = Proxy::new(
            core.charter(settings, None)?,
            core.robots.clone(),
            Books::new(core.ledger.clone(), tally),
            stopping.clone(),
        );
        let proxy = Arc::new(proxy);
        let server = Arc::new(Server::new(
            proxy.clone(),
            authority.clone(),
            stopping.clone(),
        ));
        let serve = move |tcp, client| server.clone().serve(tcp, client);
        core.listeners.write().push(listener.address);
        Ok(Self {
            address: listener.address,
            accepting: tokio::spawn(listener.accept(connections.clone(), stopping.clone(), serve)),
            authority,
            proxy,
            core: core.clone(),
            stopping,
            connections,
        })
    }

    /// Refuses what is held, and gives the responses in flight `drain` to finish.
    /// Returns how many connections were still busy then.
    pub async fn close(&self, drain: Duration) -> usize {
        self.stopping.cancel();
        self.connections.close();
        timeout(drain, self.connections.wait()).await.ok();
        self.connections.len()
    }
}

impl Drop for Door {
    fn drop(&mut self) {
        self.stopping.cancel();
        self.accepting.abort();
        self.core
            .listeners
            .write()
            .retain(|address| *address != self.address);
    }
}
