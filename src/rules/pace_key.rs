//! The key under which requests share a pace: a host, or a group of hosts.

use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::public_suffix::registered_domain;
use super::target::Host;

/// A host's name, or a group's: its domain, its address, or the first pattern of its `[[site]]`.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct PaceKey(Arc<str>);

impl PaceKey {
    pub fn named(name: &str) -> Self {
        Self(name.into())
    }

    /// The key of a host's registrable domain, by the public suffix list. A host that has none,
    /// such as an IP address, is its own key.
    pub fn domain_of(host: &Host) -> Self {
        let domain = registered_domain(host.as_str()).filter(|_| host.ip().is_none());
        domain.map_or_else(|| host.into(), Self::named)
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl From<&Host> for PaceKey {
    fn from(host: &Host) -> Self {
        Self(host.shared_name())
    }
}

impl fmt::Display for PaceKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_domain_ends_where_the_public_suffix_list_says() {
        for (host, domain) in [
            ("a.b.example.org", "example.org"),
            ("shop.example.co.uk", "example.co.uk"),
            ("one.github.io", "one.github.io"),
            ("www.shop.test", "shop.test"),
            ("localhost", "localhost"),
            ("192.0.2.1", "192.0.2.1"),
        ] {
            assert_eq!(
                PaceKey::domain_of(&Host::parse(host).unwrap()).as_str(),
                domain
            );
        }
    }
}
