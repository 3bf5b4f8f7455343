//! Message bodies, and the wrappers that streams through the proxy wear.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full};
use hyper::body::{Body as HttpBody, Frame, Incoming, SizeHint};
use tokio::sync::mpsc;

use crate::support::duration::Human;
use crate::support::idle_timeout::IdleTimeout;

pub type Body = UnsyncBoxBody<Bytes, BodyError>;

#[derive(Debug, thiserror::Error)]
pub enum BodyError {
    #[error("nothing came for {}", Human(*.0))]
    Silent(Duration),
    #[error("it ended early ({0})")]
    Broken(hyper::Error),
    #[error("its copy can't be read ({0})")]
    Unreadable(io::Error),
}

pub fn full(bytes: impl Into<Bytes>) -> Body {
    Full::new(bytes.into())
        .map_err(|never| match never {})
        .boxed_unsync()
}

pub fn edit_trailers(body: Body, edit: impl Fn(&mut http::HeaderMap) + Send + 'static) -> Body {
    let edit_frame = move |mut frame: Frame<Bytes>| {
        if let Some(trailers) = frame.trailers_mut() {
            edit(trailers);
        }
        frame
    };
    body.map_frame(edit_frame).boxed_unsync()
}

/// A body from the network that fails when its sender falls silent.
pub struct IdleTimeoutBody {
    body: Incoming,
    idle_timeout: IdleTimeout,
}

impl IdleTimeoutBody {
    pub fn new(body: Incoming, limit: Duration) -> Self {
        let idle_timeout = IdleTimeout::new(limit);
        Self { body, idle_timeout }
    }
}

impl HttpBody for IdleTimeoutBody {
    type Data = Bytes;
    type Error = BodyError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BodyError>>> {
        let polled = Pin::new(&mut self.body).poll_frame(context);
        Poll::Ready(match ready!(self.idle_timeout.watch(context, polled)) {
            Ok(frame) => frame.map(|frame| frame.map_err(BodyError::Broken)),
            Err(limit) => Some(Err(BodyError::Silent(limit))),
        })
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

/// A body that runs `at_end` once its last byte is out. If it breaks or is abandoned, `at_end` is
/// dropped instead, and with it whatever it holds.
pub struct OnEnd<B, F> {
    body: B,
    at_end: Option<F>,
}

impl<B: HttpBody, F: FnOnce()> OnEnd<B, F> {
    pub fn new(body: B, at_end: F) -> Self {
        let at_end = Some(at_end);
        let mut this = Self { body, at_end };
        this.finish_if(false);
        this
    }

    /// hyper doesn't poll a body that has no more to give.
    fn finish_if(&mut self, has_ended: bool) {
        let is_spent =
            has_ended || self.body.is_end_stream() || self.body.size_hint().exact() == Some(0);
        if let Some(at_end) = self.at_end.take_if(|_| is_spent) {
            at_end();
        }
    }
}

impl<B: HttpBody + Unpin, F: FnOnce() + Unpin> HttpBody for OnEnd<B, F> {
    type Data = B::Data;
    type Error = B::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<B::Data>, B::Error>>> {
        let frame = ready!(Pin::new(&mut self.body).poll_frame(context));
        match &frame {
            Some(Ok(frame)) => self.finish_if(frame.is_trailers()),
            Some(Err(_)) => self.at_end = None,
            None => self.finish_if(true),
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

/// The start of a body, read into memory.
#[derive(Debug, Clone, Default)]
pub struct Buffered {
    pub data: Bytes,
    pub trailers: Option<http::HeaderMap>,
    pub is_whole: bool,
}

impl Buffered {
    /// Reads until `body` ends or more than `limit` bytes are in hand.
    pub async fn read<B>(body: &mut B, limit: usize) -> Result<Self, BodyError>
    where
        B: HttpBody<Data = Bytes, Error = BodyError> + Unpin,
    {
        let (mut data, mut trailers) = (Vec::new(), None);
        while data.len() <= limit {
            match body.frame().await.transpose()?.map(Frame::into_data) {
                Some(Ok(chunk)) => data.extend_from_slice(&chunk),
                Some(Err(frame)) => trailers = frame.into_trailers().ok(),
                None => break,
            }
        }
        Ok(Self {
            is_whole: data.len() <= limit,
            data: data.into_boxed_slice().into(),
            trailers,
        })
    }

    /// The body again: what was read, then the `rest` that wasn't.
    pub fn resume(self, rest: Option<Body>) -> Body {
        if rest.is_none() && self.trailers.is_none() {
            return full(self.data);
        }
        Resumed { start: self, rest }.boxed_unsync()
    }
}

struct Resumed {
    start: Buffered,
    rest: Option<Body>,
}

impl HttpBody for Resumed {
    type Data = Bytes;
    type Error = BodyError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BodyError>>> {
        if !self.start.data.is_empty() {
            return Poll::Ready(Some(Ok(Frame::data(std::mem::take(&mut self.start.data)))));
        }
        match &mut self.rest {
            Some(rest) => Pin::new(rest).poll_frame(context),
            None => Poll::Ready(
                self.start
                    .trailers
                    .take()
                    .map(|trailers| Ok(Frame::trailers(trailers))),
            ),
        }
    }
}

type Piece = Option<Result<Frame<Bytes>, BodyError>>;

/// A body that a task feeds. It fails if its feed is dropped before the end.
pub fn channel() -> (BodySender, Body) {
    let (sender, receiver) = mpsc::channel(1);
    (
        BodySender(sender),
        ChannelBody(Some(receiver)).boxed_unsync(),
    )
}

/// Each step gives None once nobody reads the body.
pub struct BodySender(mpsc::Sender<Piece>);

impl BodySender {
    pub async fn while_wanted<T>(&self, wait: impl Future<Output = T>) -> Option<T> {
        tokio::select! {
            biased;
            value = wait => Some(value),
            () = self.0.closed() => None,
        }
    }

    /// Nothing follows an error.
    pub async fn send(&self, frame: Result<Frame<Bytes>, BodyError>) -> Option<()> {
        let goes_on = frame.is_ok();
        self.0.send(Some(frame)).await.ok().filter(|()| goes_on)
    }

    pub async fn end(self) -> Option<()> {
        self.0.send(None).await.ok()
    }
}

struct ChannelBody(Option<mpsc::Receiver<Piece>>);

impl HttpBody for ChannelBody {
    type Data = Bytes;
    type Error = BodyError;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Piece> {
        let Some(receiver) = &mut self.0 else {
            return Poll::Ready(None);
        };
        let cut_off = || {
            Some(Err(BodyError::Unreadable(
                io::ErrorKind::UnexpectedEof.into(),
            )))
        };
        let piece = ready!(receiver.poll_recv(context)).unwrap_or_else(cut_off);
        self.0.take_if(|_| piece.is_none());
        Poll::Ready(piece)
    }
}
