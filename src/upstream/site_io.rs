//! The stream between hyper and a site. It observes what hyper doesn't report, repairs sloppy
//! HTTP/1, and reads HTTP/2 on [`Demand`].

use std::io::{self, ErrorKind, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, ready};

use http::Method;
use tokio::io::ReadBuf;
use tokio::sync::Notify;

use super::demand::Demand;
use super::dial::Stream;
use crate::support::net::adapter::{Adapted, Adapter};
use crate::wire::grpc;
use crate::wire::http1::{ResponseRules, Spellings};
use crate::wire::rewriter::{Rewriter, poll_read_capped, poll_read_start};

pub type SiteStream = Adapted<Box<dyn Stream>, SiteIo>;

/// What a connection shares with its stream, which hyper owns.
#[derive(Default)]
pub struct IoState {
    /// Whether any byte has been read since the latest request began.
    pub has_read: AtomicBool,
    /// Whether the site ended the connection with HTTP/2's `ENHANCE_YOUR_CALM`.
    pub was_told_to_slow_down: AtomicBool,
    /// Whether the site has shown that it serves nothing but gRPC calls.
    pub is_grpc_only: AtomicBool,
    /// Notified after each write.
    pub wrote: Notify,
    /// None for HTTP/1, whose socket hyper reads only as fast as the response is consumed.
    pub demand: Option<Demand>,
    /// Whether the connection ended without a TLS `close_notify`.
    was_cut: AtomicBool,
    /// Whether hyper has flushed since its latest write.
    is_flushed: AtomicBool,
}

impl IoState {
    pub fn is_flushed(&self) -> bool {
        self.is_flushed.load(Relaxed)
    }

    /// Whether all that hyper had to write is out, and nothing has come back.
    pub fn awaits_first_byte(&self) -> bool {
        self.is_flushed() && !self.has_read.load(Relaxed)
    }

    /// Passes on a poll of the response. See [`Demand::watch`].
    pub fn watch<T>(&self, context: &Context<'_>, polled: Poll<T>) -> Poll<T> {
        if let (Some(demand), Poll::Pending) = (&self.demand, &polled) {
            demand.watch(context);
        }
        polled
    }

    fn poll_read(
        &self,
        stream: &mut impl Stream,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if let Some(demand) = &self.demand {
            ready!(demand.poll_credit(context));
        }
        let before = buffer.filled().len();
        match ready!(poll_read_capped(stream, context, buffer)) {
            // Many sites close without a TLS `close_notify`, so that is treated as a normal end of
            // stream. hyper still detects a truncated body if it has a length or is chunked.
            Err(error) if error.kind() == ErrorKind::UnexpectedEof => {
                self.was_cut.store(true, Relaxed);
            }
            result => result?,
        }
        if let length @ 1.. = buffer.filled().len() - before {
            self.has_read.store(true, Relaxed);
            if let Some(demand) = &self.demand {
                demand.count_read(length);
            }
        }
        Poll::Ready(Ok(()))
    }
}

/// A response extension that marks a close-delimited body: one that has no length and isn't
/// chunked, and so ends only when its connection does.
#[derive(Clone)]
pub struct Unframed(pub(super) Arc<IoState>);

impl Unframed {
    /// Whether the body may be truncated, because the connection ended without a TLS
    /// `close_notify`.
    pub fn may_be_cut(&self) -> bool {
        self.0.was_cut.load(Relaxed)
    }
}

/// What becomes of the request head that hyper writes next.
enum NextHead {
    Unchanged,
    ToRespell(Spellings),
    /// The part of it that is still to be written, in the client's spellings.
    Respelled(Vec<u8>),
    Discarded,
}

pub struct SiteIo {
    pub state: Arc<IoState>,
    /// None for HTTP/2.
    rewriter: Option<Rewriter<ResponseRules>>,
    has_written: bool,
    next_head: NextHead,
    /// An error that a peek has met, which the next read returns.
    peeked_error: Option<io::Error>,
    /// Whether the first bytes of an HTTP/2 site have come.
    has_preface: bool,
}

impl SiteIo {
    pub fn over(stream: Box<dyn Stream>, speaks_http2: bool) -> SiteStream {
        let state = IoState {
            demand: speaks_http2.then(Demand::default),
            ..IoState::default()
        };
        let adapter = Self {
            state: state.into(),
            rewriter: (!speaks_http2).then(Rewriter::default),
            has_written: false,
            next_head: NextHead::Unchanged,
            peeked_error: None,
            has_preface: false,
        };
        Adapted(stream, adapter)
    }

    /// Call it just before an HTTP/1 request is handed to hyper.
    pub fn begin_request(&mut self, method: &Method, spellings: Option<Spellings>) {
        self.state.has_read.store(false, Relaxed);
        self.next_head = spellings.map_or(NextHead::Unchanged, NextHead::ToRespell);
        if let Some(Rewriter { rules, .. }) = &mut self.rewriter {
            rules.expect_response(method == Method::HEAD);
        }
    }

    /// Keeps hyper's next request from the site, which has had the real one.
    pub fn discard_next_request(&mut self) {
        (self.next_head, self.has_written) = (NextHead::Discarded, false);
    }

    /// Makes `bytes` the next that an HTTP/1 stream yields.
    pub fn put_back(&mut self, bytes: &[u8]) {
        if let Some(rewriter) = &mut self.rewriter {
            rewriter.put_back(bytes);
        }
    }

    /// Whether a failed write is to count as done, because an HTTP/1 site has hung up. It may have
    /// answered first, such as with a 413 to a large upload, and hyper reads nothing after a failed
    /// write. Reading finds the hang-up too.
    fn ignores(&self, error: &io::Error) -> bool {
        self.rewriter.is_some()
            && matches!(
                error.kind(),
                ErrorKind::BrokenPipe | ErrorKind::ConnectionReset
            )
    }
}

impl SiteStream {
    /// Ready once a read of HTTP/1 would be. That read still gets what has come.
    pub fn poll_peek(&mut self, context: &mut Context<'_>) -> Poll<()> {
        match ready!(poll_read_start(self, context)) {
            Ok(start) => self.1.put_back(&start),
            Err(error) => self.1.peeked_error = Some(error),
        }
        Poll::Ready(())
    }
}

impl<S: Stream> Adapter<S> for SiteIo {
    fn poll_read(
        &mut self,
        stream: &mut S,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let before = buffer.filled().len();
        let Some(rewriter) = &mut self.rewriter else {
            ready!(self.state.poll_read(stream, context, buffer))?;
            if !std::mem::replace(&mut self.has_preface, true) {
                let is_grpc_only = grpc::is_core_server(&buffer.filled()[before..]);
                self.state.is_grpc_only.store(is_grpc_only, Relaxed);
            }
            return Poll::Ready(Ok(()));
        };
        // Some sites answer as soon as they accept a connection, which hyper takes for an error.
        // The first write wakes the task.
        if !self.has_written {
            return Poll::Pending;
        }
        self.peeked_error.take().map_or(Ok(()), Err)?;
        ready!(
            rewriter.poll_read(context, buffer, |rules, context, buffer| {
                match rules.ending() {
                    Some(_) => Poll::Ready(Ok(())),
                    None => self.state.poll_read(stream, context, buffer),
                }
            })
        )?;
        // An error takes the place of the stream's end, so all that came before it is read first.
        Poll::Ready(match rewriter.rules.ending() {
            Some(Err(error)) if buffer.filled().len() == before => Err(io::Error::other(error)),
            _ => Ok(()),
        })
    }

    fn poll_write(
        &mut self,
        stream: &mut S,
        context: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        if self.rewriter.is_some() && !std::mem::replace(&mut self.has_written, true) {
            context.waker().wake_by_ref();
        }
        self.state.is_flushed.store(false, Relaxed);
        if let (NextHead::ToRespell(spellings), [head, ..]) = (&self.next_head, slices) {
            self.next_head = NextHead::Respelled(spellings.applied_to(head));
        }
        let offered = || slices.iter().map(|slice| slice.len()).sum();
        let written = match &mut self.next_head {
            NextHead::Discarded => return Poll::Ready(Ok(offered())),
            NextHead::Respelled(head) if !head.is_empty() => {
                let written = ready!(Pin::new(stream).poll_write(context, head));
                // After an error, the rest of it is dropped.
                *head = head.split_off(*written.as_ref().unwrap_or(&head.len()));
                written
            }
            _ => ready!(Pin::new(stream).poll_write_vectored(context, slices)),
        };
        self.state.wrote.notify_waiters();
        Poll::Ready(match written {
            Err(error) if self.ignores(&error) => Ok(offered()),
            written => written,
        })
    }

    fn poll_flush(&mut self, stream: &mut S, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        let flushed = ready!(Pin::new(stream).poll_flush(context));
        self.state.is_flushed.store(true, Relaxed);
        Poll::Ready(match flushed {
            Err(error) if self.ignores(&error) => Ok(()),
            flushed => flushed,
        })
    }
}
