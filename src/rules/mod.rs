//! The rules of etiquette, as pure code.
//!
//! Nothing here reads a clock, takes a lock or does I/O. Each decision is a function of its
//! arguments, the time among them, so tests can run it on simulated time.

pub mod addresses;
pub mod admission;
pub mod assets;
pub mod background;
pub mod budget;
pub mod challenge;
pub mod directives;
pub mod groups;
pub mod host_pattern;
pub mod http_cache;
pub mod loss;
pub mod no_proxy;
pub mod pace;
pub mod pace_key;
pub mod policy;
pub mod profiles;
pub mod public_addresses;
pub mod public_suffix;
pub mod purpose;
pub mod refusal;
pub mod robots;
pub mod robots_txt;
pub mod secrets;
pub mod services;
pub mod sites;
pub mod target;
pub mod tdmrep;
pub mod trap;
