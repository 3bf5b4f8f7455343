//! Courtesy is an HTTP(S) forward proxy that gives any scraper good manners.
//!
//! This crate is the `courtesy` command. Its interface is the command line, the settings and
//! HTTP, so the library offers only the entry point, and what the benchmark needs.

#[cfg(not(unix))]
compile_error!("Courtesy runs on Linux and macOS; on Windows, use WSL or Docker");

mod admin;
mod app;
mod audit;
mod body;
mod books;
mod ca;
mod cache;
mod charter;
mod chores;
mod cli;
mod client;
mod clock;
mod config;
mod duration;
mod environment;
mod error;
#[cfg(any(fuzzing, test))]
#[allow(clippy::missing_panics_doc, reason = "to panic is how they report")]
pub mod fuzzing;
mod header_list;
mod identity;
mod listener;
mod log;
mod metrics;
mod open_files;
mod pace;
mod proxy;
mod refusal;
mod robots;
mod secret;
mod server;
mod silence;
mod size;
mod store;
mod target;
#[cfg(test)]
mod testing;
mod text;
mod tls;
mod upstream;

pub use cli::main;
#[doc(hidden)]
pub use robots::txt::matcher as robots_matcher;
