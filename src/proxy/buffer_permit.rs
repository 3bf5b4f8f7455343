//! A process-wide memory budget for what held requests buffer: bodies, large heads and error pages.

use bytes::Bytes;
use hyper::body::SizeHint;
use tokio::sync::{Semaphore, SemaphorePermit};

use crate::rules::refusal::{Reason, Refusal};

/// The most bytes that all held requests together may buffer.
const BUDGET: usize = 256 * 1024 * 1024;

/// Has one permit for each byte of the budget that is not in use.
static FREE: Semaphore = Semaphore::const_new(BUDGET);

/// A reservation of some bytes of the budget. Dropping it gives them back.
pub struct BufferPermit(SemaphorePermit<'static>);

impl BufferPermit {
    /// Reserves memory for a body that has yet to be read: its stated size, or `limit` if the size
    /// is larger or unknown.
    pub fn reserve(size: SizeHint, limit: usize) -> Result<Self, Refusal> {
        let stated = size.upper().and_then(|size| usize::try_from(size).ok());
        Self::take(stated.unwrap_or(limit).min(limit))
    }

    /// Reserves `bytes`. If the budget is used up, the request is refused instead of waiting.
    pub fn take(bytes: usize) -> Result<Self, Refusal> {
        let permit = u32::try_from(bytes)
            .ok()
            .and_then(|bytes| FREE.try_acquire_many(bytes).ok());
        permit.map(Self).ok_or_else(|| {
            Reason::Overloaded.because(format!(
                "Held requests fill the {} MiB that they may take. \
                 Try again later, or send fewer uploads at once.",
                BUDGET >> 20
            ))
        })
    }

    /// Ties the reservation to `data`, so that it lasts until the last clone of the result is
    /// dropped. Whatever was reserved beyond the length of `data` is given back at once.
    pub fn attach_to(mut self, data: Bytes) -> Bytes {
        struct PermittedBytes {
            data: Bytes,
            _permit: BufferPermit,
        }
        impl AsRef<[u8]> for PermittedBytes {
            fn as_ref(&self) -> &[u8] {
                &self.data
            }
        }
        let surplus = self.0.num_permits().saturating_sub(data.len());
        drop(self.0.split(surplus));
        Bytes::from_owner(PermittedBytes {
            data,
            _permit: self,
        })
    }
}
