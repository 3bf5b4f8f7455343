//! One request with all that it is judged by.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::Poll;

use tracing::warn;

use super::{AuthorizedTarget, Client, Proxy, Site};
use crate::robots::{self, RobotsCopy, Verdict};
use crate::rules::refusal::Refusal;
use crate::rules::target::Target;
use crate::scheduler::RobotsTiming;
use crate::support::clock;
use crate::support::time::Moment;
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
        let (name, Site { origin, policy, .. }) = (self.client.identity.name(), self.site);
        let rules = copy.rules(name);
        if let Some(refusal) = Verdict::of(
            self.target,
            copy,
            &rules,
            &self.client.identity.purposes,
            policy,
        )
        .refusal(self.target, name)
        {
            if let Some(line) = refusal.citation.as_ref().and_then(|citation| citation.line) {
                *copy.refusals.lock().entry(line).or_default() += 1;
            }
            return Err(refusal);
        }
        let mut timing = RobotsTiming {
            gap: robots::gap(&rules, policy),
            not_before: Moment::EPOCH,
        };
        // A reload that answers a complaint must reach the requests that are held.
        if self.is_outdated() {
            let snapshot = self.proxy.snapshot.load();
            snapshot.authorize(self.authorized)?;
            timing.gap = timing
                .gap
                .max(snapshot.sites.policy(&origin.host).pace.delay);
        }
        if policy.robots.visit_time
            && let closed_for = rules.opens_in(clock::since_epoch())
            && !closed_for.is_zero()
        {
            timing.not_before = clock::now() + closed_for;
            if self.proxy.log_throttle.allow(origin) {
                warn!(
                    "{origin} is outside its Visit-time: paused {}",
                    clock::until(closed_for)
                );
            }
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
