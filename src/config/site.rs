//! What can differ from site to site: `[robots]`, `[pace]`, `[backoff]`, `[cache]` and `[[site]]`.

use std::sync::Arc;
use std::time::Duration;

use super::ConfigError;
use super::cache::CachePolicy;
use super::table::Table;
use super::values::{self, ABOVE_ZERO, ANY_DURATION, boolean, choice, duration, many, number, one};
use crate::rules::host_pattern::HostPattern;
use crate::rules::pace_key::PaceKey;
use crate::rules::refusal::{Reason, Refusal};
use crate::rules::robots_txt::Pattern;
use crate::rules::target::Host;
use crate::support::duration::{DAY, HOUR, MINUTE};

/// Stands for `max_pause` in `max_wait` until the whole policy has been read.
pub(super) const AS_LONG_AS_A_PAUSE: Duration = Duration::MAX;
pub(super) const CONCURRENCY: std::ops::RangeInclusive<usize> = 1..=10_000;

#[derive(Debug, Clone, Default, PartialEq)]
pub struct SitePolicy {
    pub robots: RobotsPolicy,
    pub pace: PacePolicy,
    pub backoff: BackoffPolicy,
    pub cache: CachePolicy,
    /// Paths that the owner has allowed, whatever robots.txt says.
    pub permit: Vec<Pattern>,
    pub block: bool,
    /// The scraper's own service, which gets no manners and no interception.
    pub passthrough: bool,
    pub reason: Option<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum AllowOrDeny {
    Allow,
    Deny,
}

#[derive(Debug, Clone, PartialEq)]
pub struct RobotsPolicy {
    pub ttl: Duration,
    pub timeout: Duration,
    pub on_forbidden: AllowOrDeny,
    pub on_unreachable: AllowOrDeny,
    pub visit_time: bool,
}

#[derive(Debug, Clone, PartialEq)]
pub struct PacePolicy {
    pub delay: Duration,
    pub concurrency: usize,
    pub max_wait: Duration,
    pub max_queue: usize,
    pub group: Grouping,
    pub latency_factor: f64,
    pub learn: bool,
}

/// Which hosts keep one pace together.
#[derive(Debug, Clone, PartialEq)]
pub enum Grouping {
    Host,
    Domain,
    Ip,
    /// All those of one `[[site]]` entry.
    Shared(PaceKey),
}

#[derive(Debug, Clone, PartialEq)]
pub struct BackoffPolicy {
    pub retries: u32,
    pub initial: Duration,
    pub pause: Duration,
    pub max_pause: Duration,
    pub breaker_urls: usize,
    pub breaker_pause: Duration,
    pub replay_post: bool,
}

impl Default for RobotsPolicy {
    fn default() -> Self {
        Self {
            ttl: HOUR,
            timeout: Duration::from_secs(10),
            on_forbidden: AllowOrDeny::Allow,
            on_unreachable: AllowOrDeny::Deny,
            visit_time: false,
        }
    }
}

impl Default for PacePolicy {
    fn default() -> Self {
        Self {
            delay: Duration::from_secs(1),
            concurrency: 1,
            max_wait: Duration::from_secs(150),
            max_queue: 10_000,
            group: Grouping::Host,
            latency_factor: 0.0,
            learn: true,
        }
    }
}

impl Default for BackoffPolicy {
    fn default() -> Self {
        Self {
            retries: 5,
            initial: Duration::from_secs(1),
            pause: MINUTE,
            max_pause: DAY,
            breaker_urls: 5,
            breaker_pause: MINUTE,
            replay_post: false,
        }
    }
}

impl SitePolicy {
    pub fn check_block(&self, host: &Host) -> Result<(), Refusal> {
        if !self.block {
            return Ok(());
        }
        let why = self.reason.as_deref().unwrap_or("no reason given");
        let detail = format!("A [[site]] entry blocks {host} ({why}). Leave it out of the crawl.");
        Err(Reason::SiteBlocked.because(detail))
    }

    fn finish(mut self) -> Arc<Self> {
        if self.pace.max_wait == AS_LONG_AS_A_PAUSE {
            self.pace.max_wait = self.backoff.max_pause;
        }
        self.passthrough &= !self.block;
        Arc::new(self)
    }

    /// This policy, made no less polite than `other`.
    fn tightened_by(&self, other: &Self) -> Self {
        let mut policy = self.clone();
        policy.pace.delay = self.pace.delay.max(other.pace.delay);
        policy.pace.concurrency = self.pace.concurrency.min(other.pace.concurrency);
        policy.pace.latency_factor = self.pace.latency_factor.max(other.pace.latency_factor);
        policy.pace.learn |= other.pace.learn;
        policy.cache.max_size = other.cache.max_size;
        // One set of gates serves both, so both must agree on what a host belongs to.
        policy.pace.group = other.pace.group.clone();
        if other.block {
            (policy.block, policy.passthrough) = (true, false);
            policy.reason.clone_from(&other.reason);
        }
        policy
    }

    /// Reads the sections that the top of the file and a `[[site]]` have in common.
    pub(super) fn read(&mut self, table: &mut Table<'_>, is_top: bool) -> Result<(), ConfigError> {
        table.section("cache", |table| self.cache.read(table, is_top))?;
        table.section("robots", |table| self.robots.read(table))?;
        table.section("pace", |table| self.pace.read(table))?;
        table.section("backoff", |table| self.backoff.read(table))
    }
}

impl RobotsPolicy {
    fn read(&mut self, table: &mut Table<'_>) -> Result<(), ConfigError> {
        let stance = || {
            one(choice([
                ("allow", AllowOrDeny::Allow),
                ("deny", AllowOrDeny::Deny),
            ]))
        };
        // RFC 9309, section 2.4: a copy is not used for more than 24 hours.
        table.set("ttl", &mut self.ttl, one(duration(Duration::ZERO..=DAY)))?;
        table.set("timeout", &mut self.timeout, one(duration(ABOVE_ZERO)))?;
        table.set("on_forbidden", &mut self.on_forbidden, stance())?;
        table.set("on_unreachable", &mut self.on_unreachable, stance())?;
        table.set("visit_time", &mut self.visit_time, one(boolean))
    }
}

impl PacePolicy {
    fn read(&mut self, table: &mut Table<'_>) -> Result<(), ConfigError> {
        table.set("delay", &mut self.delay, one(duration(ANY_DURATION)))?;
        table.set(
            "concurrency",
            &mut self.concurrency,
            one(number(CONCURRENCY)),
        )?;
        let groups = choice([
            ("host", Grouping::Host),
            ("domain", Grouping::Domain),
            ("ip", Grouping::Ip),
        ]);
        table.set("group", &mut self.group, one(groups))?;
        table.set(
            "latency_factor",
            &mut self.latency_factor,
            one(number(0.0..=1000.0)),
        )?;
        table.set("learn", &mut self.learn, one(boolean))?;
        table.set("max_wait", &mut self.max_wait, one(duration(ANY_DURATION)))?;
        table.set(
            "max_queue",
            &mut self.max_queue,
            one(number(1..=10_000_000)),
        )
    }
}

impl BackoffPolicy {
    fn read(&mut self, table: &mut Table<'_>) -> Result<(), ConfigError> {
        let wait = || one(duration(ABOVE_ZERO));
        table.set("retries", &mut self.retries, one(number(0..=1000)))?;
        table.set("initial", &mut self.initial, wait())?;
        table.set("pause", &mut self.pause, wait())?;
        table.set("max_pause", &mut self.max_pause, wait())?;
        table.set(
            "breaker_urls",
            &mut self.breaker_urls,
            one(number(1..=1_000_000)),
        )?;
        table.set("breaker_pause", &mut self.breaker_pause, wait())?;
        table.set("replay_post", &mut self.replay_post, one(boolean))
    }
}

/// The `[[site]]` entries, and the policy of every host that none of them names.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Sites {
    pub default: Arc<SitePolicy>,
    entries: Vec<SiteEntry>,
    /// For a guest: the sites of the process that serves it.
    pub(super) host: Option<Arc<Sites>>,
}

#[derive(Debug, Clone, PartialEq)]
struct SiteEntry {
    hosts: Vec<HostPattern>,
    policy: Arc<SitePolicy>,
}

impl Sites {
    pub(super) fn read(table: &mut Table<'_>, default: SitePolicy) -> Result<Self, ConfigError> {
        let mut entries = table.list("site", |table| SiteEntry::read(table, default.clone()))?;
        // The first match wins, but any block wins over all.
        entries.sort_by_key(|entry| !entry.policy.block);
        Ok(Self {
            default: default.finish(),
            entries,
            host: None,
        })
    }

    /// The cache settings of the hosts that use it.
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

    /// The policy of a host, or of a group by its name.
    pub fn policy_for_key(&self, pace_key: &PaceKey) -> Arc<SitePolicy> {
        let is_its_entry = |entry: &&SiteEntry| matches!(&entry.policy.pace.group, Grouping::Shared(name) if name == pace_key);
        if self.entries.is_empty() {
            return self.default.clone();
        }
        match (
            self.entries.iter().find(is_its_entry),
            Host::parse(pace_key.as_str()),
        ) {
            (Some(entry), _) => entry.policy.clone(),
            (None, Ok(host)) => self.policy(&host),
            (None, Err(_)) => self.default.clone(),
        }
    }

    pub fn policy(&self, host: &Host) -> Arc<SitePolicy> {
        let names_host =
            |entry: &&SiteEntry| entry.hosts.iter().any(|pattern| pattern.matches(host));
        let entry = self.entries.iter().find(names_host);
        let own = entry.map_or(&self.default, |entry| &entry.policy);
        match &self.host {
            Some(sites) => own.tightened_by(&sites.policy(host)).into(),
            None => own.clone(),
        }
    }
}

impl SiteEntry {
    fn read(table: &mut Table<'_>, mut policy: SitePolicy) -> Result<Self, ConfigError> {
        let hosts = table
            .get("hosts", many(HostPattern::parse))?
            .unwrap_or_default();
        policy.read(table, false)?;
        table.set("permit", &mut policy.permit, many(permitted_path))?;
        table.set("block", &mut policy.block, one(boolean))?;
        table.set("passthrough", &mut policy.passthrough, one(boolean))?;
        if let (Some(true), Some(first)) = (table.get("shared", one(boolean))?, hosts.first()) {
            policy.pace.group = Grouping::Shared(PaceKey::named(&first.to_string()));
        }
        policy.reason = table
            .get("reason", values::text)?
            .filter(|text| !text.trim().is_empty());
        // A misspelt key explains a missing one, so it is reported first.
        table.deny_unknown()?;

        if hosts.is_empty() {
            return Err(table.error("hosts", r#"name the site, like hosts = ["example.org"]"#));
        }
        if !policy.permit.is_empty() {
            require_owner(table, "permit", &hosts, &policy)?;
        }
        if policy.passthrough {
            require_owner(table, "passthrough", &hosts, &policy)?;
        }
        let policy = policy.finish();
        Ok(Self { hosts, policy })
    }
}

/// An exception to the rules rests on the word of one site's owner, which goes on record.
fn require_owner(
    table: &Table<'_>,
    key: &str,
    hosts: &[HostPattern],
    policy: &SitePolicy,
) -> Result<(), ConfigError> {
    if hosts.iter().any(HostPattern::spans_owners) {
        let problem = format!("{key} can't cover * or a public suffix; name the owner's own hosts");
        return Err(table.error("hosts", problem));
    }
    if policy.reason.is_none() {
        let problem = r#"this needs a reason; add one, like reason = "API terms, section 2""#;
        return Err(table.error(key, problem));
    }
    Ok(())
}

fn permitted_path(text: &str) -> Result<Pattern, String> {
    if !text.starts_with(['/', '*']) {
        return Err(format!(
            r#"{text:?} matches no path; start it with /, like "/w/api.php""#
        ));
    }
    Ok(Pattern::new(text))
}
