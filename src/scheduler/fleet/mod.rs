//! Pacing as one of several replicas. Each gate mirrors what the others know of its host.

mod sync;

use std::collections::HashMap;
use std::sync::{Arc, Weak};

pub use self::sync::Uplink;
use super::{Gate, Pacer, Status};
use crate::rules::pace::fleet::replica_state::Others;
use crate::rules::pace_key::Unit;
use crate::rules::target::Target;
use crate::store::{Accounts, Link, Valkey};
use crate::support::clock::Moment;

/// What the other replicas know of each host. Empty outside a fleet.
#[derive(Default)]
pub struct Survey(HashMap<Unit, Accounts>);

impl Pacer {
    /// A host as the whole fleet sees it, if any replica knows it.
    pub async fn look_up(&self, unit: &Unit) -> Option<Status> {
        let own = self.find(unit).map(|gate| gate.status());
        let accounts = match &self.store.valkey {
            Some(valkey) => valkey.accounts(unit.as_str()).await.unwrap_or_default(),
            None => Accounts::new(),
        };
        let known =
            own.or_else(|| (!accounts.is_empty()).then(|| Status::unasked(unit.clone())))?;
        Some(self.with_others(known, Some(accounts)))
    }

    pub async fn survey(&self) -> Survey {
        let Some(valkey) = &self.store.valkey else {
            return Survey::default();
        };
        let hosts = valkey.survey().await.into_iter();
        Survey(
            hosts
                .map(|(name, accounts)| (Unit::named(&name), accounts))
                .collect(),
        )
    }

    /// Every host that is `wanted`, as the whole fleet sees it.
    pub fn each_status(
        &self,
        Survey(mut hosts): Survey,
        wanted: impl Fn(&Unit) -> bool,
        mut visit: impl FnMut(Status),
    ) {
        self.each_gate(|gate| {
            if wanted(&gate.unit) {
                visit(self.with_others(gate.status(), hosts.remove(&gate.unit)));
            }
        });
        for (unit, accounts) in hosts.into_iter().filter(|(unit, _)| wanted(unit)) {
            visit(self.with_others(Status::unasked(unit), Some(accounts)));
        }
    }

    fn with_others(&self, mut status: Status, accounts: Option<Accounts>) -> Status {
        let Some((valkey, accounts)) = self.store.valkey.as_ref().zip(accounts) else {
            return status;
        };
        let others = Others::read(accounts, &valkey.name, Moment::now(), -valkey.shift());
        status.history.merge(others.history);
        status.waiting = status.waiting.saturating_add(others.waiting);
        status.in_flight = status.in_flight.saturating_add(others.load.in_flight);
        for Target { origin, .. } in others
            .origins
            .iter()
            .filter_map(|origin| Target::parse(origin).ok())
        {
            if !status.origins.contains(&origin) {
                status.origins.push(origin);
            }
        }
        status
    }

    /// Files again the account of each host that is owed anything.
    pub(super) async fn tell_fleet(&self) {
        let (now, mut gates) = (Moment::now(), Vec::<Arc<Gate>>::new());
        for gate in &self.gates {
            gates.extend(gate.has_something_to_say(now).then(|| gate.clone()));
        }
        // Closed hosts first, since the others wait only a moment for this.
        gates.sort_by_cached_key(|gate| gate.closed_until() <= now);
        for batch in gates.chunks(1000) {
            for done in batch
                .iter()
                .filter_map(Gate::call_exchange)
                .collect::<Vec<_>>()
            {
                done.await.ok();
            }
        }
    }
}

/// A store that comes back may have lost what it was told.
pub(super) async fn refill_after_outages(pacer: Weak<Pacer>, valkey: Arc<Valkey>) {
    let mut links = valkey.links();
    links.mark_changed();
    while links.changed().await.is_ok()
        && let Some(pacer) = pacer.upgrade()
    {
        if matches!(valkey.link(), Link::Up(_)) {
            pacer.tell_fleet().await;
        }
    }
}
