//! What the requests on one client's connection share.

use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use http::HeaderMap;

use super::AuthorizedTarget;
use crate::rules::target::Origin;
use crate::upstream::DedicatedConnections;

/// A client's connection, or the inside of its CONNECT tunnel.
pub struct ClientConnection {
    /// The address that the client connected from.
    pub source: IpAddr,
    /// The tunnel that the requests come through, if any.
    pub tunnel: Option<AuthorizedTarget>,
    /// Set while a request is held, which tells the server to keep the client waiting.
    pub wants_heartbeat: Arc<AtomicBool>,
    pub dedicated: Arc<DedicatedConnections>,
}

impl ClientConnection {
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
