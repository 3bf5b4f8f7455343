//! The side that faces clients: connections, tunnels and TLS.

pub mod ca;
mod client_io;
mod distrust;
mod heartbeat;
mod response_body;
mod run_updates;
mod session;
mod socket;
pub mod splice;
mod tunnel;

use std::net::IpAddr;
use std::sync::{Arc, LazyLock};

use tokio::net::TcpStream;
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;

use self::ca::CertificateAuthority;
use self::session::SessionEnd;
use self::socket::Socket;
use crate::proxy::Proxy;
use crate::rules::refusal::Reason;
use crate::support::log_throttle::LogThrottle;
use crate::support::net::open_files;

/// A permit for each client connection that is being served, on any listener of the process.
static CONNECTION_PERMITS: LazyLock<Semaphore> =
    LazyLock::new(|| Semaphore::new(open_files::for_clients()));

/// What the connections of one proxy listener share.
pub struct Server {
    proxy: Arc<Proxy>,
    authority: Arc<CertificateAuthority>,
    stopping: CancellationToken,
    log_throttle: LogThrottle,
}

impl Server {
    pub fn new(
        proxy: Arc<Proxy>,
        authority: Arc<CertificateAuthority>,
        stopping: CancellationToken,
    ) -> Self {
        Self {
            proxy,
            authority,
            stopping,
            log_throttle: LogThrottle::default(),
        }
    }

    /// Serves one client connection to its end, including the tunnel that it may open.
    pub async fn serve(self: Arc<Self>, tcp: TcpStream, client: IpAddr) {
        let Ok(_permit) = CONNECTION_PERMITS.try_acquire() else {
            let refusal = Reason::Overloaded.because(format!(
                "Courtesy is serving its most, {} connections. Try again later, open fewer, \
                 or raise its limit on open files.",
                open_files::for_clients()
            ));
            return Box::pin(session::refuse_and_close(&self, Socket::new(tcp), refusal)).await;
        };
        if let SessionEnd::Tunnel(socket, tunnel) =
            session::serve(&self, Socket::new(tcp), client, None).await
        {
            if tunnel.authorized.origin.host.as_str() == Proxy::RUN_UPDATES_HOST {
                let updates =
                    run_updates::serve(&self, socket, tunnel.authorized.credentials, client);
                // An error means that the run has gone.
                Box::pin(updates).await.ok();
            } else {
                tunnel::serve(&self, socket, tunnel, client).await;
            }
        }
    }
}
