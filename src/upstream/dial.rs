//! Opens a stream to an origin: DNS lookup, address check, TCP connection and TLS handshake.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use rustls::ClientConfig;
use rustls::client::Resumption;
use rustls::pki_types::ServerName;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsConnector;

use super::guard::{AddressGuard, OwnListeners};
use super::{Failure, parent};
use crate::config::{ParentProxy, UpstreamSettings};
use crate::rules::target::{Host, Origin, Scheme};
use crate::support::net::open_files;

/// The head start that each address gets over the next (Happy Eyeballs: RFC 8305, section 5).
const CONNECTION_ATTEMPT_DELAY: Duration = Duration::from_millis(250);
/// How many of a host's addresses are tried.
const MAX_ADDRESSES: usize = 8;
/// How many TLS sessions are kept for resumption, which spares sites a full handshake.
const TLS_SESSIONS: usize = 8192;

/// Any byte stream: TCP, TLS, or a tunnel through a parent proxy.
pub trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Stream for T {}

/// A DNS lookup in progress.
pub type DnsLookup = Pin<Box<dyn Future<Output = io::Result<Vec<IpAddr>>> + Send>>;
/// Looks up a host name. Tests use their own in place of [`system_resolver`].
pub type Resolver = fn(String) -> DnsLookup;

pub fn system_resolver(name: String) -> DnsLookup {
    Box::pin(async move {
        let addresses = tokio::net::lookup_host((name, 0)).await?;
        Ok(addresses.map(|address| address.ip()).collect())
    })
}

/// A connected stream, ready for HTTP.
pub struct Dialled {
    pub stream: Box<dyn Stream>,
    /// Whether ALPN chose HTTP/2.
    pub speaks_http2: bool,
    /// Set if the stream ends at this parent proxy, and not at the site.
    pub parent: Option<ParentProxy>,
}

/// Opens streams to sites, directly or through the parent proxy.
pub struct Dialler {
    pub settings: UpstreamSettings,
    guard: AddressGuard,
    resolver: Resolver,
    tls: TlsConnector,
}

impl Dialler {
    pub fn new(
        settings: UpstreamSettings,
        own_listeners: OwnListeners,
        resolver: Resolver,
    ) -> Result<Self, rustls::Error> {
        let provider = crate::support::net::tls::provider();
        let roots = settings.extra_roots.clone();
        let verifier =
            rustls_platform_verifier::Verifier::new_with_extra_roots(roots, provider.clone())?;
        // `dangerous` only because the verifier is not rustls's own: it is the platform's.
        let mut tls = ClientConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()?
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(verifier))
            .with_no_client_auth();
        tls.resumption = Resumption::in_memory_sessions(TLS_SESSIONS);
        let allowed = settings.allow_networks.clone();
        Ok(Self {
            settings,
            guard: AddressGuard {
                allowed,
                own_listeners,
            },
            resolver,
            tls: Arc::new(tls).into(),
        })
    }

    /// Connects to `origin`, with TLS if its scheme is https.
    pub async fn dial(&self, origin: &Origin, offer_http2: bool) -> Result<Dialled, Failure> {
        self.with_timeout(async {
            if origin.scheme == Scheme::Https {
                return self
                    .handshake(origin, self.open_stream(origin).await?, offer_http2)
                    .await;
            }
            // Parent proxies commonly allow CONNECT only to port 443, so plain HTTP requests are
            // sent to the parent without a tunnel.
            Ok(Dialled {
                stream: Box::new(self.first_hop(origin).await?),
                speaks_http2: false,
                parent: self.settings.proxy.clone(),
            })
        })
        .await
    }

    /// Opens a raw stream to the origin's host and port, without TLS.
    pub async fn tunnel(&self, origin: &Origin) -> Result<Box<dyn Stream>, Failure> {
        self.with_timeout(self.open_stream(origin)).await
    }

    /// Runs `work` under `connect_timeout`. Running out of file descriptors is reported as a
    /// failure of its own, so that it doesn't count against the site.
    async fn with_timeout<T>(
        &self,
        work: impl Future<Output = Result<T, Failure>>,
    ) -> Result<T, Failure> {
        let limit = self.settings.connect_timeout;
        match timeout(limit, work).await {
            Ok(Err(Failure::Connect(error) | Failure::Dns(error)))
                if open_files::is_exhausted(&error) =>
            {
                Err(Failure::OutOfFiles)
            }
            Ok(result) => result,
            Err(_) => Err(Failure::ConnectTimeout(limit)),
        }
    }

    /// Opens a stream that ends at the site, through a CONNECT tunnel if there is a parent proxy.
    async fn open_stream(&self, origin: &Origin) -> Result<Box<dyn Stream>, Failure> {
        let tcp = self.first_hop(origin).await?;
        match &self.settings.proxy {
            Some(parent) => parent::tunnel(tcp, parent, origin).await,
            None => Ok(Box::new(tcp)),
        }
    }

    /// Opens a TCP connection to the site, or to the parent proxy if there is one. The site's
    /// addresses must pass the guard in both cases.
    async fn first_hop(&self, origin: &Origin) -> Result<TcpStream, Failure> {
        let addresses = self.addresses(origin, AddressGuard::check).await?;
        let Some(parent) = &self.settings.proxy else {
            return connect_to_first(addresses).await.map_err(Failure::Connect);
        };
        let unreachable = |cause: &dyn std::fmt::Display| {
            let at = parent.origin.authority();
            Failure::Connect(io::Error::other(format!(
                "the parent proxy at {at} can't be reached: {cause}"
            )))
        };
        let addresses = self
            .addresses(&parent.origin, AddressGuard::refuse_loop)
            .await;
        let addresses =
            addresses.map_err(|failure| unreachable(&failure.refusal(&parent.origin)))?;
        connect_to_first(addresses)
            .await
            .map_err(|error| unreachable(&error))
    }

    /// The host's addresses: from the `resolve` setting, from an IP literal, or else from DNS.
    pub async fn resolve(&self, host: &Host) -> io::Result<Vec<IpAddr>> {
        match self
            .settings
            .resolve
            .get(host)
            .copied()
            .or_else(|| host.ip())
        {
            Some(ip) => Ok(vec![ip]),
            None => (self.resolver)(host.to_string()).await,
        }
    }

    /// Resolves `origin`, and returns the addresses that pass `check`. Callers connect to exactly
    /// these, so that a second lookup can't swap them for others (DNS rebinding).
    async fn addresses(
        &self,
        origin: &Origin,
        check: fn(&AddressGuard, SocketAddr) -> Result<(), Failure>,
    ) -> Result<Vec<SocketAddr>, Failure> {
        let ips = self.resolve(&origin.host).await.map_err(Failure::Dns)?;
        let mut failure = Failure::Dns(io::Error::other("it has no address"));
        let mut permitted = Vec::new();
        for ip in ips {
            let address = SocketAddr::new(ip.to_canonical(), origin.port);
            match check(&self.guard, address) {
                Ok(()) => permitted.push(address),
                Err(refused) => failure = refused,
            }
        }
        if permitted.is_empty() {
            Err(failure)
        } else {
            Ok(permitted)
        }
    }

    /// Performs the TLS handshake on `stream`, and negotiates the HTTP version.
    async fn handshake(
        &self,
        origin: &Origin,
        stream: Box<dyn Stream>,
        offer_http2: bool,
    ) -> Result<Dialled, Failure> {
        let name = match origin.host.ip() {
            Some(ip) => ServerName::from(ip),
            None => ServerName::try_from(origin.host.to_string())
                .map_err(|error| Failure::Tls(rustls::Error::General(error.to_string())))?,
        };
        let mut protocols = vec![b"http/1.1".to_vec()];
        if offer_http2 {
            protocols.insert(0, b"h2".to_vec());
        }
        let tls = self.tls.with_alpn(protocols).connect(name, stream).await;
        let tls =
            tls.map_err(|error| error.downcast().map_or_else(Failure::Connect, Failure::Tls))?;
        Ok(Dialled {
            speaks_http2: tls.get_ref().1.alpn_protocol() == Some(b"h2"),
            stream: Box::new(tls),
            parent: None,
        })
    }
}

/// Connects to whichever address answers first, so that one dead address costs only a moment.
async fn connect_to_first(mut addresses: Vec<SocketAddr>) -> io::Result<TcpStream> {
    // Try the other address family second, because if IPv6 is broken, all its addresses will fail.
    let first_is_v4 = addresses.first().is_some_and(SocketAddr::is_ipv4);
    if let Some(other) = addresses
        .iter()
        .position(|address| address.is_ipv4() != first_is_v4)
    {
        addresses.swap(1, other);
    }
    let mut waiting = addresses.into_iter().take(MAX_ADDRESSES);
    let mut attempts = JoinSet::new();
    loop {
        if let Some(address) = waiting.next() {
            attempts.spawn(TcpStream::connect(address));
        }
        let finished = tokio::select! {
            finished = attempts.join_next() => finished.ok_or(io::ErrorKind::AddrNotAvailable)??,
            () = sleep(CONNECTION_ATTEMPT_DELAY), if waiting.len() > 0 => continue,
        };
        match finished {
            Ok(tcp) => return tcp.set_nodelay(true).map(|()| tcp),
            Err(error) if attempts.is_empty() && waiting.len() == 0 => return Err(error),
            Err(_) => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::rules::refusal::Reason;
    use crate::rules::target::Target;

    async fn dial(port: u16, resolver: Resolver) -> Result<(), Reason> {
        let settings = UpstreamSettings {
            allow_networks: vec!["127.0.0.0/30".parse().unwrap()],
            connect_timeout: Duration::from_secs(5),
            ..UpstreamSettings::default()
        };
        let origin = Target::parse(&format!("http://shop.test:{port}/"))
            .unwrap()
            .origin;
        let dialled = Dialler::new(settings, OwnListeners::default(), resolver)
            .unwrap()
            .dial(&origin, true)
            .await;
        dialled
            .map(drop)
            .map_err(|failure| failure.refusal(&origin).reason)
    }

    fn loopback(last_bytes: &'static [u8]) -> DnsLookup {
        Box::pin(async move {
            Ok(last_bytes
                .iter()
                .map(|last| [127, 0, 0, *last].into())
                .collect())
        })
    }

    #[tokio::test(start_paused = true)]
    async fn a_lookup_that_fails_or_hangs_is_refused_as_such() {
        let missing: Resolver = |_| Box::pin(async { Err(io::ErrorKind::NotFound.into()) });
        assert_eq!(dial(80, missing).await, Err(Reason::UpstreamDns));
        assert_eq!(dial(80, |_| loopback(&[])).await, Err(Reason::UpstreamDns));
        assert_eq!(
            dial(80, |_| Box::pin(std::future::pending())).await,
            Err(Reason::UpstreamTimeout)
        );
    }

    #[tokio::test]
    async fn only_permitted_addresses_are_dialled_and_a_dead_one_is_passed_over() {
        let open = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let port = open.local_addr().unwrap().port();
        let forbidden = std::net::TcpListener::bind(("127.0.0.9", port)).unwrap();
        assert_eq!(dial(port, |_| loopback(&[9, 2, 1])).await, Ok(()));
        assert_eq!(
            dial(port, |_| loopback(&[9])).await,
            Err(Reason::AddressForbidden)
        );
        forbidden.set_nonblocking(true).unwrap();
        assert!(forbidden.accept().is_err());
    }
}
