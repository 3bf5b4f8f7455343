//! Which hosts an inherited `NO_PROXY` makes the job's own services.

use std::net::IpAddr;

use ipnet::IpNet;

use super::{NoProxyEntry, Scope};
use crate::rules::addresses::{METADATA_NAMES, METADATA_NETWORKS, is_metadata};
use crate::rules::host_pattern::HostPattern;
use crate::rules::public_suffix;
use crate::rules::target::Host;

/// Top-level domains that stand for public ones in tests and examples (RFC 2606). Any other that
/// the Public Suffix List lacks, like `internal` or `svc`, belongs to the user's own network.
const RESERVED_SUFFIXES: [&str; 3] = ["example", "invalid", "test"];

#[derive(Debug, Clone, Default, PartialEq)]
pub struct NoProxyServices {
    /// The entries that make services.
    entries: Vec<NoProxyEntry>,
    /// The other entries, as they were written.
    pub ignored: Vec<String>,
    /// Hosts that an entry covers, and that are crawled or refused all the same.
    exceptions: Vec<HostPattern>,
    /// `upstream.allow_networks`, whose hosts are crawled.
    crawled_networks: Vec<IpNet>,
}

impl NoProxyServices {
    /// `list` is the variable's value, and `crawled_networks` is `upstream.allow_networks`.
    pub fn new(list: &str, crawled_networks: &[IpNet]) -> Self {
        let mut services = Self {
            crawled_networks: crawled_networks.to_vec(),
            ..Self::default()
        };
        for text in NoProxyEntry::split(list) {
            match NoProxyEntry::parse(text).filter(|entry| makes_services(&entry.scope)) {
                Some(entry) if services.entries.contains(&entry) => {}
                Some(entry) => services.entries.push(entry),
                None if services.ignored.iter().any(|seen| seen == text) => {}
                None => services.ignored.push(text.to_owned()),
            }
        }
        let metadata = METADATA_NAMES.iter().flat_map(|name| Host::parse(name));
        services.yield_to(metadata.map(HostPattern::Exact));
        services
    }

    /// Makes exceptions of these hosts, which are blocked or are meant to be crawled.
    pub fn yield_to(&mut self, hosts: impl IntoIterator<Item = HostPattern>) {
        let is_listed =
            |hosts: &HostPattern| self.entries.iter().any(|it| overlaps(&it.scope, hosts));
        self.exceptions.extend(hosts.into_iter().filter(is_listed));
    }

    /// The entries that make services, whatever their exceptions.
    pub fn entries(&self) -> &[NoProxyEntry] {
        &self.entries
    }

    /// The entries for which [`Self::is_whole`] holds.
    pub fn whole_entries(&self) -> impl Iterator<Item = &NoProxyEntry> {
        self.entries.iter().filter(|entry| self.is_whole(entry))
    }

    /// Whether `host`, which may be an IP address, is a service on this port. A name is none after
    /// all if it resolves to an address that [`Self::excludes`].
    pub fn is_service(&self, host: &Host, port: u16) -> bool {
        let is_exception = |hosts: &HostPattern| hosts.covers(&HostPattern::Exact(host.clone()));
        self.entries.iter().any(|entry| entry.covers(host, port))
            && !self.exceptions.iter().any(is_exception)
            && !host.ip().is_some_and(|ip| self.excludes(ip))
    }

    /// Whether no host at this address is a service.
    pub fn excludes(&self, ip: IpAddr) -> bool {
        let ip = ip.to_canonical();
        is_metadata(ip) || self.crawled_networks.iter().any(|it| it.contains(&ip))
    }

    /// Whether every host that `entry` covers is a service, so that the scraper may be told to
    /// reach them all without Courtesy.
    pub fn is_whole(&self, entry: &NoProxyEntry) -> bool {
        let may_be_excluded = match &entry.scope {
            Scope::Network(network) => (self.crawled_networks.iter().chain(METADATA_NETWORKS))
                .any(|other| network.contains(other) || other.contains(network)),
            Scope::Domain(name) if name.as_str() == "localhost" => false,
            // Any name may resolve to a private network. Those on loopback are known in advance,
            // and are among the exceptions.
            _ => (self.crawled_networks.iter()).any(|network| !network.addr().is_loopback()),
        };
        !may_be_excluded && !(self.exceptions.iter()).any(|hosts| overlaps(&entry.scope, hosts))
    }
}

/// False for what would let a whole crawl go around, or a followed link reach a cloud's credentials.
fn makes_services(scope: &Scope) -> bool {
    match scope {
        Scope::All => false,
        Scope::Domain(name) | Scope::Below(name) => {
            let name = name.as_str();
            !public_suffix::is_listed(name)
                && !RESERVED_SUFFIXES.contains(&name)
                && !METADATA_NAMES.contains(&name)
        }
        Scope::Network(network) => {
            network.prefix_len() > 0 && !METADATA_NETWORKS.iter().any(|it| it.contains(network))
        }
    }
}

/// Whether some host is in both.
fn overlaps(scope: &Scope, hosts: &HostPattern) -> bool {
    match (scope, hosts) {
        (Scope::All, _) | (_, HostPattern::Any) => true,
        (_, HostPattern::Exact(host)) => scope.covers(host),
        (Scope::Domain(name) | Scope::Below(name), HostPattern::Below(parent)) => {
            name == parent || name.is_below(parent) || parent.is_below(name)
        }
        (Scope::Network(_), HostPattern::Below(_)) => false,
    }
}

/// These tests check addresses as values. None is dialled or looked up.
#[cfg(test)]
mod tests {
    use super::*;
    use crate::rules::host_pattern::host;

    fn services(list: &str, crawled_network: &str, named: &str) -> NoProxyServices {
        let mut services = NoProxyServices::new(list, &Vec::from_iter(crawled_network.parse()));
        services.yield_to(HostPattern::parse(named));
        services
    }

    #[test]
    fn a_star_a_public_suffix_and_a_metadata_address_make_no_service() {
        let ignored = "* *:443 0.0.0.0/0 ::/0 .com co.uk *.github.io .test 169.254.169.254 \
            169.254.0.0/16 [fe80::1] fd00:ec2::254 ::ffff:169.254.169.254 168.63.129.16 \
            100.100.100.200:80 metadata.google.internal 10.*";
        let found = services(&format!("{ignored} {ignored}"), "", "");
        assert_eq!(found.ignored, ignored.split(' ').collect::<Vec<_>>());
        assert_eq!(found.entries, []);

        let found = services("localhost,minio,.svc,.corp.test,10.0.0.0/8,::1", "", "");
        assert_eq!(found.entries.len(), 6);
        assert!(found.entries.iter().all(|entry| found.is_whole(entry)));
    }

    #[test]
    fn an_entry_yields_for_the_hosts_that_are_named_allowed_or_metadata_and_for_no_others() {
        for (entry, network, named, service, other) in [
            (".a.test", "", "wiki.a.test", "db.a.test", "wiki.a.test"),
            (".a.test", "", "*.web.a.test", "web.a.test", "x.web.a.test"),
            ("10.0.0.0/8", "", "10.0.0.1", "10.0.0.2", "10.0.0.1"),
            ("10.0.0.0/8", "10.1.0.0/16", "", "10.2.0.1", "10.1.0.1"),
            ("100.64.0.0/10", "", "", "100.64.0.1", "100.100.100.200"),
            (
                ".internal",
                "",
                "",
                "a.internal",
                "metadata.google.internal",
            ),
        ] {
            let found = services(entry, network, named);
            assert!(found.is_service(&host(service).unwrap(), 80), "{service}");
            assert!(!found.is_service(&host(other).unwrap(), 80), "{other}");
            assert!(!found.is_whole(&found.entries[0]), "{entry}");
        }
    }

    #[test]
    fn an_entry_is_whole_unless_one_of_its_hosts_may_be_an_exception() {
        for (entry, network, named, is_whole) in [
            ("db.a.test", "", "*", false),
            ("db.a.test", "", "*.a.test", false),
            ("db.a.test", "", "a.test", true),
            ("db.a.test", "10.0.0.0/8", "", false),
            ("db.a.test", "127.0.0.0/8", "", true),
            ("localhost", "10.0.0.0/8", "", true),
            ("10.0.0.1", "10.0.0.0/8", "", false),
            ("11.0.0.1", "10.0.0.0/8", "*.a.test", true),
        ] {
            let found = services(entry, network, named);
            let case = format!("{entry} {network} {named}");
            assert_eq!(found.is_whole(&found.entries[0]), is_whole, "{case}");
        }
    }
}
