//! Helpers for HTTP messages.

pub mod body;
pub mod content_coding;
pub mod date;
pub mod header_list;
pub mod http1;
