//! A `run`'s place at its state folder: as the owner if it is free, else as the owner's guest.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::sleep;

use super::folder::Ownership;
use super::guests::Guest;
use super::{App, Error, LAST_CALL, UPDATE_INTERVAL, loopback};
use crate::config::Inputs;
use crate::support::clock::Moment;
use crate::telemetry::{Tally, Update};

/// An owner may be starting or draining, and then neither answers nor lets go.
const PATIENCE: Duration = Duration::from_secs(45);
const RETRY_INTERVAL: Duration = Duration::from_millis(20);

pub enum Seat {
    Owner(Box<App>, Arc<Tally>),
    Guest(Guest),
}

impl Seat {
    /// Gets a proxy on `port` of the loopback address; on any port, for 0.
    pub async fn take(inputs: &Inputs, port: u16) -> Result<Self, Error> {
        let settings = inputs.settings_for_run()?;
        let (folder, gives_up) = (settings.server.state_dir()?, Moment::now() + PATIENCE);
        loop {
            let in_use = match Ownership::claim(&folder) {
                Ok(ownership) => {
                    let tally = Arc::new(Tally::default());
                    let app = App::start(
                        settings,
                        ownership,
                        loopback(port)?,
                        loopback(0)?,
                        Some(tally.clone()),
                    )?;
                    app.settled().await;
                    return Ok(Self::Owner(Box::new(app), tally));
                }
                Err(error @ Error::FolderInUse(_)) => error,
                Err(error) => return Err(error),
            };
            match Guest::join(&folder, inputs, port).await {
                Err(Error::Io(_)) if Moment::now() < gives_up => sleep(RETRY_INTERVAL).await,
                Err(Error::Io(_)) => return Err(in_use),
                joined => return joined.map(Self::Guest),
            }
        }
    }

    /// Of the proxy, and of the admin listener.
    pub fn addresses(&self) -> (SocketAddr, SocketAddr) {
        match self {
            Self::Owner(app, _) => (app.door.address, app.admin_address),
            Self::Guest(guest) => (guest.welcome.proxy_address, guest.welcome.admin_address),
        }
    }

    /// None if this is a guest whose owner has gone. Cancel-safe.
    pub async fn next_update(&mut self) -> Option<Update> {
        match self {
            Self::Owner(_, tally) => {
                sleep(UPDATE_INTERVAL).await;
                Some(tally.take_update())
            }
            Self::Guest(guest) => guest.next_update().await,
        }
    }

    /// Closes this run's own door, and returns what was left of its tally.
    pub async fn close(&mut self) -> Update {
        match self {
            Self::Owner(app, tally) => {
                app.door.close(LAST_CALL).await;
                tally.take_update()
            }
            Self::Guest(guest) => guest.leave().await,
        }
    }
}
