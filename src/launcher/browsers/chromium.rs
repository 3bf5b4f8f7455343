//! The command-line flags that make Chromium use the proxy and trust its CA.

use std::env;

use base64::prelude::{BASE64_STANDARD, Engine};
use rustls::pki_types::CertificateDer;
use x509_parser::parse_x509_certificate;

use crate::rules::target::Origin;
use crate::support::secret::Sha256;

/// Holds our flags, for the shims.
pub const FLAGS_VARIABLE: &str = "COURTESY_CHROMIUM_FLAGS";
/// On Linux, Chromium adds this variable to its command line. That serves drivers with no shim.
pub const EXTRA_FLAGS_VARIABLE: &str = "CHROME_EXTRA_FLAGS";

/// Our flags, with spaces between them. `direct` lists the hosts that bypass `proxy`, as `NO_PROXY`
/// does.
pub fn flags(proxy: &Origin, direct: &str, trusted: &[CertificateDer<'_>]) -> String {
    let Origin { host, port, .. } = proxy;
    let direct = direct.replace("::1", "[::1]");
    let keys: Vec<String> = trusted.iter().filter_map(key_hash).collect();
    // `<-loopback>` removes Chromium's own exception for loopback. Despite its name, the last flag
    // leaves the checks on for every chain that has none of these keys.
    format!(
        "--proxy-server=http://{host}:{port} \
         --proxy-bypass-list=<-loopback>,{direct} \
         --ignore-certificate-errors-spki-list={}",
        keys.join(",")
    )
}

/// The user's own extra flags, followed by `ours`.
pub fn extra_flags(ours: &str) -> String {
    let flags = format!("{} {ours}", users_extra_flags());
    flags.trim_start().to_owned()
}

/// The inherited extra flags, without those that an earlier environment added.
pub fn users_extra_flags() -> String {
    let earlier = env::var(FLAGS_VARIABLE).unwrap_or_default();
    let inherited = env::var(EXTRA_FLAGS_VARIABLE).unwrap_or_default();
    inherited.replace(&earlier, "").trim().to_owned()
}

/// The SHA-256 of a certificate's `SubjectPublicKeyInfo`, in base64.
fn key_hash(der: &CertificateDer<'_>) -> Option<String> {
    let (_, certificate) = parse_x509_certificate(der).ok()?;
    Some(BASE64_STANDARD.encode(Sha256::of(certificate.public_key().raw)))
}
