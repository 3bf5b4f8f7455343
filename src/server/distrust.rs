//! Tells the operator, and the summary of a `run`, of a client that rejects our certificate.

use std::net::IpAddr;

use tracing::warn;

use super::Server;
use crate::proxy::AuthorizedTarget;
use crate::telemetry::Distrust;

/// `source` is the client's address, and `tunnel` is where it was shown the certificate.
pub fn report_distrust(server: &Server, source: IpAddr, tunnel: &AuthorizedTarget, sign: Distrust) {
    let is_rejection = server.proxy.record_distrust(tunnel, source, sign);
    if is_rejection && server.log_throttle.allow((source, "distrust")) {
        let symptom = match sign {
            Distrust::Alert => "broke off the TLS handshake",
            Distrust::HangUp => "hung up after seeing the certificate",
        };
        let host = &tunnel.origin.host;
        let path = server.authority.certificate_path().display();
        warn!(
            "a client at {source} {symptom} for {host}: it probably does not trust our CA. \
             Have it trust {path}"
        );
    }
}
