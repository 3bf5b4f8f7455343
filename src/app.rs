//! Wires the parts into a running proxy, and stops it again.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tracing::warn;

use crate::admin::{self, Admin};
use crate::ca::Authority;
use crate::config::Settings;
use crate::error::Error;
use crate::identity::Identity;
use crate::listener::Listener;
use crate::proxy::Proxy;
use crate::server::Server;
use crate::upstream::{self, Upstream};

const CONNECTION_SWEEP_INTERVAL: Duration = Duration::from_secs(5);
const HOST_SWEEP_INTERVAL: Duration = Duration::from_mins(5);

pub struct App {
    pub proxy_address: SocketAddr,
    pub admin_address: SocketAddr,
    pub authority: Arc<Authority>,
    pub identity: Identity,
    drain: Duration,
    stopping: CancellationToken,
    connections: TaskTracker,
}

impl App {
    pub fn start(settings: &Settings) -> Result<Self, Error> {
        let identity = settings.identity.build()?;
        settings.check_listener()?;
        let proxy_listener = Listener::bind(settings.server.listen, "--listen")?;
        let admin_listener = Listener::bind(settings.server.admin_listen, "--admin-listen")?;
        let app = Self {
            proxy_address: proxy_listener.address,
            admin_address: admin_listener.address,
            authority: Arc::new(Authority::open(&settings.server.ca_dir()?)?),
            identity,
            drain: settings.server.drain,
            stopping: CancellationToken::new(),
            connections: TaskTracker::new(),
        };

        let own_listeners = vec![app.proxy_address, app.admin_address];
        let upstream = Upstream::new(
            settings.upstream.clone(),
            own_listeners,
            upstream::system_resolver,
        )?;
        let proxy = Arc::new(Proxy::new(
            settings,
            app.identity.clone(),
            upstream,
            app.stopping.clone(),
        ));
        every(
            CONNECTION_SWEEP_INTERVAL,
            proxy.clone(),
            Proxy::sweep_connections,
        );
        every(HOST_SWEEP_INTERVAL, proxy.clone(), Proxy::sweep_hosts);

        let server = Arc::new(Server::new(
            proxy,
            app.authority.clone(),
            app.stopping.clone(),
        ));
        let serve = move |tcp, client| server.clone().serve(tcp, client);
        tokio::spawn(proxy_listener.accept(app.connections.clone(), app.stopping.clone(), serve));

        // It answers through the drain, and ends with the process.
        let routes = Admin {
            authority: app.authority.clone(),
            stopping: app.stopping.clone(),
        }
        .into_routes();
        let serve = move |tcp, _| admin::serve(routes.clone(), tcp);
        tokio::spawn(admin_listener.accept(TaskTracker::new(), CancellationToken::new(), serve));
        Ok(app)
    }

    /// Refuses what is held, and lets the responses in flight finish.
    pub async fn stop(self) {
        self.stopping.cancel();
        self.connections.close();
        if timeout(self.drain, self.connections.wait()).await.is_err() {
            warn!(
                "server.drain ran out with {} connections still busy",
                self.connections.len()
            );
        }
    }
}

fn every(interval: Duration, proxy: Arc<Proxy>, chore: fn(&Proxy)) {
    tokio::spawn(async move {
        loop {
            sleep(interval).await;
            chore(&proxy);
        }
    });
}
