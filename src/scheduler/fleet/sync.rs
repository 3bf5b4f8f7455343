//! Keeps a gate in step with the other replicas, for as long as it has anything to do.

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

/// A gate's line to the fleet.
pub struct FleetSync {
    pub member: FleetMember,
    valkey: Arc<Valkey>,
    /// Wakes the task that exchanges accounts, while there is one.
    task: Option<Arc<Notify>>,
    /// Dropped after the next exchange. Any of them calls for one.
    listeners: Vec<oneshot::Sender<()>>,
    /// Whether the last exchange failed.
    is_behind: bool,
}

enum SyncStep {
    Exchange(Box<ReplicaState>, Vec<oneshot::Sender<()>>),
    WaitUntil(Moment),
    End,
}

impl FleetSync {
    pub fn new(valkey: Arc<Valkey>) -> Box<Self> {
        Box::new(Self {
            member: FleetMember::default(),
            valkey,
            task: None,
            listeners: Vec::new(),
            is_behind: false,
        })
    }

    /// Tells the state how things stand with the store and the other replicas.
    pub fn update_peers(&mut self, now: Moment, state: &mut HostState) {
        let settings = &self.valkey.settings;
        let (share, unrecorded_until) = match self.valkey.link() {
            Link::Up(session) if now >= session.trusted_from && !self.is_behind => {
                (Share::Agreed, session.unrecorded_until)
            }
            Link::Down { since } if settings.on_outage == OnOutage::Local => {
                self.member.forget_others(state);
                (Share::OneOf(settings.replicas), since)
            }
            _ => (Share::Nothing, Moment::EPOCH),
        };
        state.share = share;
        state.history.unrecorded_until = state.history.unrecorded_until.max(unrecorded_until);
        self.member.update_peers(state);
    }
}

impl HostScheduler {
    /// Sets off an exchange, if a change has called for one.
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
        fleet_sync.member.line_up(now, state, queue);
        if !fleet_sync.member.has_changes(state, queue) && fleet_sync.listeners.is_empty() {
            return;
        }
        if let Some(task) = &fleet_sync.task {
            task.notify_one();
        } else if let Ok(runtime) = tokio::runtime::Handle::try_current() {
            let wake = fleet_sync.task.insert(Arc::default()).clone();
            runtime.spawn(self.clone().run_sync(fleet_sync.valkey.clone(), wake));
        }
    }

    /// In a fleet, returns once the others know what we know now, and we what they do.
    pub async fn sync_with_fleet(self: &Arc<Self>) {
        if let Some(done) = self.request_sync() {
            done.await.ok();
        }
    }

    pub(in crate::scheduler) fn request_sync(self: &Arc<Self>) -> Option<oneshot::Receiver<()>> {
        self.store.valkey.as_ref()?;
        let (listener, done) = oneshot::channel();
        self.change(|inner, _| {
            inner
                .fleet_sync
                .as_mut()
                .map(|fleet_sync| fleet_sync.listeners.push(listener))
        });
        Some(done)
    }

    /// Whether a store that has lost our writes, or is about to lose us, needs to hear from it.
    pub(in crate::scheduler) fn needs_publishing(&self, now: Moment) -> bool {
        self.inspect(|inner| {
            let is_unpublished =
                |fleet_sync: &FleetSync| fleet_sync.is_behind || fleet_sync.task.is_some();
            inner.fleet_sync.as_deref().is_some_and(is_unpublished)
                || inner.state.history.worth_keeping_until() > now
        })
    }

    async fn run_sync(self: Arc<Self>, valkey: Arc<Valkey>, wake: Arc<Notify>) {
        let (mut links, mut taken_over) = (valkey.links(), ReplicaStates::new());
        loop {
            match self.inspect(|inner| next_sync_step(inner, clock::now())) {
                SyncStep::End => return,
                SyncStep::Exchange(replica_state, _listeners) => {
                    self.exchange(&valkey, *replica_state, &mut taken_over)
                        .await;
                }
                SyncStep::WaitUntil(due) => tokio::select! {
                    () = clock::sleep_until(due) => {}
                    () = wake.notified() => {}
                    _ = links.changed() => self.change(|_, _| ()),
                },
            }
        }
    }

    async fn exchange(
        self: &Arc<Self>,
        valkey: &Valkey,
        replica_state: ReplicaState,
        taken_over: &mut ReplicaStates,
    ) {
        let keep = replica_state.history.keep_for(replica_state.written);
        let text = serde_json::to_vec(&replica_state.shifted(valkey.offset())).unwrap_or_default();
        let replica_states = valkey
            .exchange(self.pace_key.as_str(), &text, keep, taken_over)
            .await;
        let mut others = replica_states.map(|replica_states| {
            PeerStates::read(replica_states, &valkey.name, clock::now(), -valkey.offset())
        });
        *taken_over = others
            .as_mut()
            .map(|others| std::mem::take(&mut others.spent))
            .unwrap_or_default();
        self.change(|inner, now| {
            let Some(fleet_sync) = &mut inner.fleet_sync else {
                return;
            };
            fleet_sync.is_behind = others.is_none();
            fleet_sync.update_peers(now, &mut inner.state);
            for (ticket, lease) in
                fleet_sync
                    .member
                    .apply_peer_states(now, others, &mut inner.state, &mut inner.queue)
            {
                inner.grants.deliver(ticket, Ok(lease));
            }
        });
    }
}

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
    if fleet_sync.listeners.is_empty() && !fleet_sync.member.has_changes(state, queue) {
        let Some(mut due) = fleet_sync.member.next_exchange(state, queue) else {
            fleet_sync.member.forget_others(state);
            fleet_sync.task = None;
            return SyncStep::End;
        };
        if let Link::Up(session) = fleet_sync.valkey.link()
            && state.share == Share::Nothing
            && !fleet_sync.is_behind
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
        std::mem::take(&mut fleet_sync.listeners),
    )
}
