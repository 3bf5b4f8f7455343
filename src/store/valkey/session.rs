//! Keeps a connection to the shared store, and knows when it can be relied on.

use std::convert::Infallible;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use redis::aio::MultiplexedConnection;
use redis::{AsyncConnectionConfig, RedisResult, Script};
use tokio::sync::mpsc;
use tokio::time::{sleep, timeout};
use tracing::{error, info};

use super::locator::ServerLocator;
use super::{Time, Valkey};
use crate::config::OnOutage;
use crate::support::clock;
use crate::support::duration::{HOUR, Human};
use crate::support::text::printable;
use crate::support::time::{ClockOffset, Moment};
use crate::telemetry::metrics::METRICS;

/// How long the store may take over anything before it counts as down.
pub(super) const STORE_TIMEOUT: Duration = Duration::from_secs(2);
const PING_INTERVAL: Duration = Duration::from_millis(250);
const RECONNECT_INTERVAL: Duration = Duration::from_millis(100);
/// After the store may have lost writes, every replica gets this long to notice, even one whose
/// connection has gone silent, and to repeat what it knows.
const RESYNC_TIME: Duration = STORE_TIMEOUT.saturating_add(Duration::from_secs(1));
/// A store that is new to us is most likely new to everyone.
const FIRST_RESYNC_TIME: Duration = Duration::from_secs(1);

static EPOCH_SCRIPT: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("epoch.lua")));

#[derive(Clone)]
pub enum Link {
    Down { since: Moment },
    Up(Arc<StoreSession>),
}

pub struct StoreSession {
    /// Before this, what the store holds may be incomplete.
    pub trusted_from: Moment,
    /// Requests of other replicas before this may have left no trace.
    pub unrecorded_until: Moment,
    /// When the store last began empty, by its own clock.
    pub store_epoch: u64,
    pub(super) connection: MultiplexedConnection,
    pub(super) failures: mpsc::Sender<String>,
    /// To the store's clock, as the session began.
    pub(super) offset: ClockOffset,
}

/// An operation's result, or why there is none.
pub(super) async fn in_time<T>(
    operation: impl Future<Output = RedisResult<T>>,
) -> Result<T, String> {
    match timeout(STORE_TIMEOUT, operation).await {
        Ok(result) => result.map_err(|error| error.to_string()),
        Err(_) => Err(format!("no answer within {}", Human(STORE_TIMEOUT))),
    }
}

impl Valkey {
    pub(super) async fn stay_connected(self: Arc<Self>, mut locator: ServerLocator) {
        let mut has_served = false;
        for attempt in 0u64.. {
            let Err(cause) = self
                .run_session(&mut locator, has_served, attempt > 0)
                .await;
            METRICS.store_errors.inc();
            let was_up = self.is_up();
            if was_up {
                self.link.send_replace(Link::Down {
                    since: clock::now(),
                });
                has_served = true;
            }
            if was_up || attempt == 0 {
                let meanwhile = match self.settings.on_outage {
                    OnOutage::Hold => "Requests are held",
                    OnOutage::Local => "Hosts are paced locally",
                };
                let (url, cause) = (&self.url, printable(&cause));
                error!(
                    "the store {url} is down: {cause}. {meanwhile} until it is back; check it and store.url"
                );
            }
            sleep(RECONNECT_INTERVAL).await;
        }
    }

    /// One connection, until it fails.
    async fn run_session(
        &self,
        locator: &mut ServerLocator,
        has_served: bool,
        is_reconnect: bool,
    ) -> Result<Infallible, String> {
        let client = in_time(locator.find()).await?;
        let config = AsyncConnectionConfig::new()
            .set_connection_timeout(None)
            .set_response_timeout(None);
        let mut connection =
            in_time(client.get_multiplexed_async_connection_with_config(&config)).await?;
        let (store_epoch, emptied_at) = self.store_epoch(&mut connection).await?;
        let unrecorded_until = if has_served {
            clock::now()
        } else {
            Moment::EPOCH
        };
        let (failures, mut failure) = mpsc::channel(1);
        self.link.send_replace(Link::Up(Arc::new(StoreSession {
            trusted_from: (emptied_at + FIRST_RESYNC_TIME).max(unrecorded_until + RESYNC_TIME),
            unrecorded_until,
            store_epoch,
            connection: connection.clone(),
            failures,
            offset: self.offset(),
        })));
        if is_reconnect {
            info!("the store {} is up", self.url);
        }

        let pinging = async {
            while self.store_epoch(&mut connection).await?.0 == store_epoch {
                sleep(PING_INTERVAL).await;
            }
            Err("it has lost its keys".to_owned())
        };
        // A master that has been deposed goes on answering. Sentinels that are silent depose none.
        let deposed = async {
            let is_other = |found: redis::Client| {
                found.get_connection_info().addr() != client.get_connection_info().addr()
            };
            while !in_time(locator.find()).await.is_ok_and(is_other) {
                sleep(PING_INTERVAL).await;
            }
        };
        tokio::select! {
            Some(cause) = failure.recv() => Err(cause),
            result = pinging => result,
            () = deposed => Err("Sentinel has chosen another master".into()),
        }
    }

    /// When the store last began empty: as it says, and on our clock.
    async fn store_epoch(
        &self,
        connection: &mut MultiplexedConnection,
    ) -> Result<(u64, Moment), String> {
        let mut script = EPOCH_SCRIPT.key(self.key("birth", ""));
        let before = clock::now();
        let (time, store_epoch): (Time, u64) =
            in_time(script.arg(super::millis(HOUR)).invoke_async(connection)).await?;
        self.observe(before, time);
        let emptied_at =
            (Moment::EPOCH + Duration::from_micros(store_epoch)).shifted(-self.offset());
        Ok((store_epoch, emptied_at.min(clock::now())))
    }
}
