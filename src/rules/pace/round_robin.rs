//! Round-robin scheduling among a host's clients. Each client's requests go in arrival order.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use super::queue::TicketId;
use crate::rules::target::Scheme;

/// A scheme and port on the host. Each endpoint has its own robots.txt, so its requests are queued
/// apart and never wait for another endpoint's file.
pub type Endpoint = (Scheme, u16);

#[derive(Debug, Default)]
pub struct RoundRobin {
    /// The clients that have requests waiting. The next to be served is in front.
    clients: VecDeque<ClientQueue>,
}

#[derive(Debug)]
struct ClientQueue {
    fairness_key: Arc<str>,
    endpoints: BTreeMap<Endpoint, BTreeSet<TicketId>>,
}

impl RoundRobin {
    pub const fn new() -> Self {
        Self {
            clients: VecDeque::new(),
        }
    }

    pub fn insert(&mut self, fairness_key: &Arc<str>, endpoint: Endpoint, ticket: TicketId) {
        let position = self.position(fairness_key).unwrap_or_else(|| {
            self.clients.push_back(ClientQueue {
                fairness_key: fairness_key.clone(),
                endpoints: BTreeMap::new(),
            });
            self.clients.len() - 1
        });
        self.clients[position]
            .endpoints
            .entry(endpoint)
            .or_default()
            .insert(ticket);
    }

    pub fn remove(&mut self, fairness_key: &str, endpoint: Endpoint, ticket: TicketId) {
        let Some(position) = self.position(fairness_key) else {
            return;
        };
        let endpoints = &mut self.clients[position].endpoints;
        if endpoints
            .get_mut(&endpoint)
            .is_some_and(|tickets| tickets.remove(&ticket) && tickets.is_empty())
        {
            endpoints.remove(&endpoint);
        }
        if endpoints.is_empty() {
            self.clients.remove(position);
        }
    }

    /// Moves a client that has just had a turn to the back.
    pub fn served(&mut self, fairness_key: &str) {
        let client = self
            .position(fairness_key)
            .and_then(|position| self.clients.remove(position));
        self.clients.extend(client);
    }

    /// The first `wanted` ticket in serving order.
    ///
    /// A ticket that isn't `ready` blocks the later tickets of the same client and endpoint, which
    /// keeps them in arrival order. One that is merely not `wanted` is skipped.
    pub fn next(
        &self,
        ready: impl Fn(TicketId) -> bool,
        wanted: impl Fn(TicketId) -> bool,
    ) -> Option<TicketId> {
        let first = |tickets: &BTreeSet<TicketId>| {
            let mut reachable = tickets.iter().copied().take_while(|ticket| ready(*ticket));
            reachable.find(|ticket| wanted(*ticket))
        };
        self.clients
            .iter()
            .find_map(|client| client.endpoints.values().filter_map(first).min())
    }

    fn position(&self, fairness_key: &str) -> Option<usize> {
        self.clients
            .iter()
            .position(|client| *client.fairness_key == *fairness_key)
    }
}
