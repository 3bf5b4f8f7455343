//! The memory that all held requests together may take for their bodies and large heads.

use bytes::Bytes;
use hyper::body::SizeHint;
use tokio::sync::{Semaphore, SemaphorePermit};

use crate::rules::refusal::{Reason, Refusal};

const BUDGET: usize = 256 * 1024 * 1024;

static FREE: Semaphore = Semaphore::const_new(BUDGET);

/// A share of the budget, until it is dropped.
pub struct BufferPermit(SemaphorePermit<'static>);

impl BufferPermit {
    /// For a body that is yet to be read, up to `limit`.
    pub fn reserve(size: SizeHint, limit: usize) -> Result<Self, Refusal> {
        let stated = size.upper().and_then(|size| usize::try_from(size).ok());
        Self::take(stated.unwrap_or(limit).min(limit))
    }

    pub fn take(bytes: usize) -> Result<Self, Refusal> {
        let permit = u32::try_from(bytes)
            .ok()
            .and_then(|bytes| FREE.try_acquire_many(bytes).ok());
        permit.map(Self).ok_or_else(|| {
            Reason::Overloaded.because(format!(
                "Held requests fill the {} MiB that they may take. Try again later, or send fewer uploads at once.",
                BUDGET >> 20
            ))
        })
    }

    /// Keeps as much of the room as `data` needs, for as long as it lives.
    pub fn fill(mut self, data: Bytes) -> Bytes {
        struct Filled {
            data: Bytes,
            _permit: BufferPermit,
        }
        impl AsRef<[u8]> for Filled {
            fn as_ref(&self) -> &[u8] {
                &self.data
            }
        }
        drop(
            self.0
                .split(self.0.num_permits().saturating_sub(data.len())),
        );
        Bytes::from_owner(Filled {
            data,
            _permit: self,
        })
    }
}
