//! What goes into our certificates. Strict clients reject rcgen's defaults.

use std::time::{Duration, SystemTime};

use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa,
    KeyPair, KeyUsagePurpose, SanType,
};

use crate::rules::target::Host;
use crate::support::duration::DAY;

const AUTHORITY_LIFE: Duration = DAY.saturating_mul(3650);
pub const LEAF_LIFE: Duration = DAY.saturating_mul(30);

/// Generates a P-256 key. rcgen's own choice, P-384, costs several times as much in every
/// handshake.
pub fn new_key() -> Result<KeyPair, rcgen::Error> {
    KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)
}

/// A new CA's certificate and key, as PEM.
pub fn new_authority() -> Result<(String, String), rcgen::Error> {
    // Trust stores look a CA up by name, so two installations must not share one.
    let name = format!("Courtesy CA {:08x}", fastrand::u32(..));
    let mut params = common(&name, SystemTime::now(), AUTHORITY_LIFE);
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
    let key = new_key()?;
    Ok((params.self_signed(&key)?.pem(), key.serialize_pem()))
}

/// The parameters of the server certificate that we present for `host`.
pub fn leaf(host: &Host, now: SystemTime) -> Result<CertificateParams, rcgen::Error> {
    // The host is named in the SAN alone: a common name holds only 64 characters.
    let mut params = common("Courtesy", now, LEAF_LIFE);
    params.subject_alt_names = vec![match host.ip() {
        Some(address) => SanType::IpAddress(address),
        None => SanType::DnsName(host.as_str().try_into()?),
    }];
    // Unlike `NoCa`, this writes the subject key identifier.
    params.is_ca = IsCa::ExplicitNoCa;
    params.use_authority_key_identifier_extension = true;
    params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
    params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
    Ok(params)
}

/// The parameters that the CA and its leaves have in common.
fn common(name: &str, now: SystemTime, life: Duration) -> CertificateParams {
    let mut params = CertificateParams::default();
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, name);
    // rcgen derives its default serial number from the key, which all leaves share.
    params.serial_number = Some(fastrand::u128(..).to_be_bytes().to_vec().into());
    // Backdated for clients whose clocks run behind.
    params.not_before = (now - DAY).into();
    params.not_after = (now + life).into();
    params
}
