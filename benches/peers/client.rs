//! The HTTP clients that make the load. Any answer but the site's own whole body ends the
//! benchmark.

use std::cell::Cell;
use std::fmt::Display;
use std::net::{IpAddr, SocketAddr};
use std::rc::Rc;
use std::sync::Arc;

use http::uri::Scheme;
use rustls::client::Resumption;
use rustls::crypto::aws_lc_rs::{default_provider, kx_group};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::task::JoinSet;
use tokio_rustls::TlsConnector;

use crate::origin::body_of;

pub const SOME_PAGE: &str = "/catalog/shoes/item-12345.html?colour=blue";

trait Stream: AsyncRead + AsyncWrite + Unpin {}
impl<T: AsyncRead + AsyncWrite + Unpin> Stream for T {}

/// How to get to the site through one proxy.
#[derive(Clone)]
pub struct Route {
    pub proxy: SocketAddr,
    site_port: u16,
    /// Whether the proxy is a reverse proxy (nginx), which takes TLS without a CONNECT.
    is_reverse: bool,
    tls: TlsConnector,
}

impl Route {
    pub fn new(proxy: SocketAddr, site_port: u16, is_reverse: bool, trusted_pem: &str) -> Self {
        let mut roots = rustls::RootCertStore::empty();
        roots
            .add(CertificateDer::from_pem_slice(trusted_pem.as_bytes()).unwrap())
            .unwrap();
        // Every contender supports X25519, so with only that on offer they all do the same work.
        let provider = rustls::crypto::CryptoProvider {
            kx_groups: vec![kx_group::X25519],
            ..default_provider()
        };
        let config = rustls::ClientConfig::builder_with_provider(provider.into())
            .with_safe_default_protocol_versions()
            .unwrap();
        let mut config = config.with_root_certificates(roots).with_no_client_auth();
        config.resumption = Resumption::disabled();
        Self {
            proxy,
            site_port,
            is_reverse,
            tls: Arc::new(config).into(),
        }
    }

    /// Connects for plain HTTP requests, which may be for any host.
    pub async fn plain(&self) -> Connection {
        Connection::over(self.dial().await, self.site_port, false)
    }

    /// Connects to host 0 of the site itself, for plain HTTP without the proxy.
    pub async fn direct(&self) -> Connection {
        let tcp = TcpStream::connect((crate::origin::host(0), self.site_port));
        Connection::over(tcp.await.unwrap(), self.site_port, true)
    }

    /// Connects for HTTPS requests to `host`.
    pub async fn secure(&self, host: IpAddr) -> Connection {
        let mut tcp = self.dial().await;
        if !self.is_reverse {
            let target = SocketAddr::new(host, self.site_port);
            let mut answer = Vec::with_capacity(256);
            tcp.write_all(
                format!("CONNECT {target} HTTP/1.1\r\nHost: {target}\r\n\r\n").as_bytes(),
            )
            .await
            .unwrap();
            while !answer.ends_with(b"\r\n\r\n") {
                assert!(tcp.read_buf(&mut answer).await.unwrap() > 0, "no tunnel");
            }
        }
        Connection::over(
            self.tls.connect(host.into(), tcp).await.unwrap(),
            self.site_port,
            true,
        )
    }

    async fn dial(&self) -> TcpStream {
        let tcp = TcpStream::connect(self.proxy).await.unwrap();
        tcp.set_nodelay(true).unwrap();
        tcp
    }
}

pub struct Connection {
    stream: Box<dyn Stream>,
    site_port: u16,
    /// Whether a request names only its path, as it does unless a proxy has to route it.
    uses_origin_form: bool,
    /// That of the URL in any other request.
    pub scheme: Scheme,
    buffer: Vec<u8>,
}

impl Connection {
    fn over(stream: impl Stream + 'static, site_port: u16, uses_origin_form: bool) -> Self {
        Self {
            stream: Box::new(stream),
            site_port,
            uses_origin_form,
            scheme: Scheme::HTTP,
            buffer: Vec::with_capacity(2048),
        }
    }

    /// Sends a request, without waiting for its response.
    pub async fn ask(&mut self, host: IpAddr, path: &str) {
        self.send(SocketAddr::new(host, self.site_port), path).await;
    }

    async fn send(&mut self, authority: impl Display, path: &str) {
        let start = if self.uses_origin_form {
            String::new()
        } else {
            format!("{}://{authority}", self.scheme)
        };
        let request = format!(
            "GET {start}{path} HTTP/1.1\r\nHost: {authority}\r\n\
             User-Agent: python-requests/2.32\r\n\
             Accept-Encoding: gzip, deflate\r\nAccept: */*\r\nConnection: keep-alive\r\n\r\n"
        );
        self.stream.write_all(request.as_bytes()).await.unwrap();
        self.stream.flush().await.unwrap();
    }

    /// Sends a request, and reads and verifies its response.
    pub async fn get(&mut self, host: IpAddr, path: &str) {
        self.ask(host, path).await;
        let mut expected = body_of(path);
        self.buffer.clear();
        self.buffer.reserve(expected.len().min(256 * 1024));
        let mut start = self.read_head().await;
        assert!(
            self.buffer.starts_with(b"HTTP/1.1 200"),
            "{}",
            String::from_utf8_lossy(&self.buffer)
        );
        loop {
            expected = expected
                .strip_prefix(&self.buffer[start..])
                .expect("the site's own body");
            if expected.is_empty() {
                return;
            }
            self.buffer.clear();
            start = 0;
            self.fill().await;
        }
    }

    /// Asks for a page of a dead host, and reads Courtesy's refusal.
    pub async fn get_refusal(&mut self, authority: &str) {
        self.send(authority, SOME_PAGE).await;
        self.buffer.clear();
        let start = self.read_head().await;
        let head = String::from_utf8_lossy(&self.buffer[..start]);
        assert!(head.contains("Courtesy-Reason: "), "{head}");
        let (_, length) = head.split_once("Content-Length: ").unwrap();
        let length: usize = length.lines().next().unwrap().parse().unwrap();
        while self.buffer.len() < start + length {
            self.fill().await;
        }
    }

    /// Reads past any heartbeats to the end of the response's head, and returns its length.
    async fn read_head(&mut self) -> usize {
        loop {
            match memchr::memmem::find(&self.buffer, b"\r\n\r\n").map(|end| end + 4) {
                Some(end) if self.buffer.starts_with(b"HTTP/1.1 100") => {
                    drop(self.buffer.drain(..end));
                }
                Some(end) => return end,
                None => self.fill().await,
            }
        }
    }

    async fn fill(&mut self) {
        assert!(
            self.stream.read_buf(&mut self.buffer).await.unwrap() > 0,
            "the answer broke off"
        );
    }
}

/// Hands out the numbers of a range, each once.
#[derive(Clone)]
pub struct Numbers(Rc<Cell<u32>>, u32);

impl Numbers {
    pub fn new(range: std::ops::Range<u32>) -> Self {
        Self(Rc::new(range.start.into()), range.end)
    }

    pub fn take(&self) -> Option<u32> {
        (self.0.get() < self.1).then(|| self.0.replace(self.0.get() + 1))
    }
}

/// Runs `count` scrapers at once, and returns what each did.
pub async fn together<F: Future + 'static>(
    count: u32,
    scraper: impl FnMut(u32) -> F,
) -> Vec<F::Output> {
    let mut scrapers = JoinSet::new();
    for scraper in (0..count).map(scraper) {
        scrapers.spawn_local(scraper);
    }
    scrapers.join_all().await
}

/// Opens a tunnel to each of `hosts`, a few at a time.
pub async fn tunnels(
    route: &Route,
    hosts: impl Iterator<Item = IpAddr>,
) -> Vec<(IpAddr, Connection)> {
    let hosts = hosts.collect::<Vec<_>>();
    let mut opened = Vec::new();
    for batch in hosts.chunks(32) {
        let open = |index: u32| {
            let route = route.clone();
            let host = batch[index as usize];
            async move { (host, route.secure(host).await) }
        };
        opened.extend(together(batch.len().try_into().unwrap(), open).await);
    }
    opened
}

/// Asks each of `hosts` for one page, on a connection of its own if it is to be `secure`.
pub async fn visit_each(route: &Route, hosts: std::ops::Range<u32>, is_secure: bool) {
    let hosts = Numbers::new(hosts);
    let visit = |route: Route, hosts: Numbers| async move {
        let mut connection = route.plain().await;
        while let Some(host) = hosts.take().map(crate::origin::host) {
            if is_secure {
                connection = route.secure(host).await;
            }
            connection.get(host, SOME_PAGE).await;
        }
    };
    together(16, |_| visit(route.clone(), hosts.clone())).await;
}
