//! The site. It answers at every 127.x address, each of which is a host, in TLS and in plain HTTP.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::fmt::Write;
use std::io::{self, Read};
use std::net::{IpAddr, Ipv4Addr};
use std::rc::Rc;
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use bytes::Bytes;
use flate2::Compression;
use flate2::read::GzEncoder;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use rustls::ServerConfig;
use rustls::crypto::aws_lc_rs::default_provider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivatePkcs8KeyDer};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::task::spawn_local;

const PAGE: usize = 1024;
pub const BULK: usize = 10 << 20;
static RANDOM_BYTES: LazyLock<Vec<u8>> = LazyLock::new(|| {
    std::iter::repeat_with(|| fastrand::u8(..))
        .take(BULK)
        .collect()
});
/// A list of products, of 64 KiB.
static HTML: LazyLock<String> = LazyLock::new(|| {
    let mut page = String::from(
        "<!doctype html><meta charset=utf-8><title>Shoes</title>\
         <meta name=description content='All our shoes'><link rel=stylesheet href=/assets/styles.css><ul>",
    );
    let mut random = fastrand::Rng::with_seed(9110);
    while page.len() < 64 << 10 {
        let [kind, name] = [(); 2].map(|()| WORDS[random.usize(..WORDS.len())]);
        let id = random.u32(..);
        let link = format!("<a href=\"/{kind}/{id}\">{name} {id:x}</a>");
        writeln!(page, "<li class=\"{kind}\">{link}</li>").unwrap();
    }
    page
});
static GZIPPED_HTML: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut packed = Vec::new();
    let mut encoder = GzEncoder::new(HTML.as_bytes(), Compression::default());
    encoder.read_to_end(&mut packed).unwrap();
    packed
});
const WORDS: [&str; 12] = [
    "admin", "cart", "search", "account", "catalog", "print", "api", "checkout", "tag", "user",
    "feed", "review",
];

const PLAIN_TEXT: &str = "Content-Type: text/plain\r\n";
/// Each page's path, headers and body. The first serves for any other path too.
static PAGES: LazyLock<[(&str, &str, &[u8]); 4]> = LazyLock::new(|| {
    let gzip = "Content-Type: text/html\r\nContent-Encoding: gzip\r\n";
    [
        ("/", PLAIN_TEXT, &RANDOM_BYTES[..PAGE]),
        ("/bulk", PLAIN_TEXT, &RANDOM_BYTES[..]),
        ("/html", "Content-Type: text/html\r\n", HTML.as_bytes()),
        ("/gzip", gzip, &GZIPPED_HTML[..]),
    ]
});

/// The body that the site sends for `path`.
pub fn body_of(path: &str) -> &'static [u8] {
    let page = PAGES.iter().find(|page| page.0 == path);
    page.unwrap_or(&PAGES[0]).2
}

/// The CA that signs the site's certificates, and that the proxies intercept with.
pub static CA: LazyLock<CertifiedIssuer<'static, KeyPair>> = LazyLock::new(|| {
    let mut params = CertificateParams::default();
    params
        .distinguished_name
        .push(DnType::CommonName, "Benchmark CA");
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    CertifiedIssuer::self_signed(params, new_key()).unwrap()
});
pub static LEAF_KEY: LazyLock<KeyPair> = LazyLock::new(new_key);

fn new_key() -> KeyPair {
    KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).unwrap()
}

/// The loopback address that serves as host number `index`.
pub fn host(index: u32) -> IpAddr {
    Ipv4Addr::from_bits(Ipv4Addr::LOCALHOST.to_bits() + index).into()
}

pub fn certificate(host: IpAddr) -> rcgen::Certificate {
    let mut params = CertificateParams::new([host.to_string()]).unwrap();
    // Squid reads no address from a SAN, and nginx only names.
    params
        .distinguished_name
        .push(DnType::CommonName, host.to_string());
    params.signed_by(&*LEAF_KEY, &CA).unwrap()
}

/// Generates a robots.txt of about `size` bytes, in which `wildcards` rules in ten have a `*`.
pub fn robots_txt(size: usize, wildcards: usize) -> String {
    let mut file = "User-agent: *\n".to_owned();
    let mut random = fastrand::Rng::with_seed(9309);
    for index in 0.. {
        let [first, second] = [(); 2].map(|()| WORDS[random.usize(..WORDS.len())]);
        match index % 10 {
            _ if file.len() >= size => break,
            kind if kind < wildcards => writeln!(file, "Disallow: /*{first}/*?{second}{index}="),
            9 => writeln!(file, "Allow: /{first}/{second}{index}"),
            _ => writeln!(file, "Disallow: /{first}/{second}{index}/"),
        }
        .unwrap();
    }
    file
}

pub struct Origin {
    pub port: u16,
    /// How many requests have come for `/stall`, which is never answered.
    pub stalled: Cell<u32>,
    /// Whether the hosts other than host 0 offer HTTP/2 in TLS.
    pub offers_http2: Cell<bool>,
    /// How many connections it has accepted.
    pub connections: Cell<u32>,
    /// The times at which each host was asked for `/timed`, which is answered at once.
    log: RefCell<HashMap<IpAddr, Vec<Instant>>>,
    /// The path and the whole response of each of [`PAGES`], and of robots.txt.
    responses: Vec<(&'static str, Vec<u8>)>,
    robots_txt: Bytes,
    /// The TLS configuration of host 0, which is made once since most requests go there.
    first_host: Arc<ServerConfig>,
}

impl Origin {
    pub fn start(robots_txt: &str) -> Rc<Self> {
        let listener = listen_everywhere();
        let respond = |(path, headers, body): (&'static str, &str, &[u8])| {
            let head = format!(
                "HTTP/1.1 200 OK\r\nServer: bench\r\nDate: Thu, 01 Jan 2026 00:00:00 GMT\r\n\
                 {headers}Content-Length: {}\r\n\r\n",
                body.len()
            );
            (path, [head.as_bytes(), body].concat())
        };
        let origin = Rc::new(Self {
            port: listener.local_addr().unwrap().port(),
            stalled: Cell::new(0),
            offers_http2: Cell::new(false),
            connections: Cell::new(0),
            robots_txt: robots_txt.to_owned().into(),
            log: RefCell::default(),
            responses: (PAGES.into_iter().chain([(
                "/robots.txt",
                PLAIN_TEXT,
                robots_txt.as_bytes(),
            )]))
            .map(respond)
            .collect(),
            first_host: tls_config(host(0)),
        });
        let serving = origin.clone();
        spawn_local(async move {
            loop {
                spawn_local(serving.clone().serve(listener.accept().await.unwrap().0));
            }
        });
        origin
    }

    /// Starts the site with a robots.txt of 8 KB.
    pub fn usual() -> Rc<Self> {
        Self::start(&robots_txt(8192, 3))
    }

    /// Empties the log. Returns how well its requests have used and kept `gap`, and their number.
    pub fn take_pace(&self, gap: Duration) -> (String, usize) {
        let log = self.log.take();
        let gaps: Vec<Duration> = log
            .values()
            .flat_map(|times| times.windows(2).map(|pair| pair[1] - pair[0]))
            .collect();
        let mean = gaps.iter().sum::<Duration>().as_secs_f64() / gaps.len() as f64;
        let pace = format!(
            "{:.1}% of the allowed rate, {} gaps broken",
            100.0 * gap.as_secs_f64() / mean,
            gaps.iter().filter(|found| **found < gap).count()
        );
        (pace, gaps.len() + log.len())
    }

    async fn serve(self: Rc<Self>, tcp: TcpStream) -> io::Result<()> {
        self.connections.update(|count| count + 1);
        tcp.set_nodelay(true)?;
        let own = tcp.local_addr()?.ip();
        let mut first = [0];
        tcp.peek(&mut first).await?;
        if first != [0x16] {
            return self.answer(tcp, own).await;
        }
        let config = if own == host(0) {
            self.first_host.clone()
        } else {
            let mut config = Arc::unwrap_or_clone(tls_config(own));
            (config.alpn_protocols).extend(self.offers_http2.get().then(|| b"h2".into()));
            config.into()
        };
        let tls = tokio_rustls::TlsAcceptor::from(config).accept(tcp).await?;
        if tls.get_ref().1.alpn_protocol().is_some() {
            self.answer_http2(tls, own).await.map_err(io::Error::other)
        } else {
            self.answer(tls, own).await
        }
    }

    async fn answer_http2(
        &self,
        stream: impl AsyncRead + AsyncWrite + Unpin,
        own: IpAddr,
    ) -> Result<(), h2::Error> {
        let mut connection = h2::server::handshake(stream).await?;
        while let Some((request, mut respond)) = connection.accept().await.transpose()? {
            let path = request.uri().path();
            self.note(path.as_bytes(), own);
            let body = match path {
                "/robots.txt" => self.robots_txt.clone(),
                _ => body_of(path).into(),
            };
            let head = http::Response::builder()
                .header("content-type", "text/plain")
                .header("content-length", body.len());
            let mut sending = respond.send_response(head.body(()).unwrap(), false)?;
            sending.send_data(body, true)?;
        }
        Ok(())
    }

    fn note(&self, path: &[u8], own: IpAddr) {
        if path == b"/timed" {
            let mut log = self.log.borrow_mut();
            log.entry(own).or_default().push(Instant::now());
        }
    }

    async fn answer(
        &self,
        mut stream: impl AsyncRead + AsyncWrite + Unpin,
        own: IpAddr,
    ) -> io::Result<()> {
        let mut head = Vec::with_capacity(1024);
        while stream.read_buf(&mut head).await? > 0 {
            if !head.ends_with(b"\r\n\r\n") {
                continue;
            }
            let path = head.split(|byte| *byte == b' ').nth(1).unwrap();
            if path == b"/stall" {
                self.stalled.update(|count| count + 1);
                return stream.read_u8().await.map(drop);
            }
            self.note(path, own);
            let found = self.responses.iter().find(|it| it.0.as_bytes() == path);
            let (_, response) = found.unwrap_or(&self.responses[0]);
            stream.write_all(response).await?;
            stream.flush().await?;
            head.clear();
        }
        Ok(())
    }
}

/// Listens on a free port of every loopback address.
pub fn listen_everywhere() -> TcpListener {
    let socket = TcpSocket::new_v4().unwrap();
    socket.bind_device(Some(b"lo")).unwrap();
    socket.bind((Ipv4Addr::UNSPECIFIED, 0).into()).unwrap();
    socket.listen(4096).unwrap()
}

fn tls_config(host: IpAddr) -> Arc<ServerConfig> {
    serving(certificate(host))
}

/// The TLS configuration that shows `leaf`, which is for [`LEAF_KEY`].
pub fn serving(leaf: rcgen::Certificate) -> Arc<ServerConfig> {
    server_config(
        leaf.into(),
        PrivatePkcs8KeyDer::from(LEAF_KEY.serialize_der()),
    )
}

/// The same for a PEM file with a certificate and its key.
pub fn serving_from(path: &str) -> Arc<ServerConfig> {
    let leaf = CertificateDer::from_pem_file(path).unwrap();
    server_config(leaf, PrivatePkcs8KeyDer::from_pem_file(path).unwrap())
}

fn server_config(
    leaf: CertificateDer<'static>,
    key: PrivatePkcs8KeyDer<'static>,
) -> Arc<ServerConfig> {
    let config = ServerConfig::builder_with_provider(default_provider().into())
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_no_client_auth();
    config
        .with_single_cert(vec![leaf], key.into())
        .unwrap()
        .into()
}
