//! Whose turn it is: clients take turns, and each one's requests go in arrival order.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use super::queue::TicketId;
use crate::rules::target::Scheme;

/// Where on a host a request goes. Each has its own robots.txt, so none waits for another's.
pub type Service = (Scheme, u16);

#[derive(Debug, Default)]
pub struct Rotation {
    /// The next to be served is in front.
    clients: VecDeque<Client>,
}

#[derive(Debug)]
struct Client {
    name: Arc<str>,
    lanes: BTreeMap<Service, BTreeSet<TicketId>>,
}

impl Rotation {
    pub fn insert(&mut self, name: &Arc<str>, service: Service, ticket: TicketId) {
        let position = self.position(name).unwrap_or_else(|| {
            self.clients.push_back(Client {
                name: name.clone(),
                lanes: BTreeMap::new(),
            });
            self.clients.len() - 1
        });
        self.clients[position]
            .lanes
            .entry(service)
            .or_default()
            .insert(ticket);
    }

    pub fn remove(&mut self, name: &str, service: Service, ticket: TicketId) {
        let Some(position) = self.position(name) else {
            return;
        };
        let lanes = &mut self.clients[position].lanes;
        if lanes
            .get_mut(&service)
            .is_some_and(|lane| lane.remove(&ticket) && lane.is_empty())
        {
            lanes.remove(&service);
        }
        if lanes.is_empty() {
            self.clients.remove(position);
        }
    }

    /// Sends a client that has had its turn to the back.
    pub fn served(&mut self, name: &str) {
        let client = self
            .position(name)
            .and_then(|position| self.clients.remove(position));
        self.clients.extend(client);
    }

    /// The first `wanted` ticket in turn. None passes one of its own lane that isn't `ready`.
    pub fn next(
        &self,
        ready: impl Fn(TicketId) -> bool,
        wanted: impl Fn(TicketId) -> bool,
    ) -> Option<TicketId> {
        let first = |lane: &BTreeSet<TicketId>| {
            let mut reachable = lane.iter().copied().take_while(|ticket| ready(*ticket));
            reachable.find(|ticket| wanted(*ticket))
        };
        (self.clients.iter()).find_map(|client| client.lanes.values().filter_map(first).min())
    }

    fn position(&self, name: &str) -> Option<usize> {
        self.clients.iter().position(|client| *client.name == *name)
    }
}
