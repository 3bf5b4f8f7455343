//! The scraper's process. It inherits our standard streams, gets our signals, and its exit code
//! becomes ours.

use std::ffi::OsString;
use std::io;
use std::os::unix::process::ExitStatusExt;
use std::process::{ExitCode, ExitStatus};

use tokio::process::Command;

use super::relay::SignalRelay;
use super::{Environment, LaunchError};

pub struct Child {
    process: tokio::process::Child,
    relay: SignalRelay,
}

impl Child {
    pub fn spawn(command: &[OsString], environment: &Environment) -> Result<Self, LaunchError> {
        let (program, arguments) = command
            .split_first()
            .ok_or(io::Error::from(io::ErrorKind::InvalidInput))?;
        let relay = SignalRelay::start()?;
        let process = Command::new(program)
            .args(arguments)
            .envs(environment.0.iter().cloned())
            .spawn();
        let process = process.map_err(|source| LaunchError::Spawn {
            program: program.into(),
            source,
        })?;
        relay.add_hangup()?;
        Ok(Self { process, relay })
    }

    /// Waits for the scraper to exit, and passes signals on to it meanwhile. `before_suspending` is
    /// called before Ctrl-Z suspends this process.
    pub async fn wait(&mut self, before_suspending: impl Fn()) -> io::Result<ExitCode> {
        loop {
            tokio::select! {
                status = self.process.wait() => return status.map(exit_code),
                Some(signal) = self.relay.next() => {
                    signal.pass_on(self.process.id(), &before_suspending);
                }
            }
        }
    }

    /// Waits for a signal that asks us to end. It is for after the scraper has exited.
    pub async fn interrupted(&mut self) {
        while let Some(signal) = self.relay.next().await
            && !signal.is_request_to_end()
        {
            signal.pass_on(None, || ());
        }
    }
}

fn exit_code(status: ExitStatus) -> ExitCode {
    // A death by signal is reported as 128 plus the signal's number, as in shells.
    let code = status.code().or(status.signal().map(|signal| 128 + signal));
    code.and_then(|code| u8::try_from(code).ok())
        .map_or(ExitCode::FAILURE, ExitCode::from)
}
