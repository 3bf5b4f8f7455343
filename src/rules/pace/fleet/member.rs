//! One replica's part in pacing one host. Pure: time is an argument.
//!
//! The queue grants turns by what was last heard of the others, so such a turn is only a claim. It
//! holds if the rules still grant it on the accounts that come back when the claim is filed.

use std::time::Duration;

use super::replica_state::{PeerStates, REPLICA_TIMEOUT, ReplicaState};
use crate::rules::pace::queue::{Queue, Rank, TicketId, Waiter};
use crate::rules::pace::state::{HostState, LeaseId, Load, Peers};
use crate::support::time::Moment;

/// While anything is held or in flight, the account is filed at least this often.
const PUBLISH_INTERVAL: Duration = Duration::from_secs(1);
const SHORTEST_POLL: Duration = Duration::from_millis(2);

#[derive(Default)]
pub struct FleetMember {
    claims: Vec<Claim>,
    /// What the account last filed says that can't wait for a renewal.
    published: PublishedSummary,
    published_at: Moment,
    in_line_since: Option<Moment>,
    /// The others' places in it.
    peer_places: Vec<Moment>,
    /// When the others last did anything.
    peers_last_active: Moment,
    /// Until then the others respect our leases.
    leases_valid_until: Moment,
    /// The host's closure and last resumption, as the store is known to have them.
    stored_closure: Closure,
    is_spaced_by_start: bool,
}

struct Claim {
    ticket: TicketId,
    waiter: Waiter,
    lease: LeaseId,
    granted_at: Moment,
    place: Moment,
    is_published: bool,
}

#[derive(Default, PartialEq)]
struct PublishedSummary {
    load: Load,
    watermarks: Watermarks,
    in_line_since: Option<Moment>,
    is_waiting: bool,
}

/// The part of it that the others' accounts can move.
#[derive(Default, PartialEq)]
struct Watermarks {
    last_end: Moment,
    /// When the host reopens, and when an operator last reopened it.
    closure: Closure,
}

#[derive(Clone, Copy, Default, PartialEq)]
struct Closure {
    until: Moment,
    resumed: Moment,
}

impl Watermarks {
    fn of(state: &HostState) -> Self {
        Self {
            last_end: state.history.last_end,
            closure: Closure {
                until: state.closed_until(),
                resumed: state.history.resumed,
            },
        }
    }
}

impl FleetMember {
    /// Tells the state how many replicas go before us.
    pub fn update_peers(&self, state: &mut HostState) {
        let is_ahead = |theirs: &&Moment| self.in_line_since.is_none_or(|ours| **theirs < ours);
        state.peers.ahead = self.peer_places.iter().filter(is_ahead).count();
    }

    pub fn claim(&mut self, now: Moment, ticket: TicketId, waiter: Waiter, lease: LeaseId) {
        self.is_spaced_by_start = waiter.pace().concurrency > 1;
        let place = self.in_line_since.replace(now).unwrap_or(now);
        self.claims.push(Claim {
            ticket,
            waiter,
            lease,
            granted_at: now,
            place,
            is_published: false,
        });
    }

    pub fn withdraw(&mut self, ticket: TicketId) -> Option<LeaseId> {
        let position = self
            .claims
            .iter()
            .position(|claim| claim.ticket == ticket)?;
        Some(self.claims.remove(position).lease)
    }

    /// Joins the line or leaves it, as the queue now stands.
    pub fn line_up(&mut self, now: Moment, state: &HostState, queue: &Queue) {
        self.in_line_since = queue
            .first_in_turn(state)
            .map(|_| self.in_line_since.unwrap_or(now));
    }

    pub fn has_changes(&self, state: &HostState, queue: &Queue) -> bool {
        self.claims.iter().any(|claim| !claim.is_published)
            || self.summary(state, queue) != self.published
    }

    /// Whether the others have yet to hear that the host is closed, or open again.
    pub fn has_unpublished_closure(&self, state: &HostState) -> bool {
        Watermarks::of(state).closure != self.stored_closure
    }

    pub fn leases_are_valid(&self, now: Moment) -> bool {
        now < self.leases_valid_until
    }

    /// When to hear from the others again, without news of our own. None if nothing is going on.
    pub fn next_exchange(&self, state: &HostState, queue: &Queue) -> Option<Moment> {
        let heartbeat = self.published_at + PUBLISH_INTERVAL;
        match queue.first_in_turn(state).map(|(_, waiter)| waiter.pace()) {
            // Twice in a gap is soon enough to start on time after another replica's request.
            Some(pace) if state.peers.load.in_flight + state.peers.ahead > 0 => {
                let peers_quiet_for = self.published_at - self.peers_last_active;
                let poll_interval = (state.gap(pace) / 2)
                    .max(SHORTEST_POLL)
                    .max(peers_quiet_for / 16);
                let poll_from = self.published_at.max(state.earliest_start(pace));
                Some(heartbeat.min(poll_from + poll_interval))
            }
            _ => (!queue.is_empty() || state.in_flight() > 0).then_some(heartbeat),
        }
    }

    pub fn publish(&mut self, now: Moment, state: &HostState, queue: &Queue) -> ReplicaState {
        self.published = self.summary(state, queue);
        self.published_at = now;
        for claim in &mut self.claims {
            claim.is_published = true;
        }
        ReplicaState {
            written: now,
            history: state.history.clone(),
            load: state.load(),
            in_line_since: self.in_line_since,
            waiting: queue.len(),
            origins: Vec::new(),
        }
    }

    /// Takes in the store's answer, if there was one, and returns the claims that hold.
    /// The others wait again, first in turn.
    pub fn apply_peer_states(
        &mut self,
        now: Moment,
        peers: Option<PeerStates>,
        state: &mut HostState,
        queue: &mut Queue,
    ) -> Vec<(TicketId, LeaseId)> {
        let claims = std::mem::take(&mut self.claims);
        for claim in &claims {
            state.release(now, claim.lease);
        }
        let was_tripped = state.breaker().is_tripped();
        let has_reply = peers.is_some();
        if let Some(peers) = peers {
            self.merge_peers(now, peers, state);
        }
        // A claim that has become a probe was not filed as one.
        let may_confirm = has_reply && state.breaker().is_tripped() == was_tripped;

        let mut confirmed = Vec::new();
        let mut place = self.in_line_since;
        for mut claim in claims {
            self.in_line_since = Some(claim.place);
            self.update_peers(state);
            if may_confirm
                && claim.is_published
                && let Some(lease) =
                    state.acquire(claim.granted_at, claim.waiter.pace(), claim.waiter.purpose)
            {
                confirmed.push((claim.ticket, lease));
            } else {
                place = Some(claim.place.min(place.unwrap_or(now)));
                claim.waiter.rank = claim.waiter.rank.min(Rank::First);
                queue.hold(now, claim.ticket, claim.waiter);
            }
        }
        self.in_line_since = place;
        confirmed
    }

    /// What we heard goes stale once we stop listening.
    pub fn forget_others(&mut self, state: &mut HostState) {
        self.peer_places = Vec::new();
        state.peers = Peers::default();
    }

    fn merge_peers(&mut self, now: Moment, peers: PeerStates, state: &mut HostState) {
        if peers.load != state.peers.load || peers.places != self.peer_places {
            self.peers_last_active = now;
        }
        // What came from the others is no news to them.
        let was_published = Watermarks::of(state) == self.published.watermarks;
        state.history.merge(peers.history);
        if was_published {
            self.published.watermarks = Watermarks::of(state);
        }
        self.stored_closure = self.published.watermarks.closure;
        self.peer_places = peers.places;
        state.peers.load = peers.load;
        self.leases_valid_until =
            self.published_at + REPLICA_TIMEOUT.saturating_sub(PUBLISH_INTERVAL);
    }

    fn summary(&self, state: &HostState, queue: &Queue) -> PublishedSummary {
        let mut load = state.load();
        load.has_unwritten &= self.is_spaced_by_start;
        PublishedSummary {
            load,
            watermarks: Watermarks::of(state),
            in_line_since: self.in_line_since,
            is_waiting: !queue.is_empty(),
        }
    }
}
