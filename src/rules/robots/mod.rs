//! What a site's robots.txt means for us: for a fetch of it, and for each request.
//!
//! The file's own syntax is in [`super::robots_txt`].

pub mod fetch;
mod response;
pub mod state;
pub mod verdict;

pub use self::response::RobotsResponse;
