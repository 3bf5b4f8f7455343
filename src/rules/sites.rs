//! Finds the policy that applies to a host.

use std::sync::Arc;

use super::host_pattern::HostPattern;
use super::pace_key::PaceKey;
use super::policy::{CachePolicy, Grouping, SitePolicy};
use super::target::Host;

/// The `[[site]]` entries, and the policy of every host that none of them names.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Sites {
    pub default: Arc<SitePolicy>,
    entries: Vec<SiteEntry>,
    /// Set for a guest, which is a `run` that another process serves: that process's own sites. A
    /// host's policy is then tightened by the owner's.
    pub owner: Option<Arc<Sites>>,
}

/// One `[[site]]` entry of the settings.
#[derive(Debug, Clone, PartialEq)]
pub struct SiteEntry {
    pub hosts: Vec<HostPattern>,
    pub policy: Arc<SitePolicy>,
}

impl Sites {
    /// The first entry that matches a host wins, except that a block wins over all others.
    pub fn new(default: Arc<SitePolicy>, mut entries: Vec<SiteEntry>) -> Self {
        entries.sort_by_key(|entry| !entry.policy.block);
        Self {
            default,
            entries,
            owner: None,
        }
    }

    /// The cache settings of every policy that has the cache enabled.
    pub fn caches(&self) -> impl Iterator<Item = &CachePolicy> {
        let policies = self
            .entries
            .iter()
            .map(|entry| &entry.policy)
            .chain([&self.default]);
        policies
            .map(|policy| &policy.cache)
            .filter(|cache| cache.enabled)
    }

    /// The policy for a pace key: that of the `shared` entry which it names, or else that of the
    /// host with the same name.
    pub fn policy_for_key(&self, pace_key: &PaceKey) -> Arc<SitePolicy> {
        let defines_group = |entry: &&SiteEntry| {
            let group = &entry.policy.pace.group;
            matches!(group, Grouping::Shared(name) if name == pace_key)
        };
        if self.entries.is_empty() {
            return self.default.clone();
        }
        if let Some(entry) = self.entries.iter().find(defines_group) {
            return entry.policy.clone();
        }
        match Host::parse(pace_key.as_str()) {
            Ok(host) => self.policy(&host),
            Err(_) => self.default.clone(),
        }
    }

    pub fn policy(&self, host: &Host) -> Arc<SitePolicy> {
        let names_host =
            |entry: &&SiteEntry| entry.hosts.iter().any(|pattern| pattern.matches(host));
        let entry = self.entries.iter().find(names_host);
        let own = entry.map_or(&self.default, |entry| &entry.policy);
        match &self.owner {
            Some(sites) => own.tightened_by(&sites.policy(host)).into(),
            None => own.clone(),
        }
    }
}
