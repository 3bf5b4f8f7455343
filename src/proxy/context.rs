//! One request with all that it is judged by.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::Poll;

use tracing::warn;

use super::{AuthorizedTarget, Client, Proxy, Site};
use crate::robots::RobotsCopy;
use crate::rules::admission;
use crate::rules::pace::RobotsTiming;
use crate::rules::refusal::Refusal;
use crate::rules::robots::verdict::PageRequest;
use crate::rules::target::Target;
use crate::support::clock;
use crate::telemetry::OpenRecord;

#[derive(Clone, Copy)]
pub struct Case<'a> {
    pub proxy: &'a Proxy,
    pub client: &'a Client,
    pub authorized: &'a AuthorizedTarget,
    pub site: &'a Site,
    pub target: &'a Target,
    pub record: &'a Arc<OpenRecord>,
    /// Tells the client's connection when to keep it waiting.
    pub wants_heartbeat: &'a AtomicBool,
}

impl Case<'_> {
    /// Whether the settings have been reloaded since the request came.
    pub fn is_outdated(self) -> bool {
        !Arc::ptr_eq(&self.proxy.snapshot.load(), &self.site.snapshot)
    }

    pub fn judge(self, copy: &RobotsCopy) -> Result<RobotsTiming, Refusal> {
        let Site { origin, policy, .. } = self.site;
        let identity = &self.client.identity;
        let page = PageRequest {
            target: self.target,
            agent: identity.name(),
            purposes: &identity.purposes,
            policy,
        };
        let now = clock::now();
        let timing = admission::judge(
            page,
            copy,
            &copy.rules(page.agent),
            now,
            clock::since_epoch(),
        );
        let mut timing = timing.inspect_err(|refusal| copy.count_refusal(refusal))?;
        // A reload that answers a complaint must reach the requests that are held.
        if self.is_outdated() {
            let snapshot = self.proxy.snapshot.load();
            snapshot.authorize(self.authorized)?;
            timing.gap = timing
                .gap
                .max(snapshot.sites.policy(&origin.host).pace.delay);
        }
        if timing.not_before > now && self.proxy.log_throttle.allow(origin) {
            warn!(
                "{origin} is outside its Visit-time: paused {}",
                clock::until(timing.not_before - now)
            );
        }
        Ok(timing)
    }

    /// Waits as a held request: on the record, with a heartbeat, and only until shutdown.
    pub async fn hold<T>(
        self,
        wait: impl Future<Output = Result<T, Refusal>>,
    ) -> Result<T, Refusal> {
        let mut wait = pin!(wait);
        if let Poll::Ready(result) =
            std::future::poll_fn(|context| Poll::Ready(wait.as_mut().poll(context))).await
        {
            return result;
        }
        let _held = self.record.hold();
        self.wants_heartbeat
            .store(self.site.snapshot.heartbeat, Ordering::Relaxed);
        let result = self.proxy.stopping.run_until_cancelled(wait).await;
        self.wants_heartbeat.store(false, Ordering::Relaxed);
        result.unwrap_or_else(|| Err(Refusal::shutting_down()))
    }
}
