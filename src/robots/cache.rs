//! Keeps each origin's files in memory, with the store behind it.

use std::path::PathBuf;
use std::sync::Arc;

use super::key::CopyKey;
use super::kind::FileKind;
use super::states::{self, States};
use super::{Evidence, RobotsCopy, stored};
use crate::rules::policy::SitePolicy;
use crate::rules::robots::state::RobotsState;
use crate::store::{Disk, FleetStore, Lookup, Store, StoredValue, Valkey};
use crate::support::clock;
use crate::support::time::Moment;

/// The memory limits for copies. An evicted copy is read from the store again, which is quick.
const MAX_ROBOTS_BYTES: usize = 192 * 1024 * 1024;
const MAX_TDMREP_BYTES: usize = 32 * 1024 * 1024;

/// What the process knows of each origin's files.
pub struct RobotsCache {
    robots_txt: Arc<States>,
    tdmrep: Arc<States>,
    pub(super) store: Arc<Store>,
    /// The state folder, if its copies are only to stand in for a file that can't be fetched.
    pub peeked_folder: Option<PathBuf>,
    /// None in a command that keeps no records.
    pub evidence: Option<Arc<Evidence>>,
}

impl RobotsCache {
    pub fn new(store: Arc<Store>) -> Self {
        let robots = Self {
            robots_txt: states::limited_to(MAX_ROBOTS_BYTES).into(),
            tdmrep: states::limited_to(MAX_TDMREP_BYTES).into(),
            store,
            peeked_folder: None,
            evidence: None,
        };
        if let Some(valkey) = robots.store.valkey.clone() {
            for states in [&robots.robots_txt, &robots.tdmrep] {
                tokio::spawn(refill_when_emptied(states.clone(), valkey.clone()));
            }
        }
        robots
    }

    fn states(&self, key: &CopyKey) -> &States {
        match key.file {
            FileKind::RobotsTxt => &self.robots_txt,
            FileKind::TdmRep => &self.tdmrep,
        }
    }

    /// What is known of a file, as it holds now.
    pub(super) fn state(&self, key: &CopyKey, policy: &SitePolicy) -> RobotsState<RobotsCopy> {
        let state = self.states(key).get(key).unwrap_or_default();
        state.seen_with(clock::wall_offset(), policy)
    }

    /// The last copy in memory, however old, without asking the site.
    pub(super) fn in_memory(&self, key: &CopyKey) -> Option<Arc<RobotsCopy>> {
        self.states(key).get(key)?.copy().cloned()
    }

    /// The last copy in memory or, failing that, in the store, however old. The site is not asked.
    pub(super) async fn last_known(&self, key: &CopyKey) -> Option<Arc<RobotsCopy>> {
        match self.in_memory(key) {
            None => self.stored(key).await.found.map(|(_, copy)| copy),
            copy => copy,
        }
    }

    /// Reads the stored copy into `state`.
    pub(super) async fn recall(&self, key: &CopyKey, state: &mut RobotsState<RobotsCopy>) {
        let stored = self.stored(key).await;
        state.recall(stored.found, stored.is_complete);
    }

    /// The copy in the store, and when it was last fetched or revalidated.
    async fn stored(&self, key: &CopyKey) -> Lookup<(Moment, Arc<RobotsCopy>)> {
        if key.login.is_some() {
            return Lookup::complete(None);
        }
        let mut lookup = self.load(key.stored_name()).await;
        if key.address.is_some() && key.file == FileKind::RobotsTxt {
            // Migration: a copy that was stored with no record of its address holds for any.
            let unnamed = async {
                let mut lookup = self.load(key.origin.to_string()).await;
                lookup
                    .found
                    .take_if(|it| !stored::is_of_unknown_address(&it.value));
                lookup
            };
            lookup = lookup.or(unnamed).await;
        }
        let Some(StoredValue { value, age }) = lookup.found else {
            return Lookup {
                found: None,
                is_complete: lookup.is_complete,
            };
        };
        let confirmed = clock::ago(age);
        if let Some(response) = stored::decode(&value)
            && let Some(copy) = RobotsCopy::parse(key.file, None, response).await
        {
            return Lookup {
                found: Some((confirmed, copy)),
                is_complete: lookup.is_complete,
            };
        }
        Lookup::FAILED
    }

    /// Looks in the fleet's store first, and then on disk.
    async fn load(&self, name: String) -> Lookup {
        let mut lookup = match &self.store.valkey {
            Some(valkey) => Box::pin(valkey.load_robots(&name)).await,
            None => Lookup::complete(None),
        };
        if let Some(disk) = self.store.disk() {
            lookup = lookup.or(disk.load_robots(name.clone())).await;
        }
        if let Some(folder) = &self.peeked_folder {
            lookup = lookup.or(Disk::peek_robots(folder, name)).await;
        }
        lookup
    }

    /// Saves a public copy in the fleet's store and on disk.
    pub(super) async fn save(&self, key: &CopyKey, copy: Arc<RobotsCopy>) {
        if key.login.is_some() {
            return;
        }
        let (name, size) = (key.stored_name(), copy.memory_size());
        if let Some(valkey) = &self.store.valkey {
            Box::pin(valkey.save_robots(&name, &stored::encode(&copy))).await;
        }
        if let Some(disk) = self.store.disk()
            && let Some(commit) = disk.save_robots(name, size, move || stored::encode(&copy))
        {
            commit.wait().await;
        }
    }

    pub(super) fn remember(&self, key: &CopyKey, state: &RobotsState<RobotsCopy>) {
        self.states(key).insert(key.clone(), state.clone());
    }

    pub(super) fn remember_if_new(&self, key: &CopyKey, state: &RobotsState<RobotsCopy>) {
        self.states(key)
            .get_or_insert_with(key.clone(), || state.clone());
    }
}

/// Writes our copies back to the fleet's store whenever its epoch changes, which means that it has
/// lost its keys. Otherwise a replica that is new to a site would fetch its files again, and the
/// site might deny it a file whose rules we already know.
async fn refill_when_emptied(states: Arc<States>, valkey: Arc<Valkey>) {
    let mut link_changes = valkey.replica().link.subscribe();
    let mut known_epoch = None;
    while link_changes.changed().await.is_ok() {
        if valkey
            .epoch()
            .is_none_or(|epoch| known_epoch.replace(epoch) == Some(epoch))
        {
            continue;
        }
        for key in states.keys().iter().filter(|key| key.login.is_none()) {
            if let Some(state) = states.get(key)
                && let Some((copy, age)) = state.confirmed_copy(clock::now())
            {
                valkey
                    .restore_robots(&key.stored_name(), &stored::encode(copy), age)
                    .await;
            }
        }
    }
}
