//! Everything that the steps of one request share.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use http::Response;
use http::request::Parts;
use tracing::{debug, warn};

use super::client::Client;
use super::hold::{Hold, HoldState};
use super::peek::meta_tags::Withheld;
use super::{Credentials, Proxy};
use crate::robots::{RobotsCopy, Wait, Wanted};
use crate::rules::admission;
use crate::rules::assets::BrowserRequest;
use crate::rules::budget::{self, Spender};
use crate::rules::pace::RobotsTiming;
use crate::rules::pace::quota::Requester;
use crate::rules::purpose;
use crate::rules::refusal::Refusal;
use crate::rules::robots::verdict::PageRequest;
use crate::rules::target::Target;
use crate::scheduler::{Drawn, Site};
use crate::support::clock;
use crate::support::duration::Human;
use crate::support::fair_share::Holder;
use crate::telemetry::{HoldCause, MeteredHost, OpenRecord};
use crate::upstream::DedicatedConnections;

/// A request whose client is known, and whose target is allowed by the settings.
///
/// Of the settings it keeps only its own client and policy. See [`Self::renewed`].
#[derive(Clone)]
pub struct RequestContext {
    pub proxy: Arc<Proxy>,
    /// That of the settings from which it was made.
    pub version: u64,
    pub client: Arc<Client>,
    /// Kept so that they can be checked again after a reload.
    pub credentials: Credentials,
    pub target: Target,
    /// What the request is for, if a browser has marked it.
    pub browser_request: Option<BrowserRequest>,
    pub site: Site,
    /// None unless its host or its client has a budget.
    pub budgets: Option<Arc<Drawn>>,
    /// See [`Admitted::asked_wait`](super::hold::Admitted::asked_wait).
    pub asked_wait: Duration,
    pub record: Arc<OpenRecord>,
    pub hold: Arc<HoldState>,
    /// Set if the client's connection is signed in to the site. What it is sent is for it alone.
    pub dedicated: Option<Arc<DedicatedConnections>>,
    /// In whose name the request takes buffers.
    pub holder: Holder,
}

impl RequestContext {
    /// How much longer the request may be held.
    pub fn time_left(&self) -> Duration {
        let max_wait = self.asked_wait.min(self.site.policy.pace.max_wait);
        max_wait.saturating_sub(self.record.waited())
    }

    /// The most bytes that its response may have.
    pub fn max_response(&self) -> Option<u64> {
        budget::lower(
            self.site.policy.budget.response,
            self.client.budget.response,
        )
    }

    /// Refuses the request if one of its budgets is known to be spent.
    pub fn check_budgets(&self) -> Result<(), Refusal> {
        let drawn = self.budgets.as_ref();
        drawn.map_or(Ok(()), |drawn| self.proxy.pacer.budgets.check(drawn))
    }

    /// Whether the settings have been reloaded since the context was made.
    pub fn is_outdated(&self) -> bool {
        self.proxy.version() != self.version
    }

    /// The context under the settings that are in force, unless they refuse the request.
    pub fn renewed(&self) -> Result<Self, Refusal> {
        let settings = self.proxy.settings();
        let client = settings.clients.authenticate(&self.credentials)?.clone();
        client.check_host(&self.site.origin.host)?;
        let site = settings.applied_to(&self.site);
        if let Some(request) = &self.browser_request {
            request.check_skip(&site.policy.pace)?;
        }
        site.policy.check_target(&self.target)?;
        Ok(Self {
            version: settings.version,
            budgets: budgets_for(&site, &client),
            client,
            site,
            ..self.clone()
        })
    }

    /// The site's robots.txt, unless it has to be fetched first.
    pub fn current_robots(&self) -> Option<Arc<RobotsCopy>> {
        self.proxy
            .robots
            .current(Wanted::robots_txt(&self.site), Duration::ZERO)
    }

    /// The site's robots.txt, for a request that needs no turn of its own. It may wait for a fetch.
    pub async fn obtain_robots(&self) -> Result<Arc<RobotsCopy>, Refusal> {
        let wait = Wait::For(self.time_left());
        let obtaining = self
            .proxy
            .robots
            .obtain(Wanted::robots_txt(&self.site), wait);
        Box::pin(self.hold(HoldCause::Robots, obtaining)).await
    }

    /// What identifies the quota of this request, whose head is `head`.
    pub fn requester(&self, head: &Parts) -> Requester {
        Requester::new(&head.method, &self.target.path, &head.headers)
    }

    pub fn page(&self) -> PageRequest<'_> {
        let identity = &self.client.identity;
        PageRequest {
            target: &self.target,
            agent: identity.name(),
            purposes: &identity.purposes,
            policy: &self.site.policy,
        }
    }

    /// The last step before a response goes to the client, whether from the site or the cache. It
    /// refuses one that says no to the crawl's purpose.
    pub fn approve<B>(&self, response: Response<B>) -> Result<Response<B>, Refusal> {
        purpose::check_response(self.page(), response.headers())?;
        if let Some(Withheld(refusal)) = response.extensions().get() {
            return Err(refusal.clone());
        }
        self.note_page_sent(response.status());
        self.note_path_fetched();
        Ok(response)
    }

    /// Checks the request against `copy` of robots.txt, and returns the timing that it must keep.
    /// See [`admission::judge`].
    pub fn judge(&self, copy: &RobotsCopy) -> Result<RobotsTiming, Refusal> {
        let origin = &self.site.origin;
        let page = self.page();
        let rules = copy.rules(page.agent);
        if self.record.is_audited
            && let Some(evidence) = &self.proxy.robots.cache.evidence
        {
            let judged_by = evidence.keep(copy);
            self.record.lock().judged_by = Some(judged_by);
        }
        let now = clock::now();
        let timing = admission::judge(page, copy, &rules, now, clock::since_epoch()).inspect_err(
            |refusal| {
                copy.count_refusal(refusal);
                if let obstacle @ Some(_) = self.site.obstacle_in(&rules, page.agent) {
                    self.site.scheduler.set_obstacle(&origin.host, obstacle);
                }
            },
        )?;
        if timing.not_before > now && self.proxy.log_throttle.allow(origin) {
            let closed = clock::until(timing.not_before - now);
            warn!("{origin} is outside its Visit-time: paused {closed}");
        }
        debug!("robots.txt allows it, at a gap of {}", Human(timing.gap));
        Ok(timing)
    }

    /// Holds the request for `wait`, which goes on after a reload unless that refuses the request.
    pub async fn hold<T>(
        &self,
        cause: HoldCause,
        wait: impl Future<Output = Result<T, Refusal>>,
    ) -> Result<T, Refusal> {
        let mut wait = pin!(wait);
        let mut version = self.version;
        loop {
            match self.as_hold().until(version, cause, &mut wait).await? {
                Some(value) => return Ok(value),
                None => version = self.renewed()?.version,
            }
        }
    }

    /// See [`Hold::until`].
    pub fn hold_until_reload<T>(
        &self,
        cause: HoldCause,
        wait: impl Future<Output = Result<T, Refusal>>,
    ) -> impl Future<Output = Result<Option<T>, Refusal>> {
        self.as_hold().until(self.version, cause, wait)
    }

    fn as_hold(&self) -> Hold<'_> {
        Hold {
            proxy: &self.proxy,
            record: &self.record,
            host: &self.target.origin.host,
            state: Some(&self.hold),
            displaced: &self.holder.displaced,
        }
    }
}

/// The budgets that a request of `client` to `site` draws on, if there are any.
pub fn budgets_for(site: &Site, client: &Client) -> Option<Arc<Drawn>> {
    let hosts = site
        .policy
        .budget
        .is_counted()
        .then(|| (Spender::Host(site.origin.host.clone()), site.policy.budget));
    let clients = client
        .budget
        .is_counted()
        .then(|| (Spender::Client(client.name.clone()), client.budget));
    (hosts.is_some() || clients.is_some()).then(|| hosts.into_iter().chain(clients).collect())
}
