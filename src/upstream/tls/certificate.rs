//! What a certificate says of itself: its dates, its names, and where its issuer's certificate is.
//! Nothing here checks a signature.

use std::net::IpAddr;

use jiff::Timestamp;
use x509_parser::certificate::X509Certificate;
use x509_parser::extensions::{GeneralName, ParsedExtension};
use x509_parser::oid_registry::OID_PKIX_ACCESS_DESCRIPTOR_CA_ISSUERS;
use x509_parser::time::ASN1Time;

use super::CertificateFault;
use crate::rules::target::{Host, Scheme, Target};

pub struct Certificate<'a>(X509Certificate<'a>);

impl<'a> Certificate<'a> {
    pub fn parse(der: &'a [u8]) -> Option<Self> {
        let (_, parsed) = x509_parser::parse_x509_certificate(der).ok()?;
        Some(Self(parsed))
    }

    pub fn check_dates(&self) -> Result<(), CertificateFault> {
        let date =
            |time: ASN1Time| Timestamp::from_second(time.timestamp()).unwrap_or(Timestamp::MAX);
        let validity = self.0.validity();
        match ASN1Time::now() {
            now if now > validity.not_after => {
                Err(CertificateFault::Expired(date(validity.not_after)))
            }
            now if now < validity.not_before => {
                Err(CertificateFault::NotYetValid(date(validity.not_before)))
            }
            _ => Ok(()),
        }
    }

    /// Whether it is only a site's: another has issued it, and has not marked it as a CA's.
    pub fn is_issued_leaf(&self) -> bool {
        !self.0.is_ca() && self.0.subject().as_raw() != self.0.issuer().as_raw()
    }

    /// The host names and IP addresses among its subject alternative names (SAN).
    pub fn alternative_names(&self) -> Vec<Name<'_>> {
        let extension = self.0.subject_alternative_name().ok().flatten();
        let names = extension
            .iter()
            .flat_map(|found| &found.value.general_names);
        let read = |name: &GeneralName<'a>| match *name {
            GeneralName::DNSName(name) => Some(Name::Dns(name)),
            GeneralName::IPAddress(bytes) => (<[u8; 4]>::try_from(bytes).map(IpAddr::from))
                .or_else(|_| <[u8; 16]>::try_from(bytes).map(IpAddr::from))
                .map(Name::Ip)
                .ok(),
            _ => None,
        };
        names.filter_map(read).collect()
    }

    /// Its alternative names or, if it has none, its common name (CN), as curl reads them.
    pub fn names(&self) -> Vec<Name<'_>> {
        let mut names = self.alternative_names();
        if names.is_empty()
            && let Some(common) = self.0.subject().iter_common_name().last()
            && let Ok(text) = common.as_str()
        {
            names.push(text.parse().map_or(Name::Dns(text), Name::Ip));
        }
        names
    }

    /// The plain HTTP URLs that it gives for its issuer's certificate (RFC 5280, section 4.2.2.1).
    /// Browsers fetch no others, since HTTPS would have a chain of its own to verify.
    pub fn issuer_urls(&self) -> Vec<Target> {
        let descriptions =
            self.0
                .extensions()
                .iter()
                .flat_map(|extension| match extension.parsed_extension() {
                    ParsedExtension::AuthorityInfoAccess(access) => &access.accessdescs[..],
                    _ => &[],
                });
        descriptions
            .filter(|found| found.access_method == OID_PKIX_ACCESS_DESCRIPTOR_CA_ISSUERS)
            .filter_map(|found| match found.access_location {
                GeneralName::URI(url) => Target::parse(url).ok(),
                _ => None,
            })
            .filter(|url| url.origin.scheme == Scheme::Http)
            .collect()
    }
}

/// A name that a certificate is for.
pub enum Name<'a> {
    Dns(&'a str),
    Ip(IpAddr),
}

impl Name<'_> {
    /// A wildcard stands for exactly one label, the first (RFC 9525, section 6.3), and needs two
    /// labels after it.
    pub fn covers(&self, host: &Host) -> bool {
        match (self, host.ip()) {
            (Self::Ip(own), Some(address)) => *own == address,
            (Self::Dns(own), None) => match (own.strip_prefix("*."), host.as_str().split_once('.'))
            {
                (Some(own), Some((_, parent))) => {
                    own.contains('.') && own.eq_ignore_ascii_case(parent)
                }
                _ => own.eq_ignore_ascii_case(host.as_str()),
            },
            _ => false,
        }
    }
}

impl std::fmt::Display for Name<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Dns(name) => f.write_str(name),
            Self::Ip(address) => address.fmt(f),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wildcard_covers_one_whole_label() {
        for (name, host, expected) in [
            ("*.Example.test", "blog-.example.test", true),
            ("*.example.test", "example.test", false),
            ("*.example.test", "a.b.example.test", false),
            ("*.example.test", "a.myexample.test", false),
            ("b*.example.test", "blog.example.test", false),
            ("*.test", "example.test", false),
            ("*.0.0.1", "127.0.0.1", false),
            ("127.0.0.1", "127.0.0.1", false),
            ("SHOP.test", "shop.test", true),
        ] {
            let host = Host::parse(host).unwrap();
            assert_eq!(Name::Dns(name).covers(&host), expected, "{name} {host}");
        }
    }
}
