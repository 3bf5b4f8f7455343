//! The operations of the fleet's protocol, as transactions on `state.db`.
//!
//! Peers' states are on the [machine's clock](clock::machine_offset), since the wall clock may be set.

use std::ops::Range;
use std::time::Duration;

use rusqlite::{Connection, OptionalExtension, params};

use super::FolderStore;
use crate::rules::budget::{self, Charge, Spending};
use crate::rules::directives::DirectiveList;
use crate::rules::pace::fleet::replica_state::ReplicaStates;
use crate::store::database::Durability;
use crate::store::disk::{self, Disk, millis};
use crate::store::fleet::{FleetStore, MAX_SNAPSHOT_HOSTS, Replica};
use crate::support::clock;
use crate::support::future::BoxFuture;
use crate::support::time::{ClockOffset, Moment};

/// The smallest move of the wall clock against the machine's that is saved.
const CLOCK_TOLERANCE: Duration = Duration::from_micros(100);

impl FolderStore {
    /// Reads the revision of the directives. After an outage, it also finds out whether that is over.
    pub async fn ping(&self) {
        // SQLite gives the row that replaces another a new id.
        let sql = "SELECT rowid FROM documents WHERE name = ?";
        let read = move |connection: &Connection| {
            let mut statement = connection.prepare_cached(sql)?;
            (statement.query_row([Disk::DIRECTIVES], |row| row.get::<_, i64>(0))).optional()
        };
        if let Some(Some(revision)) = self.disk.database.read(read).await {
            self.replica.note_directives_revision(revision.to_string());
        }
        let was_up = self.replica.is_up();
        match self.save_clock(!was_up).await {
            Some(()) if was_up => {}
            Some(()) => self.set_up(None),
            None => self.set_down(),
        }
    }

    /// Saves how far the wall clock is ahead of the machine's, if that has changed or `is_forced`.
    /// With that, the peers' states can be read after the machine's next start.
    pub async fn save_clock(&self, is_forced: bool) -> Option<()> {
        let offset = clock::wall_offset() + -clock::machine_offset();
        let saved = self.saved_clock.lock().filter(|_| !is_forced);
        if saved.is_none_or(|saved| saved.distance(offset) > CLOCK_TOLERANCE) {
            let save = move |it: &Connection| disk::put_document(it, Disk::PEERS_CLOCK, &offset);
            (self.disk.database.update(Durability::ProcessCrash, save)).await?;
            *self.saved_clock.lock() = Some(offset);
        }
        Some(())
    }
}

impl FleetStore for FolderStore {
    fn replica(&self) -> &Replica {
        &self.replica
    }

    fn offset(&self) -> ClockOffset {
        clock::machine_offset()
    }

    fn is_alone(&self, now: Moment) -> bool {
        now < self.alone_until.load()
    }

    fn exchange<'a>(
        &'a self,
        pace_key: &'a str,
        state: Vec<u8>,
        keep: Duration,
        expired: ReplicaStates,
    ) -> BoxFuture<'a, Option<ReplicaStates>> {
        let (pace_key, name) = (pace_key.to_owned(), self.replica.name.clone());
        let exchange = move |connection: &Connection| {
            let states = states_of(connection, &pace_key)?;
            let end = disk::machine_time().saturating_add(millis(keep));
            connection
                .prepare_cached("REPLACE INTO peer_hosts_v1 VALUES (?, ?, ?, ?)")?
                .execute(params![pace_key, name, state, end])?;
            for (peer, state) in expired {
                let sql = "DELETE FROM peer_hosts_v1 WHERE unit = ? AND peer = ? AND value = ?";
                connection.execute(sql, params![pace_key, peer, state])?;
            }
            Ok(states)
        };
        Box::pin(async {
            self.replica.is_up().then_some(())?;
            let database = &self.disk.database;
            let states = database.update(Durability::ProcessCrash, exchange).await;
            states.is_none().then(|| self.set_down());
            states
        })
    }

    fn replica_states<'a>(&'a self, pace_key: &'a str) -> BoxFuture<'a, Option<ReplicaStates>> {
        let pace_key = pace_key.to_owned();
        Box::pin((self.disk.database).read(move |connection| states_of(connection, &pace_key)))
    }

    fn snapshot(&self) -> BoxFuture<'_, Vec<(String, ReplicaStates)>> {
        let read = |connection: &Connection| {
            let mut units = connection.prepare("SELECT DISTINCT unit FROM peer_hosts_v1")?;
            let units = units.query_map([], |row| row.get::<_, String>(0))?;
            let with_states = |unit: String| states_of(connection, &unit).map(|all| (unit, all));
            let hosts = units
                .take(MAX_SNAPSHOT_HOSTS)
                .map(|unit| with_states(unit?));
            hosts
                .filter(|host| !matches!(host, Ok((_, all)) if all.is_empty()))
                .collect()
        };
        Box::pin(async move { self.disk.database.read(read).await.unwrap_or_default() })
    }

    fn charge<'a>(
        &'a self,
        charges: &'a [Charge],
        wants_request: bool,
    ) -> BoxFuture<'a, Option<(bool, Vec<Spending>)>> {
        let mut charges = charges.to_vec();
        // Each length of period has its own row, so that a peer's short one can't reset a long one.
        // The row under the spender's plain key has the latest count, for the next process to start from.
        let row = |it: &Charge| format!("{}ms:{}", it.budget.per.as_millis(), it.spender.key());
        let charge = move |connection: &Connection| {
            let now = clock::since_epoch();
            let mut spendings = Vec::new();
            for charge in &mut charges {
                let stored = disk::saved_budget(connection, &row(charge))?;
                if stored.ends > now {
                    charge.known = stored;
                }
                spendings.push(stored);
            }
            let is_taken = budget::charge(&mut spendings, &charges, wants_request, now);
            for (charge, spending) in charges.iter().zip(&spendings) {
                disk::put_budget(connection, &row(charge), spending)?;
                disk::put_budget(connection, &charge.spender.key(), spending)?;
            }
            Ok((is_taken, spendings))
        };
        Box::pin(self.disk.database.update(Durability::ProcessCrash, charge))
    }

    fn read_directives(&self) -> BoxFuture<'_, Option<DirectiveList>> {
        Box::pin(self.disk.database.read(disk::saved_directives))
    }

    fn merge_directives(&self, mut list: DirectiveList) -> BoxFuture<'_, Option<()>> {
        let merge = move |connection: &Connection| {
            list.merge(&disk::saved_directives(connection)?);
            list.prune(clock::since_epoch());
            disk::put_document(connection, Disk::DIRECTIVES, &list)
        };
        Box::pin(self.disk.database.update(Durability::PowerLoss, merge))
    }

    fn lease_directives(&self, holder: u64, length: Duration) -> BoxFuture<'_, Option<bool>> {
        let lease = move |connection: &Connection| {
            let now = disk::machine_time();
            let held: Option<(u64, Range<i64>)> = disk::document(connection, Disk::LEASE)?;
            if held.is_some_and(|(other, term)| other != holder && term.contains(&now)) {
                return Ok(false);
            }
            let term = now..now.saturating_add(millis(length));
            disk::put_document(connection, Disk::LEASE, &(holder, term)).map(|()| true)
        };
        Box::pin(self.disk.database.update(Durability::ProcessCrash, lease))
    }
}

fn states_of(connection: &Connection, pace_key: &str) -> rusqlite::Result<ReplicaStates> {
    connection
        .prepare_cached("SELECT peer, value FROM peer_hosts_v1 WHERE unit = ? AND expires >= ?")?
        .query_map(params![pace_key, disk::machine_time()], |row| {
            row.try_into()
        })?
        .collect()
}
