//! Which destinations are captured.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use ipnet::IpNet;

const DEFAULT_PORTS: [u16; 4] = [80, 443, 8080, 8443];

pub struct Scope {
    ports: Vec<u16>,
    /// `upstream.allow_networks`. Loopback is crawled only where they cover it.
    allowed_networks: Vec<IpNet>,
    /// The proxy's own addresses.
    exempt: Vec<SocketAddr>,
}

impl Scope {
    pub fn new(more_ports: &[u16], allowed_networks: &[IpNet]) -> Self {
        Self {
            ports: [&DEFAULT_PORTS, more_ports].concat(),
            allowed_networks: allowed_networks.to_vec(),
            exempt: Vec::new(),
        }
    }

    pub fn has_port(&self, port: u16) -> bool {
        self.ports.contains(&port)
    }

    pub fn exempt(&mut self, addresses: impl IntoIterator<Item = SocketAddr>) {
        self.exempt.extend(addresses.into_iter().map(canonical));
    }

    pub fn contains(&self, destination: SocketAddr) -> bool {
        let destination = canonical(destination);
        let ip = destination.ip();
        let is_allowed = |network: &IpNet| network.contains(&ip);
        let is_local_service = ip.is_loopback() && !self.allowed_networks.iter().any(is_allowed);
        self.has_port(destination.port())
            && !is_local_service
            && !self.exempt.contains(&destination)
    }
}

/// The address that a connection really goes to. Linux takes the unspecified address for loopback.
fn canonical(address: SocketAddr) -> SocketAddr {
    let ip = match address.ip().to_canonical() {
        IpAddr::V4(Ipv4Addr::UNSPECIFIED) => Ipv4Addr::LOCALHOST.into(),
        IpAddr::V6(Ipv6Addr::UNSPECIFIED) => Ipv6Addr::LOCALHOST.into(),
        ip => ip,
    };
    SocketAddr::new(ip, address.port())
}

/// These tests check addresses as values. None is dialled or looked up.
#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_listed_port_is_captured_except_at_the_proxy_and_on_loopback_that_is_not_crawled() {
        let mut scope = Scope::new(&[9000], &["127.0.0.2/32".parse().unwrap()]);
        scope.exempt(["192.0.2.9:8080".parse().unwrap()]);
        let captured = "192.0.2.1:80 192.0.2.1:443 192.0.2.1:8080 10.0.0.1:8443 192.0.2.1:9000 \
            [2001:db8::1]:443 127.0.0.2:80 [::ffff:127.0.0.2]:80 192.0.2.9:80";
        for address in captured.split_whitespace() {
            assert!(scope.contains(address.parse().unwrap()), "{address}");
        }
        let left_alone = "192.0.2.1:53 192.0.2.1:5432 127.0.0.2:81 127.0.0.1:8080 [::1]:8080 \
            0.0.0.0:8080 [::]:8080 [::ffff:127.0.0.1]:80 192.0.2.9:8080 [::ffff:192.0.2.9]:8080";
        for address in left_alone.split_whitespace() {
            assert!(!scope.contains(address.parse().unwrap()), "{address}");
        }
    }
}
