//! Connections to sites: DNS, the address guard, TLS, pooling and sending. Nothing here checks
//! robots.txt or paces requests, so callers must already have their turn.

mod connection;
mod dedicated;
mod demand;
mod dial;
mod dns;
mod failure;
mod guard;
mod http1;
mod http2;
mod keep_alive;
mod parent;
mod pool;
mod site_body;
mod site_io;
mod tls;

use std::net::IpAddr;
use std::sync::{Arc, Weak};
use std::time::Duration;

use http::{Request, Response};
use http_body_util::BodyExt;
use tokio::time::timeout;
use tracing::debug;

pub use self::connection::Connection;
pub use self::dedicated::DedicatedConnections;
pub use self::dial::Stream;
use self::dial::{Dialled, Dialler};
pub use self::dns::Resolver;
pub use self::failure::Failure;
pub use self::guard::OwnListeners;
pub use self::http1::Upgraded;
pub use self::http2::Http2Use;
pub use self::parent::MaybeFromParent;
use self::pool::Pool;
use self::site_body::SiteBody;
pub use self::site_io::Unframed;
pub use self::tls::IssuerEtiquette;
#[cfg(any(fuzzing, test))]
pub use self::tls::parse_bundle as parse_issuer_bundle;
use crate::config::{ParentProtocol, ParentProxy, UpstreamSettings};
use crate::rules::addresses::is_fake_ip;
use crate::rules::policy::UpstreamPolicy;
use crate::rules::refusal::COURTESY_REASON;
use crate::rules::target::{Host, Origin, Scheme};
use crate::runtime::periodic::spawn_periodic;
use crate::support::clock;
use crate::support::duration::DAY;
use crate::support::http::body::Body;
use crate::support::lru::{Expiry, LruCache};
use crate::support::net::open_files;
use crate::support::text::printable;
use crate::wire::connect;

/// How long a pooled connection gets to finish with its last request.
const READY_TIMEOUT: Duration = Duration::from_millis(100);
/// The same for a dedicated connection. It is longer, since losing that one loses a sign-in.
const DEDICATED_READY_TIMEOUT: Duration = Duration::from_secs(2);
/// How long an inherited proxy gets to say what it is.
const PROBE_TIMEOUT: Duration = Duration::from_secs(2);
/// How many origins with broken HTTP/2 are remembered.
const MAX_HTTP1_ORIGINS: usize = 100_000;

/// How many hosts' addresses [`Upstream::address_of`] remembers.
const MAX_REMEMBERED_ADDRESSES: usize = 100_000;
/// How often expired and closed connections are removed from the pool.
const SWEEP_INTERVAL: Duration = Duration::from_secs(5);

/// What kind of connection a request can use.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ConnectionKind {
    /// A pooled connection if there is one, and otherwise a new one.
    Any,
    /// A pooled connection only if the site is sure not to be closing it, for a request that is not
    /// safe to repeat.
    SurelyOpen,
    /// A new connection, for a request that can't risk finding a pooled one closed by the site.
    Fresh,
    /// A new connection that is closed after its response, where no later request would use it.
    SingleUse,
    /// The same in HTTP/1.1, for a request that asks for a WebSocket upgrade.
    Upgradable,
}

/// Where a request goes, and on what kind of connection.
#[derive(Clone, Copy)]
pub struct Route<'a> {
    pub origin: &'a Origin,
    pub policy: &'a UpstreamPolicy,
    pub kind: ConnectionKind,
    pub http2: Http2Use,
    /// Set if the request must use one of these, whatever its `kind`.
    pub dedicated: Option<&'a Arc<DedicatedConnections>>,
    /// For fetching any intermediate certificate that the site leaves out.
    pub etiquette: &'a dyn IssuerEtiquette,
}

/// The HTTP client that all requests to sites go through.
pub struct Upstream {
    dialler: Dialler,
    pool: Arc<Pool>,
    /// The address that [`Self::address_of`] has chosen for each host.
    addresses: LruCache<Host, IpAddr>,
    /// The origins whose HTTP/2 has failed, and which are offered only HTTP/1.1.
    http1_origins: LruCache<Origin, ()>,
}

impl Upstream {
    pub fn new(
        settings: UpstreamSettings,
        own_listeners: OwnListeners,
    ) -> Result<Self, rustls::Error> {
        let pool = Arc::new(Pool::new(open_files::limit()));
        spawn_periodic(SWEEP_INTERVAL, &pool, Pool::sweep);
        let dialler = Dialler::new(settings, own_listeners, Resolver::system())?;
        Ok(Self {
            dialler,
            pool,
            addresses: LruCache::new(MAX_REMEMBERED_ADDRESSES).expiring(Expiry::AfterUse(DAY)),
            http1_origins: LruCache::new(MAX_HTTP1_ORIGINS).expiring(Expiry::AfterUse(DAY)),
        })
    }

    pub fn settings(&self) -> &UpstreamSettings {
        &self.dialler.settings
    }

    /// The address that the `resolve` setting gives `host`.
    pub fn fixed_address(&self, host: &Host) -> Option<IpAddr> {
        self.settings().resolve.get(host).copied()
    }

    /// The address that a host is grouped under with `pace.group = "ip"`: the lowest that it
    /// resolves to. It stays the same while the host is in use, because rotating DNS answers would
    /// otherwise keep moving the host to a new scheduler.
    ///
    /// A fake-IP VPN's address is none, since it says nothing of the server, and may later be
    /// another name's.
    pub async fn address_of(&self, host: &Host) -> Option<IpAddr> {
        if let Some(address) = self.addresses.get(host) {
            return Some(address);
        }
        let lowest = self.addresses_of(host).await.into_iter().min();
        let lowest = lowest.filter(|ip| !is_fake_ip(*ip))?;
        Some(self.addresses.get_or_insert_with(host.clone(), || lowest))
    }

    /// The addresses of `host`. There are none if its lookup fails, which connecting to it reports.
    pub async fn addresses_of(&self, host: &Host) -> Vec<IpAddr> {
        let found = timeout(self.settings().connect_timeout, self.dialler.resolve(host)).await;
        found.ok().and_then(Result::ok).unwrap_or_default()
    }

    /// Whether `parent` says that it is a Courtesy, when it is asked about itself.
    pub async fn is_courtesy(&self, parent: &ParentProxy) -> bool {
        let asking = async {
            let stream = self
                .dialler
                .dial_parent(parent, self.dialler.deadline())
                .await;
            connect::options(stream.ok()?, &parent.address()).await.ok()
        };
        parent.protocol == ParentProtocol::Http
            && (timeout(PROBE_TIMEOUT, asking).await.ok().flatten())
                .is_some_and(|headers| headers.contains_key(COURTESY_REASON))
    }

    /// Opens a raw byte stream to a service.
    pub async fn tunnel(
        &self,
        origin: &Origin,
        policy: &UpstreamPolicy,
    ) -> Result<Box<dyn Stream>, Failure> {
        Box::pin(self.dialler.tunnel(origin, policy)).await
    }

    /// Takes an idle connection if the route allows one, or else opens a new one.
    pub async fn connect(&self, route: Route<'_>) -> Result<Box<Connection>, Failure> {
        let idle = match route.dedicated {
            Some(dedicated) => take_dedicated(dedicated, route).await,
            None => self.take_pooled(route).await?,
        };
        match idle {
            Some(connection) => Ok(connection),
            // Boxed, so that the large future of a TLS handshake doesn't add to every held request.
            None => Box::pin(self.open(route)).await,
        }
    }

    async fn take_pooled(&self, route: Route<'_>) -> Result<Option<Box<Connection>>, Failure> {
        let is_repeatable = match route.kind {
            ConnectionKind::Any => true,
            ConnectionKind::SurelyOpen => false,
            _ => return Ok(None),
        };
        while let Some(mut connection) = self.pool.take(route.origin) {
            if connection.was_told_to_slow_down() {
                return Err(Failure::SlowDown {
                    maybe_processed: false,
                });
            }
            let keep_alive = connection.keep_alive;
            if connection.policy == *route.policy
                && (route.http2 != Http2Use::Required || connection.is_http2())
                && keep_alive
                    .is_none_or(|keep_alive| keep_alive.allows(clock::now(), is_repeatable))
                && connection.is_ready(READY_TIMEOUT).await
            {
                return Ok(Some(connection));
            }
        }
        Ok(None)
    }

    async fn open(&self, route: Route<'_>) -> Result<Box<Connection>, Failure> {
        let Route { origin, policy, .. } = route;
        // The new connection replaces an idle one. Otherwise they would pile up at the site, and one
        // that serves a single connection at a time would never get to the new one.
        if (self.pool.take(origin)).is_some_and(|idle| idle.was_told_to_slow_down()) {
            return Err(Failure::SlowDown {
                maybe_processed: false,
            });
        }
        // Neither an upgrade nor the sign-in of a connection exists in HTTP/2.
        let needs_http1 = route.kind == ConnectionKind::Upgradable || route.dedicated.is_some();
        let has_fallen_back =
            route.http2 != Http2Use::Required && self.http1_origins.get(origin).is_some();
        let offered = UpstreamPolicy {
            http2: policy.http2 && !needs_http1 && !has_fallen_back,
            ..*policy
        };
        let dialled = match self.dial(route, &offered).await {
            // The site has no HTTP/1.1 to fall back to, so the next attempt offers HTTP/2 again.
            Err(Failure::Tls(error)) if has_fallen_back && error.is_no_common_protocol() => {
                self.http1_origins.remove(origin);
                return Err(Failure::Connect(std::io::Error::other(error)));
            }
            result => result?,
        };
        let is_single_use = matches!(
            route.kind,
            ConnectionKind::SingleUse | ConnectionKind::Upgradable
        );
        let owner = (route.dedicated.map(Arc::downgrade)).or(is_single_use.then(Weak::new));
        let connection = Connection::open(origin.clone(), *policy, owner, dialled).await;
        connection.map_err(|error| Failure::Connect(std::io::Error::other(error)))
    }

    async fn dial(&self, route: Route<'_>, policy: &UpstreamPolicy) -> Result<Dialled, Failure> {
        let origin = route.origin;
        #[cfg(test)]
        if let Some(simulated) = crate::runtime::simulated::SURROUNDINGS.get() {
            let stream = simulated.connect(self.settings().resolve[&origin.host], origin.port);
            return Ok(Dialled {
                stream: Box::new(stream.await.map_err(Failure::Connect)?),
                speaks_http2: false,
                parent: None,
            });
        }
        if origin.scheme == Scheme::Http && policy.http2 && route.http2 != Http2Use::Negotiated {
            // A parent proxy forwards only HTTP/1, so this needs a tunnel.
            return Ok(Dialled {
                stream: self.dialler.tunnel(origin, policy).await?,
                speaks_http2: true,
                parent: None,
            });
        }
        self.dialler.dial(origin, policy, route.etiquette).await
    }

    /// Sends a request whose URI is in origin form (path and query only), and returns once the head
    /// of the response has arrived. The connection becomes idle again when the body has been read.
    ///
    /// `on_written` is called at the connection's first write after the request is handed to it.
    pub async fn send(
        &self,
        mut connection: Box<Connection>,
        request: Request<Body>,
        on_written: Option<impl FnOnce()>,
    ) -> Result<Response<Body>, Failure> {
        match connection.send(request, on_written).await {
            Ok(response) => {
                let pool = self.pool.clone();
                Ok(response.map(|body| SiteBody::new(body, connection, pool).boxed_unsync()))
            }
            Err(failure) => {
                if let Failure::Http2 { cause, .. } = &failure {
                    debug!("falling back to HTTP/1.1: {}", printable(cause));
                    self.http1_origins.insert(connection.origin.clone(), ());
                }
                connection.abort();
                Err(failure)
            }
        }
    }
}

/// The client's own connection to the origin, if that is still open.
async fn take_dedicated(
    dedicated: &DedicatedConnections,
    route: Route<'_>,
) -> Option<Box<Connection>> {
    let mut connection = dedicated.take(route.origin)?;
    let is_ready = !connection.is_closed() && connection.is_ready(DEDICATED_READY_TIMEOUT).await;
    (is_ready && connection.policy == *route.policy).then_some(connection)
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use tokio::time::sleep;

    use super::*;
    use crate::support::duration::HOUR;
    use crate::support::testing::kept_of;

    #[tokio::test]
    async fn no_host_is_grouped_under_a_fake_address() {
        let host = Host::parse("shop.test").unwrap();
        for (ip, is_grouped) in [([198, 18, 0, 7], false), ([127, 0, 0, 1], true)] {
            let mut settings = UpstreamSettings::default();
            settings.resolve.insert(host.clone(), ip.into());
            let upstream = Upstream::new(settings, OwnListeners::default()).unwrap();
            assert_eq!(upstream.address_of(&host).await.is_some(), is_grouped);
        }
    }

    #[tokio::test]
    async fn at_most_100_000_addresses_and_http1_origins_are_kept() {
        let upstream = Upstream::new(UpstreamSettings::default(), OwnListeners::default()).unwrap();
        let hosts = (0..100_001).map(|bits| Host::from(IpAddr::V4(Ipv4Addr::from_bits(bits))));
        let origins = hosts.clone().map(|host| Origin {
            scheme: Scheme::Https,
            host,
            port: 443,
        });
        let address = Ipv4Addr::LOCALHOST.into();
        assert_eq!(kept_of(&upstream.addresses, hosts, &address), 100_000);
        assert_eq!(kept_of(&upstream.http1_origins, origins, &()), 100_000);
    }

    #[tokio::test(start_paused = true)]
    async fn addresses_and_http1_origins_are_kept_until_unused_for_a_day() {
        // The paused clock may start out behind the process's.
        sleep(HOUR).await;
        let upstream = Upstream::new(UpstreamSettings::default(), OwnListeners::default()).unwrap();
        let origin = Origin::of(&"https://shop.test/".parse().unwrap()).unwrap();
        upstream.http1_origins.insert(origin.clone(), ());
        (upstream.addresses).insert(origin.host.clone(), [127, 0, 0, 1].into());
        for (hours, is_kept) in [(23, true), (23, true), (24, false)] {
            sleep(hours * HOUR).await;
            assert_eq!(upstream.addresses.get(&origin.host).is_some(), is_kept);
            assert_eq!(upstream.http1_origins.get(&origin).is_some(), is_kept);
        }
    }
}
