//! The body of a site's response, as it comes off its connection.

use std::pin::Pin;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use hyper::body::{Body, Frame, Incoming, SizeHint};

use super::Connection;
use super::pool::Pool;
use crate::runtime::idle_timeout::IdleTimeout;
use crate::support::http::body::{BodyError, NextFrame, is_over};

/// A body that fails if the site sends nothing for `read_timeout`. Its connection is kept for a later
/// request once the last byte has been read, and closed if the body fails or is dropped before that.
pub struct SiteBody {
    body: Incoming,
    idle_timeout: IdleTimeout,
    /// None once the body has ended.
    connection: Option<Box<Connection>>,
    pool: Arc<Pool>,
}

impl SiteBody {
    pub fn new(body: Incoming, connection: Box<Connection>, pool: Arc<Pool>) -> Self {
        let mut this = Self {
            body,
            idle_timeout: IdleTimeout::new(connection.policy.read_timeout),
            connection: Some(connection),
            pool,
        };
        if is_over(&this.body) {
            this.give_back();
        }
        this
    }

    fn give_back(&mut self) {
        let Some(mut connection) = self.connection.take() else {
            return;
        };
        connection.end_response();
        connection.is_reused = true;
        match connection.owner.as_ref().map(Weak::upgrade) {
            None => self.pool.put(connection),
            Some(Some(owner)) => owner.put(connection),
            // Its client has gone, or it was for one request only.
            Some(None) => {}
        }
    }
}

impl Body for SiteBody {
    type Data = Bytes;
    type Error = BodyError;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<NextFrame> {
        let mut polled = Pin::new(&mut self.body).poll_frame(context);
        if let Some(connection) = &self.connection {
            polled = connection.io.watch(context, polled);
        }
        let next = ready!(self.idle_timeout.watch(context, polled))
            .map_err(BodyError::TimedOut)
            .and_then(|next| next.transpose().map_err(BodyError::Broken));
        match &next {
            Ok(frame) if frame.as_ref().is_some_and(Frame::is_data) && !is_over(&self.body) => {}
            Ok(_) => self.give_back(),
            Err(_) => self.connection = None,
        }
        Poll::Ready(next.transpose())
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
