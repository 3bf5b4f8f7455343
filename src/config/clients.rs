//! `[[client]]`: who may use the proxy, and for what.

use std::collections::HashSet;
use std::sync::Arc;

use super::ConfigError;
use super::identity::IdentitySettings;
use super::table::Table;
use super::values::{self, many, number, one};
use crate::rules::host_pattern::HostPattern;
use crate::support::secret::Sha256;

const MAX_NAME_LENGTH: usize = 64;

#[derive(Debug, Clone)]
pub struct ClientSettings {
    pub name: Arc<str>,
    /// The hash of the client's token.
    pub token: Sha256,
    /// The hosts that the client may reach. `None` allows every host.
    pub allow_hosts: Option<Vec<HostPattern>>,
    pub requests_per_second: Option<f64>,
    /// The top-level `[identity]`, overlaid with the client's own keys.
    pub identity: IdentitySettings,
}

/// Reads every `[[client]]`. Each inherits from `identity`.
pub(super) fn read(
    file: &mut Table<'_>,
    identity: &IdentitySettings,
) -> Result<Vec<ClientSettings>, ConfigError> {
    let mut names = HashSet::new();
    file.list("client", |table| {
        let client = ClientSettings::read(table, identity.clone())?;
        if !names.insert(client.name.clone()) {
            return Err(table.error(
                "name",
                "an earlier [[client]] has this name; give each its own",
            ));
        }
        Ok(client)
    })
}

impl ClientSettings {
    fn read(table: &mut Table<'_>, mut identity: IdentitySettings) -> Result<Self, ConfigError> {
        let name = table.get("name", one(name))?;
        let token = table.get("token_sha256", one(values::token_hash))?;
        let allow_hosts = table.get("allow_hosts", many(HostPattern::parse))?;
        let requests_per_second = table.get("requests_per_second", one(number(0.001..=1e6)))?;
        table.section("identity", |table| identity.read(table))?;
        // A misspelt key explains a missing one, so it is reported first.
        table.deny_unknown()?;
        let missing =
            |key, advice: &str| table.error(key, format!("each [[client]] needs this; {advice}"));
        Ok(Self {
            name: name.ok_or_else(|| missing("name", r#"add it, like name = "pricing""#))?,
            token: token.ok_or_else(|| {
                missing("token_sha256", "add the line that `courtesy token` prints")
            })?,
            allow_hosts,
            requests_per_second,
            identity,
        })
    }
}

/// Parses a client's name, which must be usable as the user name in Basic authentication.
fn name(text: &str) -> Result<Arc<str>, String> {
    if !(1..=MAX_NAME_LENGTH).contains(&text.len())
        || text.contains(|c: char| c == ':' || c.is_control())
    {
        return Err(format!(
            "{text:?} can't be a Basic user; use 1 to {MAX_NAME_LENGTH} characters, without a colon"
        ));
    }
    Ok(text.into())
}
