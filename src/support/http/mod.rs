//! Helpers for HTTP messages.

pub mod body;
pub mod header_list;
