//! The side that faces clients: connections, tunnels and TLS.

mod heartbeat;
mod reply;
mod session;
mod socket;
mod splice;
mod tunnel;
mod wire;

use std::net::IpAddr;
use std::sync::Arc;

use tokio::net::TcpStream;
use tokio_util::sync::CancellationToken;

use self::session::Ending;
use self::socket::Socket;
use crate::ca::Authority;
use crate::log::Throttle;
use crate::proxy::Proxy;

pub struct Server {
    proxy: Arc<Proxy>,
    authority: Arc<Authority>,
    stopping: CancellationToken,
    mentioned: Throttle,
}

impl Server {
    pub fn new(proxy: Arc<Proxy>, authority: Arc<Authority>, stopping: CancellationToken) -> Self {
        Self {
            proxy,
            authority,
            stopping,
            mentioned: Throttle::default(),
        }
    }

    pub async fn serve(self: Arc<Self>, tcp: TcpStream, client: IpAddr) {
        if let Ending::Tunnel(socket, origin) = session::serve(&self, Socket::new(tcp), None).await
        {
            tunnel::serve(&self, socket, origin, client).await;
        }
    }
}
