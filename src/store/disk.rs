//! The embedded store: `state.db` in the state folder. Its times are milliseconds since the Unix
//! epoch, on the wall clock.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use rusqlite::types::Type;
use rusqlite::{Connection, OptionalExtension, Transaction, TransactionBehavior, params};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::sync::Semaphore;

use super::database::{self, Commit, Database, DatabaseError, Durability, Format};
use super::{Lookup, StoredValue};
use crate::rules::budget::Spending;
use crate::rules::directives::DirectiveList;
use crate::rules::groups::GroupHistory;
use crate::rules::pace::fleet::replica_state::ReplicaState;
use crate::rules::pace::history::History;
use crate::rules::robots::state::MAX_ROBOTS_AGE;
use crate::runtime::periodic::spawn_periodic;
use crate::support::clock;
use crate::support::duration::{DAY, HOUR};
use crate::support::time::{ClockOffset, Moment};
use crate::telemetry::metrics::METRICS;

/// The schema. `process` has one row, which detects crashes: `is_running` is set while a process
/// is alone, and so sends requests that it doesn't record. `hosts.unit` is a host's pace key.
const FORMAT: Format = Format {
    version: 1,
    tables: "
        CREATE TABLE process (is_running INTEGER NOT NULL, last_unclean_start INTEGER NOT NULL);
        INSERT INTO process VALUES (0, 0);
        CREATE TABLE hosts (unit TEXT PRIMARY KEY, value BLOB NOT NULL, expires INTEGER NOT NULL);
        CREATE TABLE robots (origin TEXT PRIMARY KEY, value BLOB NOT NULL, written INTEGER NOT NULL);
        CREATE INDEX robots_by_age ON robots (written);",
};

/// A table that files of this version may lack. Releases that don't know it leave it alone. The
/// name of each document ends in the version of its format.
const DOCUMENTS_TABLE: &str =
    "CREATE TABLE IF NOT EXISTS documents (name TEXT PRIMARY KEY, value BLOB NOT NULL)";

/// The same kind of table, for what each budget has used.
const BUDGETS_TABLE: &str = "CREATE TABLE IF NOT EXISTS budgets_v1
    (name TEXT PRIMARY KEY, value BLOB NOT NULL, expires INTEGER NOT NULL)";

/// The same kind of table, for the states that the processes on the folder exchange. Its times are
/// on the machine's clock.
const PEER_HOSTS_TABLE: &str = "CREATE TABLE IF NOT EXISTS peer_hosts_v1
    (unit TEXT, peer TEXT, value BLOB NOT NULL, expires INTEGER NOT NULL, PRIMARY KEY (unit, peer))";

const PUT_HOST: &str = "REPLACE INTO hosts VALUES (?, ?, ?)";
const PUT_BUDGET: &str = "REPLACE INTO budgets_v1 VALUES (?, ?, ?)";
const PUT_DOCUMENT: &str = "REPLACE INTO documents VALUES (?, ?)";

const FILE_NAME: &str = "state.db";
/// How often a row is written again while its write keeps failing, as on a full disk.
const RETRY_INTERVAL: Duration = Duration::from_millis(500);
/// The most memory that copies of robots.txt may hold while they wait to be written.
const MAX_WAITING_BYTES: usize = 64 * 1024 * 1024;

/// Names a row whose write must not be lost.
#[derive(Clone, PartialEq, Eq, Hash)]
enum RowKey {
    /// A host's pace key.
    Host(String),
    Budget(String),
    Document(&'static str),
}

struct Row {
    key: RowKey,
    value: Vec<u8>,
    expires: i64,
}

pub struct Disk {
    pub(super) database: Database,
    /// How many copies of robots.txt are kept, and how many hosts' failed writes are retried.
    max_hosts: usize,
    /// A permit for each byte of [`MAX_WAITING_BYTES`].
    room_for_copies: Arc<Semaphore>,
    /// The latest write of each row, until it is known to have succeeded or has expired.
    unconfirmed: Mutex<HashMap<RowKey, (Arc<Row>, Commit)>>,
}

/// A host's row, as JSON. Its moments are on the wall clock.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct StoredHost {
    #[serde(rename = "history")]
    pub history: History,
    /// Whether a request for a page was in flight when the row was written.
    #[serde(rename = "has_page_out")]
    pub has_page_in_flight: bool,
    /// When the row was written. Version 0.1.0 doesn't say.
    #[serde(rename = "written")]
    pub written: Moment,
}

impl StoredHost {
    /// For how long after its waits have ended a host is still saved. Its next request may owe a longer
    /// gap than its last, such as the Crawl-delay of another host in its group, or another run's delay.
    pub const SAVE_MARGIN: Duration = Duration::from_mins(1);

    /// The history, on this process's clock.
    pub fn into_history(self) -> History {
        let now = clock::now();
        // If the wall clock has been set back, the row seems to come from the future. It then counts as
        // written just now, or its waits would last that much longer.
        let written = self.written.max(now.shifted(clock::wall_offset()));
        let mut history = self.history.shifted(ClockOffset::between(written, now));
        // The page that was in flight ended at an unknown time, so its gap is counted from now.
        if self.has_page_in_flight {
            history.assume_page_ended(now);
        }
        history
    }

    /// How long a row with `history` is kept. We can't know when a page in flight will end.
    pub fn keep_for(history: &History, has_page_in_flight: bool, now: Moment) -> Duration {
        history.keep_for(now) + DAY * u32::from(has_page_in_flight)
    }
}

/// What earlier processes left behind. It is all of that: if a row can't be read, the file is corrupt.
#[derive(Default)]
pub struct RestoredState {
    /// How long ago a process last started after a crash.
    pub unclean_start: Option<Duration>,
    /// The pace key and the stored state of each host that has not expired.
    pub hosts: Vec<(String, StoredHost)>,
    /// The name and the stored spending of each budget whose period has not ended.
    pub budgets: Vec<(String, Spending)>,
    pub directives: DirectiveList,
    /// Its moments are on the wall clock.
    pub groups: Option<GroupHistory>,
    /// Whether this process has [taken the folder over](Disk::take_over).
    pub is_taken_over: bool,
}

impl Disk {
    /// The names of the documents.
    pub const DIRECTIVES: &str = "blocks/1";
    pub const GROUPS: &str = "groups.v1";
    /// Who may change the directives, and for how long.
    pub(super) const LEASE: &str = "directives-lease/1";
    /// How far the wall clock is ahead of the clock of `peer_hosts_v1`.
    pub(super) const PEERS_CLOCK: &str = "peers-clock/1";

    /// If this process `is_first` on the folder, it also tries to [take that over](Self::take_over).
    pub(super) fn open(
        folder: &Path,
        max_hosts: usize,
        is_first: bool,
    ) -> Result<(Arc<Self>, RestoredState), DatabaseError> {
        let (database, restored) =
            Database::open_intact(&folder.join(FILE_NAME), &FORMAT, |it| start(it, is_first))?;
        let disk = Arc::new(Self {
            database,
            max_hosts,
            room_for_copies: Semaphore::new(MAX_WAITING_BYTES).into(),
            unconfirmed: Mutex::default(),
        });
        disk.prune();
        spawn_periodic(HOUR, &disk, Self::prune);
        spawn_periodic(RETRY_INTERVAL, &disk, Self::retry_failed_writes);
        Ok((disk, restored))
    }

    /// Reads what is saved, for a process that can't write to the folder.
    pub fn peek(folder: &Path) -> Result<RestoredState, DatabaseError> {
        let restored = database::read_only(&folder.join(FILE_NAME), &FORMAT, saved_state)?;
        Ok(restored.unwrap_or_default())
    }

    pub fn is_healthy(&self) -> bool {
        self.database.is_healthy()
    }

    /// Queues a write of a host's state, which expires after `keep`. If it fails, it is made again.
    pub fn save_host(&self, pace_key: String, host: &StoredHost, keep: Duration) -> Commit {
        self.save(RowKey::Host(pace_key), host, keep)
    }

    /// Like [`Self::save_host`], for a budget. It is written for each request, so it doesn't wait
    /// for an fsync.
    pub fn save_budget(&self, name: String, spending: &Spending, keep: Duration) -> Commit {
        self.save(RowKey::Budget(name), spending, keep)
    }

    /// Like [`Self::save_host`], for state that belongs to no one host and never expires.
    pub fn save_document(&self, name: &'static str, value: &impl Serialize) -> Commit {
        self.save(RowKey::Document(name), value, Duration::MAX)
    }

    fn save(&self, key: RowKey, value: &impl Serialize, keep: Duration) -> Commit {
        let row = Arc::new(Row {
            key,
            value: to_json(value),
            expires: now().saturating_add(millis(keep)),
        });
        // The lock is held while the write is queued, so that a retry can't overtake it.
        let unconfirmed = &mut *self.unconfirmed.lock();
        let commit = self.write(row.clone());
        unconfirmed.insert(row.key.clone(), (row, commit.clone()));
        commit
    }

    fn write(&self, row: Arc<Row>) -> Commit {
        let durability = match row.key {
            RowKey::Budget(_) => Durability::ProcessCrash,
            RowKey::Host(_) | RowKey::Document(_) => Durability::PowerLoss,
        };
        self.database.write(durability, move |connection| {
            let (sql, values) = match &row.key {
                RowKey::Host(pace_key) => (PUT_HOST, params![*pace_key, row.value, row.expires]),
                RowKey::Budget(name) => (PUT_BUDGET, params![*name, row.value, row.expires]),
                RowKey::Document(name) => (PUT_DOCUMENT, params![*name, row.value]),
            };
            connection.prepare_cached(sql)?.execute(values).map(drop)
        })
    }

    /// Past `max_hosts`, it gives up the hosts' rows that expire first, since the others have more
    /// left to keep to, such as a long pause.
    fn retry_failed_writes(&self) {
        let now = now();
        let unconfirmed = &mut *self.unconfirmed.lock();
        unconfirmed.retain(|_, (row, commit)| !commit.has_succeeded() && now <= row.expires);
        if unconfirmed.len() > self.max_hosts {
            let rows = unconfirmed.values().map(|(row, _)| row.clone());
            let mut hosts: Vec<_> = rows
                .filter(|row| !matches!(row.key, RowKey::Document(_)))
                .collect();
            hosts.sort_unstable_by_key(|row| Reverse(row.expires));
            for row in hosts.iter().skip(self.max_hosts) {
                unconfirmed.remove(&row.key);
            }
        }
        for (row, commit) in unconfirmed.values_mut() {
            if commit.is_finished() && !commit.has_succeeded() {
                *commit = self.write(row.clone());
            }
        }
    }

    /// Queues a write of a copy of robots.txt. `value` is called on the database's thread, and holds
    /// `size` bytes until then. None if that would pass [`MAX_WAITING_BYTES`]: the copy is not saved.
    pub fn save_robots(
        &self,
        name: String,
        size: usize,
        value: impl FnOnce() -> Vec<u8> + Send + 'static,
    ) -> Option<Commit> {
        let size = size.try_into().unwrap_or(u32::MAX);
        let Ok(room) = self.room_for_copies.clone().try_acquire_many_owned(size) else {
            METRICS.store_errors.inc();
            return None;
        };
        let write = move |connection: &Connection| {
            let _room = room;
            connection
                .prepare_cached("REPLACE INTO robots VALUES (?, ?, ?)")?
                .execute(params![name, value(), now()])
                .map(drop)
        };
        Some(self.database.write(Durability::ProcessCrash, write))
    }

    pub async fn load_robots(&self, name: String) -> Lookup {
        let load = move |connection: &Connection| saved_copy(connection, &name);
        let found = self.database.read(load).await;
        found.map_or(Lookup::FAILED, Lookup::complete)
    }

    /// Like [`Self::load_robots`], without taking over the folder. The copy counts as past any TTL.
    pub async fn peek_robots(folder: &Path, name: String) -> Lookup {
        let path = folder.join(FILE_NAME);
        let peek = move || database::read_only(&path, &FORMAT, |it| saved_copy(it, &name));
        let Ok(Ok(found)) = tokio::task::spawn_blocking(peek).await else {
            return Lookup::FAILED;
        };
        Lookup::complete(found.flatten().map(|copy| StoredValue {
            age: copy.age.max(DAY),
            ..copy
        }))
    }

    /// For a process that has become the only one: moves the peers' states into `hosts`, marks that
    /// requests will go unrecorded, and reads all that is saved.
    pub async fn take_over(&self) -> Option<RestoredState> {
        self.database
            .update(Durability::ProcessCrash, take_over)
            .await
    }

    /// Reads what is saved by now, for a process that has waited for the one that was alone.
    pub async fn reread(&self) -> Option<RestoredState> {
        self.database.read(saved_state).await
    }

    /// Tells the other processes, and the next, that the one that was alone has saved or published all.
    pub async fn mark_all_recorded(&self) {
        let mark =
            |connection: &Connection| connection.execute_batch("UPDATE process SET is_running = 0");
        self.database
            .write(Durability::PowerLoss, mark)
            .wait()
            .await;
    }

    /// Deletes expired hosts and budgets, and the copies of robots.txt that are too old or beyond `max_hosts`.
    fn prune(&self) {
        let max_copies = i64::try_from(self.max_hosts).unwrap_or(i64::MAX);
        self.database
            .write(Durability::ProcessCrash, move |connection| {
                connection.execute("DELETE FROM hosts WHERE expires < ?", [now()])?;
                connection.execute("DELETE FROM budgets_v1 WHERE expires < ?", [now()])?;
                connection.execute(
                    "DELETE FROM peer_hosts_v1 WHERE expires < ?",
                    [machine_time()],
                )?;
                let sql = "DELETE FROM robots WHERE written < max(?, coalesce(
                (SELECT written FROM robots ORDER BY written DESC LIMIT 1 OFFSET ?), 0))";
                connection
                    .execute(sql, [now() - millis(MAX_ROBOTS_AGE), max_copies - 1])
                    .map(drop)
            });
    }
}

/// Adds the tables that the file lacks, and reads what is saved.
fn start(connection: &Connection, is_first: bool) -> rusqlite::Result<RestoredState> {
    if !connection.table_exists(None, "documents")? {
        // Migration: clamp timestamps that are in the future.
        connection.execute("UPDATE robots SET written = ?1 WHERE written > ?1", [now()])?;
    }
    for table in [DOCUMENTS_TABLE, BUDGETS_TABLE, PEER_HOSTS_TABLE] {
        connection.execute_batch(table)?;
    }
    let take_over = || {
        let transaction = Transaction::new_unchecked(connection, TransactionBehavior::Immediate)?;
        let restored = take_over(&transaction)?;
        transaction.commit().map(|()| restored)
    };
    match is_first.then(take_over) {
        // If the disk is full, the takeover is tried again later.
        Some(Err(error)) if !database::is_corrupt(&error) => saved_state(connection),
        Some(result) => result,
        None => saved_state(connection),
    }
}

/// See [`Disk::take_over`].
fn take_over(connection: &Connection) -> rusqlite::Result<RestoredState> {
    if let Some(to_wall_clock) = document(connection, Disk::PEERS_CLOCK)? {
        let states = "SELECT unit, value FROM peer_hosts_v1 WHERE expires > ?";
        for (pace_key, state) in json_rows::<ReplicaState>(connection, states, 0)? {
            merge_into_hosts(connection, &pace_key, state.shifted(to_wall_clock))?;
        }
    }
    connection.execute_batch("DELETE FROM peer_hosts_v1")?;
    let mut restored = saved_state(connection)?;
    let sql = "UPDATE process SET last_unclean_start = iif(is_running, ?, last_unclean_start), is_running = 1";
    // The time is rounded up, because a gap is counted from it and must not end early.
    connection.execute(sql, [now() + 1])?;
    restored.is_taken_over = true;
    Ok(restored)
}

/// Merges a peer's `state`, whose moments are on the wall clock, into its host's row.
fn merge_into_hosts(
    connection: &Connection,
    pace_key: &str,
    state: ReplicaState,
) -> rusqlite::Result<()> {
    let wall_time = Moment::EPOCH + clock::since_epoch();
    let is_in_flight = state.load.in_flight > 0;
    if !is_in_flight && state.history.worth_keeping_until() + StoredHost::SAVE_MARGIN < wall_time {
        return Ok(());
    }
    let sql = "SELECT unit, value FROM hosts WHERE unit = ?";
    let mut row: StoredHost = json_value(connection, sql, pace_key)?.unwrap_or_default();
    row.history.merge(state.history);
    row.has_page_in_flight |= is_in_flight;
    row.written = row.written.max(state.written);
    let keep = StoredHost::keep_for(&row.history, row.has_page_in_flight, wall_time);
    let expires = now().saturating_add(millis(keep));
    let mut statement = connection.prepare_cached(PUT_HOST)?;
    (statement.execute(params![pace_key, to_json(&row), expires])).map(drop)
}

fn saved_state(connection: &Connection) -> rusqlite::Result<RestoredState> {
    let sql = "SELECT iif(is_running, ?, last_unclean_start) FROM process";
    let unclean_start: i64 = connection.query_row(sql, [i64::MAX], |row| row.get(0))?;
    let hosts = "SELECT unit, value FROM hosts WHERE expires >= ?";
    let mut state = RestoredState {
        unclean_start: (unclean_start > 0).then(|| age_of(unclean_start)),
        hosts: json_rows(connection, hosts, now())?,
        ..RestoredState::default()
    };
    if connection.table_exists(None, "budgets_v1")? {
        let budgets = "SELECT name, value FROM budgets_v1 WHERE expires >= ?";
        state.budgets = json_rows(connection, budgets, now())?;
    }
    if connection.table_exists(None, "documents")? {
        state.directives = saved_directives(connection)?;
        state.groups = document(connection, Disk::GROUPS)?;
    }
    Ok(state)
}

pub(super) fn saved_directives(connection: &Connection) -> rusqlite::Result<DirectiveList> {
    Ok(document(connection, Disk::DIRECTIVES)?.unwrap_or_default())
}

pub(super) fn saved_budget(connection: &Connection, name: &str) -> rusqlite::Result<Spending> {
    let sql = "SELECT name, value FROM budgets_v1 WHERE name = ?";
    Ok(json_value(connection, sql, name)?.unwrap_or_default())
}

pub(super) fn put_budget(
    connection: &Connection,
    name: &str,
    spending: &Spending,
) -> rusqlite::Result<()> {
    let row = params![name, to_json(spending), millis(spending.ends)];
    connection
        .prepare_cached(PUT_BUDGET)?
        .execute(row)
        .map(drop)
}

pub(super) fn put_document(
    connection: &Connection,
    name: &str,
    value: &impl Serialize,
) -> rusqlite::Result<()> {
    (connection.execute(PUT_DOCUMENT, params![name, to_json(value)])).map(drop)
}

pub(super) fn document<T: DeserializeOwned>(
    connection: &Connection,
    name: &str,
) -> rusqlite::Result<Option<T>> {
    json_value(
        connection,
        "SELECT name, value FROM documents WHERE name = ?",
        name,
    )
}

fn to_json(value: &impl Serialize) -> Vec<u8> {
    serde_json::to_vec(value).unwrap_or_default()
}

/// Like [`json_rows`], for a query with one row at most.
fn json_value<T: DeserializeOwned>(
    connection: &Connection,
    sql: &str,
    name: &str,
) -> rusqlite::Result<Option<T>> {
    Ok(json_rows(connection, sql, name)?
        .pop()
        .map(|(_, value)| value))
}

/// Runs a query whose rows are a name and a value in JSON.
fn json_rows<T: DeserializeOwned>(
    connection: &Connection,
    sql: &str,
    parameter: impl rusqlite::ToSql,
) -> rusqlite::Result<Vec<(String, T)>> {
    let read = |row: &rusqlite::Row<'_>| {
        let value = serde_json::from_slice(&row.get::<_, Vec<u8>>(1)?).map_err(|error| {
            rusqlite::Error::FromSqlConversionFailure(1, Type::Blob, error.into())
        })?;
        Ok((row.get(0)?, value))
    };
    connection
        .prepare_cached(sql)?
        .query_map([parameter], read)?
        .collect()
}

fn saved_copy(connection: &Connection, name: &str) -> rusqlite::Result<Option<StoredValue>> {
    let read = |row: &rusqlite::Row<'_>| {
        let written: i64 = row.get(1)?;
        Ok(StoredValue {
            value: row.get(0)?,
            // If the wall clock has been set back since, the copy may be of any age. It then
            // counts as past any TTL, and still serves if the site's can't be fetched.
            age: if written > now() {
                DAY
            } else {
                age_of(written)
            },
        })
    };
    connection
        .prepare_cached("SELECT value, written FROM robots WHERE origin = ?")?
        .query_row([name], read)
        .optional()
}

/// Like [`now`], on the machine's clock.
pub(super) fn machine_time() -> i64 {
    millis(clock::now().shifted(clock::machine_offset()) - Moment::EPOCH)
}

fn now() -> i64 {
    millis(clock::since_epoch())
}

pub(super) fn millis(duration: Duration) -> i64 {
    duration.as_millis().try_into().unwrap_or(i64::MAX)
}

fn age_of(time: i64) -> Duration {
    Duration::from_millis(now().saturating_sub(time).try_into().unwrap_or(0))
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use tempfile::TempDir;

    use super::*;

    fn open(max_hosts: usize) -> (TempDir, Arc<Disk>) {
        let folder = tempfile::tempdir().unwrap();
        let (disk, _) = Disk::open(folder.path(), max_hosts, true).unwrap();
        (folder, disk)
    }

    /// Runs `sql` after the writes that are queued, and returns the first column of its rows.
    fn run(disk: &Disk, sql: &str) -> Vec<String> {
        let sql = sql.to_owned();
        let (sender, answer) = mpsc::channel();
        disk.database
            .write(Durability::ProcessCrash, move |connection| {
                let mut statement = connection.prepare(&sql)?;
                let rows: Result<_, _> = statement.query_map([], |row| row.get(0))?.collect();
                sender.send(rows?).unwrap();
                Ok(())
            });
        answer.recv().unwrap()
    }

    #[tokio::test]
    async fn pruning_drops_expired_hosts_and_copies_past_30_days_or_max_hosts() {
        for (max_hosts, kept) in [(10, &["01", "02", "29"][..]), (2, &["01", "02"])] {
            let (_folder, disk) = open(max_hosts);
            for days in [29, 1, 31, 2] {
                let written = now() - millis(DAY * days);
                run(
                    &disk,
                    &format!("INSERT INTO robots VALUES ('{days:02}', x'', {written})"),
                );
            }
            run(&disk, "INSERT INTO hosts VALUES ('expired', x'', 1)");
            disk.save_host("live".into(), &StoredHost::default(), HOUR);
            disk.prune();
            assert_eq!(
                run(&disk, "SELECT origin FROM robots ORDER BY origin"),
                kept
            );
            assert_eq!(run(&disk, "SELECT unit FROM hosts"), ["live"]);
        }
    }

    #[tokio::test]
    async fn a_copy_is_not_saved_while_64_mib_wait_to_be_written() {
        let (_folder, disk) = open(10);
        let (release, released) = mpsc::channel::<()>();
        disk.save_robots("slow".into(), (64 << 20) - 1, move || {
            released.recv().ok();
            Vec::new()
        });
        disk.save_robots("fits".into(), 1, Vec::new);
        disk.save_robots("lost".into(), 1, Vec::new);
        drop(release);
        let saved = || run(&disk, "SELECT origin FROM robots ORDER BY origin");
        assert_eq!(saved(), ["fits", "slow"]);
        disk.save_robots("later".into(), 64 << 20, Vec::new);
        assert_eq!(saved(), ["fits", "later", "slow"]);
    }

    #[tokio::test]
    async fn of_failed_writes_only_the_max_hosts_that_expire_last_are_retried() {
        let (_folder, disk) = open(2);
        run(&disk, "ALTER TABLE hosts RENAME TO away");
        let commits = [2, 1, 3]
            .map(|hours| disk.save_host(hours.to_string(), &StoredHost::default(), HOUR * hours));
        // Nothing is awaited, so the periodic retry never runs.
        while !commits.iter().all(Commit::is_finished) {
            std::thread::yield_now();
        }
        run(&disk, "ALTER TABLE away RENAME TO hosts");
        disk.retry_failed_writes();
        assert_eq!(
            run(&disk, "SELECT unit FROM hosts ORDER BY unit"),
            ["2", "3"]
        );
    }
}
