//! What goes with any wait of a request: its record, its heartbeats, and what may end it early.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::Poll;
use std::time::Duration;

use http::request::Parts;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use super::client::Client;
use super::{Credentials, Proxy, SettingsSnapshot, headers};
use crate::rules::pace::Denial;
use crate::rules::policy::SitePolicy;
use crate::rules::refusal::Refusal;
use crate::rules::target::{Host, Target};
use crate::support::clock;
use crate::telemetry::{HoldCause, OpenRecord};

/// Flags by which a request tells its client's connection that it is held.
#[derive(Default)]
pub struct HoldState {
    is_held: AtomicBool,
    wants_heartbeat: AtomicBool,
    has_unread_body: AtomicBool,
}

impl HoldState {
    /// Whether a part of the request's body may still be with the client.
    pub fn has_unread_body(&self) -> bool {
        self.has_unread_body.load(Ordering::Relaxed)
    }

    pub fn set_unread_body(&self, is_unread: bool) {
        self.has_unread_body.store(is_unread, Ordering::Relaxed);
    }

    pub fn set_held(&self, is_held: bool, wants_heartbeat: bool) {
        self.is_held.store(is_held, Ordering::Relaxed);
        (self.wants_heartbeat).store(wants_heartbeat, Ordering::Relaxed);
    }

    pub fn is_held(&self) -> bool {
        self.is_held.load(Ordering::Relaxed)
    }

    pub fn wants_heartbeat(&self) -> bool {
        self.wants_heartbeat.load(Ordering::Relaxed)
    }
}

/// A request, as far as holding it is concerned.
#[derive(Clone, Copy)]
pub struct Hold<'a> {
    pub proxy: &'a Proxy,
    pub record: &'a OpenRecord,
    pub host: &'a Host,
    /// That of its connection. None for a CONNECT, which can get no heartbeats.
    pub state: Option<&'a HoldState>,
    pub displaced: &'a CancellationToken,
}

/// A request that the settings allow, and that its client's rate lets go on.
pub struct Admitted {
    pub settings: Arc<SettingsSnapshot>,
    pub client: Arc<Client>,
    pub policy: Arc<SitePolicy>,
    /// Its `Courtesy-Max-Wait`, or the longest duration.
    pub asked_wait: Duration,
}

impl Hold<'_> {
    /// Awaits `wait` as a held request: the time goes on its record, and its client gets heartbeats.
    /// A shutdown, a block of its host or its connection's displacement ends the wait with a refusal.
    /// It ends with None once the settings of `version` have been replaced.
    pub async fn until<T>(
        self,
        version: u64,
        cause: HoldCause,
        wait: impl Future<Output = Result<T, Refusal>>,
    ) -> Result<Option<T>, Refusal> {
        // Most requests don't have to wait, and so skip the bookkeeping below.
        let mut wait = pin!(wait);
        let first_poll = poll_fn(|context| Poll::Ready(wait.as_mut().poll(context))).await;
        if let Poll::Ready(result) = first_poll {
            return result.map(Some);
        }
        let _held = self.record.hold(cause);
        self.set_held(true);
        let result = tokio::select! {
            biased;
            () = self.proxy.stopping.cancelled() => Err(Refusal::shutting_down()),
            () = self.displaced.cancelled() => Err(Refusal::displaced()),
            refusal = self.proxy.pacer.directives.blocked(self.host) => Err(refusal),
            () = self.proxy.reloaded(version) => Ok(None),
            result = wait => result.map(Some),
        };
        self.set_held(false);
        result
    }

    fn set_held(self, is_held: bool) {
        if let Some(state) = self.state {
            let beats = is_held && self.proxy.settings.load().configured.server.heartbeat;
            state.set_held(is_held, beats);
        }
    }

    /// Checks the request against its client's `allow_hosts`, and its host's policy with `check`.
    /// Then holds it while its client is suspended, and until its client's rate allows it. After a reload, it is checked anew.
    pub async fn admit(
        self,
        mut settings: Arc<SettingsSnapshot>,
        mut client: Arc<Client>,
        credentials: &Credentials,
        (target, head): (&Target, &Parts),
        mut check: impl FnMut(&SitePolicy) -> Result<(), Refusal>,
    ) -> Result<Admitted, Refusal> {
        let mut has_waited = false;
        loop {
            let policy = settings.policy_for(target, head).await;
            if policy.passthrough {
                self.record.mark_service();
            } else if self.record.is_followed()
                && settings.sites.services.known.suggests_service(head)
            {
                self.record.suggest_service(self.host);
            }
            client.check_host(self.host)?;
            check(&policy)?;
            let asked_wait = headers::max_wait(&head.headers)?;
            let is_suspended = self
                .proxy
                .pacer
                .directives
                .restrictions()
                .is_suspended(&client.name);
            let rate = (client.rate.as_ref())
                .filter(|rate| !is_suspended && !has_waited && !rate.admits_at_once());
            if !is_suspended && rate.is_none() {
                return Ok(Admitted {
                    settings,
                    client,
                    policy,
                    asked_wait,
                });
            }
            let version = settings.version;
            drop(settings);
            let time_left = asked_wait
                .min(policy.pace.max_wait)
                .saturating_sub(self.record.waited());
            if let Some(rate) = rate {
                let drain_end = self.proxy.pacer.drain_end();
                if drain_end.is_some_and(|end| clock::now() + rate.backlog() > end) {
                    return Err(Refusal::shutting_down());
                }
                let wait = rate.wait(&client.name, time_left);
                let waited = Box::pin(self.until(version, HoldCause::ClientRate, wait));
                has_waited = waited.await?.is_some();
            } else {
                let wait = self.resumed(&client.name, time_left);
                Box::pin(self.until(version, HoldCause::Suspension, wait)).await?;
            }
            settings = self.proxy.settings();
            client = settings.clients.authenticate(credentials)?.clone();
        }
    }

    /// Waits for the end of the suspension of `client`.
    async fn resumed(self, client: &str, limit: Duration) -> Result<(), Refusal> {
        let directives = &self.proxy.pacer.directives;
        directives.warn_of_suspension(client);
        let resumed =
            directives.until(|it| (!it.restrictions().is_suspended(client)).then_some(()));
        let refusal = |_| Denial::SUSPENDED.refusal(self.host, clock::since_epoch());
        timeout(limit, resumed).await.map_err(refusal)
    }
}
