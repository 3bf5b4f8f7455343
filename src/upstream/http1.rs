//! What is particular to HTTP/1 with a site.
//!
//! hyper keeps about 25 KiB of buffers for as long as it has a connection. So it gets the stream for
//! one request at a time, and an idle connection is only its stream, with no task. Up to the head of
//! the response, hyper runs in the task of the request. Any rest is left to a task of its own.

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

use http::header::{self, HeaderValue};
use http::{Request, Response, StatusCode};
use hyper::body::{Body as _, Incoming};
use hyper::client::conn::http1::{self, Builder, SendRequest};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use tokio::io::AsyncWrite;
use tokio::task::JoinHandle;
use tokio::task::coop::unconstrained;
use tokio::time::sleep;

use super::connection::SendError;
use super::dial::Stream;
use super::site_io::{IoState, SiteStream};
use crate::support::http::body::Body;
use crate::wire::http1::{MAX_HEAD_SIZE, MAX_HEADERS};

/// How long a site may be silent on a new connection before hyper's buffers are freed. The dead hosts
/// of a broad crawl would otherwise take a third of its memory.
const PARK_AFTER: Duration = Duration::from_secs(1);

/// An HTTP/1 connection between one response's head and the next request.
pub enum Sender {
    Idle(IdleStream),
    /// The task that finishes the last request and its response.
    Busy(JoinHandle<Sender>),
    Closed,
}

impl Sender {
    pub fn over(stream: Box<SiteStream>) -> Self {
        Self::Idle(IdleStream(Some(stream)))
    }

    /// Ready with whether it can take a request.
    pub fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<bool> {
        if let Self::Busy(task) = self {
            *self = ready!(Pin::new(task).poll(context)).unwrap_or(Self::Closed);
        }
        Poll::Ready(matches!(self, Self::Idle(_)))
    }

    /// Whether it is over. Between requests a site may only close, so any byte from it ends it too.
    pub fn is_closed(&mut self) -> bool {
        let closed = poll_fn(|context| {
            ready!(self.poll_ready(context));
            match self {
                Self::Idle(IdleStream(Some(stream))) => stream.poll_peek(context),
                _ => Poll::Ready(()),
            }
        });
        poll_once(pin!(closed)).is_ready()
    }

    /// Sends a request, and waits for the head of its response. None if the connection was not ready.
    /// `is_new` says that the site has yet to answer on it.
    pub async fn send(
        &mut self,
        mut request: Request<Body>,
        is_new: bool,
    ) -> Option<Result<Response<Incoming>, SendError>> {
        let Self::Idle(mut idle) = std::mem::replace(self, Self::Closed) else {
            return None;
        };
        let mut stream = idle.0.take()?;
        let method = request.method().clone();
        (stream.1).begin_request(&method, request.extensions_mut().remove());
        let mut may_park = is_new
            && request.body().is_end_stream()
            && !request.headers().contains_key(header::UPGRADE);
        loop {
            stream = match self.await_head(stream, request, may_park).await {
                Ok(Outcome::Parked(stream)) => stream,
                Ok(Outcome::Answered(response)) => return Some(Ok(response)),
                Err(error) => return Some(Err(error)),
            };
            poll_fn(|context| stream.poll_peek(context)).await;
            // hyper reads a response only after it has written a request.
            stream.1.discard_next_request();
            (request, may_park) = (Request::default(), false);
            *request.method_mut() = method.clone();
        }
    }

    /// Runs hyper until the head of the response has come, or until it `may_park` and the site is silent.
    async fn await_head(
        &mut self,
        stream: Box<SiteStream>,
        request: Request<Body>,
        may_park: bool,
    ) -> Result<Outcome, SendError> {
        let mut exchange = Exchange::start(stream).await?;
        let mut head = pin!(exchange.sender.try_send_request(request));
        let (result, end) = exchange.wait_for(head.as_mut(), may_park).await;
        let mut response = match (result, end) {
            (Poll::Ready(result), _) => result?,
            (Poll::Pending, Poll::Pending) => return Ok(Outcome::Parked(exchange.into_stream())),
            (Poll::Pending, Poll::Ready(_)) => {
                // This completes the head with an error.
                drop(exchange);
                return Ok(Outcome::Answered(head.await?));
            }
        };
        *self = match end {
            _ if response.status() == StatusCode::SWITCHING_PROTOCOLS => {
                let stream: Box<dyn Stream> = exchange.into_stream();
                (response.extensions_mut()).insert(Upgraded(Mutex::new(Some(stream)).into()));
                Self::Closed
            }
            Poll::Ready(is_reusable) => exchange.into_sender(is_reusable),
            Poll::Pending => Self::Busy(tokio::spawn(async move {
                let is_reusable = poll_fn(|context| exchange.poll_end(context)).await;
                exchange.into_sender(is_reusable)
            })),
        };
        Ok(Outcome::Answered(response))
    }
}

/// How a wait for the head of a response has ended.
enum Outcome {
    Answered(Response<Incoming>),
    /// The request has been sent, and no byte has come back.
    Parked(Box<SiteStream>),
}

/// A response extension with the stream of a connection that has switched protocols.
#[derive(Clone)]
pub struct Upgraded(Arc<Mutex<Option<Box<dyn Stream>>>>);

impl Upgraded {
    pub fn take_from<B>(response: &mut Response<B>) -> Option<Box<dyn Stream>> {
        response.extensions_mut().remove::<Self>()?.0.lock().take()
    }
}

/// A stream that is shut down when it is dropped, so that a site gets TLS's `close_notify`.
pub struct IdleStream(Option<Box<SiteStream>>);

impl Drop for IdleStream {
    fn drop(&mut self) {
        if let Some(stream) = &mut self.0 {
            let shutdown = poll_fn(|context| Pin::new(&mut *stream).poll_shutdown(context));
            // A site that takes no more bytes is not waited for.
            let _ = poll_once(pin!(shutdown));
        }
    }
}

/// One request and its response, with the two halves of hyper's client that carry them.
struct Exchange {
    sender: SendRequest<Body>,
    driver: Box<http1::Connection<TokioIo<Box<SiteStream>>, Body>>,
    io: Arc<IoState>,
}

impl Exchange {
    async fn start(stream: Box<SiteStream>) -> hyper::Result<Self> {
        let io = stream.1.state.clone();
        let handshake = Builder::new()
            .preserve_header_case(true)
            .title_case_headers(true)
            // A repaired head may have gained a Content-Encoding.
            .max_headers(MAX_HEADERS + 1)
            .max_buf_size(MAX_HEAD_SIZE)
            .handshake(TokioIo::new(stream));
        let (sender, driver) = handshake.await?;
        let driver = driver.into();
        Ok(Self { sender, driver, io })
    }

    /// Lets hyper work until it has completed `head` or has ended, or until it `may_park` and the
    /// site is silent. Returns the last poll of `head`, and that of [`Self::poll_end`].
    fn wait_for<T>(
        &mut self,
        mut head: Pin<&mut impl Future<Output = T>>,
        may_park: bool,
    ) -> impl Future<Output = (Poll<T>, Poll<bool>)> {
        let mut timer = may_park.then(|| Box::pin(sleep(PARK_AFTER)));
        let mut was_woken = false;
        poll_fn(move |context| {
            // After a wake, hyper has mostly just one step left. If it had our waker for that, its
            // channels would wake this task once more in vain.
            let mut end = Poll::Pending;
            if std::mem::replace(&mut was_woken, true) {
                end = self.poll_end(&mut Context::from_waker(Waker::noop()));
            }
            if end.is_pending() {
                end = self.poll_end(context);
            }
            // Only a poll of hyper can complete the head, so that needs no waker.
            let head = poll_once(head.as_mut());
            let is_late = (timer.as_mut()).is_some_and(|it| it.as_mut().poll(context).is_ready());
            if head.is_ready() || end.is_ready() || (is_late && self.io.awaits_first_byte()) {
                Poll::Ready((head, end))
            } else {
                Poll::Pending
            }
        })
    }

    /// Lets hyper work. Ready once it has done, with whether the connection can take another request.
    /// hyper reports any error through the response or its body.
    fn poll_end(&mut self, context: &mut Context<'_>) -> Poll<bool> {
        if self.driver.poll_without_shutdown(context).is_ready() {
            Poll::Ready(false)
        } else if self.sender.is_ready() && self.io.is_flushed() {
            Poll::Ready(true)
        } else {
            Poll::Pending
        }
    }

    fn into_stream(self) -> Box<SiteStream> {
        let http1::Parts { io, read_buf, .. } = self.driver.into_parts();
        let mut stream = io.into_inner();
        stream.1.put_back(&read_buf);
        stream
    }

    fn into_sender(self, is_reusable: bool) -> Sender {
        let idle = Sender::over(self.into_stream());
        if is_reusable { idle } else { Sender::Closed }
    }
}

/// Polls `future` without a waker. tokio's budget is lifted, since it would make a ready one seem pending.
fn poll_once<F: Future>(future: Pin<&mut F>) -> Poll<F::Output> {
    pin!(unconstrained(future)).poll(&mut Context::from_waker(Waker::noop()))
}

pub fn adapt(mut request: Request<Body>) -> Request<Body> {
    // hyper would take a GET of unknown length to have no body.
    if request.body().size_hint().exact().is_none()
        && !request.headers().contains_key(header::CONTENT_LENGTH)
    {
        request.headers_mut().insert(
            header::TRANSFER_ENCODING,
            HeaderValue::from_static("chunked"),
        );
    }
    // Only in HTTP/2 does `TE: trailers` reach beyond one hop.
    request.headers_mut().remove(header::TE);
    *request.version_mut() = http::Version::HTTP_11;
    request
}

/// Whether the body has no length and isn't chunked, and so ends only when its connection does.
pub fn is_close_delimited(response: &Response<Incoming>) -> bool {
    response.body().size_hint().exact().is_none()
        && !response.headers().contains_key(header::TRANSFER_ENCODING)
}
