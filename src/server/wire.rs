//! Stands between hyper and the client, to do what a hyper service can't: time the wait for a
//! request, and replace hyper's bare answers to malformed ones.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::time::{Instant, Sleep, sleep};

use super::socket::Transport;

/// How long a request's head may take, from its first byte or from the connection's start.
pub const HEAD_TIMEOUT: Duration = Duration::from_secs(20);
/// How long a connection may lie idle between requests.
const IDLE_TIMEOUT: Duration = Duration::from_mins(2);

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Phase {
    /// No byte of the next request has come.
    #[default]
    Idle,
    ReadingHead,
    Serving,
    /// The response is complete, but may not have left hyper's buffer.
    Finishing,
}

/// Where a connection is in its current request. The service moves it on, and the wire acts on it.
#[derive(Clone, Default)]
pub struct Progress(Arc<Mutex<Phase>>);

impl Progress {
    pub fn get(&self) -> Phase {
        *self.0.lock()
    }

    pub fn set(&self, phase: Phase) {
        *self.0.lock() = phase;
    }
}

pub struct Wire<T> {
    pub transport: T,
    progress: Progress,
    timer: Pin<Box<Sleep>>,
    /// Whether hyper has tried to answer a request that it could not parse.
    pub owes_refusal: bool,
}

impl<T> Wire<T> {
    pub fn new(transport: T, progress: Progress) -> Self {
        Self {
            transport,
            progress,
            timer: Box::pin(sleep(HEAD_TIMEOUT)),
            owes_refusal: false,
        }
    }

    fn enter(&mut self, phase: Phase, limit: Duration) {
        self.progress.set(phase);
        self.timer.as_mut().reset(Instant::now() + limit);
    }
}

impl<T: Transport> AsyncRead for Wire<T> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let before = buffer.filled().len();
        let polled = Pin::new(&mut self.transport).poll_read(context, buffer);
        match self.progress.get() {
            Phase::Idle if buffer.filled().len() > before => {
                self.enter(Phase::ReadingHead, HEAD_TIMEOUT);
            }
            phase @ (Phase::Idle | Phase::ReadingHead) if polled.is_pending() => {
                ready!(self.timer.as_mut().poll(context));
                self.owes_refusal = phase == Phase::ReadingHead;
                return Poll::Ready(Err(io::ErrorKind::TimedOut.into()));
            }
            _ => {}
        }
        polled
    }
}

impl<T: Transport> AsyncWrite for Wire<T> {
    fn poll_write(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        if matches!(self.progress.get(), Phase::Idle | Phase::ReadingHead) {
            self.owes_refusal = true;
            return Poll::Ready(Ok(slices.iter().map(|slice| slice.len()).sum()));
        }
        Pin::new(&mut self.transport).poll_write_vectored(context, slices)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    /// hyper flushes only once it has written all that it had buffered.
    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(Pin::new(&mut self.transport).poll_flush(context))?;
        if self.progress.get() == Phase::Finishing {
            self.enter(Phase::Idle, IDLE_TIMEOUT);
            // Only registers the task: the read that it wakes is what fails.
            let _ = self.timer.as_mut().poll(context);
        }
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.transport).poll_shutdown(context)
    }
}
