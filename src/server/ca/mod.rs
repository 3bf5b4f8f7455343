//! The certificate authority with which we terminate clients' TLS. It mints (issues) a leaf
//! certificate for each host on demand.

mod certificates;
mod files;
#[cfg(test)]
mod tests;

use std::io;
use std::num::NonZeroU32;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use governor::clock::Clock;
use governor::{DefaultDirectRateLimiter, Quota, RateLimiter};
use rcgen::{Issuer, KeyPair, PublicKeyData};
use rustls::ServerConfig;
use rustls::crypto::{CryptoProvider, aws_lc_rs};
use rustls::pki_types::CertificateDer;
use rustls::server::{ProducesTickets, ResolvesServerCert};
use rustls::sign::{CertifiedKey, SigningKey, SingleCertAndKey};
use tokio::time::{sleep, timeout};
use x509_parser::parse_x509_certificate;

use self::files::CaFiles;
use crate::rules::target::Host;
use crate::runtime::blocking::BlockingLimit;
use crate::support::clock;
use crate::support::lru::LruCache;
use crate::support::net::pem::{self, PemError};
use crate::support::net::tls;
use crate::wire::sni;

/// How many hosts' certificates are cached. An evicted one is minted again when it is next needed.
const MAX_LEAVES: usize = 4096;
/// The rate limit on minting, so that a client that names a new host each time can't take all the
/// CPU. Past this rate a handshake waits for its certificate, for [`MINT_TIMEOUT`] at most.
const MINTS_A_SECOND: NonZeroU32 = NonZeroU32::new(2000).unwrap();
const MINT_TIMEOUT: Duration = Duration::from_secs(2);
/// How long a leaf that is within the rate may take to be signed.
const SIGNING_TIMEOUT: Duration = Duration::from_secs(5);

/// A signature by an RSA key takes milliseconds, so leaves are not minted on a runtime thread.
static MINTING_THREADS: BlockingLimit = BlockingLimit::new(4);

#[derive(Debug, thiserror::Error)]
pub enum CaError {
    #[error(
        "can't create a CA in {folder}: {source}; name a folder that you may write to with \
         --state-dir or ca_dir"
    )]
    Create { folder: PathBuf, source: io::Error },
    #[error(transparent)]
    Pem(#[from] PemError),
    #[error(
        "{present} has no {absent} beside it; restore that file, \
         or move this one away to get a new CA"
    )]
    Half { present: PathBuf, absent: PathBuf },

    #[error("{0} has no ca.pem and ca.key, and a reload makes no CA; put them back, or restart")]
    Gone(PathBuf),
    #[error("{0} holds no usable key; give an RSA or EC key as PEM, without a passphrase")]
    NoKey(PathBuf),
    #[error("{0} {1}; replace it, or move it and ca.key away to get a new CA")]
    Unfit(PathBuf, &'static str),
    #[error(
        "New hosts need certificates faster than they can be made, which is {MINTS_A_SECOND} a \
         second at most. Start on fewer at once"
    )]
    Busy,
    #[error("can't make a certificate: {0}")]
    Mint(#[from] rcgen::Error),
    #[error("can't set up TLS: {0}")]
    Tls(#[from] rustls::Error),
}

pub struct CertificateAuthority {
    /// The absolute path of `ca.pem`.
    path: PathBuf,
    /// The certificates in that file, as clients are given them.
    pem: String,
    /// When the CA's certificate expires, in seconds since the Unix epoch.
    pub expires: i64,
    minter: Arc<Minter>,
    /// The certificate that belongs to `ca.key`.
    own: CertificateDer<'static>,
    /// The intermediate certificates, which are sent after a leaf.
    chain: Vec<CertificateDer<'static>>,
    /// The leaves' key, in the form that rustls signs handshakes with.
    leaf_signer: Arc<dyn SigningKey>,
    /// Encrypts TLS session tickets, for all hosts.
    ticketer: Arc<dyn ProducesTickets>,
    leaves: LruCache<Host, Leaf>,
    /// Enforces [`MINTS_A_SECOND`].
    minting: DefaultDirectRateLimiter,
}

/// The keys that a leaf is made with.
struct Minter {
    issuer: Issuer<'static, KeyPair>,
    /// One key serves every leaf, and lives only in memory. It is never the CA's.
    leaf_key: KeyPair,
}

impl Minter {
    fn mint(&self, host: &Host, now: SystemTime) -> Result<CertificateDer<'static>, CaError> {
        let params = certificates::leaf(host, now)?;
        Ok(params.signed_by(&self.leaf_key, &self.issuer)?.into())
    }
}

/// The TLS configuration for one host, with the time at which its certificate was minted.
#[derive(Clone)]
struct Leaf {
    config: Arc<ServerConfig>,
    minted: SystemTime,
}

impl CertificateAuthority {
    /// Opens the CA in `folder`, creating one if there is none.
    pub fn open(folder: &Path) -> Result<Self, CaError> {
        Self::read(&CaFiles::ensure(folder)?)
    }

    /// Opens the CA in `folder`, and changes nothing there. None if it has neither file.
    pub fn open_existing(folder: &Path) -> Result<Option<Self>, CaError> {
        CaFiles::find(folder)?.as_ref().map(Self::read).transpose()
    }

    /// Whether `other` shows clients the same certificates.
    pub fn is_same_as(&self, other: &Self) -> bool {
        (&self.path, &self.pem, &self.own) == (&other.path, &other.pem, &other.own)
    }

    fn read(files: &CaFiles) -> Result<Self, CaError> {
        let certificates = pem::read_certificates(&files.certificate)?;
        let key = files.read_key()?;
        let unfit = |why| CaError::Unfit(files.certificate.clone(), why);
        let own = find_own(&certificates, &key).map_err(unfit)?.clone();
        let issuer = Issuer::from_ca_cert_der(&own, key).map_err(|_| unfit(ODD_SUBJECT))?;

        // The PEM is encoded anew, so that a key kept in the same file is never handed out.
        let pem = pem::encode(&certificates);
        let chain = chain_of(&own, certificates);
        let leaf_key = certificates::new_key()?;
        let leaf_key_der = rustls::pki_types::PrivatePkcs8KeyDer::from(leaf_key.serialize_der());
        let authority = Self {
            path: std::path::absolute(&files.certificate).unwrap_or(files.certificate.clone()),
            pem,
            expires: parse_x509_certificate(&own)
                .map_or(0, |(_, own)| own.validity().not_after.timestamp()),
            minter: Arc::new(Minter { issuer, leaf_key }),
            own,
            chain,
            leaf_signer: aws_lc_rs::sign::any_ecdsa_type(&leaf_key_der.into())?,
            ticketer: aws_lc_rs::Ticketer::new()?,
            minting: RateLimiter::direct(Quota::per_second(MINTS_A_SECOND)),
            leaves: LruCache::new(MAX_LEAVES),
        };
        // rcgen rewrites a subject that repeats an attribute, and then no client finds the issuer.
        // A trial certificate shows whether that happens with this CA.
        let trial = authority.minter.mint(
            &std::net::IpAddr::from([127, 0, 0, 1]).into(),
            SystemTime::now(),
        )?;
        if !is_issued_by(&trial, &authority.own) {
            return Err(unfit(ODD_SUBJECT));
        }
        Ok(authority)
    }

    pub fn certificate_pem(&self) -> &str {
        &self.pem
    }

    pub fn certificate_path(&self) -> &Path {
        &self.path
    }

    /// The TLS configuration for answering as `host`. Its leaf is renewed halfway through its life.
    ///
    /// `now` is from the wall clock, which unlike the monotonic one goes on while a laptop sleeps.
    pub async fn server_config(
        &self,
        host: &Host,
        now: SystemTime,
    ) -> Result<Arc<ServerConfig>, CaError> {
        let is_young = |leaf: &Leaf| {
            (now.duration_since(leaf.minted)).is_ok_and(|age| age < certificates::LEAF_LIFE / 2)
        };
        if let Some(leaf) = self.leaves.get(host).filter(is_young) {
            return Ok(leaf.config);
        }
        let deadline = clock::now() + MINT_TIMEOUT;
        while let Err(later) = self.minting.check() {
            if clock::now() >= deadline {
                return Err(CaError::Busy);
            }
            // Without jitter, every waiting handshake would wake for each single certificate.
            let jitter = Duration::from_millis(fastrand::u64(..100));
            let wait = later.wait_time_from(self.minting.clock().now());
            sleep((wait + jitter).min(MINT_TIMEOUT)).await;
        }
        let chain = [&[self.mint(host, now).await?], &self.chain[..]].concat();
        let certified = CertifiedKey::new(chain, self.leaf_signer.clone());
        let certificate = Arc::new(SingleCertAndKey::from(certified));
        let mut config = config_without_resumption(tls::provider(), certificate)?;
        config.ticketer = self.ticketer.clone();
        config.send_tls13_tickets = 1;
        let config = Arc::new(config);
        let leaf = Leaf {
            config: config.clone(),
            minted: now,
        };
        self.leaves.insert(host.clone(), leaf);
        Ok(config)
    }

    /// Mints a leaf on another thread, unless none is free within [`SIGNING_TIMEOUT`].
    async fn mint(&self, host: &Host, now: SystemTime) -> Result<CertificateDer<'static>, CaError> {
        let minter = self.minter.clone();
        let host = host.clone();
        let minting = MINTING_THREADS.run(move || minter.mint(&host, now));
        let leaf = timeout(SIGNING_TIMEOUT, minting).await;
        leaf.ok().flatten().unwrap_or(Err(CaError::Busy))
    }
}

/// A configuration with the certificate of `usual`, for a client whose server name has been escaped
/// (see [`sni`]). It can't resume sessions, since rustls would then hash the name as it is.
pub fn for_escaped_name(usual: &ServerConfig) -> Result<Arc<ServerConfig>, CaError> {
    Ok(config_without_resumption(sni::provider().into(), usual.cert_resolver.clone())?.into())
}

fn config_without_resumption(
    provider: Arc<CryptoProvider>,
    certificate: Arc<dyn ResolvesServerCert>,
) -> Result<ServerConfig, rustls::Error> {
    let mut config = ServerConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_cert_resolver(certificate);
    // In the order of preference. Heartbeats work only in HTTP/1.1, so a client that has it gets it.
    config.alpn_protocols = vec![b"http/1.1".to_vec(), b"h2".to_vec(), b"http/1.0".to_vec()];
    config.session_storage = Arc::new(rustls::server::NoServerSessionStorage {});
    config.send_tls13_tickets = 0;
    config.ignore_client_order = true;
    Ok(config)
}

const ODD_SUBJECT: &str =
    "has a subject that can't be copied into leaves, such as one with two DC or OU parts";

/// Finds the certificate that belongs to `key`, and checks that it is a CA's and has not expired.
fn find_own<'a>(
    chain: &'a [CertificateDer<'static>],
    key: &KeyPair,
) -> Result<&'a CertificateDer<'static>, &'static str> {
    let (der, certificate) = (chain.iter())
        .filter_map(|der| Some((der, parse_x509_certificate(der).ok()?.1)))
        .find(|(_, certificate)| {
            *certificate.public_key().subject_public_key.data == *key.der_bytes()
        })
        .ok_or("does not belong to ca.key")?;
    let usage = certificate.key_usage().ok().flatten();
    if !certificate.is_ca() || usage.is_some_and(|usage| !usage.value.key_cert_sign()) {
        return Err("is not a CA's certificate");
    }
    if certificate.validity().not_after < x509_parser::time::ASN1Time::now() {
        return Err("has expired");
    }
    Ok(der)
}

/// `own`, and then its issuers among `others`, without the root, which clients have already.
fn chain_of(
    own: &CertificateDer<'static>,
    mut others: Vec<CertificateDer<'static>>,
) -> Vec<CertificateDer<'static>> {
    let mut chain = vec![own.clone()];
    while let Some(last) = chain.last().filter(|last| !is_issued_by(last, last))
        && let Some(position) = others.iter().position(|other| is_issued_by(last, other))
    {
        chain.push(others.remove(position));
    }
    chain.retain(|certificate| !is_issued_by(certificate, certificate));
    chain
}

/// Whether `child` names `parent` as its issuer. No signature is checked.
fn is_issued_by(child: &CertificateDer<'_>, parent: &CertificateDer<'_>) -> bool {
    match (
        parse_x509_certificate(child),
        parse_x509_certificate(parent),
    ) {
        (Ok((_, child)), Ok((_, parent))) => child.issuer().as_raw() == parent.subject().as_raw(),
        _ => false,
    }
}
