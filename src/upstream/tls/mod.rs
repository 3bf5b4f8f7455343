//! TLS toward sites.

use std::sync::Arc;

use rustls::ClientConfig;
use rustls::client::Resumption;
use rustls::pki_types::ServerName;
use tokio_rustls::TlsConnector;

use super::dial::Dialled;
use super::{Failure, Stream};
use crate::config::UpstreamSettings;
use crate::rules::policy::UpstreamPolicy;
use crate::rules::target::Origin;

/// How many TLS sessions are kept for resumption, which spares sites a full handshake.
const TLS_SESSIONS: usize = 8192;

pub struct TlsClient {
    connector: TlsConnector,
}

impl TlsClient {
    pub fn new(settings: &UpstreamSettings) -> Result<Self, rustls::Error> {
        let provider = crate::support::net::tls::provider();
        let roots = settings.extra_roots.clone();
        let verifier =
            rustls_platform_verifier::Verifier::new_with_extra_roots(roots, provider.clone())?;
        // `dangerous` only because the verifier is not rustls's own: it is the platform's.
        let mut config = ClientConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()?
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(verifier))
            .with_no_client_auth();
        config.resumption = Resumption::in_memory_sessions(TLS_SESSIONS);
        Ok(Self {
            connector: Arc::new(config).into(),
        })
    }

    /// Performs the TLS handshake on `stream`, and negotiates the HTTP version.
    pub async fn handshake(
        &self,
        origin: &Origin,
        stream: Box<dyn Stream>,
        policy: &UpstreamPolicy,
    ) -> Result<Dialled, Failure> {
        let name = match origin.host.ip() {
            Some(ip) => ServerName::from(ip),
            None => ServerName::try_from(origin.host.to_string())
                .map_err(|error| Failure::Tls(rustls::Error::General(error.to_string())))?,
        };
        let mut protocols = vec![b"http/1.1".to_vec()];
        if policy.http2 {
            protocols.insert(0, b"h2".to_vec());
        }
        let tls = self
            .connector
            .with_alpn(protocols)
            .connect(name, stream)
            .await;
        let tls =
            tls.map_err(|error| error.downcast().map_or_else(Failure::Connect, Failure::Tls))?;
        Ok(Dialled {
            speaks_http2: tls.get_ref().1.alpn_protocol() == Some(b"h2"),
            stream: Box::new(tls),
            parent: None,
        })
    }
}
