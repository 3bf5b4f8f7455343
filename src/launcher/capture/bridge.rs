//! Carries a captured connection on: HTTP to the proxy, through a CONNECT tunnel for the host that it
//! names, and anything else to its destination.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use http::{HeaderMap, HeaderValue, header};
use socket2::{SockRef, Socket, TcpKeepalive};
use tokio::io::{AsyncReadExt, AsyncWriteExt, copy, split};
use tokio::net::TcpStream;
use tokio::time::{sleep, timeout};
use tokio_util::task::TaskTracker;
use tokio_util::task::task_tracker::TaskTrackerToken;
use tracing::{debug, warn};

use super::direct::DirectConnections;
use super::handshake::{Handshake, dial, established};
use super::scope::{Destination, FTP_PORTS, LOOKUP_TIMEOUT, Scope};
use super::{Capture, alpn_probe};
use crate::launcher::gateway::GatewayLink;
use crate::rules::target::{self, Host, Origin};
use crate::support::log_throttle::LogThrottle;
use crate::support::lru::LruCache;
use crate::upstream::{Resolver, Stream};
use crate::wire::connect::TunnelError;
use crate::wire::http1::MAX_REQUEST_HEAD;
use crate::wire::preread::protocol::Protocol;
use crate::wire::preread::{self, Named};

/// How long a scraper may take to name a host. A pool may open a connection long before it uses it.
const FIRST_MESSAGE_TIMEOUT: Duration = Duration::from_mins(2);
/// After this much silence, a scraper is taken to be waiting for its server, as no HTTP client would
/// be before the end of its first line.
const SILENCE: Duration = Duration::from_secs(2);
/// How long the proxy may take to open a tunnel. For a passthrough host, it dials the site first.
const TUNNEL_TIMEOUT: Duration = Duration::from_mins(1);
/// How long a server may take to say whether it speaks HTTP.
const PROBE_TIMEOUT: Duration = Duration::from_secs(2);
/// The scraper's own probes reach only us, so we have to notice a server that has vanished.
const KEEPALIVE: TcpKeepalive = TcpKeepalive::new().with_time(Duration::from_mins(1));

/// A connection that the scraper believes to be with `destination`.
pub struct Connection {
    pub handshake: Handshake,
    /// Our own connection to `destination`, which is in progress, from [`Bridge::dial_first`].
    pub server: Option<Socket>,
    pub destination: SocketAddr,
    pub kind: Destination,
    /// The address that the scraper has bound its socket to.
    pub source: Option<IpAddr>,
    pub is_from_python: bool,
}

pub struct Bridge {
    pub scope: Arc<Scope>,
    pub direct: Arc<DirectConnections>,
    link: Arc<GatewayLink>,
    captured_hosts: Arc<LruCache<String, ()>>,
    senders: TaskTracker,
    log_throttle: LogThrottle,
}

/// The two ends of a captured connection, once the scraper's `connect` has succeeded.
struct Ends {
    scraper: TcpStream,
    server: Option<TcpStream>,
    destination: SocketAddr,
    source: Option<IpAddr>,
    /// What has been read from the scraper, and not yet passed on.
    sent: Vec<u8>,
    /// Held for as long as the scraper may have sent bytes that are yet to be relayed.
    sending: Option<TaskTrackerToken>,
}

impl Bridge {
    pub fn of(capture: &Capture) -> Self {
        Self {
            scope: capture.scope.clone(),
            direct: capture.direct.clone(),
            link: capture.link.clone(),
            captured_hosts: capture.captured_hosts.clone(),
            senders: capture.senders.clone(),
            log_throttle: LogThrottle::default(),
        }
    }

    /// Starts our own connection to `destination`, if the scraper's `connect` is to fail with it. A
    /// site's web port is not dialled while it is known to serve the scraper's requests, nor if the
    /// site must not see our address.
    pub fn dial_first(
        &self,
        destination: SocketAddr,
        kind: Destination,
        source: Option<IpAddr>,
    ) -> io::Result<Option<Socket>> {
        let scope = &self.scope;
        if kind == Destination::MaybeSite && self.is_sites_web_port(destination) {
            if !scope.dials_sites || scope.is_strict || scope.learned.get(destination).is_some() {
                return Ok(None);
            }
            self.direct.failed_dials.started(destination);
        }
        dial(destination, source).map(Some)
    }

    fn is_sites_web_port(&self, destination: SocketAddr) -> bool {
        self.scope.is_web_port(destination.port())
            && (self.scope.is_strict || !destination.ip().is_loopback())
    }

    /// Takes back a failed dial to each other address of `host`, since the scraper has fallen back
    /// from there to `destination`. The proxy needs the same lookup, and shares it.
    async fn note_fallback(&self, host: &Host, destination: SocketAddr) {
        let failed_dials = &self.direct.failed_dials;
        if !failed_dials.is_empty()
            && host.ip().is_none()
            && let Ok(Ok(ips)) = timeout(LOOKUP_TIMEOUT, Resolver::system().resolve(host)).await
        {
            let addresses = ips.iter().map(|ip| (*ip, destination.port()).into());
            (addresses.filter(|it| *it != destination)).for_each(|it| failed_dials.take_back(it));
        }
    }

    /// Serves one connection to its end.
    pub async fn serve(&self, connection: Connection) {
        let destination = connection.destination;
        let served = async {
            let server = match connection.server {
                Some(connecting) => Some(connection.handshake.wait_for(connecting).await?),
                None => None,
            };
            if server.is_some() {
                self.direct.failed_dials.take_back(destination);
            }
            let mut ends = Ends {
                sending: Some(self.senders.token()),
                scraper: connection.handshake.complete().await?,
                server,
                destination,
                source: connection.source,
                sent: Vec::new(),
            };
            let carried = match connection.kind {
                Destination::MaybeProxy => self.relay_private(&mut ends).await,
                _ => self.carry(&mut ends, connection.is_from_python).await,
            };
            if carried.is_err() {
                // The scraper gets a reset, since it might take a plain close for a body's end.
                ends.scraper.set_zero_linger()?;
            }
            carried
        };
        if let Err(error) = served.await {
            debug!("a captured connection to {destination} broke off: {error}");
        }
    }

    /// Relays a connection to a private address, and learns from it whether a proxy is there.
    async fn relay_private(&self, ends: &mut Ends) -> io::Result<()> {
        let Ends {
            scraper,
            server: Some(server),
            sent,
            ..
        } = ends
        else {
            return ends.relay().await;
        };
        // Nothing is held back: the first bytes of either side end the wait.
        let mut first = [0];
        tokio::select! {
            biased;
            read = scraper.read_buf(sent) => drop(read?),
            _ = server.peek(&mut first) => {}
        }
        if sent.is_empty() {
            (self.direct).count(&self.scope, ends.destination, Destination::Service, None);
            return ends.relay().await;
        }
        let kind = match Protocol::of(sent) {
            Some(Protocol::Proxy) => Destination::NoSite,
            _ => Destination::Service,
        };
        self.scope.learned.insert(ends.destination, kind);
        self.direct.count(&self.scope, ends.destination, kind, None);
        ends.relay().await
    }

    /// Whether TLS that offers no protocol is meant for a web server.
    async fn is_web_server(&self, ends: &Ends, host: &Host) -> bool {
        let (scope, address) = (&self.scope, ends.destination);
        if scope.is_web_port(address.port()) {
            return true;
        }
        // A service is relayed either way.
        if scope.is_passthrough(host) {
            return false;
        }
        // An FTP server opens a new port for each file, and a probe would delay every one.
        let is_in_use = |port| scope.learned.get((address.ip(), port).into()).is_some();
        if FTP_PORTS.into_iter().any(is_in_use) {
            return false;
        }
        if let Some(kind) = scope.learned.get(address) {
            return kind == Destination::MaybeSite;
        }
        // The connection that we have is kept for the scraper, since a server may take only one.
        let probe = async {
            let server = established(dial(address, ends.source)?).await?;
            alpn_probe::speaks_http(server, host).await
        };
        let is_web = matches!(timeout(PROBE_TIMEOUT, probe).await, Ok(Ok(true)));
        let kind = if is_web {
            Destination::MaybeSite
        } else {
            Destination::NoSite
        };
        scope.learned.insert(address, kind);
        is_web
    }

    async fn carry(&self, ends: &mut Ends, is_from_python: bool) -> io::Result<()> {
        let destination = ends.destination;
        let always_intercepts = self.scope.always_intercepts(destination);
        let is_web_port = self.is_sites_web_port(destination);
        // Such a scraper is checking the port, and its next check must get a true answer.
        let on_unused = || {
            if is_web_port {
                self.scope.learned.remove(destination);
            }
        };
        let Some(protocol) = ends.protocol(!always_intercepts, on_unused).await? else {
            // A server that has ended its own side may still be reading.
            return match ends.server {
                Some(_) if ends.sending.is_some() => ends.relay().await,
                _ => Ok(()),
            };
        };
        let named = match protocol {
            Protocol::Other | Protocol::Proxy if !always_intercepts => Named::Nothing,
            _ => timeout(FIRST_MESSAGE_TIMEOUT, ends.named()).await??,
        };
        let (host, port) = host_and_port(&named, destination);
        self.note_fallback(&host, destination).await;
        if self.scope.is_service_by_name(&host, destination) && matches!(named, Named::Host(_)) {
            (self.direct).count(&self.scope, destination, Destination::Service, Some(&host));
            return ends.relay().await;
        }
        let is_http = match protocol {
            Protocol::UnnamedTls => self.is_web_server(ends, &host).await,
            other => other == Protocol::Http,
        };
        if !is_http && !always_intercepts {
            (self.direct).count(&self.scope, destination, Destination::NoSite, Some(&host));
            return ends.relay().await;
        }

        ends.server = None;
        ends.sending = None;
        self.captured_hosts.insert(host.to_string(), ());
        if is_web_port {
            (self.scope.learned).insert(destination, Destination::MaybeSite);
        }
        let authority = format!("{host}:{port}");
        let opened = timeout(TUNNEL_TIMEOUT, self.open_tunnel(&authority, is_from_python)).await;
        let tunnel = opened
            .unwrap_or_else(|elapsed| Err(TunnelError::Io(elapsed.into())))
            .inspect_err(|error| self.warn_about(&authority, error))
            .map_err(io::Error::other)?;
        // The scraper takes us for a proxy of its own. Our CONNECT has replaced the one that it sent.
        if let Named::Connect { head_length, .. } = named {
            ends.sent.drain(..head_length);
            ends.scraper.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await?;
        }
        ends.join(tunnel).await
    }

    async fn open_tunnel(
        &self,
        authority: &str,
        is_from_python: bool,
    ) -> Result<impl Stream + use<>, TunnelError> {
        let agent = HeaderValue::from_static("courtesy-capture");
        let mut headers = HeaderMap::from_iter([(header::USER_AGENT, agent)]);
        if is_from_python {
            // The proxy chooses its heartbeat by this.
            headers.insert("courtesy-library", HeaderValue::from_static("python"));
        }
        self.link.tunnel(authority, headers).await
    }

    /// Says why there is no tunnel, since all that the scraper sees is a reset.
    fn warn_about(&self, authority: &str, error: &TunnelError) {
        if self.log_throttle.allow(error.to_string()) {
            let Origin { host, port, .. } = &self.link.origin;
            warn!(
                "the proxy at {host}:{port} did not take a captured connection to {authority}: {error}"
            );
        }
    }
}

impl Ends {
    /// Waits for either side to speak, and tells the protocol from that. None if neither does.
    /// It calls `on_unused` if the scraper closes or resets its side with nothing sent.
    async fn protocol(
        &mut self,
        may_dial: bool,
        on_unused: impl FnOnce(),
    ) -> io::Result<Option<Protocol>> {
        let Self {
            scraper,
            server,
            destination,
            source,
            sent,
            sending,
        } = self;
        let greets = async {
            if server.is_none() && may_dial {
                sleep(SILENCE).await;
                *server = async { established(dial(*destination, *source)?).await }
                    .await
                    .ok();
            }
            let Some(server) = server else {
                sleep(FIRST_MESSAGE_TIMEOUT).await;
                return false;
            };
            is_greeting(server).await
        };
        let read = tokio::select! {
            biased;
            read = scraper.read_buf(sent) => read,
            greets = greets => return Ok(greets.then_some(Protocol::Other)),
        };
        if sent.is_empty() {
            on_unused();
            read?;
            *sending = None;
            // A scraper that has nothing to send may still be reading.
            let Some(server) = server else {
                return Ok(None);
            };
            server.shutdown().await?;
            let greets = timeout(FIRST_MESSAGE_TIMEOUT, is_greeting(server)).await;
            return Ok((greets == Ok(true)).then_some(Protocol::Other));
        }
        loop {
            if let Some(protocol) = Protocol::of(sent) {
                return Ok(Some(protocol));
            }
            let more = timeout(SILENCE, scraper.read_buf(sent)).await;
            if more.unwrap_or(Ok(0))? == 0 || sent.len() > MAX_REQUEST_HEAD {
                return Ok(Some(Protocol::Other));
            }
        }
    }

    /// Reads on until the scraper has named its host.
    async fn named(&mut self) -> io::Result<Named> {
        let mut unread = &self.sent[..];
        let first = preread::read(&mut (&mut unread).chain(&mut self.scraper)).await?;
        let (named, read) = first.ok_or(io::ErrorKind::UnexpectedEof)?;
        self.sent = [&read, unread].concat();
        Ok(named)
    }

    /// Joins the scraper to its destination.
    async fn relay(&mut self) -> io::Result<()> {
        let server = match self.server.take() {
            Some(server) => server,
            None => established(dial(self.destination, self.source)?).await?,
        };
        SockRef::from(&server).set_tcp_keepalive(&KEEPALIVE)?;
        self.join(server).await
    }

    async fn join(&mut self, other: impl Stream) -> io::Result<()> {
        let (mut from_scraper, mut to_scraper) = self.scraper.split();
        let (mut from_other, mut to_other) = split(other);
        let outward = async {
            to_other.write_all(&std::mem::take(&mut self.sent)).await?;
            copy(&mut from_scraper, &mut to_other).await?;
            self.sending = None;
            to_other.shutdown().await
        };
        let inward = async {
            copy(&mut from_other, &mut to_scraper).await?;
            to_scraper.shutdown().await
        };
        tokio::try_join!(outward, inward).map(drop)
    }
}

/// Waits for the server's first bytes. A web server's only say that it has waited for too long.
async fn is_greeting(server: &TcpStream) -> bool {
    let mut start = [0; 5];
    matches!(server.peek(&mut start).await, Ok(1..)) && start != *b"HTTP/"
}

/// Where the connection is meant to go. It is `destination` itself if no valid host was named.
fn host_and_port(named: &Named, destination: SocketAddr) -> (Host, u16) {
    let named = match named {
        Named::Host(name) => Host::parse(name).ok().zip(Some(destination.port())),
        Named::Url(uri) => Origin::of(uri).ok().map(|site| (site.host, site.port)),
        Named::Connect { authority, .. } => target::split_authority(authority)
            .ok()
            .and_then(|(host, port)| Some((host, port?))),
        Named::Nothing => None,
    };
    named.unwrap_or((destination.ip().into(), destination.port()))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::launcher::Gateway;
    use crate::support::testing::{assert_takes, connection_with};

    #[tokio::test(start_paused = true)]
    async fn a_scraper_gets_2_minutes_to_name_a_host_and_the_proxy_1_to_answer() {
        let silent_proxy = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let address = silent_proxy.local_addr().unwrap();
        let url = format!("http://{address}/");
        let origin = Origin::of(&url.parse().unwrap()).unwrap();
        let bridge = Bridge {
            scope: Scope::default().strict(&[address.port()]).into(),
            direct: Arc::default(),
            captured_hosts: LruCache::new(1).into(),
            senders: TaskTracker::new(),
            link: Gateway::new(url, origin, Vec::new()).unwrap().link,
            log_throttle: LogThrottle::default(),
        };
        for (sent, seconds, is_reset) in [
            ("", 120, false),
            ("GET / HTTP/1.1\r\nHo", 120, true),
            ("GET / HTTP/1.1\r\nHost: shop.test\r\n\r\n", 60, true),
        ] {
            let (_scraper, accepted) = connection_with(sent).await;
            let mut ends = Ends {
                scraper: accepted,
                server: None,
                destination: address,
                source: None,
                sent: Vec::new(),
                sending: None,
            };
            let carried = assert_takes(seconds, bridge.carry(&mut ends, false)).await;
            assert_eq!(carried.is_err(), is_reset, "{sent}");
        }
    }
}
