//! Checks the signature in a handshake, which proves that the site holds its certificate's key.

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{self, WebPkiSupportedAlgorithms};
use rustls::pki_types::{CertificateDer, ServerName, SubjectPublicKeyInfoDer, UnixTime};
use rustls::{CertificateError, DigitallySignedStruct, Error, SignatureScheme};
use webpki::{EndEntityCert, RawPublicKeyEntity};

#[derive(Debug)]
pub struct SignatureVerifier(pub WebPkiSupportedAlgorithms);

impl ServerCertVerifier for SignatureVerifier {
    /// Leaves the chain to [`TlsClient::verify`](super::TlsClient::verify).
    fn verify_server_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        let Some(key) = key_if_unreadable(leaf) else {
            return crypto::verify_tls12_signature(message, leaf, signed, &self.0);
        };
        let key = RawPublicKeyEntity::try_from(&key).map_err(|_| CertificateError::BadEncoding)?;
        // In TLS 1.2 a scheme doesn't name the curve, so it stands for several algorithms.
        let is_valid = (self.0.mapping.iter())
            .filter(|(scheme, _)| *scheme == signed.scheme)
            .flat_map(|(_, algorithms)| *algorithms)
            .any(|algorithm| {
                (key.verify_signature(*algorithm, message, signed.signature())).is_ok()
            });
        (is_valid.then(HandshakeSignatureValid::assertion))
            .ok_or(CertificateError::BadSignature.into())
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        match key_if_unreadable(leaf) {
            Some(key) => {
                crypto::verify_tls13_signature_with_raw_key(message, &key, signed, &self.0)
            }
            None => crypto::verify_tls13_signature(message, leaf, signed, &self.0),
        }
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.supported_schemes()
    }
}

/// The key of a certificate that rustls can't read, such as one of X.509 version 1. The operator
/// may still have pinned or listed it.
fn key_if_unreadable<'a>(leaf: &'a CertificateDer<'_>) -> Option<SubjectPublicKeyInfoDer<'a>> {
    EndEntityCert::try_from(leaf).err()?;
    let (_, parsed) = x509_parser::parse_x509_certificate(leaf).ok()?;
    Some(parsed.tbs_certificate.subject_pki.raw.into())
}
