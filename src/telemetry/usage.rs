//! Each host's request counts.

use std::ops::AddAssign;

use crate::support::time::Moment;

/// What clients have asked of a host through this process.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Usage {
    pub requests: u64,
    pub refused: u64,
    /// Attempts that reached the site, and those of them that drew a 429 or 503.
    pub sent: u64,
    pub throttled: u64,
}

impl AddAssign for Usage {
    fn add_assign(&mut self, other: Self) {
        self.requests += other.requests;
        self.refused += other.refused;
        self.sent += other.sent;
        self.throttled += other.throttled;
    }
}

/// What telemetry needs of a host. Its scheduler keeps the counts, so that they are bounded and
/// dropped along with the hosts in memory.
pub trait MeteredHost: Send + Sync {
    fn count(&self, usage: Usage);

    /// The end of the host's pause or of its open breaker, whichever is later.
    fn closed_until(&self) -> Moment;
}
