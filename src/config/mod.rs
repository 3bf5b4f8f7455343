//! Settings: a flag beats a variable, which beats the file, which beats the default.

mod clients;
mod flags;

mod identity;
mod server;
mod site;
mod store;
mod table;
#[cfg(test)]
mod tests;
mod upstream;
mod values;

use std::path::{Path, PathBuf};
use std::sync::Arc;

pub use self::clients::ClientSettings;
pub use self::flags::Flags;
pub use self::identity::{DeclaredIdentity, IdentityField, IdentitySettings, SignatureForm};
use self::server::ServerSettings;
pub use self::store::{OnOutage, StoreSettings, StoreUrl};
use self::table::{SettingsFile, Table};
pub use self::upstream::{ParentProxy, UpstreamSettings};
pub use self::values::LONGEST;
use self::values::{ANY_DURATION, duration, number, socket_address};
use crate::rules::policy::SitePolicy;
use crate::rules::sites::Sites;
use crate::support::files;

/// What `courtesy config default` prints.
pub const DEFAULT_FILE: &str = include_str!("../../config/courtesy.toml");

#[derive(Debug, thiserror::Error)]
#[error("{place}: {problem}")]
pub struct ConfigError {
    /// `FILE:LINE: key`, or the flag.
    place: String,
    /// What is wrong, and how to mend it.
    problem: String,
}

#[derive(Debug, Clone, Default)]
pub struct Settings {
    pub identity: IdentitySettings,
    pub server: ServerSettings,
    pub upstream: UpstreamSettings,
    pub store: StoreSettings,
    pub sites: Sites,
    pub clients: Vec<ClientSettings>,
    /// For a guest: tells it from the other guests.
    pub guest_fairness_key: Option<Arc<str>>,
    /// Where `server.listen` was set, for the complaint that only `serve` has about it.
    listen_place: String,
}

/// All that settings are made from. A guest hands this to the owner of its state folder.
#[derive(Debug, Clone, serde::Serialize, serde::Deserialize)]
pub struct SettingsInputs {
    flags: Flags,
    source: SettingsFile,
}

impl SettingsInputs {
    pub fn read(flags: &Flags) -> Result<Self, ConfigError> {
        let path = flags::given(flags.config.as_ref()).map(PathBuf::from);
        let text = path.as_deref().map(read_file).transpose()?;
        let source = SettingsFile {
            path: path.unwrap_or_default(),
            text: text.unwrap_or_default(),
        };
        Ok(Self {
            flags: flags.clone(),
            source,
        })
    }

    /// The settings of `courtesy run`, which waits out any pause rather than lose a URL.
    pub fn settings_for_run(&self) -> Result<Settings, ConfigError> {
        let mut policy = SitePolicy::default();
        policy.pace.max_wait = site::AS_LONG_AS_A_PAUSE;
        let mut settings = Settings::from_source(&self.source, &self.flags, policy)?;
        // Its port is for its own scraper, which has no token.
        settings.clients.clear();
        Ok(settings)
    }

    /// The same inputs, for a process that has another working folder and another home.
    pub fn anchored(mut self, state_dir: &Path) -> Self {
        self.source.path = std::path::absolute(&self.source.path).unwrap_or(self.source.path);
        self.flags.state_dir = Some(state_dir.to_string_lossy().into_owned());
        self
    }
}

impl Settings {
    pub fn load(flags: &Flags) -> Result<Self, ConfigError> {
        Self::from_source(
            &SettingsInputs::read(flags)?.source,
            flags,
            SitePolicy::default(),
        )
    }

    #[cfg(any(fuzzing, test))]
    pub fn from_text(text: &str) -> Result<Self, ConfigError> {
        let source = SettingsFile {
            path: PathBuf::new(),
            text: text.to_owned(),
        };
        Self::from_source(&source, &Flags::default(), SitePolicy::default())
    }

    /// A guest's settings under those of its host: the stricter manners, and the routes of both.
    pub fn hosted_by(mut self, host: &Self, port: u16) -> Self {
        // No client's name has a colon.
        self.guest_fairness_key = Some(format!("guest:{port}").into());
        self.sites.owner = Some(host.sites.clone().into());
        self.upstream.add_routes(&host.upstream);
        self
    }

    fn from_source(
        source: &SettingsFile,
        flags: &Flags,
        mut policy: SitePolicy,
    ) -> Result<Self, ConfigError> {
        let (mut settings, mut anonymous_place) = (Self::default(), String::new());
        let entries = source.parse()?;
        Table::top(source, &entries).read_whole(|file| {
            file.section("identity", |table| settings.identity.read(table))?;
            file.section("server", |table| {
                (settings.listen_place, anonymous_place) = (table.place("listen"), table.place("anonymous"));
                settings.server.read(table)
            })?;
            file.section("upstream", |table| settings.upstream.read(table))?;
            file.section("store", |table| settings.store.read(table))?;
            site::read_policy(file, &mut policy, true)?;
            // Flags come before the sites, which inherit from what they set.
            settings.apply(flags, &mut policy)?;
            settings.identity.key_file = settings.server.signing_key_file().ok();
            settings.sites = site::read_sites(file, policy)?;
            settings.clients = clients::read(file, &settings.identity)?;
            if settings.server.anonymous && settings.sites.caches().any(|cache| !cache.keep.is_zero()) {
                let problem = "with cache.keep (or --keep), strangers would be served each other's pages; remove one of the two, and give each user a [[client]]";
                return Err(ConfigError { place: anonymous_place, problem: problem.into() });
            }
            Ok(settings)
        })
    }

    fn apply(&mut self, given: &Flags, policy: &mut SitePolicy) -> Result<(), ConfigError> {
        use flags::{get, set};
        let (server, pace) = (&mut self.server, &mut policy.pace);
        self.identity.apply(given);
        if let Some(address) = get("listen", given.listen.as_ref(), socket_address)? {
            (server.listen, self.listen_place) = (address, flags::place("listen"));
        }
        set(
            "admin-listen",
            given.admin_listen.as_ref(),
            &mut server.admin_listen,
            socket_address,
        )?;
        let hash = |text: &str| values::token_hash(text).map(Some);
        set(
            "admin-token-sha256",
            given.admin_token_sha256.as_ref(),
            &mut server.admin_token,
            hash,
        )?;
        let folder = |text: &str| values::path_from(Path::new(""))(text).map(Some);
        set(
            "state-dir",
            given.state_dir.as_ref(),
            &mut server.state_dir,
            folder,
        )?;
        set(
            "delay",
            given.delay.as_ref(),
            &mut pace.delay,
            duration(ANY_DURATION),
        )?;
        set(
            "max-wait",
            given.max_wait.as_ref(),
            &mut pace.max_wait,
            duration(ANY_DURATION),
        )?;
        let count = number(site::CONCURRENCY);
        set(
            "concurrency",
            given.concurrency.as_ref(),
            &mut pace.concurrency,
            count,
        )?;

        if let Some(keep) = get("keep", given.keep.as_ref(), duration(ANY_DURATION))? {
            (policy.cache.keep, policy.cache.enabled) = (keep, true);
        }
        let url = |text: &str| StoreUrl::parse(text).map(Some);
        set(
            "store-url",
            given.store_url.as_ref(),
            &mut self.store.url,
            url,
        )?;
        let mut networks = Vec::new();
        for flag in &given.allow_network {
            networks.extend(get("allow-network", Some(flag), values::network)?);
        }
        if !networks.is_empty() {
            self.upstream.allow_networks = networks;
        }
        Ok(())
    }

    /// Puts back what only a restart can change, and names the keys that differed.
    pub fn keep_fixed(&mut self, running: &Self) -> Vec<&'static str> {
        fn keep<T: Clone + PartialEq>(new: &mut T, running: &T) -> bool {
            std::mem::replace(new, running.clone()) != *running
        }
        let (new, old) = (&mut self.server, &running.server);
        let keys = [
            ("server.listen", keep(&mut new.listen, &old.listen)),
            (
                "server.admin_listen",
                keep(&mut new.admin_listen, &old.admin_listen),
            ),
            ("server.state_dir", keep(&mut new.state_dir, &old.state_dir)),
            ("server.ca_dir", keep(&mut new.ca_dir, &old.ca_dir)),
            ("server.max_hosts", keep(&mut new.max_hosts, &old.max_hosts)),
            ("[store]", keep(&mut self.store, &running.store)),
        ];
        keys.into_iter()
            .filter_map(|(key, differed)| differed.then_some(key))
            .collect()
    }

    /// Refuses to become an open proxy by accident.
    pub fn check_listener(&self) -> Result<(), ConfigError> {
        let listen = self.server.listen;
        if listen.ip().to_canonical().is_loopback()
            || self.server.anonymous
            || !self.clients.is_empty()
        {
            return Ok(());
        }
        Err(ConfigError {
            place: self.listen_place.clone(),
            problem: format!(
                "anyone who can reach {listen} could crawl in your name; \
                 listen on 127.0.0.1, add a [[client]], or set anonymous = true under [server]"
            ),
        })
    }
}

fn read_file(path: &Path) -> Result<String, ConfigError> {
    files::read_text(path).map_err(|error| ConfigError {
        place: path.display().to_string(),
        problem: format!(
            "the settings file can't be read: {error}; \
             check the path, or make a file with `courtesy config default`"
        ),
    })
}
