//! `courtesy serve`.

use std::io::{self, Write};

use tokio::signal::unix::{SignalKind, signal};
use tracing::{info, warn};

use crate::app::App;
use crate::config::{Flags, Settings};
use crate::environment::{Environment, Gateway, Shell};
use crate::error::Error;

pub async fn run(flags: &Flags) -> Result<(), Error> {
    let (mut interrupt, mut terminate) = (
        signal(SignalKind::interrupt())?,
        signal(SignalKind::terminate())?,
    );
    let mut asked_to_stop = async || {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    };
    let settings = Settings::load(flags)?;
    let app = App::serve(settings.clone())?;
    // On standard error, with the log. A proxy whose log is closed still serves.
    io::stderr()
        .write_all(banner(&app, &settings)?.as_bytes())
        .ok();
    if let Some(warning) = app.door.proxy.charter.load().identity.warning() {
        warn!("{warning}");
    }

    asked_to_stop().await;
    info!("shutting down; a second signal cuts the responses in flight");
    tokio::select! {
        () = app.stop() => {}
        () = asked_to_stop() => {}
    }
    Ok(())
}

fn banner(app: &App, settings: &Settings) -> Result<String, Error> {
    let environment = Environment::prepare(Gateway::local(app.door.address, settings)?, settings)?;
    Ok(format!(
        "Courtesy {}\n  proxy     http://{}\n  admin     http://{}\n  identity  {}\n  CA        {}\n\n\
         Paste this into the scraper's shell (for aiohttp, Java or an older Node, use `courtesy env`):\n{}\n",
        env!("CARGO_PKG_VERSION"),
        app.door.address,
        app.admin_address,
        app.door.proxy.charter.load().identity.user_agent(),
        app.door.authority.certificate_path().display(),
        environment.essentials().script(Shell::Sh),
    ))
}
