//! Courtesy is an HTTP(S) forward proxy that gives any scraper good manners.
//!
//! This crate is the `courtesy` command. Its interface is the command line, the settings and
//! HTTP, so the library offers nothing but the entry point.

mod admin;
mod app;
mod body;
mod ca;
mod cli;
mod clock;
mod config;
mod duration;
mod error;
mod identity;
mod listener;
mod log;
mod open_files;
mod pace;
mod proxy;
mod refusal;
mod robots;
mod server;
mod silence;
mod target;
#[cfg(test)]
mod testing;
mod text;
mod tls;
mod upstream;

pub use cli::main;
