//! The one task that asks an origin for its robots.txt, however many requests wait.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use http::{Response, StatusCode};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use tracing::{debug, info, warn};

use super::copy::RobotsCopy;
use super::fetcher::FetchProgress;
use super::{RobotsCache, RobotsFetcher, download, stored};
use crate::rules::pace::retry::{AttemptEnd, Replay};
use crate::rules::pace::{Outcome, ResponseSignals};
use crate::rules::policy::AllowOrDeny;
use crate::rules::refusal::{Reason, Refusal};
use crate::rules::robots::fetch::{self, FetchAnswer, RedirectChain};
use crate::rules::robots::state::{Freshness, RobotsState};
use crate::rules::robots::verdict;
use crate::rules::target::{Origin, Target};
use crate::scheduler::{Lease, Site, Ticket};
use crate::support::clock;
use crate::support::duration::Human;
use crate::support::http::body::Body;
use crate::support::text::printable;
use crate::telemetry::metrics::METRICS;
use crate::upstream::{ConnectionKind, Failure, MaybeFromParent, Route};

/// In a fleet, a fetch that waits for its turn polls the store for another replica's copy. The
/// interval starts at this value, and doubles up to [`MAX_POLL_INTERVAL`].
const MIN_POLL_INTERVAL: Duration = Duration::from_millis(20);
/// The longest interval between polls of the store, and between checks of a paused host.
const MAX_POLL_INTERVAL: Duration = Duration::from_secs(2);

/// The state of one fetch of robots.txt, across its redirects and retries.
pub struct Fetch {
    pub fetcher: Arc<RobotsFetcher>,
    pub site: Site,
    /// A working copy of the origin's state, which is written back to the cache after each change.
    pub state: RobotsState<RobotsCopy>,
    /// The fetch's own place in the host's queue.
    pub ticket: Ticket,
    pub progress: watch::Sender<FetchProgress>,
    /// Whether the fetch continues with nobody waiting for it, because requests are using the last
    /// good copy meanwhile.
    pub in_background: bool,
    /// The fetch's turn. It is held until the result is in the cache, so that no page is sent under
    /// the old rules in between.
    pub lease: Option<Lease>,
}

/// A copy of robots.txt, and where it came from.
enum Obtained {
    /// From the site. It has yet to be saved.
    Fetched(Arc<RobotsCopy>),
    /// From the store, where an earlier process or another replica left it.
    Stored(Arc<RobotsCopy>),
}

/// Why an attempt produced no copy.
enum FetchError {
    /// The site answered 429 or 5xx, or declined the request. The outcome decides the retry.
    Retryable(Refusal, Outcome),
    /// The parent proxy failed. That says nothing about the site, so this is not a failed fetch.
    Parent(Refusal),
    /// There was no complete answer, or a redirect led to a host that we may not ask.
    Failure(Refusal),
    /// The queue denied the fetch a turn. The site was not asked, so this is not a failed fetch.
    NoTurn(Refusal),
    /// Every request that waited has left, and the fetch has been removed from the cache's list.
    Abandoned,
}

impl Fetch {
    /// Makes attempts until there is a result, and then broadcasts it to the waiting requests.
    pub async fn run(mut self) {
        let result = loop {
            let (refusal, outcome) = match self.attempt().await {
                Ok(Obtained::Stored(copy)) => break Ok(copy),
                Ok(Obtained::Fetched(copy)) => break Ok(self.record_success(copy).await),
                Err(FetchError::Abandoned) => return,
                Err(FetchError::NoTurn(refusal)) => break Err(refusal),
                Err(FetchError::Failure(refusal)) => (refusal, None),
                Err(FetchError::Retryable(refusal, outcome)) => (refusal, Some(outcome)),
                Err(FetchError::Parent(refusal)) => {
                    break self.state.fallback(clock::now()).cloned().ok_or(refusal);
                }
            };
            let outcome = self.state.outcome_to_retry(clock::now(), outcome);
            let fallback = self.record_failure(&refusal);
            self.site.scheduler.wait_until_persisted().await;
            let mut retry = |outcome| {
                self.ticket
                    .retry(AttemptEnd::Answered(outcome), Replay::GET)
            };
            if outcome.and_then(&mut retry).is_none() {
                break fallback.or_else(|| self.stand_in(&refusal)).ok_or(refusal);
            }
            self.lease = None;
            self.progress.send_replace(FetchProgress::Retrying(refusal));
        };
        self.fetcher.cache.fetches.remove(&self.site.origin);
        self.lease = None;
        self.progress.send_replace(FetchProgress::Done(result));
    }

    /// Adopts the store's copy if it is newer than ours, and returns our copy if it is then fresh.
    async fn load_from_store(&mut self) -> Option<Obtained> {
        let (confirmed, copy) = self.fetcher.cache.stored(&self.site.origin).await?;
        self.state.adopt(confirmed, copy);
        let Freshness::Fresh(copy) = self.state.freshness(clock::now(), &self.site.policy) else {
            return None;
        };
        self.publish(copy);
        Some(Obtained::Stored(copy.clone()))
    }

    /// Makes `copy` visible to requests, and tells the scheduler which gap it asks for.
    fn publish(&self, copy: &RobotsCopy) {
        let Site {
            origin,
            policy,
            scheduler,
        } = &self.site;
        let rules = copy.rules(self.fetcher.identity.name());
        scheduler.note_robots_gap(origin, verdict::asked_gap(&rules, policy));
        self.fetcher.cache.remember(origin, &self.state);
    }

    /// Waits for a turn to ask the site, and returns None with the turn in `self.lease`. If the
    /// store has a fresh copy by then, returns that instead.
    async fn turn_or_copy(&mut self) -> Result<Option<Obtained>, FetchError> {
        let is_shared = self.fetcher.cache.store.valkey.is_some();
        let mut poll_interval = MIN_POLL_INTERVAL;
        loop {
            if (is_shared || self.state.copy().is_none())
                && let Some(obtained) = self.load_from_store().await
            {
                return Ok(Some(obtained));
            }
            let turn = tokio::select! {
                biased;
                () = abandoned(
                    &self.fetcher.cache,
                    &self.site.origin,
                    &self.progress,
                    self.in_background,
                ) => return Err(FetchError::Abandoned),
                turn = self.ticket.turn() => turn,
                () = sleep(poll_interval), if is_shared => {
                    poll_interval = MAX_POLL_INTERVAL.min(2 * poll_interval);
                    continue;
                }
            };
            self.lease =
                Some(turn.map_err(|denial| FetchError::NoTurn(self.site.refusal(denial)))?);
            // If another replica used the previous turn to fetch the file, it has saved it by now.
            return Ok(if is_shared {
                self.load_from_store().await
            } else {
                None
            });
        }
    }

    /// One attempt to get the file: waits for a turn, then sends a GET and follows its redirects.
    async fn attempt(&mut self) -> Result<Obtained, FetchError> {
        if let Some(obtained) = self.turn_or_copy().await? {
            return Ok(obtained);
        }
        let mut url = self.site.origin.robots_txt();
        let mut redirects = RedirectChain::default();
        loop {
            let limit = self.site.policy.robots.timeout;
            let hop = self.wait_for_host(&url).await?;
            let result = timeout(limit, self.fetch_hop(&hop, &url))
                .await
                .map_err(|_| {
                    FetchError::Failure(Reason::UpstreamTimeout.because(format!(
                        "{} did not arrive within {}. Try again later, or raise robots.timeout.",
                        self.site.origin.robots_txt(),
                        Human(limit)
                    )))
                });
            let next = match result?? {
                HopResult::Arrived(copy) => return Ok(Obtained::Fetched(copy)),
                HopResult::Redirected(next) => next,
                HopResult::Interrupted => continue,
            };
            url = match redirects.follow(&self.site.origin, url, next) {
                Ok(next) => next,
                Err(missing) => return Ok(Obtained::Fetched(RobotsCopy::new(*missing))),
            };
        }
    }

    /// Waits until the host of `url` is not paused, and returns its site. A redirect takes no turn
    /// on the host that it leads to, but it does respect that host's block and pause.
    async fn wait_for_host(&mut self, url: &Target) -> Result<Site, FetchError> {
        let host = &url.origin.host;
        let hop = self
            .fetcher
            .pacer
            .site(
                url.origin.clone(),
                &self.fetcher.sites,
                &self.fetcher.upstream,
            )
            .await
            .map_err(|refusal| match refusal.reason {
                Reason::SiteBlocked => FetchError::Failure(self.unreachable(&format!(
                    "it redirects to {host}, which a [[site]] entry blocks"
                ))),
                _ => FetchError::Failure(refusal),
            })?;
        let deadline = clock::now() + self.site.policy.pace.max_wait;
        loop {
            hop.scheduler.sync_with_fleet().await;
            let until = hop.scheduler.paused_until();
            if until <= clock::now() {
                return Ok(hop);
            }
            // Give up our turn while we wait, so that a pause on one host never delays another.
            self.lease = None;
            let refusal = self.unreachable(&format!("it leads to {host}, which is paused"));
            let refusal = refusal.retry_after(until - clock::now());
            if !self.state.waits_for_pause(clock::now(), until, deadline) {
                return Err(FetchError::Failure(refusal));
            }
            self.progress.send_replace(FetchProgress::Retrying(refusal));
            tokio::select! {
                // Wake early to check again: an operator may end the pause, or another replica
                // extend it.
                () = clock::sleep_until(until.min(clock::now() + MAX_POLL_INTERVAL)) => {}
                () = abandoned(
                    &self.fetcher.cache,
                    &self.site.origin,
                    &self.progress,
                    self.in_background,
                ) => {
                    self.state.fail(clock::now(), &self.site.policy);
                    self.fetcher.cache.remember(&self.site.origin, &self.state);
                    return Err(FetchError::Abandoned);
                }
            }
        }
    }

    /// Sends one GET of the redirect chain to `hop`, the site of `url`, and interprets the
    /// response.
    async fn fetch_hop(&self, hop: &Site, url: &Target) -> Result<HopResult, FetchError> {
        let failed = |failure: Failure| {
            let refusal = failure.refusal(&url.origin);
            match (&failure, failure.outcome()) {
                _ if failure.is_parents() => FetchError::Parent(refusal),
                (Failure::Declined | Failure::SlowDown { .. }, Some(outcome)) => {
                    self.report(hop, outcome.into());
                    FetchError::Retryable(refusal, outcome)
                }
                _ => FetchError::Failure(refusal),
            }
        };

        let cached = self.state.copy().filter(|copy| copy.url == *url);
        let Some(response) = self.get(hop, url, cached).await.map_err(failed)? else {
            return Ok(HopResult::Interrupted);
        };

        let status = response.status();
        debug!("{} answered {}", url.origin, status.as_u16());
        let signals = ResponseSignals::of(status, response.headers(), SystemTime::now());
        let answer = FetchAnswer::of(url, status, response.headers(), signals.outcome);
        if answer.affects_pace(signals) {
            self.report(hop, signals);
        }
        let unreachable =
            |more: &str| self.unreachable(&format!("it answers {}{more}", status.as_u16()));
        match answer {
            FetchAnswer::Unreachable(outcome) => {
                Err(FetchError::Retryable(unreachable(""), outcome))
            }
            FetchAnswer::Final(StatusCode::FORBIDDEN)
                if response.extensions().get::<MaybeFromParent>().is_some() =>
            {
                Err(FetchError::Failure(unreachable(
                    " with no Via header, so that may be the parent proxy's own answer \
                     (if it is the site's, set robots.on_unreachable = \"allow\" for the site)",
                )))
            }
            FetchAnswer::NotModified => {
                let unasked = || failed(Failure::Protocol("it is a 304 to a plain request".into()));
                cached.cloned().map(HopResult::Arrived).ok_or_else(unasked)
            }
            FetchAnswer::Redirect(next) => {
                // The body is read only so that the connection can be used again.
                download::read(url.clone(), status, response).await.ok();
                Ok(HopResult::Redirected(next))
            }
            FetchAnswer::Final(status) => {
                let response = download::read(url.clone(), status, response).await;
                Ok(HopResult::Arrived(RobotsCopy::new(
                    response.map_err(failed)?,
                )))
            }
        }
    }

    /// Tells the host of `hop` what one of its answers says about its pace.
    fn report(&self, hop: &Site, signals: ResponseSignals) {
        let is_own_host = Arc::ptr_eq(&hop.scheduler, &self.site.scheduler);
        match self.lease.as_ref().filter(|_| is_own_host) {
            Some(lease) => drop(lease.report(signals)),
            None => hop.scheduler.record_without_lease(signals, &hop.policy),
        }
    }

    /// Sends the GET, and repeats it on a new connection if the first one was at fault. Returns
    /// None, with nothing sent, if the host was paused while we were connecting.
    async fn get(
        &self,
        hop: &Site,
        url: &Target,
        cached: Option<&Arc<RobotsCopy>>,
    ) -> Result<Option<Response<Body>>, Failure> {
        let upstream = &self.fetcher.upstream;
        let mut route = Route {
            origin: &url.origin,
            policy: &hop.policy.upstream,
            kind: ConnectionKind::Any,
            dedicated: None,
        };
        loop {
            let connection = upstream.connect(route).await?;
            if hop.scheduler.paused_until() > clock::now() {
                return Ok(None);
            }
            let request = download::request(url, &self.fetcher.identity, cached.map(Arc::as_ref));
            match upstream.send(connection, request, None::<fn()>).await {
                Err(Failure::Stale { .. } | Failure::Http2 { .. }) => {
                    route.kind = ConnectionKind::Fresh;
                }
                result => return result.map(Some),
            }
        }
    }

    /// Records, saves and publishes a fetched copy. Returns the copy that applies from here on,
    /// which is the old one if the site has begun to deny us the file.
    async fn record_success(&mut self, fetched: Arc<RobotsCopy>) -> Arc<RobotsCopy> {
        let origin = &self.site.origin;
        let name = self.fetcher.identity.name();
        if self.state.is_failing() {
            info!("{origin}/robots.txt can be fetched again");
        }
        let gap = |copy: &Arc<RobotsCopy>| verdict::gap(&copy.rules(name), &self.site.policy);
        let old_gap = self.state.copy().map_or(self.site.policy.pace.delay, gap);
        let copy = self.state.confirm(clock::now(), fetched);
        if gap(&copy) > old_gap {
            info!(
                "{origin}/robots.txt asks for {} between requests",
                Human(gap(&copy))
            );
        }
        METRICS.count_robots_fetch(if copy.status.is_success() {
            "ok"
        } else if copy.is_forbidden() {
            "forbidden"
        } else {
            "missing"
        });
        let saved = copy.clone();
        self.fetcher
            .cache
            .store
            .save_robots(origin, move || stored::encode(&saved))
            .await;
        self.publish(&copy);
        copy
    }

    /// Records a failed attempt, and returns the last good copy if it may still be used.
    fn record_failure(&mut self, refusal: &Refusal) -> Option<Arc<RobotsCopy>> {
        let now = clock::now();
        METRICS.count_robots_fetch("failed");
        let fallback = self.state.fallback(now).cloned();
        if !self.state.is_failing() {
            let meanwhile = match (&fallback, self.site.policy.robots.on_unreachable) {
                (Some(_), _) => "its last good copy serves",
                (None, AllowOrDeny::Allow) => "it is crawled without rules if that lasts",
                (None, AllowOrDeny::Deny) => "nothing is crawled there",
            };
            warn!(
                "{}: robots.txt unreachable, so {meanwhile}. {}",
                self.site.origin,
                printable(&refusal.detail)
            );
        }
        self.state.fail(now, &self.site.policy);
        self.fetcher.cache.remember(&self.site.origin, &self.state);
        fallback
    }

    /// Switches to crawling without rules, if the settings allow that after `refusal`.
    fn stand_in(&mut self, refusal: &Refusal) -> Option<Arc<RobotsCopy>> {
        let response = fetch::stand_in(&self.site.origin, refusal, &self.site.policy)?;
        let copy = RobotsCopy::new(response);
        self.state.use_stand_in(clock::now(), copy.clone());
        self.fetcher.cache.remember(&self.site.origin, &self.state);
        Some(copy)
    }

    /// The `robots_unreachable` refusal for this origin, with `cause` in its text.
    fn unreachable(&self, cause: &str) -> Refusal {
        let paused_for = self.site.scheduler.paused_until() - clock::now();
        fetch::unreachable(&self.site.origin, cause, paused_for, &self.site.policy)
    }
}

/// The result of one GET in a redirect chain.
enum HopResult {
    Arrived(Arc<RobotsCopy>),
    /// The redirect's target. None if the Location is missing or is not an HTTP URL.
    Redirected(Option<Target>),
    /// The host was paused before the request went out.
    Interrupted,
}

/// Returns once no request waits for the fetch, having removed it from the cache's list so that
/// none can join it. Never returns for a background fetch.
async fn abandoned(
    robots: &RobotsCache,
    origin: &Origin,
    progress: &watch::Sender<FetchProgress>,
    in_background: bool,
) {
    if in_background {
        return std::future::pending().await;
    }
    loop {
        progress.closed().await;
        if robots
            .fetches
            .remove_if(origin, |_, progress| progress.is_closed())
            .is_some()
        {
            return;
        }
    }
}
