//! Certificates made to order, and a site that shows whichever it is given.

use std::io::{self, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::thread;

use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, CustomExtension, DnType, IsCa, KeyPair,
};
use rustls::crypto::aws_lc_rs::{default_provider, sign};
use rustls::pki_types::{CertificateDer, PrivatePkcs8KeyDer};
use rustls::server::{ClientHello, ResolvesServerCert};
use rustls::sign::CertifiedKey;
use rustls::{
    HandshakeKind, ServerConfig, ServerConnection, StreamOwned, SupportedProtocolVersion,
};
use yasna::Tag;

use super::CRAWL_ANYWAY;
use crate::support::*;

pub type Certified = CertifiedIssuer<'static, KeyPair>;

/// A CA's certificate. Without an issuer, it is a root.
pub fn authority(name: &str, issuer: Option<&Certified>, issuer_urls: &[&str]) -> Certified {
    let mut params = params(Vec::new(), issuer_urls);
    params.distinguished_name.push(DnType::CommonName, name);
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    let key = KeyPair::generate().unwrap();
    match issuer {
        Some(issuer) => Certified::signed_by(params, key, issuer).unwrap(),
        None => Certified::self_signed(params, key).unwrap(),
    }
}

pub fn leaf(host: &str, issuer: &Certified, issuer_urls: &[&str]) -> Certified {
    let params = params(vec![host.into()], issuer_urls);
    Certified::signed_by(params, KeyPair::generate().unwrap(), issuer).unwrap()
}

fn params(names: Vec<String>, issuer_urls: &[&str]) -> CertificateParams {
    const AUTHORITY_INFO_ACCESS: &[u64] = &[1, 3, 6, 1, 5, 5, 7, 1, 1];
    const CA_ISSUERS: [u64; 9] = [1, 3, 6, 1, 5, 5, 7, 48, 2];
    let access = yasna::construct_der(|list| {
        list.write_sequence_of(|list| {
            for url in issuer_urls {
                list.next().write_sequence(|entry| {
                    entry.next().write_oid(&CA_ISSUERS.to_vec().into());
                    let uri = entry.next();
                    uri.write_tagged_implicit(Tag::context(6), |uri| uri.write_ia5_string(url));
                });
            }
        });
    });
    let mut params = CertificateParams::new(names).unwrap();
    if !issuer_urls.is_empty() {
        let extension = CustomExtension::from_oid_content(AUTHORITY_INFO_ACCESS, access);
        params.custom_extensions.push(extension);
    }
    params
}

/// The settings of a proxy that [`trusting`] started, for a reload.
pub fn settings(more: &str) -> String {
    format!("{CRAWL_ANYWAY}backoff.retries = 0\n{more}")
}

/// A proxy whose only extra root is `root`.
pub fn trusting(root: &Certified, more: &str) -> Courtesy {
    let setup = Setup::new(&settings(more));
    setup.write("sites.pem", root.pem());
    setup.serve()
}

#[derive(Debug, Default)]
struct Shared {
    shown: Mutex<Option<Arc<CertifiedKey>>>,
    handshakes: Mutex<Vec<HandshakeKind>>,
    requests: AtomicUsize,
}

impl ResolvesServerCert for Shared {
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        self.shown.lock().unwrap().clone()
    }
}

/// Answers every request with a 200. It closes the connection after one for `/close`.
pub struct TlsSite {
    port: u16,
    shared: Arc<Shared>,
}

impl TlsSite {
    pub fn showing(leaf: &Certified) -> Self {
        Self::speaking(&rustls::version::TLS13, leaf)
    }

    pub fn speaking(version: &'static SupportedProtocolVersion, leaf: &Certified) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let site = Self {
            port: listener.local_addr().unwrap().port(),
            shared: Arc::default(),
        };
        site.show(leaf.der(), leaf.key());
        let config = ServerConfig::builder_with_provider(default_provider().into())
            .with_protocol_versions(&[version])
            .unwrap()
            .with_no_client_auth()
            .with_cert_resolver(site.shared.clone());
        let config = Arc::new(config);
        let shared = site.shared.clone();
        thread::spawn(move || {
            for tcp in listener.incoming().flatten() {
                let session = ServerConnection::new(config.clone()).unwrap();
                let shared = shared.clone();
                thread::spawn(move || shared.serve(StreamOwned::new(session, tcp)));
            }
        });
        site
    }

    /// From now on shows `leaf` alone, and signs with `key`, even if that is not its key.
    pub fn show(&self, leaf: &CertificateDer<'static>, key: &KeyPair) {
        let key = PrivatePkcs8KeyDer::from(key.serialize_der()).into();
        let certified = CertifiedKey::new(vec![leaf.clone()], sign::any_ecdsa_type(&key).unwrap());
        *self.shared.shown.lock().unwrap() = Some(certified.into());
    }

    pub fn url(&self, host: &str, path: &str) -> String {
        format!("https://{host}:{}{path}", self.port)
    }

    /// The handshake of each connection that has carried a request.
    pub fn handshakes(&self) -> Vec<HandshakeKind> {
        self.shared.handshakes.lock().unwrap().clone()
    }

    pub fn requests(&self) -> usize {
        self.shared.requests.load(Ordering::SeqCst)
    }
}

impl Shared {
    fn serve(&self, tls: StreamOwned<ServerConnection, TcpStream>) -> io::Result<()> {
        tls.sock.set_read_timeout(Some(WAIT_TIMEOUT))?;
        let mut stream = BufReader::new(tls);
        let mut request = Message::read_head(&mut stream)?;
        let kind = stream.get_ref().conn.handshake_kind();
        self.handshakes.lock().unwrap().extend(kind);
        loop {
            self.requests.fetch_add(1, Ordering::SeqCst);
            let close = match request.word(1) {
                "/close" => "Connection: close\r\n",
                _ => "",
            };
            let answer = format!("HTTP/1.1 200 OK\r\n{close}Content-Length: 4\r\n\r\npage");
            stream.get_mut().write_all(answer.as_bytes())?;
            request = Message::read_head(&mut stream)?;
        }
    }
}
