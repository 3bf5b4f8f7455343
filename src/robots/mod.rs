//! robots.txt: fetched once for each origin, kept, and asked about every request.

mod copy;
mod download;
mod fetch;
mod report;

pub mod stored;

use std::sync::Arc;
use std::time::Duration;

use dashmap::{DashMap, Entry};
use moka::policy::EvictionPolicy;
use tokio::sync::watch;

pub use self::copy::RobotsCopy;
use self::fetch::Fetch;
pub use self::report::CheckReport;
use crate::proxy::Site;
use crate::rules::pace::{Purpose, RobotsTiming};
use crate::rules::refusal::Refusal;
use crate::rules::robots::state::{Freshness, RobotsState};
use crate::rules::robots::verdict;
use crate::rules::target::Origin;
use crate::scheduler::Ticket;
use crate::store::{Link, Store, Valkey};
use crate::support::clock;
use crate::support::time::Moment;

/// What the copies in memory may take. The rest are read from the store again, which is quick.
const MAX_BYTES: u64 = 192 * 1024 * 1024;
/// The least that a copy counts for, so that there are never more than 12,288.
const LEAST_WEIGHT: usize = 16 * 1024;

pub struct Robots {
    states: moka::sync::Cache<Origin, RobotsState<RobotsCopy>>,
    /// Apart from the records, which may be evicted at any time.
    fetches: DashMap<Origin, watch::Sender<FetchProgress>>,
    store: Arc<Store>,
}

#[derive(Debug, Clone)]
enum FetchProgress {
    Started,
    /// With the refusal for those who can't wait any longer.
    Retrying(Refusal),
    Done(Result<Arc<RobotsCopy>, Refusal>),
}

impl Robots {
    pub fn new(store: Arc<Store>) -> Self {
        let weigh = |_: &Origin, state: &RobotsState<RobotsCopy>| {
            let file = state.copy().map_or(0, |copy| copy.bytes.len());
            // The rules compiled from a file take about as much again.
            u32::try_from(LEAST_WEIGHT.max(2 * file)).unwrap_or(u32::MAX)
        };
        let robots = Self {
            states: moka::sync::Cache::builder()
                .max_capacity(MAX_BYTES)
                .weigher(weigh)
                .eviction_policy(EvictionPolicy::lru())
                .build(),
            fetches: DashMap::new(),
            store,
        };
        if let Some(valkey) = robots.store.valkey.clone() {
            tokio::spawn(refill_when_emptied(robots.states.clone(), valkey));
        }
        robots
    }

    /// The copy that holds right now, unless the site has to be asked first.
    pub fn current(self: &Arc<Self>, site: &Site) -> Option<Arc<RobotsCopy>> {
        let state = self.states.get(&site.origin)?;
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
        let vacancy = match self.fetches.entry(origin.clone()) {
            Entry::Occupied(fetch) => return PendingFetch(fetch.get().subscribe()),
            Entry::Vacant(vacancy) => vacancy,
        };
        let done = |result| PendingFetch(watch::channel(FetchProgress::Done(result)).1);
        let state = self.states.get(origin).unwrap_or_default();
        let in_background = match state.freshness(clock::now(), policy) {
            // Another fetch has ended since the caller looked.
            Freshness::Fresh(copy) | Freshness::Stale { copy, due: false } => {
                return done(Ok(copy.clone()));
            }
            Freshness::Stale { due: true, .. } => true,
            Freshness::Unknown => false,
        };

        let rules = state
            .copy()
            .map(|copy| copy.rules(site.snapshot.identity.name()));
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
            robots: self.clone(),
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

    /// The last copy in memory, however old, without asking the site.
    pub fn remembered(&self, origin: &Origin) -> Option<Arc<RobotsCopy>> {
        self.states.get(origin)?.copy().cloned()
    }

    /// The same, or else the one in the store.
    pub async fn last_known(&self, origin: &Origin) -> Option<Arc<RobotsCopy>> {
        match self.remembered(origin) {
            None => self.stored(origin).await.map(|(_, copy)| copy),
            copy => copy,
        }
    }

    /// The copy in the store, and when the site vouched for it.
    async fn stored(&self, origin: &Origin) -> Option<(Moment, Arc<RobotsCopy>)> {
        let kept = self.store.load_robots(origin).await?;
        Some((
            clock::ago(kept.age),
            RobotsCopy::new(stored::decode(&kept.value)?),
        ))
    }

    fn remember(&self, origin: &Origin, state: &RobotsState<RobotsCopy>) {
        self.states.insert(origin.clone(), state.clone());
    }
}

/// Or a replica that is new to a site would ask again, and might be refused what we know.
async fn refill_when_emptied(
    states: moka::sync::Cache<Origin, RobotsState<RobotsCopy>>,
    valkey: Arc<Valkey>,
) {
    let (mut links, mut known_epoch) = (valkey.links(), None);
    while links.changed().await.is_ok() {
        let Link::Up(session) = valkey.link() else {
            continue;
        };
        if known_epoch.replace(session.store_epoch) == Some(session.store_epoch) {
            continue;
        }
        for (origin, state) in states.iter().collect::<Vec<_>>() {
            if let Some((copy, age)) = state.confirmed_copy(clock::now()) {
                valkey
                    .restore_robots(&origin.to_string(), &stored::encode(copy), age)
                    .await;
            }
        }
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
