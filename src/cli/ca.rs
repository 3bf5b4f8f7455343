//! `courtesy ca`.

use std::io::{self, Write};

use crate::app::Error;
use crate::config::Settings;
use crate::server::ca::CertificateAuthority;

pub fn run(settings: &Settings) -> Result<(), Error> {
    let authority = CertificateAuthority::open(&settings.server.ca_dir()?)?;
    Ok(io::stdout().write_all(authority.certificate_pem().as_bytes())?)
}
