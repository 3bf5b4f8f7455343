//! A response's body on its way to the client.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use hyper::body::{Frame, SizeHint};

use super::client_io::{ConnectionState, Phase};
use crate::support::http::body::{Body, BodyError};

/// A body that moves its connection to [`Phase::Finishing`] when hyper is done with it.
pub struct ResponseBody {
    body: Body,
    state: Arc<ConnectionState>,
    /// An error that is held back for one poll, so that hyper flushes first.
    failure: Option<BodyError>,
}

impl ResponseBody {
    pub fn new(body: Body, state: Arc<ConnectionState>) -> Self {
        Self {
            body,
            state,
            failure: None,
        }
    }
}

impl hyper::body::Body for ResponseBody {
    type Data = Bytes;
    type Error = BodyError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BodyError>>> {
        if let Some(failure) = self.failure.take() {
            return Poll::Ready(Some(Err(failure)));
        }
        match ready!(Pin::new(&mut self.body).poll_frame(context)) {
            // hyper drops its buffer on an error, so we yield once to let it flush. The client then
            // sees a response that broke off, not a silent connection that it would retry on its
            // own.
            Some(Err(failure)) => {
                self.failure = Some(failure);
                context.waker().wake_by_ref();
                Poll::Pending
            }
            frame => Poll::Ready(frame),
        }
    }

    fn is_end_stream(&self) -> bool {
        self.failure.is_none() && self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

impl Drop for ResponseBody {
    fn drop(&mut self) {
        self.state.set(Phase::Finishing);
    }
}
