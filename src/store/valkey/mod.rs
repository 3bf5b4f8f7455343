//! The shared store, in Valkey or Redis. A host is a hash with one account for each replica.
//!
//! A replica writes only its own account, and reads the others in the same step. So no write can
//! conflict, and of two replicas that claim a turn together, the later always sees the earlier.

mod finder;
mod session;

use std::sync::{Arc, LazyLock};
use std::time::Duration;

use redis::aio::MultiplexedConnection;
use redis::{RedisResult, Script};
use rustls::pki_types::CertificateDer;
use tokio::sync::watch;
use tracing::error;

use self::finder::Finder;
pub use self::session::Link;
use self::session::{PATIENCE, in_time};
use super::{Kept, ROBOTS_LIFE};
use crate::config::{StoreSettings, StoreUrl};
use crate::support::clock::{Moment, OtherClock, Shift};
use crate::support::log_throttle::Throttle;
use crate::support::text::printable;
use crate::telemetry::metrics::METRICS;

/// Part of every key.
const FORMAT: &str = "v1";
/// How many hosts a survey of the fleet takes in.
const MAX_SURVEYED: usize = 10_000;
const CLOCK_STEP: Duration = Duration::from_secs(1);

static EXCHANGE: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("exchange.lua")));

/// The store's clock: seconds and microseconds.
type Time = (u64, u64);
/// Each with the name of its replica.
pub type Accounts = Vec<(String, Vec<u8>)>;

pub struct Valkey {
    pub settings: StoreSettings,
    /// This process's, among the replicas.
    pub name: String,
    url: StoreUrl,
    link: watch::Sender<Link>,
    clock: OtherClock,
    mentioned: Throttle,
}

impl Valkey {
    /// It connects in the background, and again whenever it has to.
    pub fn start(
        settings: &StoreSettings,
        extra_roots: &[CertificateDer<'static>],
    ) -> RedisResult<Option<Arc<Self>>> {
        let Some(url) = settings.url.clone() else {
            return Ok(None);
        };
        let finder = Finder::new(&url, extra_roots)?;
        let valkey = Arc::new(Self {
            settings: settings.clone(),
            name: format!(
                "{:08x}{:x}",
                fastrand::u32(..),
                Moment::now().date(Shift::to_wall()).subsec_microsecond()
            ),
            url,
            link: watch::Sender::new(Link::Down {
                since: Moment::now(),
            }),
            clock: OtherClock::default(),
            mentioned: Throttle::default(),
        });
        tokio::spawn(valkey.clone().stay_connected(finder));
        Ok(Some(valkey))
    }

    pub fn link(&self) -> Link {
        self.link.borrow().clone()
    }

    pub fn links(&self) -> watch::Receiver<Link> {
        self.link.subscribe()
    }

    pub fn is_up(&self) -> bool {
        matches!(self.link(), Link::Up(_))
    }

    /// Returns once the store can be relied on, or has had time enough.
    pub async fn settled(&self) {
        let mut links = self.links();
        tokio::time::timeout(PATIENCE, links.wait_for(|link| matches!(link, Link::Up(_))))
            .await
            .ok();
        if let Link::Up(session) = self.link() {
            session.trusted_from.reached().await;
        }
    }

    /// From our clock to the store's.
    pub fn shift(&self) -> Shift {
        self.clock.shift()
    }

    /// Files our account of a host for `keep`, drops those `taken_over` unless they have changed,
    /// and returns all that were there.
    pub async fn exchange(
        &self,
        unit: &str,
        account: &[u8],
        keep: Duration,
        taken_over: &Accounts,
    ) -> Option<Accounts> {
        let before = Moment::now();
        let exchange = async |mut connection, birth| {
            let mut script = EXCHANGE.key(self.key("host:", unit));
            script
                .key(self.key("birth", ""))
                .arg(birth)
                .arg(&self.name)
                .arg(account)
                .arg(millis(keep))
                .arg(taken_over);
            script.invoke_async(&mut connection).await
        };
        let (time, accounts) = self.ask(exchange).await?;
        self.observe(before, time).then_some(accounts)
    }

    pub async fn accounts(&self, unit: &str) -> Option<Accounts> {
        let command = redis::Cmd::hgetall(self.key("host:", unit));
        self.ask(async |mut connection, _| command.query_async(&mut connection).await)
            .await
    }

    /// The accounts of as many hosts as can be had quickly.
    pub async fn survey(&self) -> Vec<(String, Accounts)> {
        let (start, gives_up) = (self.key("host:", ""), Moment::now() + PATIENCE);
        let page = async |mut connection: MultiplexedConnection, cursor: u64| {
            let mut scan = redis::cmd("SCAN");
            scan.arg(cursor)
                .arg("MATCH")
                .arg(format!("{start}*"))
                .arg("COUNT")
                .arg(500);
            let (cursor, keys): (u64, Vec<String>) = scan.query_async(&mut connection).await?;
            let mut reads = redis::pipe();
            for key in &keys {
                reads.hgetall(key);
            }
            let accounts: Vec<Accounts> = if keys.is_empty() {
                Vec::new()
            } else {
                reads.query_async(&mut connection).await?
            };
            let units = keys.into_iter().map(|mut key| key.split_off(start.len()));
            Ok((cursor, units.zip(accounts).collect::<Vec<_>>()))
        };
        let (mut hosts, mut cursor) = (Vec::new(), 0);
        while let Some((next, found)) = self.ask(|connection, _| page(connection, cursor)).await {
            hosts.extend(found);
            cursor = next;
            if cursor == 0 || hosts.len() >= MAX_SURVEYED || Moment::now() > gives_up {
                break;
            }
        }
        hosts
    }

    pub async fn load_robots(&self, origin: &str) -> Option<Kept> {
        let (key, mut reads) = (self.key("robots:", origin), redis::pipe());
        reads.atomic().get(&key).pttl(&key);
        let (value, left): (Option<Vec<u8>>, i64) = self
            .ask(async |mut connection, _| reads.query_async(&mut connection).await)
            .await?;
        Some(Kept {
            value: value?,
            age: ROBOTS_LIFE.saturating_sub(Duration::from_millis(left.try_into().ok()?)),
        })
    }

    pub async fn save_robots(&self, origin: &str, value: &[u8]) {
        let command = redis::Cmd::pset_ex(self.key("robots:", origin), value, millis(ROBOTS_LIFE));
        self.ask(async |mut connection, _| command.exec_async(&mut connection).await)
            .await;
    }

    /// Saves a copy of that `age`, unless the store has one.
    pub async fn restore_robots(&self, origin: &str, value: &[u8], age: Duration) {
        let (mut command, left) = (
            redis::cmd("SET"),
            millis(ROBOTS_LIFE.saturating_sub(age)).max(1),
        );
        command
            .arg(self.key("robots:", origin))
            .arg(value)
            .arg("NX")
            .arg("PX")
            .arg(left);
        self.ask(async |mut connection, _| command.exec_async(&mut connection).await)
            .await;
    }

    /// A failure ends the session, since a write may have been lost, unless it is one key's or command's.
    async fn ask<T, F>(&self, operation: impl FnOnce(MultiplexedConnection, u64) -> F) -> Option<T>
    where
        F: Future<Output = RedisResult<T>>,
    {
        let Link::Up(session) = self.link() else {
            return None;
        };
        match in_time(operation(session.connection.clone(), session.birth)).await {
            Ok(value) => Some(value),
            Err(cause)
                if let Some(kind) = ["WRONGTYPE", "NOPERM"]
                    .into_iter()
                    .find(|kind| cause.to_ascii_uppercase().contains(kind)) =>
            {
                METRICS.store_errors.inc();
                if self.mentioned.is_news(kind) {
                    error!(
                        "the store {} refuses an operation: {}. Check its ACL, and that store.prefix is ours alone",
                        self.url,
                        printable(&cause)
                    );
                }
                None
            }
            Err(cause) => {
                session.failures.try_send(cause).ok();
                session.failures.closed().await;
                None
            }
        }
    }

    fn key(&self, kind: &str, name: &str) -> String {
        format!("{}:{FORMAT}:{kind}{name}", self.settings.prefix)
    }

    /// Says whether the store's clock still runs as it did. If not, what it holds must be filed anew.
    fn observe(&self, before: Moment, (seconds, micros): Time) -> bool {
        let reading = Moment::EPOCH + Duration::from_secs(seconds) + Duration::from_micros(micros);
        let shift = self.clock.observe(before, reading, Moment::now());
        match self.link() {
            Link::Up(session) if session.shift.distance(shift) > CLOCK_STEP => {
                session
                    .failures
                    .try_send("its clock has jumped".into())
                    .ok();
                false
            }
            _ => true,
        }
    }
}

fn millis(duration: Duration) -> u64 {
    duration.as_millis().try_into().unwrap_or(u64::MAX)
}
