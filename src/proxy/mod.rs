//! Handles a client's requests. [`pipeline`] has the steps that each one goes through.

mod attempt;
mod bandwidth;
mod browser;
mod buffer_permit;
mod cached;
mod client;
mod client_body;
mod client_connection;
mod client_rate;
mod context;
mod credentials;
mod destination;
mod exchange;
mod headers;
mod hold;
mod outgoing;
mod page_report;
mod peek;
mod pipeline;
mod service;
mod settings;
mod slow_reader;
mod tdmrep;
mod transfer;
mod trap;
mod tunnel;

use std::net::IpAddr;
use std::sync::Arc;

use arc_swap::ArcSwap;
use bytes::Bytes;
use http::Response;
use tokio_util::sync::CancellationToken;

use self::browser::PagesByBrowser;
pub use self::client::{Clients, check_allow_hosts};
pub use self::client_connection::{ClientConnection, ConnectionMode};
pub use self::credentials::Credentials;
pub use self::destination::{of_connect as target_of_connect, resolve as resolve_target};
pub use self::headers::clean_response_trailers;
pub use self::hold::HoldState;
pub use self::settings::{AuthorizedTarget, SettingsSnapshot};
use self::trap::DeepPaths;
pub use self::tunnel::Tunnel;
use crate::robots::{RobotsCache, RobotsFetcher};
use crate::rules::refusal::Refusal;
use crate::scheduler::Pacer;
use crate::support::log_throttle::LogThrottle;
use crate::telemetry::RequestRecorder;
use crate::telemetry::metrics::METRICS;

/// The request handler.
pub struct Proxy {
    settings: Arc<ArcSwap<SettingsSnapshot>>,
    pub pacer: Arc<Pacer>,
    pub robots: Arc<RobotsFetcher>,
    recorder: Arc<RequestRecorder>,
    /// Cancelled at shutdown, which refuses the requests that are still held.
    stopping: CancellationToken,
    pages: PagesByBrowser,
    deep_paths: DeepPaths,
    log_throttle: LogThrottle,
}

impl Proxy {
    pub fn new(
        settings: SettingsSnapshot,
        pacer: Arc<Pacer>,
        copies: RobotsCache,
        recorder: RequestRecorder,
        stopping: CancellationToken,
    ) -> Self {
        announce(&settings, &pacer);
        let settings = Arc::new(ArcSwap::from_pointee(settings));
        let current = settings.clone();
        Self {
            settings,
            robots: RobotsFetcher::new(copies, pacer.clone(), move || {
                current.load().fetching.clone()
            }),
            pacer,
            recorder: recorder.into(),
            stopping,
            pages: PagesByBrowser::default(),
            deep_paths: DeepPaths::default(),
            log_throttle: LogThrottle::default(),
        }
    }

    pub fn settings(&self) -> Arc<SettingsSnapshot> {
        self.settings.load_full()
    }

    /// Puts `settings` in force, and wakes all that wait under the old ones.
    pub fn reload(&self, mut settings: SettingsSnapshot) {
        settings.version = self.version() + 1;
        announce(&settings, &self.pacer);
        self.settings.swap(settings.into()).replaced.cancel();
    }

    fn version(&self) -> u64 {
        self.settings.load().version
    }

    /// Returns once the settings of `version` are no longer in force.
    async fn reloaded(&self, version: u64) {
        let replaced = match self.settings.load() {
            settings if settings.version == version => settings.replaced.clone(),
            _ => return,
        };
        replaced.cancelled().await;
    }

    /// Returns once the settings stop authorizing these credentials for this origin, or its host is
    /// blocked or is a service that has been stopped. The server then closes the tunnel or WebSocket that was
    /// opened with them.
    pub async fn revoked(&self, target: &AuthorizedTarget) {
        let AuthorizedTarget {
            credentials,
            origin,
        } = target;
        loop {
            let version = self.version();
            if self
                .settings()
                .authorize(credentials, &origin.host)
                .is_err()
            {
                return;
            }
            tokio::select! {
                () = self.reloaded(version) => {}
                _ = self.pacer.directives.blocked(&origin.host) => return,
                () = self.service_stopped(target) => return,
            }
        }
    }

    /// Records the refusal of something that never became a request, such as a malformed head, and
    /// makes its response.
    pub fn refuse(&self, source: IpAddr, refusal: Refusal) -> Response<Bytes> {
        pipeline::refuse(&self.recorder.open(source, None), refusal)
    }
}

/// Tells the scheduler and the metrics of `settings` that are about to be in force.
fn announce(settings: &SettingsSnapshot, pacer: &Pacer) {
    pacer.set_groups(&settings.sites, settings.upstream.clone());
    for client in settings.clients.iter() {
        METRICS.register_client(&client.name);
    }
}
