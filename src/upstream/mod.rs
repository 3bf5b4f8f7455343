//! Connections to sites: DNS, the address guard, TLS, pooling and sending. Nothing here checks
//! robots.txt or paces requests, so callers must already have their turn.

mod connection;
mod dial;
mod failure;
mod guard;
mod io_probe;
mod parent;
mod pool;

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use http::{Request, Response};
use http_body_util::BodyExt;
use moka::policy::EvictionPolicy;
use tokio::time::timeout;

pub use self::connection::Connection;
use self::dial::Dialler;
pub use self::dial::Stream;
pub use self::failure::Failure;
pub use self::guard::OwnListeners;
pub use self::io_probe::Unframed;
use self::pool::Pool;
use crate::config::UpstreamSettings;
use crate::rules::target::{Host, Origin};
use crate::support::duration::DAY;
use crate::support::http::body::{Body, IdleTimeoutBody, OnEnd};
use crate::support::net::open_files;
use crate::support::periodic::spawn_periodic;

/// How long a pooled connection gets to finish with its last request.
const READY_TIMEOUT: Duration = Duration::from_millis(100);

/// How many hosts' addresses [`Upstream::address_of`] remembers.
const MAX_REMEMBERED_ADDRESSES: u64 = 100_000;
/// How often expired and closed connections are removed from the pool.
const SWEEP_INTERVAL: Duration = Duration::from_secs(5);

/// What kind of connection a request can use.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ConnectionKind {
    /// A pooled connection if there is one, and otherwise a new one.
    Any,
    /// A new connection, for a request that can't risk finding a pooled one closed by the site.
    Fresh,
    /// A new HTTP/1.1 connection, for a request that asks for a WebSocket upgrade.
    Upgradable,
}

/// The HTTP client that all requests to sites go through.
pub struct Upstream {
    dialler: Dialler,
    pool: Arc<Pool>,
    /// The address that [`Self::address_of`] has chosen for each host.
    addresses: moka::sync::Cache<Host, IpAddr>,
}

impl Upstream {
    pub fn new(
        settings: UpstreamSettings,
        own_listeners: OwnListeners,
    ) -> Result<Self, rustls::Error> {
        let pool = Arc::new(Pool::new(open_files::limit()));
        spawn_periodic(SWEEP_INTERVAL, &pool, Pool::sweep);
        let dialler = Dialler::new(settings, own_listeners, dial::system_resolver)?;
        let addresses = moka::sync::Cache::builder()
            .max_capacity(MAX_REMEMBERED_ADDRESSES)
            .eviction_policy(EvictionPolicy::lru())
            .time_to_idle(DAY);
        Ok(Self {
            dialler,
            pool,
            addresses: addresses.build(),
        })
    }

    pub fn settings(&self) -> &UpstreamSettings {
        &self.dialler.settings
    }

    /// The address that a host is grouped under with `pace.group = "ip"`: the lowest that it
    /// resolves to. It stays the same while the host is in use, because rotating DNS answers would
    /// otherwise keep moving the host to a new scheduler.
    pub async fn address_of(&self, host: &Host) -> Option<IpAddr> {
        if let Some(address) = self.addresses.get(host) {
            return Some(address);
        }
        let found = timeout(self.settings().connect_timeout, self.dialler.resolve(host)).await;
        let lowest = found.ok()?.ok()?.into_iter().min()?;
        Some(self.addresses.get_with_by_ref(host, || lowest))
    }

    /// Opens a raw byte stream to a passthrough host.
    pub async fn tunnel(&self, origin: &Origin) -> Result<Box<dyn Stream>, Failure> {
        Box::pin(self.dialler.tunnel(origin)).await
    }

    /// Takes a connection from the pool if `connection_kind` allows that, or else opens a new one.
    pub async fn connect(
        &self,
        origin: &Origin,
        connection_kind: ConnectionKind,
    ) -> Result<Connection, Failure> {
        while connection_kind == ConnectionKind::Any
            && let Some(mut connection) = self.pool.take(origin)
        {
            if timeout(READY_TIMEOUT, connection.is_ready()).await == Ok(true) {
                return Ok(connection);
            }
        }
        // Boxed, so that the large future of a TLS handshake doesn't add to every held request.
        Box::pin(async {
            let dialled = self
                .dialler
                .dial(origin, connection_kind != ConnectionKind::Upgradable)
                .await?;
            let connection = Connection::open(origin.clone(), dialled).await;
            connection.map_err(|error| Failure::Connect(std::io::Error::other(error)))
        })
        .await
    }

    /// Sends a request whose URI is in origin form (path and query only), and returns once the head
    /// of the response has arrived. The connection returns to the pool when the body has been read.
    ///
    /// `on_written` is called at the connection's first write after the request is handed to it.
    pub async fn send(
        &self,
        mut connection: Connection,
        request: Request<Body>,
        on_written: Option<impl FnOnce()>,
    ) -> Result<Response<Body>, Failure> {
        let limit = self.dialler.settings.read_timeout;
        match connection.send(request, limit, on_written).await {
            Ok(response) => {
                let pool = self.pool.clone();
                let give_back = move || pool.put(connection);
                Ok(response.map(|body| {
                    OnEnd::new(IdleTimeoutBody::new(body, limit), give_back).boxed_unsync()
                }))
            }
            Err(failure) => {
                connection.abort();
                Err(failure)
            }
        }
    }
}
