//! `courtesy keygen`.

use std::collections::BTreeSet;
use std::io::{self, Write};

use super::say;
use crate::app::Error;
use crate::config::Settings;
use crate::identity::SigningKey;
use crate::identity::signing::{self, DIRECTORY_PATH};
use crate::rules::target::Target;
use crate::support::clock;
use crate::support::duration::DAY;

const DAYS_VALID: u32 = 365;

pub fn run(settings: &Settings) -> Result<(), Error> {
    let key = SigningKey::read_or_create(&settings.server.signing_key_file()?)?;
    let directory = key.directory() + "\n";
    io::stdout().write_all(directory.as_bytes())?;

    let identities = settings
        .clients
        .iter()
        .map(|client| &client.identity)
        .chain([&settings.identity]);
    let agents: BTreeSet<&str> = identities
        .filter_map(|identity| Some(&*identity.signing.as_ref()?.agent))
        .collect();
    if agents.is_empty() {
        say("set agent under [identity.signing] and run this again, \
             for the headers that sign this directory");
    }
    for Target { origin, .. } in agents
        .into_iter()
        .filter_map(|agent| Target::parse(agent).ok())
    {
        say(&format!(
            "serve exactly that at {origin}{DIRECTORY_PATH}, with these headers. \
             They hold for {DAYS_VALID} days:"
        ));
        for (name, value) in signing::directory_headers(
            &key,
            &directory,
            &origin,
            clock::since_epoch(),
            DAYS_VALID * DAY,
        ) {
            writeln!(io::stderr(), "{name}: {value}")?;
        }
    }
    Ok(())
}
