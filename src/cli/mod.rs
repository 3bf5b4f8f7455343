//! The command line.

mod ca;
mod check;
mod config;
mod serve;
mod signals;

use std::io::{self, Write};
use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};

use crate::config::{Flags, Settings};
use crate::error::Error;
use crate::log;
use crate::text::printable;

/// The exit code for wrong input, which clap uses too.
const USAGE: u8 = 2;

/// A proxy that gives any scraper good manners: robots.txt, pacing, an honest name and backoff
#[derive(Parser)]
#[command(name = "courtesy", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    flags: Flags,
}

#[derive(Subcommand)]
enum Command {
    /// Run the proxy and the admin listener
    Serve,
    /// Say whether robots.txt allows URLs, by which rule, and at what pace
    Check(check::Arguments),
    /// Validate the settings, or print the default file
    #[command(subcommand)]
    Config(config::Action),
    /// Print the CA's certificate, creating the CA if there is none
    Ca,
    /// Print completions for a shell
    Completions {
        #[arg(ignore_case = true)]
        shell: clap_complete::Shell,
    },
}

/// Runs the command that the process's arguments name.
#[must_use]
pub fn main() -> ExitCode {
    let cli = Cli::parse();
    // For `check`, 1 means "denied".
    let failure = if matches!(cli.command, Command::Check(_)) {
        USAGE
    } else {
        1
    };
    run(cli).unwrap_or_else(|error| {
        // A reader that has had enough, like `head`, needs no complaint.
        if !matches!(&error, Error::Io(cause) if cause.kind() == io::ErrorKind::BrokenPipe) {
            complain(&error);
        }
        ExitCode::from(if error.is_usage() { USAGE } else { failure })
    })
}

fn run(Cli { command, flags }: Cli) -> Result<ExitCode, Error> {
    log::start()?;
    match command {
        Command::Serve => block_on(serve::run(&Settings::load(&flags)?))?,
        Command::Check(arguments) => {
            return block_on(check::run(&arguments, &Settings::load(&flags)?));
        }
        Command::Config(action) => config::run(action, &flags)?,
        Command::Ca => ca::run(&Settings::load(&flags)?)?,
        Command::Completions { shell } => {
            // Through a buffer, because the generator panics if a write fails.
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "courtesy", &mut script);
            io::stdout().write_all(&script)?;
        }
    }
    Ok(ExitCode::SUCCESS)
}

fn block_on<T>(command: impl Future<Output = Result<T, Error>>) -> Result<T, Error> {
    let runtime = tokio::runtime::Runtime::new()?;
    let result = runtime.block_on(command);
    // A DNS lookup can't be cancelled, and must not hold up the exit.
    runtime.shutdown_background();
    result
}

fn complain(problem: &impl ToString) {
    // With standard error gone there is nowhere left to complain.
    writeln!(
        io::stderr(),
        "courtesy: {}",
        printable(&problem.to_string())
    )
    .ok();
}
