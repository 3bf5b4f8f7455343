//! The job's connections to sites' web ports that were refused or never answered.
//!
//! Pages may have been lost with them, and the job never got to name those. So they are listed as
//! having gone around. That waits for the job's end, since nothing is lost if it falls back to
//! another address of the same host.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::net::SocketAddr;

use parking_lot::Mutex;

/// Past this many addresses, a new one is not noted. The summary has many to list by then.
const MAX_ADDRESSES: usize = 10_000;

/// How many dials have failed, for each address. A dial counts from its start until it is answered,
/// because the job may give up on it at any time.
#[derive(Default)]
pub struct FailedDials(Mutex<HashMap<SocketAddr, u64>>);

impl FailedDials {
    pub fn started(&self, address: SocketAddr) {
        let counts = &mut *self.0.lock();
        if counts.len() < MAX_ADDRESSES || counts.contains_key(&address) {
            *counts.entry(address).or_default() += 1;
        }
    }

    /// Takes one dial back, since no page was lost with it.
    pub fn take_back(&self, address: SocketAddr) {
        if let Entry::Occupied(mut count) = self.0.lock().entry(address) {
            *count.get_mut() -= 1;
            if *count.get() == 0 {
                count.remove();
            }
        }
    }

    pub fn is_empty(&self) -> bool {
        self.0.lock().is_empty()
    }

    pub fn take(&self) -> HashMap<SocketAddr, u64> {
        std::mem::take(&mut self.0.lock())
    }
}
