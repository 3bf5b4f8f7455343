//! The proxy that a scraper is sent to, and our own connections to it.

use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use http::{HeaderMap, HeaderValue, header};
use rustls::pki_types::{CertificateDer, ServerName};
use rustls::{ClientConfig, RootCertStore};
use socket2::{SockRef, TcpKeepalive};
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::TlsConnector;

use super::{LaunchError, trust};
use crate::config::{Login, Settings};
use crate::proxy::Credentials;
use crate::rules::no_proxy::NoProxyEntry;
use crate::rules::target::{Host, Origin, Scheme};
use crate::server::ca;
use crate::support::net::{pem, tls};
use crate::support::secret;
use crate::upstream::Stream;
use crate::wire::connect::{self, TunnelError};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// The proxy closes idle connections, so we need only to notice a proxy that has vanished.
const KEEPALIVE: TcpKeepalive = TcpKeepalive::new().with_time(Duration::from_mins(1));

#[derive(Clone)]
pub struct Gateway {
    /// The URL that the scraper is given, including any credentials.
    pub url: String,
    /// Where that URL leads.
    pub origin: Origin,
    /// The certificates of the proxy's CA, which the scraper is to trust.
    pub certificates: Vec<CertificateDer<'static>>,
    pub link: Arc<GatewayLink>,
    /// The hosts that a forwarder reaches without the proxy.
    pub no_proxy: Vec<NoProxyEntry>,
    /// Whether it is the proxy that our own settings describe, and not one named by `--proxy`.
    pub is_local: bool,
}

/// How this process reaches the proxy.
pub struct GatewayLink {
    pub origin: Origin,
    /// Set for a gateway's TLS listener.
    tls: Option<TlsConnector>,
    /// The `Proxy-Authorization` for the credentials in the proxy's URL.
    pub(super) authorization: Option<HeaderValue>,
    /// A random id that marks our connections, so that a gateway can tell this run from others.
    pub(super) run_id: HeaderValue,
}

impl Gateway {
    /// The proxy at `url`, whose origin is `origin`. The certificate of a TLS listener must come from
    /// the system's roots, or from `certificates`.
    pub fn new(
        url: String,
        origin: Origin,
        certificates: Vec<CertificateDer<'static>>,
    ) -> io::Result<Self> {
        let connector = || {
            let mut roots = RootCertStore::empty();
            roots.add_parsable_certificates(trust::roots(certificates.clone()));
            let config = ClientConfig::builder_with_provider(tls::provider())
                .with_safe_default_protocol_versions()
                .map_err(io::Error::other)?
                .with_root_certificates(roots)
                .with_no_client_auth();
            io::Result::Ok(Arc::new(config).into())
        };
        let link = GatewayLink {
            tls: (origin.scheme == Scheme::Https)
                .then(connector)
                .transpose()?,
            origin: origin.clone(),
            authorization: Login::in_url(&url).and_then(|login| login.authorization()),
            run_id: secret::new_token()?.try_into().map_err(io::Error::other)?,
        };
        Ok(Self {
            url,
            origin,
            certificates,
            link: link.into(),
            no_proxy: Vec::new(),
            is_local: false,
        })
    }

    /// A proxy on this machine, with the CA of `settings`.
    pub fn local(listener: SocketAddr, settings: &Settings) -> Result<Self, LaunchError> {
        let ip = Some(listener.ip()).filter(|ip| !ip.is_unspecified());
        let host = Host::from(ip.unwrap_or(Ipv4Addr::LOCALHOST.into()));
        let authority = ca::CertificateAuthority::open(&settings.server.ca_dir()?)?;
        let url = format!("http://{host}:{}", listener.port());
        let origin = Origin {
            scheme: Scheme::Http,
            host,
            port: listener.port(),
        };
        let certificates = pem::read_certificates(authority.certificate_path())?;
        Ok(Self {
            is_local: true,
            ..Self::new(url, origin, certificates)?
        })
    }
}

impl GatewayLink {
    pub async fn dial(&self) -> io::Result<Box<dyn Stream>> {
        let host = self.origin.host.as_str().trim_matches(['[', ']']);
        let connecting = async {
            let tcp = TcpStream::connect((host, self.origin.port)).await?;
            tcp.set_nodelay(true)?;
            SockRef::from(&tcp).set_tcp_keepalive(&KEEPALIVE)?;
            let Some(tls) = &self.tls else {
                return Ok(Box::new(tcp) as Box<dyn Stream>);
            };
            let name = ServerName::try_from(host.to_owned()).map_err(io::Error::other)?;
            Ok(Box::new(tls.connect(name, tcp).await?))
        };
        timeout(CONNECT_TIMEOUT, connecting).await?
    }

    /// Opens a tunnel to `authority` in this run's name, with `headers` on its CONNECT. The caller
    /// limits the time.
    pub async fn tunnel(
        &self,
        authority: &str,
        mut headers: HeaderMap,
    ) -> Result<impl Stream + use<>, TunnelError> {
        let login = self.authorization.clone();
        headers.extend(login.map(|value| (header::PROXY_AUTHORIZATION, value)));
        headers.insert(Credentials::RUN_HEADER, self.run_id.clone());
        connect::tunnel(self.dial().await?, authority, headers).await
    }
}
