//! What the requests on one client's connection share.

use std::net::IpAddr;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, OnceLock};

use http::HeaderMap;
use tokio_util::sync::CancellationToken;

use super::client::Client;
use super::{AuthorizedTarget, Credentials, HoldState};
use crate::rules::target::{Host, Origin, Scheme};
use crate::support::fair_share::Holder;
use crate::support::secret::Sha256;
use crate::upstream::DedicatedConnections;

/// A client's connection, the inside of its CONNECT tunnel, or one of its HTTP/2 streams.
pub struct ClientConnection {
    /// The address that the client connected from.
    pub source: IpAddr,
    pub mode: ConnectionMode,
    /// The `run --proxy` that the connection's first request named, if any.
    pub run: OnceLock<Option<Sha256>>,
    pub hold: Arc<HoldState>,
    /// Set by the server if the connection breaks before a request has had its whole response.
    /// For a stream, it is set when that ends.
    pub has_left: Arc<AtomicBool>,
    pub dedicated: Arc<DedicatedConnections>,
    /// Cancelled if the connection must make way for another client, which then closes it.
    pub displaced: CancellationToken,
}

/// How the requests on a connection name their site.
#[derive(Debug, Clone)]
pub enum ConnectionMode {
    /// By an absolute URL, or with a CONNECT.
    Proxy,
    /// They are inside the tunnel that a CONNECT has opened.
    Tunnel(AuthorizedTarget),
    /// By the Host header, since the client takes us for the site.
    Transparent {
        scheme: Scheme,
        /// The name that the client gave in its TLS handshake.
        server_name: Option<Host>,
    },
}

impl ClientConnection {
    /// The credentials of a request with `headers`. Inside a tunnel, those of the CONNECT count.
    pub fn credentials(&self, headers: &HeaderMap) -> Credentials {
        match &self.mode {
            ConnectionMode::Tunnel(tunnel) => tunnel.credentials.clone(),
            _ => Credentials {
                run: *(self.run)
                    .get_or_init(|| headers.get(Credentials::RUN_HEADER).map(Sha256::of)),
                ..Credentials::of(headers, self.source)
            },
        }
    }

    /// In whose name a request of `client` on this connection takes buffers.
    pub(super) fn holder(&self, client: &Client) -> Holder {
        Holder {
            client: client.name.clone(),
            displaced: self.displaced.clone(),
        }
    }

    /// The dedicated connections, if a request with `headers` to `origin` must use one.
    pub(super) fn dedicated_for(
        &self,
        origin: &Origin,
        headers: &HeaderMap,
    ) -> Option<Arc<DedicatedConnections>> {
        self.dedicated
            .is_needed(origin, headers)
            .then(|| self.dedicated.clone())
    }
}
