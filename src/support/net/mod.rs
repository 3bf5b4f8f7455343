//! Helpers for sockets and TLS.

pub mod listener;
pub mod open_files;
pub mod pem;
pub mod tls;
