//! What the [fleet's protocol](crate::rules::pace::fleet) needs of a store. Valkey provides that for
//! several machines, and SQLite for the processes on one state folder.

use std::time::Duration;

use tokio::sync::watch;

use crate::rules::budget::{Charge, Spending};
use crate::rules::directives::DirectiveList;
use crate::rules::pace::fleet::replica_state::{PeerStates, ReplicaStates};
use crate::support::clock;
use crate::support::future::BoxFuture;
use crate::support::time::{ClockOffset, Moment};

/// How often a replica checks on its store, and so how soon it notices a change there.
pub const PING_INTERVAL: Duration = Duration::from_millis(250);
/// A snapshot stops once it has read about this many hosts.
pub(super) const MAX_SNAPSHOT_HOSTS: usize = 10_000;

/// Each operation is atomic. It returns None if it fails, and at once while the link is down.
pub trait FleetStore: Send + Sync {
    fn replica(&self) -> &Replica;

    /// The offset that converts a moment on our clock to the store's.
    fn offset(&self) -> ClockOffset;

    /// Whether it is certain that no other replica sends a request at `now`. No exchange is needed then.
    fn is_alone(&self, _now: Moment) -> bool {
        false
    }

    /// Publishes our `state` of a host, to be kept for at least `keep`, and returns all the states
    /// that were there before. The `expired` states of other replicas are deleted, unless they have
    /// changed since we read them.
    fn exchange<'a>(
        &'a self,
        pace_key: &'a str,
        state: Vec<u8>,
        keep: Duration,
        expired: ReplicaStates,
    ) -> BoxFuture<'a, Option<ReplicaStates>>;

    /// Reads every replica's state of a host, without publishing ours.
    fn replica_states<'a>(&'a self, pace_key: &'a str) -> BoxFuture<'a, Option<ReplicaStates>>;

    /// Combines `states` that were read from the store, and puts them on our clock.
    fn peers_in(&self, states: ReplicaStates) -> PeerStates {
        PeerStates::read(states, &self.replica().name, clock::now(), -self.offset())
    }

    /// Reads the replicas' states of up to [`MAX_SNAPSHOT_HOSTS`] hosts, by pace key.
    fn snapshot(&self) -> BoxFuture<'_, Vec<(String, ReplicaStates)>>;

    /// Adds `charges` to the budgets. With `wants_request`, it also takes a request from each, unless
    /// one of them is spent. Returns whether it took one, and each budget's spending.
    fn charge<'a>(
        &'a self,
        charges: &'a [Charge],
        wants_request: bool,
    ) -> BoxFuture<'a, Option<(bool, Vec<Spending>)>>;

    fn read_directives(&self) -> BoxFuture<'_, Option<DirectiveList>>;

    /// Merges `list` into the store's, prunes that, and changes its revision.
    fn merge_directives(&self, list: DirectiveList) -> BoxFuture<'_, Option<()>>;

    /// Gives `holder` the sole right to change the directives for `length`, unless another has it.
    /// Returns whether it did. A length of zero gives the right back.
    fn lease_directives(&self, holder: u64, length: Duration) -> BoxFuture<'_, Option<bool>>;
}

/// This process, as one of the replicas that share a store.
pub struct Replica {
    /// A unique name, under which its states are stored. Names sort by the time of their start.
    pub name: String,
    pub link: watch::Sender<Link>,
    /// The revision of the store's directives, as of the last ping.
    pub directives_revision: watch::Sender<String>,
}

/// Whether a replica can rely on its store.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Link {
    Down {
        since: Moment,
        /// Among how many replicas each host's pace is split meanwhile. None holds all requests.
        shares: Option<u32>,
    },
    Up {
        /// Before this, what the store holds may be incomplete.
        trusted_from: Moment,
        /// Requests that other replicas sent before this moment may be missing from the store.
        unrecorded_until: Moment,
    },
}

impl Replica {
    /// A replica whose link is down. See [`Link::Down`] for `shares`.
    pub(super) fn new(shares: Option<u32>) -> Self {
        let started = clock::since_epoch().as_micros();
        let since = clock::now();
        Self {
            name: format!("{started:014x}{:08x}", fastrand::u32(..)),
            link: watch::Sender::new(Link::Down { since, shares }),
            directives_revision: watch::Sender::default(),
        }
    }

    pub fn is_up(&self) -> bool {
        matches!(*self.link.borrow(), Link::Up { .. })
    }

    /// Marks the link as down, unless it is so already with the same `shares`.
    pub(super) fn set_down(&self, shares: Option<u32>) {
        self.link.send_if_modified(|link| {
            let is_new = !matches!(*link, Link::Down { shares: old, .. } if old == shares);
            if is_new {
                let since = clock::now();
                *link = Link::Down { since, shares };
            }
            is_new
        });
    }

    pub(super) fn note_directives_revision(&self, revision: String) {
        self.directives_revision
            .send_if_modified(|known| std::mem::replace(known, revision) != *known);
    }
}
