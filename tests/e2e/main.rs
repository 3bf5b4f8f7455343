//! The real binary between real sockets. What counts is the site's record of what it received.
//!
//! Lower bounds on time are exact. Upper bounds are generous, because machines are noisy.
#![cfg(unix)]
#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod backoff;
mod certificates;
mod commands;
mod forwarding;
mod pace;
mod real_clients;
mod refusals;
mod robots;
mod support;
