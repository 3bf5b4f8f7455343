//! Keeps what operators have set: in memory, on disk and across a fleet.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use arc_swap::{ArcSwap, Guard};
use dashmap::DashSet;
use tokio::sync::{Mutex, MutexGuard, Notify, watch};
use tracing::warn;

use crate::rules::directives::{Directive, DirectiveList, Kind, RestrictionIndex};
use crate::rules::refusal::Refusal;
use crate::rules::target::Host;
use crate::store::{Disk, FleetStore, PING_INTERVAL, RestoredState, Store};
use crate::support::clock;
use crate::support::text::printable;

/// How soon a sync with the fleet's store is tried again after it has failed.
const RETRY_INTERVAL: Duration = Duration::from_millis(250);
/// How long a replica that dies in the middle of a change keeps the others from making theirs.
const LEASE_LENGTH: Duration = Duration::from_secs(5);
const LEASE_RETRY_INTERVAL: Duration = Duration::from_millis(10);

/// Why a directive was not made or lifted in full.
#[derive(Debug, thiserror::Error)]
pub enum DirectiveError {
    #[error(
        "The store is down or busy, so it is unknown whether someone has changed this since. \
         Nothing was changed. Try again, or leave out If-Match."
    )]
    Unchecked,
    #[error(
        "This is in force here, but the fleet's store can't be reached. \
         The other replicas will follow once it is back."
    )]
    NotShared,
    #[error(
        "This is in force, but state.db can't be written, so a restart may undo it. \
         Check the disk; the write is retried."
    )]
    NotSaved,
}

pub struct Directives {
    list: ArcSwap<DirectiveList>,
    restrictions: ArcSwap<RestrictionIndex>,
    /// Counts the changes to `restrictions`.
    restrictions_version: AtomicU64,
    /// Wakes the callers of [`Self::until`] after each change.
    changed: Notify,
    store: Arc<Store>,
    /// The store's revision as of our last sync. Its lock is held for each change to the list.
    synced: Mutex<Option<String>>,
    /// Set while the fleet's store lacks a change of ours.
    has_unshared: watch::Sender<bool>,
    /// The clients whose suspensions have been logged since the last change to `restrictions`.
    warned_of: DashSet<String>,
}

/// The right to change the list, which nothing else in the fleet does meanwhile.
pub struct Revision<'a> {
    directives: &'a Directives,
    synced: MutexGuard<'a, Option<String>>,
    is_current: bool,
    _lease: Option<ChangeLease>,
}

/// Keeps the other replicas from changing the list between our check of an entry and our change.
struct ChangeLease {
    store: Arc<Store>,
    holder: u64,
}

impl ChangeLease {
    /// None if the store fails, or if the lease is still taken after [`LEASE_LENGTH`].
    async fn take(store: &Arc<Store>) -> Option<Self> {
        let (fleet, holder) = (store.fleet()?, fastrand::u64(..));
        let deadline = clock::now() + LEASE_LENGTH + RETRY_INTERVAL;
        while !fleet.lease_directives(holder, LEASE_LENGTH).await? {
            if clock::now() > deadline {
                return None;
            }
            tokio::time::sleep(LEASE_RETRY_INTERVAL).await;
        }
        let store = store.clone();
        Some(Self { store, holder })
    }
}

impl Drop for ChangeLease {
    fn drop(&mut self) {
        let (store, holder) = (self.store.clone(), self.holder);
        if let Ok(runtime) = tokio::runtime::Handle::try_current() {
            runtime.spawn(async move {
                let fleet = store.fleet()?;
                fleet.lease_directives(holder, Duration::ZERO).await
            });
        }
    }
}

impl Revision<'_> {
    /// Fails unless the list has every change that other replicas have stored.
    pub fn check_is_current(&self) -> Result<(), DirectiveError> {
        self.is_current
            .then_some(())
            .ok_or(DirectiveError::Unchecked)
    }

    /// Puts `entry` in force, and waits until it is stored and the other replicas have noticed.
    /// Returns it with its date, and whether storing it has worked.
    pub async fn commit(
        mut self,
        kind: Kind,
        name: &str,
        mut entry: Directive,
    ) -> (Directive, Result<(), DirectiveError>) {
        let directives = self.directives;
        let store = &directives.store;
        let mut list = DirectiveList::clone(&directives.list());
        entry.revised = (clock::since_epoch().as_millis().try_into()).unwrap_or(u64::MAX);
        let entry = list.revise(kind, name, entry).clone();
        list.prune(clock::since_epoch());
        let is_saved = directives.adopt(list).await;
        directives.has_unshared.send_replace(true);
        if let Some(fleet) = store.fleet()
            && directives.sync(fleet, &mut self.synced).await.is_none()
        {
            let valkey = store.valkey.as_ref();
            return (
                entry,
                Err(valkey.map_or(DirectiveError::NotSaved, |_| DirectiveError::NotShared)),
            );
        }
        drop(self);
        // That is how long the other replicas need to notice a new revision. They learn of a pause
        // at its host's next turn.
        if kind != Kind::Pause && store.fleet_with_peers(clock::now()).is_some() {
            tokio::time::sleep(2 * PING_INTERVAL).await;
        }
        (
            entry,
            is_saved.then_some(()).ok_or(DirectiveError::NotSaved),
        )
    }
}

impl Directives {
    pub fn new(store: Arc<Store>, restored: &RestoredState) -> Arc<Self> {
        let directives = Arc::new(Self {
            list: ArcSwap::from_pointee(restored.directives.clone()),
            restrictions: ArcSwap::from_pointee(RestrictionIndex::of(&restored.directives)),
            restrictions_version: AtomicU64::new(0),
            changed: Notify::new(),
            store: store.clone(),
            synced: Mutex::default(),
            has_unshared: watch::Sender::default(),
            warned_of: DashSet::new(),
        });
        tokio::spawn(follow_fleet(Arc::downgrade(&directives), store));
        directives
    }

    pub fn list(&self) -> Arc<DirectiveList> {
        self.list.load_full()
    }

    pub fn restrictions(&self) -> Guard<Arc<RestrictionIndex>> {
        self.restrictions.load()
    }

    /// Read it before [`Self::restrictions`], so that no change is missed.
    pub fn restrictions_version(&self) -> u64 {
        self.restrictions_version.load(Ordering::Acquire)
    }

    /// Says once why the requests of `client` are held. It may have been suspended long ago, or
    /// from another process.
    pub fn warn_of_suspension(&self, client: &str) {
        if let Some(Directive { by, reason, .. }) = self.list().entry(Kind::Suspension, client)
            && self.warned_of.insert(client.to_owned())
        {
            let what = printable(&format!(
                "{by} has suspended the client {client} ({reason})"
            ))
            .into_owned();
            warn!("{what}: its requests are held until it is resumed, such as on the dashboard");
        }
    }

    /// Refuses a host that is blocked.
    pub fn check(&self, host: &Host) -> Result<(), Refusal> {
        self.list.load().check(host)
    }

    /// Calls `find` now and after each change, until it finds something.
    pub async fn until<T>(&self, mut find: impl FnMut(&Self) -> Option<T>) -> T {
        loop {
            let changed = self.changed.notified();
            if let Some(found) = find(self) {
                return found;
            }
            changed.await;
        }
    }

    /// Returns once `host` is blocked.
    pub fn blocked(&self, host: &Host) -> impl Future<Output = Refusal> {
        self.until(|it| it.check(host).err())
    }

    /// Returns once the list is no longer `seen`.
    pub async fn replaced(&self, seen: &Arc<DirectiveList>) {
        self.until(|it| (!Arc::ptr_eq(&it.list.load(), seen)).then_some(()))
            .await;
    }

    /// In a fleet, reads the store's list if its last ping has shown a new revision. A replica that
    /// has just started must do so before its first request. Returns false, after a short wait, if
    /// nothing may be sent because the list can't be read.
    pub async fn catch_up(&self) -> bool {
        let Some(fleet) = self.store.fleet_with_peers(clock::now()) else {
            return true;
        };
        let is_read = Box::pin(self.sync_if_needed(fleet)).await.is_some()
            || *self.synced.lock().await
                == Some(fleet.replica().directives_revision.borrow().clone());
        let must_wait = !is_read && self.store.is_required();
        if must_wait {
            tokio::time::sleep(RETRY_INTERVAL).await;
        }
        !must_wait
    }

    /// Reads what other replicas have changed, and keeps the list as it is then.
    pub async fn begin_revision(&self) -> Revision<'_> {
        let mut synced = self.synced.lock().await;
        let (mut lease, mut is_current) = (None, true);
        if let Some(fleet) = self.store.fleet_with_peers(clock::now()) {
            lease = ChangeLease::take(&self.store).await;
            is_current = self.sync(fleet, &mut synced).await.is_some() && lease.is_some();
        }
        Revision {
            directives: self,
            synced,
            is_current,
            _lease: lease,
        }
    }

    /// Puts `list` in force, and returns false if its backup can't be written.
    async fn adopt(&self, list: DirectiveList) -> bool {
        let backup = self.store.backup();
        let commit = backup.map(|disk| disk.save_document(Disk::DIRECTIVES, &list));
        let restrictions = RestrictionIndex::of(&list);
        self.list.store(list.into());
        if restrictions != **self.restrictions() {
            self.restrictions.store(restrictions.into());
            self.warned_of.clear();
            self.restrictions_version.fetch_add(1, Ordering::Release);
        }
        self.changed.notify_waiters();
        let Some(commit) = commit else {
            return true;
        };
        commit.wait().await;
        commit.has_succeeded()
    }

    /// Merges in what another process has stored.
    pub(super) async fn merge(&self, stored: &DirectiveList) {
        let _synced = self.synced.lock().await;
        self.adopt_merged(stored).await;
    }

    /// Returns whether `stored` lacks an entry of ours, or has a stale one.
    async fn adopt_merged(&self, stored: &DirectiveList) -> bool {
        let mut list = DirectiveList::clone(&self.list());
        list.merge(stored);
        let stale = list.prune(clock::since_epoch());
        let is_behind = !list.ahead_of(stored).0.is_empty()
            || stale.0.keys().any(|key| stored.0.contains_key(key));
        if list != *self.list() {
            self.adopt(list).await;
        }
        is_behind
    }

    /// Merges our list and the store's, if either has changed. None if the store fails.
    async fn sync_if_needed(&self, fleet: &dyn FleetStore) -> Option<()> {
        let mut synced = self.synced.lock().await;
        let is_synced = synced.as_ref() == Some(&*fleet.replica().directives_revision.borrow());
        if is_synced && !*self.has_unshared.borrow() {
            return Some(());
        }
        self.sync(fleet, &mut synced).await
    }

    async fn sync(&self, fleet: &dyn FleetStore, synced: &mut Option<String>) -> Option<()> {
        let revision = Some(fleet.replica().directives_revision.borrow().clone());
        let is_behind = self.adopt_merged(&fleet.read_directives().await?).await;
        *synced = revision;
        if is_behind {
            self.has_unshared.send_replace(true);
            fleet
                .merge_directives(DirectiveList::clone(&self.list()))
                .await?;
        }
        self.has_unshared.send_replace(false);
        Some(())
    }
}

/// Syncs whenever the store's list or ours changes.
async fn follow_fleet(directives: Weak<Directives>, store: Arc<Store>) -> Option<()> {
    let fleet = store.fleet()?;
    let mut theirs = fleet.replica().directives_revision.subscribe();
    let mut ours = directives.upgrade()?.has_unshared.subscribe();
    loop {
        while directives.upgrade()?.sync_if_needed(fleet).await.is_none() {
            tokio::time::sleep(RETRY_INTERVAL).await;
        }
        tokio::select! {
            _ = theirs.changed() => {}
            changed = ours.changed() => changed.ok()?,
        }
    }
}
