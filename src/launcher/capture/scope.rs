//! What a connection's destination says about it.

use std::cell::LazyCell;
use std::io::ErrorKind;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use ipnet::IpNet;
use socket2::{Domain, Socket, Type};
use tokio::net::lookup_host;
use tokio::time::timeout;

use crate::config::Settings;
use crate::launcher::Gateway;
use crate::rules::addresses::is_fake_ip;
use crate::rules::no_proxy::NoProxyServices;
use crate::rules::public_addresses::is_global;
use crate::rules::sites::Sites;
use crate::rules::target::Host;
use crate::support::lru::LruCache;

const WEB_PORTS: [u16; 4] = [80, 443, 8080, 8443];
const DNS_PORT: u16 = 53;
/// FTP's control ports. TLS to another port of such a server is taken for a data connection.
pub const FTP_PORTS: [u16; 2] = [21, 990];
/// The usual ports of Squid, SOCKS, Privoxy, Tor and the common VPN clients. A crawl through a proxy goes
/// around even if that proxy's address is private.
const PROXY_PORTS: [u16; 9] = [1080, 3128, 7890, 7897, 8118, 9050, 9150, 10808, 10809];
/// The ports that are usual for proxies and for other servers alike.
const MAYBE_PROXY_PORTS: [u16; 3] = [8080, 8081, 8888];
const MAX_LEARNED: usize = 10_000;
/// The usual ports of other protocols. Relaying such a connection would hide its peer's address from
/// the scraper, which FTP and Kerberos need, and would gain nothing.
#[rustfmt::skip]
const OTHER_PROTOCOLS_PORTS: &[u16] = &[
    21, 22, 23, 445, 990, 2049, // Files and shells
    25, 110, 143, 465, 587, 993, 995, // Mail
    88, 389, 636, // Kerberos and LDAP
    1433, 1521, 3306, 5432, 6379, 6380, 9042, 11211, 27017, // Databases
    1883, 4222, 5671, 5672, 8883, 9092, 9093, // Message brokers
];
/// How long capture waits for the addresses of a proxy or a site.
pub const LOOKUP_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Destination {
    /// Courtesy itself, a private name server, or an address that has no route. The connection is
    /// left to the kernel, and not counted.
    Infrastructure,
    /// One of the job's own services, which is reached directly.
    Service,
    /// Something else that is reached directly, and so goes around.
    NoSite,
    /// It may be a site. The connection's first message tells.
    MaybeSite,
    /// It is a service, unless the connection's first message is one for a proxy.
    MaybeProxy,
}

/// What earlier connections have shown of addresses, so that later ones need no second look.
pub struct Learned(LruCache<SocketAddr, Destination>);

impl Default for Learned {
    fn default() -> Self {
        Self(LruCache::new(MAX_LEARNED))
    }
}

impl Learned {
    pub fn insert(&self, address: SocketAddr, kind: Destination) {
        self.0.insert(address, kind);
    }

    pub fn remove(&self, address: SocketAddr) {
        self.0.remove(&address);
    }

    pub fn get(&self, address: SocketAddr) -> Option<Destination> {
        self.0.get(&address)
    }
}

/// How the kernel would reach an address.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Route {
    Missing,
    /// The address is this machine's own.
    Local,
    Remote,
}

impl Route {
    /// Connecting a UDP socket looks its route up, and sends nothing.
    fn to(address: SocketAddr) -> Self {
        let source = Socket::new(Domain::for_address(address), Type::DGRAM, None)
            .and_then(|socket| socket.connect(&address.into()).and(socket.local_addr()));
        match source.map_err(|error| error.kind()) {
            Ok(source) if source.as_socket().map(|it| it.ip()) == Some(address.ip()) => Self::Local,
            Err(
                ErrorKind::NetworkUnreachable
                | ErrorKind::HostUnreachable
                | ErrorKind::AddrNotAvailable,
            ) => Self::Missing,
            _ => Self::Remote,
        }
    }
}

#[derive(Default)]
pub struct Scope {
    /// Whether all that goes to a web port is left to the proxy and its address guard.
    pub is_strict: bool,
    more_web_ports: Vec<u16>,
    /// `upstream.allow_networks`: the private networks that are crawled.
    allowed_networks: Vec<IpNet>,
    sites: Sites,
    no_proxy: NoProxyServices,
    /// Where Courtesy is.
    own_addresses: Vec<SocketAddr>,
    /// Where its parent proxies are. A scraper that goes there itself has gone around.
    parents: Vec<SocketAddr>,
    /// Whether sites are dialled from this machine, with no gateway or parent in between.
    pub dials_sites: bool,
    pub learned: Learned,
}

impl Scope {
    pub async fn new(gateway: &Gateway, settings: &Settings) -> Self {
        let own = [&gateway.origin, &gateway.link.origin].map(|it| (&it.host, it.port));
        let parents = settings.upstream.parents.each();
        let parents = parents.map(|(_, it)| (&it.origin.host, it.origin.port));
        Self {
            is_strict: false,
            more_web_ports: Vec::new(),
            allowed_networks: settings.upstream.allow_networks.clone(),
            sites: settings.sites.clone(),
            no_proxy: settings.no_proxy.clone(),
            own_addresses: addresses_of(own, settings).await,
            parents: addresses_of(parents, settings).await,
            dials_sites: gateway.is_local && settings.upstream.parents.each().next().is_none(),
            learned: Learned::default(),
        }
    }

    pub fn strict(self, more_web_ports: &[u16]) -> Self {
        Self {
            is_strict: true,
            more_web_ports: more_web_ports.to_vec(),
            ..self
        }
    }

    pub fn is_web_port(&self, port: u16) -> bool {
        WEB_PORTS.contains(&port) || self.more_web_ports.contains(&port)
    }

    /// Whether a connection to `address` is given to the proxy whatever it carries.
    pub fn always_intercepts(&self, address: SocketAddr) -> bool {
        self.is_strict && self.is_web_port(address.port())
    }

    /// `address` must be [`canonical`]. `is_jobs_port` says whether the job itself listens on its port.
    pub fn judge(&self, address: SocketAddr, is_jobs_port: impl FnOnce() -> bool) -> Destination {
        self.judge_by_route(address, is_jobs_port, || Route::to(address))
    }

    fn judge_by_route(
        &self,
        address: SocketAddr,
        is_jobs_port: impl FnOnce() -> bool,
        route: impl FnOnce() -> Route,
    ) -> Destination {
        let (ip, port) = (address.ip(), address.port());
        let route = LazyCell::new(|| {
            if ip.is_loopback() {
                Route::Local
            } else {
                route()
            }
        });
        let is_web = self.is_web_port(port);
        let is_crawled = self.is_crawled(address) || is_fake_ip(ip);
        if self.own_addresses.contains(&address) || (self.is_name_server(address) && !is_crawled) {
            Destination::Infrastructure
        } else if self.parents.contains(&address) && !self.always_intercepts(address) {
            Destination::NoSite
        } else if self.is_in_no_proxy(&ip.into(), address) {
            Destination::Service
        } else if !is_crawled {
            self.judge_private(address, || *route == Route::Local && is_jobs_port())
        } else if !self.always_intercepts(address) && *route == Route::Missing {
            // The call has to fail, so that the client goes on to its host's next address.
            Destination::Infrastructure
        } else if !is_web && *route == Route::Local && is_jobs_port() {
            // A browser's driver is no site, even where this machine's address is crawled.
            Destination::Service
        } else if OTHER_PROTOCOLS_PORTS.contains(&port) && !is_web {
            Destination::NoSite
        } else {
            Destination::MaybeSite
        }
    }

    fn judge_private(
        &self,
        address: SocketAddr,
        is_jobs_own: impl FnOnce() -> bool,
    ) -> Destination {
        // A job may start Tor for itself, but its own server on 8080 is no proxy.
        if is_proxy_port(address) || (MAYBE_PROXY_PORTS.contains(&address.port()) && !is_jobs_own())
        {
            (self.learned.get(address)).unwrap_or(Destination::MaybeProxy)
        } else {
            Destination::Service
        }
    }

    /// Whether a connection to `address` that carries no HTTP is taken for a DNS query.
    pub fn is_name_server(&self, address: SocketAddr) -> bool {
        address.port() == DNS_PORT && !self.is_web_port(DNS_PORT)
    }

    /// Whether a request for `host` shows that a connection to `address` is to a service after all.
    pub fn is_service_by_name(&self, host: &Host, address: SocketAddr) -> bool {
        // A VPN gives its addresses only to names.
        let is_private = host.ip().is_some() && !self.is_crawled(address);
        is_private || self.is_in_no_proxy(host, address)
    }

    fn is_crawled(&self, address: SocketAddr) -> bool {
        let ip = address.ip();
        is_global(ip)
            || self.allowed_networks.iter().any(|it| it.contains(&ip))
            || (self.always_intercepts(address) && !ip.is_loopback())
    }

    /// Whether the inherited `NO_PROXY` makes a service of `host`, which is at `address`.
    fn is_in_no_proxy(&self, host: &Host, address: SocketAddr) -> bool {
        self.no_proxy.is_service(host, address.port()) && !self.no_proxy.excludes(address.ip())
    }

    /// Whether the settings name `host` as a service.
    pub fn is_passthrough(&self, host: &Host) -> bool {
        self.sites.policy(host).passthrough
    }
}

pub fn is_proxy_port(address: SocketAddr) -> bool {
    PROXY_PORTS.contains(&address.port())
}

/// The address that a connection really goes to. The unspecified address stands for loopback.
pub fn canonical(address: SocketAddr) -> SocketAddr {
    let ip = match address.ip().to_canonical() {
        IpAddr::V4(Ipv4Addr::UNSPECIFIED) => Ipv4Addr::LOCALHOST.into(),
        IpAddr::V6(Ipv6Addr::UNSPECIFIED) => Ipv6Addr::LOCALHOST.into(),
        ip => ip,
    };
    SocketAddr::new(ip, address.port())
}

/// A name that can't be looked up is left out. Whatever dials it reports that.
async fn addresses_of(
    proxies: impl IntoIterator<Item = (&Host, u16)>,
    settings: &Settings,
) -> Vec<SocketAddr> {
    let mut addresses = Vec::new();
    for (host, port) in proxies {
        let fixed = settings.upstream.resolve.get(host).copied().map(Host::from);
        let lookup = lookup_host(format!("{}:{port}", fixed.as_ref().unwrap_or(host)));
        if let Ok(Ok(found)) = timeout(LOOKUP_TIMEOUT, lookup).await {
            addresses.extend(found.map(canonical));
        }
    }
    addresses
}

/// These tests check addresses as values. None is dialled or looked up.
#[cfg(test)]
mod tests {
    use super::Destination::*;
    use super::*;

    fn scope() -> Scope {
        Scope {
            allowed_networks: vec!["127.0.0.2/32".parse().unwrap()],
            own_addresses: vec!["11.0.0.9:8080".parse().unwrap()],
            parents: vec!["10.0.0.9:3128".parse().unwrap()],
            ..Scope::default()
        }
    }

    /// The job listens on ports 80 and 9222.
    fn assert_judged(scope: &Scope, addresses: &str, expected: Destination) {
        for text in addresses.split_whitespace() {
            let address = canonical(text.parse().unwrap());
            let is_jobs_port = || [80, 9222].contains(&address.port());
            let judged = scope.judge_by_route(address, is_jobs_port, || Route::Remote);
            assert_eq!(judged, expected, "{text}");
        }
    }

    #[test]
    fn a_public_or_allowed_address_may_be_a_site_and_any_other_is_a_service() {
        let sites = "11.0.0.1:80 11.0.0.1:9222 [2a00::1]:443 127.0.0.2:80 [::ffff:127.0.0.2]:81";
        let services = "10.0.0.1:443 127.0.0.1:8000 0.0.0.0:80 [::]:80 127.0.0.2:9222";
        assert_judged(&scope(), sites, MaybeSite);
        assert_judged(&scope(), "198.18.0.7:443 11.0.0.1:53", MaybeSite);
        assert_judged(&scope(), services, Service);
        assert_judged(&scope(), "11.0.0.1:22 127.0.0.2:5432 10.0.0.9:3128", NoSite);
        assert_judged(&scope(), "10.0.0.1:53 11.0.0.9:8080", Infrastructure);
        assert_judged(&scope(), "127.0.0.1:8080 10.0.0.1:3128", MaybeProxy);
    }

    #[test]
    fn a_strict_scope_has_the_web_ports_of_private_networks_too() {
        let scope = scope().strict(&[5432]);
        assert_judged(&scope, "10.0.0.1:443 10.0.0.1:5432", MaybeSite);
        assert_judged(&scope, "10.0.0.1:9200 127.0.0.1:443", Service);
    }
}
