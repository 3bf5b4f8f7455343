//! The fleet's shared store, in Valkey or Redis. Each host is a hash, with one field for each
//! replica that holds that replica's state of the host.
//!
//! A replica writes only its own field, and reads the others in the same atomic script. So writes
//! never conflict, and when two replicas claim a turn together, the later always sees the earlier.
//!
//! With compare-and-swap on one value, a replica further from the store would lose every race.

mod budgets;
mod connection;
mod directives;
mod error;
mod locator;
mod scripts;
mod session;

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwapOption;
use memchr::memmem;
use parking_lot::Mutex;
use redis::RedisResult;
use rustls::pki_types::CertificateDer;
use tracing::error;

use self::connection::StoreConnection;
use self::error::StoreError;
use self::locator::ServerLocator;
use self::session::{LOST_KEYS, STORE_TIMEOUT, StoreSession, with_timeout};
use super::fleet::{FleetStore, Link, MAX_SNAPSHOT_HOSTS, Replica};
use super::{Lookup, StoredValue};
use crate::config::{OnOutage, StoreSettings, StoreUrl};
use crate::rules::budget::{Charge, Spending};
use crate::rules::directives::DirectiveList;
use crate::rules::pace::fleet::replica_state::ReplicaStates;
use crate::rules::robots::state::MAX_ROBOTS_AGE;
use crate::support::clock::{self, OffsetEstimate};
use crate::support::duration::DAY;
use crate::support::future::BoxFuture;
use crate::support::log_throttle::LogThrottle;
use crate::support::time::{ClockOffset, Moment};
use crate::telemetry::metrics::METRICS;

/// The version of the stored format. It is part of every key.
const FORMAT: &str = "v1";
/// How many keys one `SCAN` looks at.
const SCAN_SIZE: usize = 500;
/// If the offset of the store's clock moves by more than this in a session, the clock has jumped.
const MAX_CLOCK_STEP: Duration = Duration::from_secs(1);

/// The reply to the store's `TIME` command: seconds since the Unix epoch, and microseconds.
type Time = (u64, u64);

/// The client for the shared store. Its operations fail at once while the store is down.
pub struct Valkey {
    pub settings: StoreSettings,
    /// Its name is its field in each host's hash.
    replica: Replica,
    url: StoreUrl,
    /// None while the store is down.
    session: ArcSwapOption<StoreSession>,
    /// Why the last session ended.
    last_error: Mutex<Option<StoreError>>,
    /// The offset from our clock to the store's.
    clock: OffsetEstimate,
    log_throttle: LogThrottle,
}

impl Valkey {
    /// Starts a task that connects to the store, and reconnects after each failure. None if the
    /// settings name no store.
    pub fn start(
        settings: &StoreSettings,
        extra_roots: &[CertificateDer<'static>],
    ) -> RedisResult<Option<Arc<Self>>> {
        let Some(url) = settings.url.clone() else {
            return Ok(None);
        };
        let locator = ServerLocator::new(&url, extra_roots)?;
        let valkey = Arc::new(Self {
            settings: settings.clone(),
            replica: Replica::new(shares_in_outage(settings)),
            url,
            session: ArcSwapOption::empty(),
            last_error: Mutex::default(),
            clock: OffsetEstimate::default(),
            log_throttle: LogThrottle::default(),
        });
        tokio::spawn(valkey.clone().stay_connected(locator));
        Ok(Some(valkey))
    }

    /// When the store last started out empty. None while it is down.
    pub fn epoch(&self) -> Option<u64> {
        Some(self.session.load().as_ref()?.store_epoch)
    }

    /// Waits up to [`STORE_TIMEOUT`] for a connection and then, if there is one, until the store's
    /// contents can be trusted.
    pub async fn wait_until_trusted(&self) {
        let mut link = self.replica.link.subscribe();
        let is_up = link.wait_for(|link| matches!(link, Link::Up { .. }));
        tokio::time::timeout(STORE_TIMEOUT, is_up).await.ok();
        if let Link::Up { trusted_from, .. } = { *link.borrow() } {
            clock::sleep_until(trusted_from).await;
        }
    }

    /// Says what is wrong if the store has answered, but this replica can't work with it.
    pub async fn misfit(&self) -> Option<String> {
        let last_error = self.last_error.lock().clone();
        if let Some(error @ StoreError::CrossSlot) = last_error.filter(|_| !self.replica.is_up()) {
            return Some(format!("the store {} {error}", self.url));
        }
        // Such states stay for a while after an upgrade, but only a running replica renews them.
        let before = self.states_of_first_release().await;
        if before.is_empty() {
            return None;
        }
        tokio::time::sleep(STORE_TIMEOUT).await;
        (!self.states_of_first_release().await.is_subset(&before)).then(|| {
            format!(
                "a replica of version 0.1.0 is using the store {}, and knows nothing of our quotas, \
                 budgets and blocks; stop all such replicas first, or upgrade them to 0.2.0",
                self.url
            )
        })
    }

    /// Those among the first hosts' states that lack a field which every later version writes.
    async fn states_of_first_release(&self) -> HashSet<Vec<u8>> {
        let hosts = self.scan_hosts(SCAN_SIZE).await.into_iter();
        let states = hosts.flat_map(|(_, states)| states).map(|(_, json)| json);
        states
            .filter(|json| memmem::find(json, b"\"last_robots\"").is_none())
            .collect()
    }

    /// Reads the states of about `limit` hosts, or as many as it can within [`STORE_TIMEOUT`].
    async fn scan_hosts(&self, limit: usize) -> Vec<(String, ReplicaStates)> {
        let key_prefix = self.key("host:", "");
        let deadline = clock::now() + STORE_TIMEOUT;
        let page = async |mut connection: StoreConnection, cursor: u64| {
            let mut scan = redis::cmd("SCAN");
            scan.arg(cursor)
                .arg("MATCH")
                .arg(format!("{key_prefix}*"))
                .arg("COUNT")
                .arg(SCAN_SIZE);
            let (cursor, keys): (u64, Vec<String>) = scan.query_async(&mut connection).await?;
            let mut reads = redis::pipe();
            for key in &keys {
                reads.hgetall(key);
            }
            let replica_states: Vec<ReplicaStates> = if keys.is_empty() {
                Vec::new()
            } else {
                reads.query_async(&mut connection).await?
            };
            let pace_keys = keys
                .into_iter()
                .map(|mut key| key.split_off(key_prefix.len()));
            Ok((cursor, pace_keys.zip(replica_states).collect::<Vec<_>>()))
        };
        let mut hosts = Vec::new();
        let mut cursor = 0;
        while let Some((next, found)) = self.query(|connection, _| page(connection, cursor)).await {
            hosts.extend(found);
            cursor = next;
            if cursor == 0 || hosts.len() >= limit || clock::now() > deadline {
                break;
            }
        }
        hosts
    }

    /// Reads a copy of robots.txt. Its age is worked out from the time that its key has left to
    /// live.
    pub async fn load_robots(&self, name: &str) -> Lookup {
        let key = self.key("robots:", name);
        let mut reads = redis::pipe();
        reads.get(&key).pttl(&key);
        let read = async |mut connection, _| reads.query_async(&mut connection).await;
        let Some((value, ttl)): Option<(Option<Vec<u8>>, i64)> = self.query(read).await else {
            return Lookup::FAILED;
        };
        // A key that never expires may be of any age.
        let ttl = ttl.try_into().map_or(DAY, Duration::from_millis);
        let age = MAX_ROBOTS_AGE.saturating_sub(ttl);
        Lookup::complete(value.map(|value| StoredValue { value, age }))
    }

    pub async fn save_robots(&self, name: &str, value: &[u8]) {
        let command = redis::Cmd::pset_ex(self.key("robots:", name), value, millis(MAX_ROBOTS_AGE));
        self.query(async |mut connection, _| command.exec_async(&mut connection).await)
            .await;
    }

    /// Saves a copy of robots.txt that is already `age` old, unless the store has one.
    pub async fn restore_robots(&self, name: &str, value: &[u8], age: Duration) {
        let ttl = millis(MAX_ROBOTS_AGE.saturating_sub(age)).max(1);
        let mut command = redis::cmd("SET");
        command
            .arg(self.key("robots:", name))
            .arg(value)
            .arg("NX")
            .arg("PX")
            .arg(ttl);
        self.query(async |mut connection, _| command.exec_async(&mut connection).await)
            .await;
    }

    /// Puts up our `note` on the board `name`, where it stays for `keep`. Returns the other replicas'
    /// names and notes.
    pub async fn post(
        &self,
        name: &str,
        note: &[u8],
        keep: Duration,
    ) -> Option<Vec<(String, Vec<u8>)>> {
        let mut script = scripts::POST.key(self.key("board:", name));
        script.arg(&self.replica.name).arg(note).arg(millis(keep));
        self.query(async |mut connection, _| script.invoke_async(&mut connection).await)
            .await
    }

    /// Runs `operation` with the session's connection and store epoch. None if it fails, or if the
    /// store is down.
    ///
    /// A failure ends the session, because a write may have been lost. The exception is a command
    /// that the store has turned down unrun.
    async fn query<T, F>(&self, operation: impl FnOnce(StoreConnection, u64) -> F) -> Option<T>
    where
        F: Future<Output = RedisResult<T>>,
    {
        let session = self.session.load_full()?;
        match with_timeout(operation(session.connection.clone(), session.store_epoch)).await {
            Ok(value) => Some(value),
            Err(denial @ (StoreError::Denied(_) | StoreError::Moving)) => {
                METRICS.store_errors.inc();
                // The text after the error's code may name a key, and so differ each time.
                if self
                    .log_throttle
                    .allow(denial.to_string().split(':').nth(1))
                {
                    error!("the store {} {denial}", self.url);
                }
                None
            }
            Err(cause) => {
                session.failures.try_send(cause).ok();
                // Wait for the session to end, so that the caller doesn't try it again.
                session.failures.closed().await;
                None
            }
        }
    }

    fn key(&self, kind: &str, name: &str) -> String {
        format!("{}:{FORMAT}:{kind}{name}", self.settings.prefix)
    }

    /// Updates the clock offset from a `TIME` reply to a call that began at `before`.
    ///
    /// Returns false if the store's clock has jumped. The times in the store are then wrong, so
    /// this ends the session, which makes us publish our states again.
    fn observe_clock(&self, before: Moment, (seconds, micros): Time) -> bool {
        let reading = Moment::EPOCH + Duration::from_secs(seconds) + Duration::from_micros(micros);
        let offset = self.clock.observe(before, reading, clock::exact_now());
        match self.session.load_full() {
            Some(session) if session.offset.distance(offset) > MAX_CLOCK_STEP => {
                session
                    .failures
                    .try_send(StoreError::Outage("its clock has jumped".into()))
                    .ok();
                false
            }
            _ => true,
        }
    }
}

impl FleetStore for Valkey {
    fn replica(&self) -> &Replica {
        &self.replica
    }

    fn offset(&self) -> ClockOffset {
        self.clock.offset()
    }

    /// It also fails if the store's clock has jumped.
    fn exchange<'a>(
        &'a self,
        pace_key: &'a str,
        state: Vec<u8>,
        keep: Duration,
        expired: ReplicaStates,
    ) -> BoxFuture<'a, Option<ReplicaStates>> {
        Box::pin(async move {
            let before = clock::now();
            let exchange = async move |mut connection: StoreConnection, store_epoch| {
                let mut script = scripts::EXCHANGE.key(self.key("host:", pace_key));
                script
                    .arg(&self.replica.name)
                    .arg(state)
                    .arg(millis(keep))
                    .arg(expired);
                // If the epoch is the same afterwards, the store had lost nothing before.
                let (read_epoch, mut same) =
                    (redis::Cmd::get(self.key("birth", "")), connection.clone());
                let (reply, epoch): (_, Option<u64>) = tokio::try_join!(
                    biased;
                    script.invoke_async(&mut connection),
                    read_epoch.query_async(&mut same)
                )?;
                if epoch != Some(store_epoch) {
                    return Err(std::io::Error::other(LOST_KEYS).into());
                }
                Ok(reply)
            };
            let (time, replica_states) = self.query(exchange).await?;
            self.observe_clock(before, time).then_some(replica_states)
        })
    }

    fn replica_states<'a>(&'a self, pace_key: &'a str) -> BoxFuture<'a, Option<ReplicaStates>> {
        let command = redis::Cmd::hgetall(self.key("host:", pace_key));
        let read = async move |mut connection, _| command.query_async(&mut connection).await;
        Box::pin(self.query(read))
    }

    fn snapshot(&self) -> BoxFuture<'_, Vec<(String, ReplicaStates)>> {
        Box::pin(self.scan_hosts(MAX_SNAPSHOT_HOSTS))
    }

    fn charge<'a>(
        &'a self,
        charges: &'a [Charge],
        wants_request: bool,
    ) -> BoxFuture<'a, Option<(bool, Vec<Spending>)>> {
        Box::pin(self.run_budgets_script(charges, wants_request))
    }

    fn read_directives(&self) -> BoxFuture<'_, Option<DirectiveList>> {
        Box::pin(async { Some(self.stored_directives().await?.0) })
    }

    fn merge_directives(&self, list: DirectiveList) -> BoxFuture<'_, Option<()>> {
        Box::pin(self.run_directives_script(list))
    }

    fn lease_directives(&self, holder: u64, length: Duration) -> BoxFuture<'_, Option<bool>> {
        let mut script = scripts::LEASE.key(self.key("lease:", directives::KEY));
        script.arg(holder).arg(millis(length));
        let lease = async move |mut connection, _| script.invoke_async(&mut connection).await;
        Box::pin(self.query(lease))
    }
}

/// See [`Link::Down`].
fn shares_in_outage(settings: &StoreSettings) -> Option<u32> {
    (settings.on_outage == OnOutage::Local).then_some(settings.replicas)
}

fn millis(duration: Duration) -> u64 {
    duration.as_millis().try_into().unwrap_or(u64::MAX)
}
