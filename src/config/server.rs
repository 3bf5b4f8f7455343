//! `[server]`: the listeners, and the folders that Courtesy writes to.

use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use etcetera::BaseStrategy;

use super::ConfigError;
use super::table::Table;
use super::values::{self, ANY_DURATION, boolean, duration, number, one, socket_address};
use crate::support::secret::Sha256;

#[derive(Debug, Clone, PartialEq)]
pub struct ServerSettings {
    pub listen: SocketAddr,
    pub admin_listen: SocketAddr,
    /// As configured. [`Self::state_dir`] supplies the default.
    pub(super) state_dir: Option<PathBuf>,
    /// As configured. [`Self::ca_dir`] supplies the default.
    pub(super) ca_dir: Option<PathBuf>,
    /// `-` stands for standard output.
    pub audit_log: Option<PathBuf>,
    pub admin_token: Option<Sha256>,
    /// Whether held clients are sent bytes that keep them from timing out.
    pub heartbeat: bool,
    /// How many hosts are remembered at once.
    pub max_hosts: usize,
    /// Whether a listener that is not on loopback may run without any `[[client]]`.
    pub anonymous: bool,
    /// How long the responses in flight get to finish at shutdown.
    pub drain: Duration,
}

impl Default for ServerSettings {
    fn default() -> Self {
        Self {
            listen: (Ipv4Addr::LOCALHOST, 3128).into(),
            admin_listen: (Ipv4Addr::LOCALHOST, 3129).into(),
            state_dir: None,
            ca_dir: None,
            audit_log: None,
            admin_token: None,
            heartbeat: true,
            max_hosts: 1_000_000,
            anonymous: false,
            drain: Duration::from_secs(30),
        }
    }
}

impl ServerSettings {
    pub(super) fn read(&mut self, table: &mut Table<'_>) -> Result<(), ConfigError> {
        let folder = table.source().folder();
        table.set("listen", &mut self.listen, one(socket_address))?;
        table.set("admin_listen", &mut self.admin_listen, one(socket_address))?;
        self.state_dir = table.get("state_dir", one(values::path_from(folder)))?;
        self.ca_dir = table.get("ca_dir", one(values::path_from(folder)))?;
        let path_or_dash = |text: &str| {
            if text == "-" {
                Ok(text.into())
            } else {
                values::path_from(folder)(text)
            }
        };
        self.audit_log = table.get("audit_log", one(path_or_dash))?;
        self.admin_token = table.get("admin_token_sha256", one(values::token_hash))?;
        table.set(
            "max_hosts",
            &mut self.max_hosts,
            one(number(1..=1_000_000_000)),
        )?;
        table.set("heartbeat", &mut self.heartbeat, one(boolean))?;
        table.set("anonymous", &mut self.anonymous, one(boolean))?;
        table.set("drain", &mut self.drain, one(duration(ANY_DURATION)))
    }

    /// The absolute path of the state folder: the configured one, or else the platform's.
    pub fn state_dir(&self) -> Result<PathBuf, ConfigError> {
        let platform_folder = || {
            let folders = etcetera::base_strategy::choose_native_strategy().ok()?;
            let state = folders.state_dir().unwrap_or_else(|| folders.data_dir());
            Some(state.join("courtesy"))
        };
        let folder = self.state_dir.clone().or_else(platform_folder);
        let folder = folder.map(|folder| std::path::absolute(&folder).unwrap_or(folder));
        folder.ok_or_else(|| ConfigError {
            place: "server.state_dir".into(),
            problem: "this user has no home folder; name a folder with --state-dir".into(),
        })
    }

    pub fn signing_key_file(&self) -> Result<PathBuf, ConfigError> {
        Ok(self.ca_dir()?.join("signing.key"))
    }

    pub fn ca_dir(&self) -> Result<PathBuf, ConfigError> {
        match &self.ca_dir {
            Some(folder) => Ok(folder.clone()),
            None => Ok(self.state_dir()?.join("certs")),
        }
    }
}
