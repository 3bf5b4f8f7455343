//! General helpers that know nothing of crawling.

pub mod atomic_moment;
pub mod clock;
#[cfg_attr(unix, path = "descendants/unix.rs")]
#[cfg_attr(windows, path = "descendants/windows.rs")]
pub mod descendants;
pub mod disk_space;
pub mod duration;
pub mod fair_share;
pub mod files;
pub mod future;
pub mod http;
pub mod log_throttle;
pub mod lru;
pub mod net;
pub mod secret;
pub mod single_flight;
pub mod size;
pub mod system;
#[cfg(test)]
pub mod testing;
pub mod text;
pub mod time;
