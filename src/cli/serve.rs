//! `courtesy serve`.

use std::io::{self, Write};

use tracing::{info, warn};

use super::signals::StopSignals;
use crate::app::App;
use crate::config::Settings;
use crate::error::Error;

pub async fn run(settings: &Settings) -> Result<(), Error> {
    let mut signals = StopSignals::listen()?;
    let app = App::start(settings)?;
    // On standard error, with the log. A proxy whose log is closed still serves.
    io::stderr().write_all(banner(&app).as_bytes()).ok();
    if let Some(warning) = app.identity.warning() {
        warn!("{warning}");
    }

    signals.next().await;
    info!("shutting down; a second signal cuts the responses in flight");
    tokio::select! {
        () = app.stop() => {}
        () = signals.next() => {}
    }
    Ok(())
}

fn banner(app: &App) -> String {
    let App {
        proxy_address,
        admin_address,
        ..
    } = app;
    let url = format!("http://{proxy_address}");
    let path = app.authority.certificate_path().to_string_lossy();
    let path = format!("'{}'", path.replace('\'', r"'\''"));
    format!(
        "Courtesy {}\n  proxy     {url}\n  admin     http://{admin_address}\n  identity  {}\n\n\
         In the scraper's shell:\n  \
         export HTTP_PROXY='{url}' HTTPS_PROXY='{url}' http_proxy='{url}' https_proxy='{url}'\n  \
         export SSL_CERT_FILE={path} CURL_CA_BUNDLE={path} REQUESTS_CA_BUNDLE={path} NODE_EXTRA_CA_CERTS={path}\n\n",
        env!("CARGO_PKG_VERSION"),
        app.identity.user_agent(),
    )
}
