//! Whether a run captures, and what it has to say of that. This part serves every system.

use std::cell::Cell;
use std::ffi::OsString;
use std::sync::Arc;
use std::time::Duration;

#[cfg(unix)]
use rustix::process::{Pid, WaitStatus};
use tokio::time::timeout;
use tokio_util::task::TaskTracker;
use tracing::warn;

use super::direct::DirectConnections;
use super::scope::Scope;
use super::{CaptureError, intercept};
use crate::config::Settings;
use crate::launcher::LaunchError;
use crate::launcher::gateway::{Gateway, GatewayLink};
use crate::support::log_throttle::LogThrottle;
use crate::support::lru::LruCache;
use crate::telemetry::RunUpdate;

const MAX_CAPTURED_HOSTS: usize = 1000;
/// How long the end of a run waits for servers to take what the job has sent them.
const FLUSH_TIMEOUT: Duration = Duration::from_mins(1);

/// What a run does about the connections that ignore its proxy variables.
pub struct Capture {
    pub(super) scope: Arc<Scope>,
    pub(super) direct: Arc<DirectConnections>,
    #[cfg_attr(not(target_os = "linux"), allow(dead_code))]
    pub(super) link: Arc<GatewayLink>,
    is_on: Cell<bool>,
    /// The hosts that captured connections have lately gone to.
    pub(super) captured_hosts: Arc<LruCache<String, ()>>,
    /// The relayed connections that have not yet passed on all that the job has sent.
    pub(super) senders: TaskTracker,
    log_throttle: LogThrottle,
}

impl Capture {
    /// Captures for `gateway`, where that is possible and harms no job.
    pub async fn by_default(gateway: &Gateway, settings: &Settings) -> Self {
        Self::new(Scope::new(gateway, settings).await, gateway)
    }

    /// Captures or fails, as `--capture` asks. `more_ports` count as the web's.
    pub async fn required(gateway: &Gateway, settings: &Settings, more_ports: &[u16]) -> Self {
        let scope = Scope::new(gateway, settings).await;
        Self::new(scope.strict(more_ports), gateway)
    }

    /// Only counts what goes around.
    pub async fn off(gateway: &Gateway, settings: &Settings) -> Self {
        let capture = Self::by_default(gateway, settings).await;
        capture.is_on.set(false);
        capture
    }

    fn new(scope: Scope, gateway: &Gateway) -> Self {
        Self {
            scope: scope.into(),
            direct: Arc::default(),
            link: gateway.link.clone(),
            is_on: true.into(),
            captured_hosts: LruCache::new(MAX_CAPTURED_HOSTS).into(),
            senders: TaskTracker::new(),
            log_throttle: LogThrottle::default(),
        }
    }

    /// Whether the scraper is captured. It is known once that has been started.
    pub fn is_on(&self) -> bool {
        self.is_on.get()
    }

    /// Calls `spawn`, which starts `command`, under capture if it can.
    pub(in crate::launcher) fn apply_to<T: Send>(
        &self,
        command: &[OsString],
        spawn: impl Fn() -> T + Sync,
    ) -> Result<T, LaunchError> {
        self.direct.watch(self.scope.clone())?;
        if self.is_on() {
            match intercept(self, command, &spawn) {
                Ok(spawned) => return Ok(spawned),
                Err(error) if self.scope.is_strict => return Err(error.into()),
                Err(error) => self.give_up(&error),
            }
        }
        Ok(spawn())
    }

    fn give_up(&self, error: &CaptureError) {
        warn!("going on with the proxy variables alone: {error}");
        self.is_on.set(false);
    }

    /// Waits until what the job sent before it ended has been relayed. Direct, the kernel delivers
    /// that after a program's exit.
    pub(in crate::launcher) async fn flush(&self) {
        self.senders.close();
        if timeout(FLUSH_TIMEOUT, self.senders.wait()).await.is_err() {
            warn!("a server has not taken all that the job sent it, so the rest is lost");
        }
    }

    /// Lets a thread go on that capture traces, and that has reported a stop.
    #[cfg(unix)]
    pub(in crate::launcher) fn resume(&self, thread: Pid, status: WaitStatus) {
        // This fails only if the thread has been killed.
        super::resume(thread, status, &self.direct).ok();
    }

    /// Call it when the job has ended, before its last update.
    pub fn count_failed_dials(&self) {
        self.direct.count_failed_dials(&self.scope);
    }

    /// Adds to `update` the connections that have not come to the proxy since the last call. It also
    /// says what to do about each certificate that `update` shows to have been rejected.
    pub fn complete(&self, mut update: RunUpdate) -> RunUpdate {
        self.direct.move_to(&mut update);
        for host in update
            .rejected_certificates
            .iter()
            .flat_map(|all| &all.first)
        {
            if self.captured_hosts.get(host).is_some() && self.log_throttle.allow(host) {
                warn!(
                    "a captured client rejected our certificate for {host}, so it can't connect. If \
                     that is the job's own service, pass --passthrough {host}. With --no-capture, \
                     the client goes direct, and no rule is applied to it"
                );
            }
        }
        update
    }
}
