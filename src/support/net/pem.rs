//! Certificates in PEM files.

use std::io;
use std::path::{Path, PathBuf};

use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;

use crate::support::files;

#[derive(Debug, thiserror::Error)]
pub enum PemError {
    #[error("can't read {path}: {source}; check its path and permissions")]
    Read { path: PathBuf, source: io::Error },
    #[error(
        "{0} holds no readable certificate; give a PEM file, which has a BEGIN CERTIFICATE line"
    )]
    NoCertificate(PathBuf),
}

/// Reads every certificate in a PEM file. It is an error if there is none, or if one is malformed.
pub fn read_certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>, PemError> {
    let text = read(path)?;
    let found: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(text.as_bytes()).collect();
    let parses = |der: &CertificateDer<'_>| x509_parser::parse_x509_certificate(der).is_ok();
    let found = found
        .ok()
        .filter(|found| !found.is_empty() && found.iter().all(parses));
    found.ok_or_else(|| PemError::NoCertificate(path.to_owned()))
}

pub fn read(path: &Path) -> Result<String, PemError> {
    files::read_text(path).map_err(|source| PemError::Read {
        path: path.to_owned(),
        source,
    })
}

pub fn encode(certificates: &[CertificateDer<'_>]) -> String {
    let style = pem::EncodeConfig::new().set_line_ending(pem::LineEnding::LF);
    let encode = |der: &CertificateDer<'_>| {
        pem::encode_config(&pem::Pem::new("CERTIFICATE", der.to_vec()), style)
    };
    certificates.iter().map(encode).collect()
}
