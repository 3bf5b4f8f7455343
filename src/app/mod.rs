//! Wires the parts into a running proxy, and stops it again.

mod error;
mod folder;
mod guests;
mod listener;
mod run_role;
mod services;

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tracing::{debug, warn};

pub use self::error::{Error, USAGE};
use self::folder::{Card, Ownership};
use self::listener::Door;
pub use self::run_role::Seat;
use self::services::Core;
use crate::admin::{self, Admin};
use crate::config::Settings;
use crate::support::duration::Human;
use crate::support::net::listener::{ListenError, Listener};
use crate::support::secret::{self, Sha256};
use crate::telemetry::Tally;

/// How often a `run` hears of its tally.
const UPDATE_INTERVAL: Duration = Duration::from_millis(250);
/// How long connections get to end once their scraper has.
const LAST_CALL: Duration = Duration::from_secs(2);

pub struct App {
    pub door: Door,
    pub admin_address: SocketAddr,
    core: Arc<Core>,
    guests: TaskTracker,
    _ownership: Ownership,
}

impl App {
    /// Starts the proxy that the settings describe.
    pub fn serve(settings: Settings) -> Result<Self, Error> {
        settings.check_for_serving()?;
        let listener = Listener::bind(settings.server.listen, "--listen")?;
        let admin_listener = Listener::bind(settings.server.admin_listen, "--admin-listen")?;
        let ownership = Ownership::claim(&settings.server.state_dir()?)?;
        Self::start(settings, ownership, listener, admin_listener, None)
    }

    fn start(
        settings: Settings,
        ownership: Ownership,
        listener: Listener,
        admin_listener: Listener,
        tally: Option<Arc<Tally>>,
    ) -> Result<Self, Error> {
        let (settings, guest_listener) = (Arc::new(settings), loopback(0)?);
        let admin_address = admin_listener.address;
        let core = Arc::new(Core::new(
            settings.clone(),
            vec![admin_address, guest_listener.address],
        )?);
        let door = Door::open(&core, &settings, listener, tally)?;

        // It answers through the drain, and ends with the process.
        let routes = Admin {
            authority: door.authority.clone(),
            stopping: core.stopping.clone(),
            proxy: door.proxy.clone(),
            proxy_address: door.address,
            ledger: core.ledger.clone(),
            is_on_loopback: admin_address.ip().to_canonical().is_loopback(),
        }
        .into_routes();
        let serve = move |tcp, _| admin::serve(routes.clone(), tcp);
        tokio::spawn(admin_listener.accept(TaskTracker::new(), CancellationToken::new(), serve));

        let guests = welcome_guests(&core, &ownership, guest_listener, admin_address)?;
        Ok(Self {
            door,
            admin_address,
            core,
            guests,
            _ownership: ownership,
        })
    }

    /// Puts new settings in force, or on any error leaves the old ones whole.
    pub fn reload(&self, mut settings: Settings) -> Result<(), Error> {
        let unchanged = settings.keep_fixed(&self.core.settings());
        settings.check_for_serving()?;
        let charter = self
            .core
            .charter(&settings, Some(&self.door.proxy.charter.load()))?;
        self.core
            .ledger
            .audit_to(settings.server.audit_log.as_deref())?;
        self.door.proxy.reload(charter);
        self.core.settings.send_replace(settings.into());
        if !unchanged.is_empty() {
            warn!("{} can change only with a restart", unchanged.join(", "));
        }
        Ok(())
    }

    /// Returns once requests can be served, or the store has had time enough.
    pub async fn settled(&self) {
        self.core.pacer.store.settled().await;
    }

    /// The last thing before the process ends.
    pub async fn save(&self) {
        self.core.pacer.close().await;
        self.core.ledger.flush();
    }

    pub fn has_guests(&self) -> bool {
        !self.guests.is_empty()
    }

    pub async fn guests_gone(&self) {
        self.guests.wait().await;
    }

    /// Refuses what is held, and lets the responses in flight finish.
    pub async fn stop(&self) {
        self.stop_within(self.core.settings().server.drain).await;
    }

    /// Stops a proxy whose scrapers have ended, or whose user won't wait for them.
    pub async fn stop_soon(&self) {
        self.stop_within(LAST_CALL).await;
    }

    async fn stop_within(&self, drain: Duration) {
        self.core.stopping.cancel();
        let (busy, _) = tokio::join!(self.door.close(drain), timeout(drain, self.guests_gone()));
        if busy > 0 {
            warn!(
                "{busy} connections were still busy after {}, and are cut",
                Human(drain)
            );
        }
    }
}

fn welcome_guests(
    core: &Arc<Core>,
    ownership: &Ownership,
    listener: Listener,
    admin_address: SocketAddr,
) -> Result<TaskTracker, Error> {
    let card = Card {
        address: listener.address,
        token: secret::new_token()?,
    };
    ownership.leave_card(&card)?;
    let (guests, token, stopping) = (
        TaskTracker::new(),
        Sha256::of(&card.token),
        core.stopping.clone(),
    );
    // Closed, so that waiting on it ends whenever it is empty. It still takes new tasks.
    guests.close();
    let core = core.clone();
    tokio::spawn(listener.accept(guests.clone(), stopping, move |tcp, _| {
        let visit = guests::host(core.clone(), token, admin_address, tcp);
        async {
            visit
                .await
                .unwrap_or_else(|error| debug!("a guest left abruptly: {error}"));
        }
    }));
    Ok(guests)
}

fn loopback(port: u16) -> Result<Listener, ListenError> {
    Listener::bind((Ipv4Addr::LOCALHOST, port).into(), "--state-dir")
}
