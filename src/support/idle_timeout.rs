//! A timeout for streams: it counts only while nothing moves.

use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use tokio::time::{Instant, Sleep, sleep};

pub struct IdleTimeout {
    limit: Duration,
    /// Made at the first stall, which most streams never have.
    timer: Option<Pin<Box<Sleep>>>,
    is_stalled: bool,
}

impl IdleTimeout {
    pub fn new(limit: Duration) -> Self {
        Self {
            limit,
            timer: None,
            is_stalled: false,
        }
    }

    /// Passes on the result of a poll, or fails with the limit once polls have been pending for it.
    pub fn watch<T>(
        &mut self,
        context: &mut Context<'_>,
        polled: Poll<T>,
    ) -> Poll<Result<T, Duration>> {
        let was_stalled = std::mem::replace(&mut self.is_stalled, polled.is_pending());
        if let Poll::Ready(value) = polled {
            return Poll::Ready(Ok(value));
        }
        let timer = self
            .timer
            .get_or_insert_with(|| Box::pin(sleep(self.limit)));
        if !was_stalled {
            timer.as_mut().reset(Instant::now() + self.limit);
        }
        timer.as_mut().poll(context).map(|()| Err(self.limit))
    }
}
