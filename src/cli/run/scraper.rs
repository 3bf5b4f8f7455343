//! The scraper's command line, and the flags that say how it is started.

use std::ffi::OsString;

use crate::app::Error;
use crate::cli::shims::ShimFlags;
use crate::config::Settings;
use crate::launcher::{Child, Environment, Gateway};

#[derive(clap::Args)]
pub struct Scraper {
    #[command(flatten)]
    shims: ShimFlags,
    /// The scraper and its arguments, after --
    #[arg(required = true, trailing_var_arg = true, value_name = "COMMAND")]
    command: Vec<OsString>,
}

impl Scraper {
    /// Starts the scraper, pointed at `gateway`.
    pub fn start(&self, gateway: &Gateway, settings: &Settings) -> Result<Child, Error> {
        let environment = Environment::prepare(gateway, settings, self.shims.shims())?;
        Ok(Child::spawn(&self.command, &environment)?)
    }
}
