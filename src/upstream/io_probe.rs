//! Watches a site's stream for what hyper doesn't tell: when we wrote, and whether it answered.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::sync::Notify;

use super::dial::Stream;

#[derive(Default)]
pub struct IoProbe {
    has_read: AtomicBool,
    was_cut: AtomicBool,
    pub wrote: Notify,
}

impl IoProbe {
    /// Whether any byte has come in since this was last asked.
    pub fn take_has_read(&self) -> bool {
        self.has_read.swap(false, Ordering::Relaxed)
    }
}

/// An extension of a response whose body ends only with its connection.
#[derive(Clone)]
pub struct Unframed(pub(super) Arc<IoProbe>);

impl Unframed {
    /// Whether the connection ended without TLS's word that it was meant to.
    pub fn may_be_cut(&self) -> bool {
        self.0.was_cut.load(Ordering::Relaxed)
    }
}

pub struct ProbedStream {
    pub stream: Box<dyn Stream>,
    pub probe: Arc<IoProbe>,
}

impl AsyncRead for ProbedStream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let before = buffer.filled().len();
        let result = ready!(Pin::new(&mut self.stream).poll_read(context, buffer));
        if buffer.filled().len() > before {
            self.probe.has_read.store(true, Ordering::Relaxed);
        }
        // Many sites close without TLS's close_notify. HTTP's own framing, if any, still shows a cut.
        Poll::Ready(match result {
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => {
                self.probe.was_cut.store(true, Ordering::Relaxed);
                Ok(())
            }
            result => result,
        })
    }
}

impl AsyncWrite for ProbedStream {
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
        let written = ready!(Pin::new(&mut self.stream).poll_write_vectored(context, slices));
        self.probe.wrote.notify_waiters();
        Poll::Ready(written)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}
