//! Gives requests an origin's robots.txt, and starts a fetch when there is no fresh copy.

use std::sync::Arc;
use std::time::Duration;

use dashmap::Entry;
use tokio::sync::watch;

use super::fetch::Fetch;
use super::{RobotsCache, RobotsCopy};
use crate::identity::Identity;
use crate::rules::pace::{Purpose, RobotsTiming};
use crate::rules::refusal::Refusal;
use crate::rules::robots::state::Freshness;
use crate::rules::robots::verdict;
use crate::rules::sites::Sites;
use crate::scheduler::{Pacer, Site, Ticket};
use crate::support::clock;
use crate::upstream::Upstream;

/// Fetches robots.txt for one listener, into the cache that all listeners share.
pub struct RobotsFetcher {
    pub cache: Arc<RobotsCache>,
    /// The identity that fetches are sent under.
    pub identity: Arc<Identity>,
    /// A fetch may be redirected to another host, whose block and pause it must respect too.
    pub sites: Arc<Sites>,
    pub pacer: Arc<Pacer>,
    pub upstream: Arc<Upstream>,
}

#[derive(Debug, Clone)]
pub(super) enum FetchProgress {
    Started,
    /// With the refusal for those who can't wait any longer.
    Retrying(Refusal),
    Done(Result<Arc<RobotsCopy>, Refusal>),
}

impl RobotsFetcher {
    /// The copy that holds right now, unless the site has to be asked first.
    pub fn current(self: &Arc<Self>, site: &Site) -> Option<Arc<RobotsCopy>> {
        let state = self.cache.states.get(&site.origin)?;
        match state.freshness(clock::now(), &site.policy) {
            Freshness::Unknown => None,
            Freshness::Fresh(copy) | Freshness::Stale { copy, due: false } => Some(copy.clone()),
            Freshness::Stale { copy, due: true } => {
                self.fetch(site);
                Some(copy.clone())
            }
        }
    }

    /// Joins the fetch that is under way, or starts one.
    pub fn fetch(self: &Arc<Self>, site: &Site) -> PendingFetch {
        let Site { origin, policy, .. } = site;
        let vacancy = match self.cache.fetches.entry(origin.clone()) {
            Entry::Occupied(fetch) => return PendingFetch(fetch.get().subscribe()),
            Entry::Vacant(vacancy) => vacancy,
        };
        let done = |result| PendingFetch(watch::channel(FetchProgress::Done(result)).1);
        let state = self.cache.states.get(origin).unwrap_or_default();
        let in_background = match state.freshness(clock::now(), policy) {
            // Another fetch has ended since the caller looked.
            Freshness::Fresh(copy) | Freshness::Stale { copy, due: false } => {
                return done(Ok(copy.clone()));
            }
            Freshness::Stale { due: true, .. } => true,
            Freshness::Unknown => false,
        };

        let rules = state.copy().map(|copy| copy.rules(self.identity.name()));
        let timing = RobotsTiming {
            gap: verdict::gap(&rules.unwrap_or_default(), policy),
            not_before: state.next_attempt,
        };
        // Those who wait keep their own time, and the fetch ends when the last has left.
        let max_wait = if in_background {
            policy.pace.max_wait
        } else {
            Duration::MAX
        };
        let ticket = match site.join("".into(), Purpose::Robots, max_wait, Some(timing)) {
            Ok(ticket) => ticket,
            Err(refusal) => return done(Err(refusal)),
        };
        let (progress, pending) = watch::channel(FetchProgress::Started);
        vacancy.insert(progress.clone());
        let fetch = Fetch {
            fetcher: self.clone(),
            site: site.clone(),
            state,
            ticket,
            progress,
            in_background,
            lease: None,
        };
        tokio::spawn(fetch.run());
        PendingFetch(pending)
    }

    /// The copy that holds, for a caller who wants no turn of its own.
    pub async fn obtain(
        self: &Arc<Self>,
        site: &Site,
        max_wait: Duration,
    ) -> Result<Arc<RobotsCopy>, Refusal> {
        if let Some(copy) = self.current(site) {
            return Ok(copy);
        }
        let purpose = Purpose::Page((&site.origin.robots_txt()).into());
        let mut ticket = site.join("".into(), purpose, max_wait, None)?;
        self.fetch(site).wait(site, &mut ticket).await
    }
}

/// A place among those who wait for a fetch.
pub struct PendingFetch(watch::Receiver<FetchProgress>);

impl PendingFetch {
    /// Waits for the copy, for as long as the request's own `ticket`, which has no terms yet, may.
    pub async fn wait(
        mut self,
        site: &Site,
        ticket: &mut Ticket,
    ) -> Result<Arc<RobotsCopy>, Refusal> {
        let denial = tokio::select! {
            biased;
            _ = self.0.wait_for(|progress| matches!(progress, FetchProgress::Done(_))) => None,
            turn = ticket.turn() => turn.err(),
        };
        match (self.0.borrow().clone(), denial) {
            (FetchProgress::Retrying(refusal), _) => Err(refusal),
            (_, Some(denial)) => Err(site.refusal(denial)),
            (FetchProgress::Done(result), None) => result,
            (FetchProgress::Started, None) => Err(Refusal::shutting_down()),
        }
    }
}
