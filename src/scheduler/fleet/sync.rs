//! Keeps a host's scheduler in step with the other replicas, for as long as it has work.
//!
//! An exchange is one call to the store, which publishes our state of the host and returns the
//! other replicas' states. [`FleetMember`] decides when one is needed, and what its result means.

use std::sync::Arc;

use tokio::sync::{Notify, oneshot};

use crate::config::OnOutage;
use crate::rules::pace::fleet::member::FleetMember;
use crate::rules::pace::fleet::replica_state::{PeerStates, ReplicaState, ReplicaStates};
use crate::rules::pace::state::{HostState, Share};
use crate::scheduler::host::{HostScheduler, Inner};
use crate::store::{Link, Valkey};
use crate::support::clock;
use crate::support::time::Moment;

/// One host's state of synchronization with the fleet.
pub struct FleetSync {
    pub member: FleetMember,
    valkey: Arc<Valkey>,
    /// Wakes the task that runs the exchanges. None while no such task is running.
    task: Option<Arc<Notify>>,
    /// One for each caller that waits for the next exchange, and is woken by the drop of its sender
    /// afterwards. An exchange is due whenever this is not empty.
    waiters: Vec<oneshot::Sender<()>>,
    /// Whether the last exchange failed.
    last_exchange_failed: bool,
}

/// What the sync task does next.
enum SyncStep {
    /// Publish this state, and then drop the senders to wake those who waited for it.
    Exchange(Box<ReplicaState>, Vec<oneshot::Sender<()>>),
    /// Sleep until the next exchange is due, unless something changes first.
    WaitUntil(Moment),
    /// The host has no work, so the task exits.
    End,
}

impl FleetSync {
    pub fn new(valkey: Arc<Valkey>) -> Box<Self> {
        Box::new(Self {
            member: FleetMember::default(),
            valkey,
            task: None,
            waiters: Vec::new(),
            last_exchange_failed: false,
        })
    }

    /// Updates `state` with the share of the host's pace that this replica may use, which depends
    /// on whether the store is up, and with the number of replicas that are ahead of it in line.
    pub fn update_peers(&mut self, now: Moment, state: &mut HostState) {
        let settings = &self.valkey.settings;
        let (share, unrecorded_until) = match self.valkey.link() {
            Link::Up(session) if now >= session.trusted_from && !self.last_exchange_failed => {
                (Share::Coordinated, session.unrecorded_until)
            }
            Link::Down { since } if settings.on_outage == OnOutage::Local => {
                self.member.forget_peers(state);
                (Share::Split(settings.replicas), since)
            }
            _ => (Share::Unavailable, Moment::EPOCH),
        };
        state.share = share;
        state.history.unrecorded_until = state.history.unrecorded_until.max(unrecorded_until);
        self.member.update_peers(state);
    }
}

impl HostScheduler {
    /// Wakes or starts the sync task, if there are changes to publish or a caller waits for an
    /// exchange.
    pub(in crate::scheduler) fn schedule_sync(self: &Arc<Self>, inner: &mut Inner, now: Moment) {
        let Inner {
            fleet_sync: Some(fleet_sync),
            state,
            queue,
            ..
        } = inner
        else {
            return;
        };
        fleet_sync.member.update_place(now, state, queue);
        if !fleet_sync.member.has_changes(state, queue) && fleet_sync.waiters.is_empty() {
            return;
        }
        if let Some(task) = &fleet_sync.task {
            task.notify_one();
        } else if let Ok(runtime) = tokio::runtime::Handle::try_current() {
            let wake = fleet_sync.task.insert(Arc::default()).clone();
            runtime.spawn(self.clone().run_sync(fleet_sync.valkey.clone(), wake));
        }
    }

    /// Waits for an exchange with the store, which publishes our current state and reads the other
    /// replicas'. Also returns if the exchange fails, and at once outside a fleet.
    pub async fn sync_with_fleet(self: &Arc<Self>) {
        if let Some(done) = self.request_sync() {
            done.await.ok();
        }
    }

    /// Asks for an exchange, and returns a channel that closes after it. None outside a fleet.
    pub(in crate::scheduler) fn request_sync(self: &Arc<Self>) -> Option<oneshot::Receiver<()>> {
        self.store.valkey.as_ref()?;
        let (waiter, done) = oneshot::channel();
        self.change(|inner, _| {
            if let Some(fleet_sync) = &mut inner.fleet_sync {
                fleet_sync.waiters.push(waiter);
            }
        });
        Some(done)
    }

    /// Whether this host must be published again after the store may have lost our writes, or
    /// before we shut down. That is so if it is being synced, its last exchange failed, or its
    /// history still matters.
    pub(in crate::scheduler) fn needs_publishing(&self, now: Moment) -> bool {
        self.inspect(|inner| {
            let is_unpublished = |fleet_sync: &FleetSync| {
                fleet_sync.last_exchange_failed || fleet_sync.task.is_some()
            };
            inner.fleet_sync.as_deref().is_some_and(is_unpublished)
                || inner.state.history.worth_keeping_until() > now
        })
    }

    /// The sync task, which runs one exchange at a time until the host has no work.
    async fn run_sync(self: Arc<Self>, valkey: Arc<Valkey>, wake: Arc<Notify>) {
        let mut link_changes = valkey.link_changes();
        let mut expired_states = ReplicaStates::new();
        loop {
            match self.inspect(|inner| next_sync_step(inner, clock::now())) {
                SyncStep::End => return,
                SyncStep::Exchange(replica_state, _waiters) => {
                    self.exchange(&valkey, *replica_state, &mut expired_states)
                        .await;
                }
                SyncStep::WaitUntil(due) => tokio::select! {
                    () = clock::sleep_until(due) => {}
                    () = wake.notified() => {}
                    _ = link_changes.changed() => self.change(|_, _| ()),
                },
            }
        }
    }

    /// Publishes `replica_state`, merges the other replicas' states, and grants the claims that
    /// hold.
    ///
    /// `expired_states` carries the states of dead replicas from one exchange to the next. They are
    /// merged into ours in the first, so the second can delete them from the store.
    async fn exchange(
        self: &Arc<Self>,
        valkey: &Valkey,
        replica_state: ReplicaState,
        expired_states: &mut ReplicaStates,
    ) {
        let keep = replica_state.history.keep_for(replica_state.written);
        let json = serde_json::to_vec(&replica_state.shifted(valkey.offset())).unwrap_or_default();
        let replica_states = valkey
            .exchange(self.pace_key.as_str(), &json, keep, expired_states)
            .await;
        let mut peers = replica_states.map(|replica_states| {
            PeerStates::read(replica_states, &valkey.name, clock::now(), -valkey.offset())
        });
        *expired_states = peers
            .as_mut()
            .map(|peers| std::mem::take(&mut peers.expired))
            .unwrap_or_default();
        self.change(|inner, now| {
            let Some(fleet_sync) = &mut inner.fleet_sync else {
                return;
            };
            fleet_sync.last_exchange_failed = peers.is_none();
            fleet_sync.update_peers(now, &mut inner.state);
            let confirmed =
                fleet_sync
                    .member
                    .apply_peer_states(now, peers, &mut inner.state, &mut inner.queue);
            for (ticket, lease) in confirmed {
                inner.grants.deliver(ticket, Ok(lease));
            }
        });
    }
}

/// Decides what the sync task does next. If that is an exchange, marks the state as published.
fn next_sync_step(inner: &mut Inner, now: Moment) -> SyncStep {
    let Inner {
        fleet_sync: Some(fleet_sync),
        state,
        queue,
        origins,
        ..
    } = inner
    else {
        return SyncStep::End;
    };
    state.expire(now);
    if fleet_sync.waiters.is_empty() && !fleet_sync.member.has_changes(state, queue) {
        let Some(mut due) = fleet_sync.member.next_exchange(state, queue) else {
            fleet_sync.member.forget_peers(state);
            fleet_sync.task = None;
            return SyncStep::End;
        };
        // Requests that are held only until the store can be trusted must not wait any longer.
        if let Link::Up(session) = fleet_sync.valkey.link()
            && state.share == Share::Unavailable
            && !fleet_sync.last_exchange_failed
            && !queue.is_empty()
        {
            due = due.min(session.trusted_from);
        }
        if due > now {
            return SyncStep::WaitUntil(due);
        }
    }
    let replica_state = ReplicaState {
        origins: origins
            .iter()
            .map(|(origin, _)| origin.to_string())
            .collect(),
        ..fleet_sync.member.publish(now, state, queue)
    };
    SyncStep::Exchange(
        replica_state.into(),
        std::mem::take(&mut fleet_sync.waiters),
    )
}
