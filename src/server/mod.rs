//! The side that faces clients: connections, tunnels and TLS.

pub mod ca;
mod client_io;
mod connection_limit;
mod distrust;
mod heartbeat;
mod http2;
mod parking;
mod proxy_protocol;
mod read_ahead;
mod response_body;
mod run_access;
mod run_listener;
mod run_updates;
mod session;
mod socket;
pub mod splice;
pub mod tls_listener;
mod transparent;
mod tunnel;

use std::net::IpAddr;
use std::sync::Arc;

use arc_swap::ArcSwap;
use tokio::net::TcpStream;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tracing::warn;

use self::ca::CertificateAuthority;
use self::connection_limit::ConnectionSlot;
pub use self::run_access::admit_to_run;
use self::session::SessionEnd;
use self::socket::Socket;
use self::tls_listener::ListenerCertificate;
use self::tunnel::handshake_step;
use crate::proxy::{ConnectionMode, Proxy};
use crate::runtime::workers;
use crate::support::log_throttle::LogThrottle;

/// What clients speak to a listener.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ListenerKind {
    /// Proxy requests.
    Plain,
    /// The same, from a `run`'s own user and descendants only.
    Run,
    /// Proxy requests inside TLS.
    Tls,
    /// Whatever they would speak to the site.
    Transparent,
}

/// What we show to clients in TLS handshakes. A reload may replace it.
pub struct Certificates {
    pub authority: Arc<CertificateAuthority>,
    /// None unless there is a TLS listener.
    pub listener: Option<ListenerCertificate>,
}

/// What all client connections share.
pub struct Server {
    proxy: Arc<Proxy>,
    pub certificates: Arc<ArcSwap<Certificates>>,
    /// Cancelled when connections are to close as soon as that loses no request.
    pub draining: CancellationToken,
    /// Cancelled when they are to close once their current response has ended.
    stopping: CancellationToken,
    /// A task for each connection.
    pub connections: TaskTracker,
    log_throttle: LogThrottle,
}

impl Server {
    pub fn new(proxy: Arc<Proxy>, certificates: Certificates, stopping: CancellationToken) -> Self {
        Self {
            proxy,
            certificates: ArcSwap::from_pointee(certificates).into(),
            draining: stopping.child_token(),
            stopping,
            connections: TaskTracker::new(),
            log_throttle: LogThrottle::default(),
        }
    }

    /// Finds a place for a new client connection, and starts the task that serves it.
    pub async fn admit(self: Arc<Self>, kind: ListenerKind, tcp: TcpStream, client: IpAddr) {
        let slot = ConnectionSlot::acquire().await;
        let server = self.clone();
        workers::spawn(&self.connections, tcp, move |tcp| {
            server.serve(kind, tcp, client, slot)
        });
    }

    fn is_load_balancer(&self, address: IpAddr) -> bool {
        let balancers = &self.proxy.settings().configured.server.proxy_protocol;
        balancers.iter().any(|network| network.contains(&address))
    }

    /// The client that a load balancer names. The header is not optional, or a balancer that sends
    /// none would let its clients send their own.
    async fn client_behind(
        &self,
        tcp: &mut TcpStream,
        balancer: IpAddr,
        slot: &ConnectionSlot,
    ) -> Option<IpAddr> {
        // A plain health check connects and leaves.
        handshake_step(slot, async {
            tcp.peek(&mut [0]).await.ok().filter(|it| *it > 0)
        })
        .await?;
        let client = handshake_step(slot, proxy_protocol::client(tcp, balancer)).await;
        if client.is_none() && self.log_throttle.allow((balancer, "PROXY")) {
            warn!(
                "closed a connection from {balancer}, which sent no valid PROXY protocol header; \
                 have it send one, or take it out of server.proxy_protocol"
            );
        }
        client
    }

    /// Serves one client connection to its end, including the tunnel that it may open.
    async fn serve(
        self: Arc<Self>,
        kind: ListenerKind,
        mut tcp: TcpStream,
        mut client: IpAddr,
        slot: Arc<ConnectionSlot>,
    ) {
        if kind != ListenerKind::Run && self.is_load_balancer(client) {
            match Box::pin(self.client_behind(&mut tcp, client, &slot)).await {
                Some(named) => client = named,
                None => return,
            }
        }
        let socket = match kind {
            ListenerKind::Plain => Some(Socket::new(tcp)),
            ListenerKind::Run => Box::pin(run_listener::accept(&self, tcp, &slot)).await,
            ListenerKind::Tls => Box::pin(tls_listener::accept(&self, tcp, client, &slot)).await,
            ListenerKind::Transparent => {
                return Box::pin(transparent::serve(&self, tcp, client, &slot)).await;
            }
        };
        let Some(socket) = socket else { return };
        if let SessionEnd::Tunnel(socket, tunnel) =
            session::serve(&self, socket, client, &slot, ConnectionMode::Proxy, None).await
        {
            if tunnel.authorized.origin.host.as_str() == Proxy::RUN_UPDATES_HOST {
                let updates = run_updates::serve(&self, socket, tunnel.authorized.credentials);
                // An error means that the run has gone.
                Box::pin(slot.displaced.run_until_cancelled(updates)).await;
            } else {
                tunnel::serve(&self, socket, *tunnel, &slot).await;
            }
        }
    }
}
