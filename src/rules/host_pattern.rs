//! The patterns in a setting's `hosts` list: `*`, `example.org` or `*.example.org`.

use std::fmt;
use std::net::IpAddr;
use std::sync::Arc;

use foldhash::HashMap;
use serde::{Deserialize, Serialize};

use super::public_suffix;
use super::target::Host;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub enum HostPattern {
    Any,
    Exact(Host),
    /// `*.example.org`: any depth below that name, but not the name itself.
    Below(Host),
}

impl HostPattern {
    pub fn parse(text: &str) -> Result<Self, String> {
        let pattern = match text.strip_prefix("*.") {
            _ if text == "*" => Some(Self::Any),
            Some(parent) => host(parent)
                .filter(|host| host.ip().is_none())
                .map(Self::Below),
            None => host(text).map(Self::Exact),
        };
        pattern.ok_or_else(|| {
            format!(
                "{text:?} is not a host pattern; write \"example.org\" or \"*.example.org\", \
                 with no scheme, port or path"
            )
        })
    }

    /// Whether this pattern matches every host that `other` does.
    pub fn covers(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Any, _) => true,
            (Self::Below(parent), Self::Exact(host) | Self::Below(host)) => {
                host.is_below(parent) || self == other
            }
            _ => self == other,
        }
    }

    /// Whether the pattern covers sites of many owners, as `*` and `*.co.uk` do. Settings that need
    /// an owner's consent refuse such patterns, since no owner can speak for the others.
    pub fn spans_owners(&self) -> bool {
        match self {
            Self::Any => true,
            // A suffix that a company has listed, like `s3.amazonaws.com`, is also a host of its own.
            Self::Exact(host) => public_suffix::is_icann(host.as_str()),
            Self::Below(parent) => public_suffix::registered_domain(parent.as_str()).is_none(),
        }
    }
}

impl TryFrom<String> for HostPattern {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        Self::parse(&text)
    }
}

impl From<HostPattern> for String {
    fn from(pattern: HostPattern) -> Self {
        pattern.to_string()
    }
}

impl fmt::Display for HostPattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Any => f.write_str("*"),
            Self::Exact(host) => host.fmt(f),
            Self::Below(parent) => write!(f, "*.{parent}"),
        }
    }
}

/// Finds the patterns that match a host with one lookup for each label of its name, however many
/// patterns there are. Each pattern has a rank, such as its place in a list.
#[derive(Debug, Default, PartialEq)]
pub struct HostIndex {
    any: Option<usize>,
    exact: HashMap<Arc<str>, usize>,
    /// The ranks of the `*.name` patterns, by that name.
    below: HashMap<Arc<str>, usize>,
}

impl HostIndex {
    /// Indexes lists of patterns. A pattern's rank is the position of the first list that has it.
    pub fn new<'a>(lists: impl IntoIterator<Item = &'a [HostPattern]>) -> Self {
        let mut index = Self::default();
        for (rank, list) in lists.into_iter().enumerate() {
            for pattern in list {
                match pattern {
                    HostPattern::Any => index.any.get_or_insert(rank),
                    HostPattern::Exact(host) => {
                        index.exact.entry(host.shared_name()).or_insert(rank)
                    }
                    HostPattern::Below(host) => {
                        index.below.entry(host.shared_name()).or_insert(rank)
                    }
                };
            }
        }
        index
    }

    /// The lowest rank of the patterns that match `host`.
    pub fn first_match(&self, host: &Host) -> Option<usize> {
        self.first_by_name(host).into_iter().chain(self.any).min()
    }

    /// The same, leaving out the pattern `*`.
    pub fn first_by_name(&self, host: &Host) -> Option<usize> {
        let name = host.as_str();
        let parents = (!self.below.is_empty()).then(|| parent_names(name));
        let below = (parents.into_iter().flatten()).filter_map(|parent| self.below.get(parent));
        below.chain(self.exact.get(name)).min().copied()
    }
}

/// The names above `name`, nearest first: `b.test` and `test` for `a.b.test`.
pub fn parent_names(name: &str) -> impl Iterator<Item = &str> {
    let dots = name.bytes().enumerate().filter(|(_, byte)| *byte == b'.');
    dots.map(|(dot, _)| &name[dot + 1..])
}

/// Parses a host as the settings write it, where an IPv6 address needs no brackets.
pub fn host(text: &str) -> Option<Host> {
    let address = text.parse::<IpAddr>().map(Host::from);
    address.or_else(|_| Host::parse(text)).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_star_matches_any_depth_but_not_the_apex() {
        let pattern = HostPattern::parse("*.Shop.TEST.").unwrap();
        let index = HostIndex::new([&[pattern][..]]);
        let matches = |name| index.first_match(&Host::parse(name).unwrap()).is_some();
        assert!(matches("a.shop.test") && matches("a.b.shop.test"));
        assert!(!matches("shop.test") && !matches("myshop.test"));
    }

    #[test]
    fn the_earliest_match_wins_however_specific_the_others_are() {
        let lists = [
            "a.shop.test",
            "*.shop.test",
            "*.b.shop.test",
            "a.shop.test",
            "*",
            "cdn.test",
        ]
        .map(|text| [HostPattern::parse(text).unwrap()]);
        let index = HostIndex::new(lists.iter().map(|list| &list[..]));
        for (name, rank) in [
            ("a.shop.test", 0),
            ("a.b.shop.test", 1),
            ("cdn.test", 4),
            ("::1", 4),
        ] {
            assert_eq!(
                index.first_match(&host(name).unwrap()),
                Some(rank),
                "{name}"
            );
        }
    }

    #[test]
    fn public_suffixes_span_owners() {
        let spans = |text| HostPattern::parse(text).unwrap().spans_owners();
        for text in ["*", "*.com", "*.co.uk", "co.uk", "*.github.io", "*.test"] {
            assert!(spans(text), "{text}");
        }
        for text in ["*.bbc.co.uk", "shop.test", "localhost", "127.0.0.1", "::1"] {
            assert!(!spans(text), "{text}");
        }
    }

    #[test]
    fn a_url_is_no_pattern() {
        for text in [
            "",
            "https://a.test",
            "a.test/",
            "a.test:80",
            "a.*.test",
            "*a.test",
        ] {
            assert!(HostPattern::parse(text).is_err(), "{text}");
        }
    }
}
