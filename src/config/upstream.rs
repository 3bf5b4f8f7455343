//! `[upstream]`: how sites are reached.

use std::collections::HashMap;
use std::net::IpAddr;
use std::path::Path;
use std::time::Duration;

use ipnet::IpNet;
use rustls::pki_types::CertificateDer;
use toml::de::DeValue;

use super::table::Table;
use super::values::{self, ABOVE_ZERO, duration, many, one};
use super::{ConfigError, hosts};
use crate::ca;
use crate::duration::MINUTE;
use crate::target::Host;

#[derive(Debug, Clone, PartialEq)]
pub struct UpstreamSettings {
    pub connect_timeout: Duration,
    pub read_timeout: Duration,
    pub allow_networks: Vec<IpNet>,
    pub extra_roots: Vec<CertificateDer<'static>>,
    pub resolve: HashMap<Host, IpAddr>,
}

impl Default for UpstreamSettings {
    fn default() -> Self {
        Self {
            connect_timeout: Duration::from_secs(10),
            read_timeout: MINUTE,
            allow_networks: Vec::new(),
            extra_roots: Vec::new(),
            resolve: HashMap::new(),
        }
    }
}

impl UpstreamSettings {
    pub(super) fn read(&mut self, table: &mut Table<'_>) -> Result<(), ConfigError> {
        let path = values::path_from(table.source().folder());
        table.set(
            "connect_timeout",
            &mut self.connect_timeout,
            one(duration(ABOVE_ZERO)),
        )?;
        table.set(
            "read_timeout",
            &mut self.read_timeout,
            one(duration(ABOVE_ZERO)),
        )?;
        table.set(
            "allow_networks",
            &mut self.allow_networks,
            many(values::network),
        )?;
        let root_files = table.get("extra_roots", many(|text| roots(&path(text)?)))?;
        self.extra_roots = root_files.unwrap_or_default().concat();
        table.section("resolve", |table| {
            self.resolve = table.pairs(fixed_address)?;
            Ok(())
        })
    }
}

fn roots(path: &Path) -> Result<Vec<CertificateDer<'static>>, String> {
    ca::read_certificates(path).map_err(|error| error.to_string())
}

fn fixed_address(name: &str, value: &DeValue<'_>) -> Result<(Host, IpAddr), String> {
    let mend = r#"write the host name in quotes, like "shop.test" = "127.0.0.1""#;
    let host = hosts::host(name)
        .filter(|_| !value.is_table())
        .ok_or(mend)?;
    Ok((host, one(values::ip_address)(value)?))
}
