//! Tells the operator, and the summary of a `run`, of a client that rejects our certificate.

use std::net::IpAddr;

use tracing::warn;

use super::Server;
use crate::rules::target::Host;

pub fn warn_about_distrust(server: &Server, client: IpAddr, host: &Host, symptom: &str) {
    server.proxy.record_dropped_handshake(None, client, host);
    if server.log_throttle.allow((client, "distrust")) {
        let path = server.authority.certificate_path().display();
        warn!(
            "a client at {client} {symptom} for {host}: it probably does not trust our CA. \
             Have it trust {path}"
        );
    }
}
