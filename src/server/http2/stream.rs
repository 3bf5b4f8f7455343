//! One request of an HTTP/2 client, from its head to the end of its response.

use std::future::pending;
use std::sync::atomic::Ordering;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use http::{Method, Request, Response};
use http_body_util::BodyExt;
use hyper::body::{Body as _, Incoming};
use tokio::time::{sleep, timeout};

use super::{Http2Session, request};
use crate::proxy::{AuthorizedTarget, ClientConnection, ConnectionMode, clean_response_trailers};
use crate::rules::refusal::{COURTESY_REASON, Refusal};
use crate::rules::target::Origin;
use crate::server::session::head_too_large;
use crate::server::socket::WRITE_TIMEOUT;
use crate::support::fair_share::FairPermit;
use crate::support::http::body::{self, Body, BodyError, BodySender};
use crate::wire::grpc;
use crate::wire::http1::MAX_REQUEST_HEADERS;

/// How long a stream goes on once it is displaced or revoked. A held request is refused within that.
const RESET_DELAY: Duration = Duration::from_secs(1);

/// An open stream. To the proxy's steps it is a connection that carries a single request, so what
/// would close a connection resets only this stream.
pub struct ClientStream {
    session: Arc<Http2Session>,
    connection: ClientConnection,
    /// Its place within the limit on connections.
    permit: Option<FairPermit>,
    /// What must stay authorized. A stream can carry messages for as long as a WebSocket does.
    target: Option<AuthorizedTarget>,
}

impl ClientStream {
    pub(super) fn open(session: Arc<Http2Session>) -> Self {
        session.open_streams.send_modify(|count| *count += 1);
        Self {
            connection: ClientConnection {
                source: session.source,
                mode: session.mode.clone(),
                run: OnceLock::new(),
                hold: Arc::default(),
                has_left: Arc::default(),
                dedicated: Arc::default(),
                displaced: session.slot.displaced.child_token(),
            },
            session,
            permit: None,
            target: None,
        }
    }

    /// An error resets the stream. hyper drops this future if the client resets it, or leaves.
    pub async fn answer(
        mut self,
        mut request: Request<Incoming>,
    ) -> Result<Response<Body>, BodyError> {
        let is_head = request.method() == Method::HEAD;
        let is_grpc = grpc::is_call(request.version(), request.headers());
        let admitted = self.admit(&request);
        let proxy = &self.session.server.proxy;
        let mut response = if let Err(refusal) = admitted {
            proxy.refuse(self.session.source, refusal).map(body::full)
        } else {
            request::normalize(&mut request);
            let handling = proxy.handle(request.into(), &self.connection);
            self.unless_reset(handling).await?
        };
        if is_grpc && response.headers().contains_key(COURTESY_REASON) {
            let problem = std::mem::take(response.body_mut()).collect().await?;
            let problem: serde_json::Value =
                serde_json::from_slice(&problem.to_bytes()).unwrap_or_default();
            grpc::fail_call(&mut response, problem["detail"].as_str().unwrap_or(""));
        }
        Ok(response.map(|body| {
            if is_head || body.is_end_stream() {
                return Body::default();
            }
            // hyper doesn't poll a body while its client takes none of it, so another task has to
            // keep the time.
            let (sender, relayed) = body::channel();
            tokio::spawn(async move { self.unless_reset(relay(body, sender)).await });
            relayed
        }))
    }

    fn admit(&mut self, request: &Request<Incoming>) -> Result<(), Refusal> {
        if request.headers().len() > MAX_REQUEST_HEADERS {
            return Err(head_too_large());
        }
        let credentials = self.connection.credentials(request.headers());
        let client = self.session.server.proxy.client_name(&credentials);
        let slot = &self.session.slot;
        self.permit = Some(slot.add_stream(client, self.connection.displaced.clone())?);
        self.target = match &self.connection.mode {
            ConnectionMode::Tunnel(tunnel) => Some(tunnel.clone()),
            _ => (Origin::of(request.uri()).ok()).map(|origin| AuthorizedTarget {
                credentials,
                origin,
            }),
        };
        Ok(())
    }

    /// Awaits `work`, unless the stream is displaced, or is no longer authorized.
    async fn unless_reset<T>(&self, work: impl Future<Output = T>) -> Result<T, BodyError> {
        let revoked = async {
            match &self.target {
                Some(target) => self.session.server.proxy.revoked(target).await,
                None => pending().await,
            }
        };
        let reset = async {
            self.connection.displaced.run_until_cancelled(revoked).await;
            sleep(RESET_DELAY).await;
        };
        tokio::select! {
            biased;
            output = work => Ok(output),
            () = reset => Err(BodyError::Cut("its stream is displaced or revoked")),
        }
    }
}

impl Drop for ClientStream {
    fn drop(&mut self) {
        self.connection.has_left.store(true, Ordering::Relaxed);
        self.session.open_streams.send_modify(|count| *count -= 1);
    }
}

/// Passes `body` on until hyper is done with it, or the client leaves it unread for too long.
async fn relay(mut body: Body, sender: BodySender) -> Option<()> {
    while let Some(mut frame) = sender.unless_dropped(body.frame()).await? {
        match frame.as_mut().map(hyper::body::Frame::trailers_mut) {
            Ok(Some(trailers)) => clean_response_trailers(trailers),
            Ok(None) => {}
            // A failed body holds the host's turn, which must not wait for a slow client.
            Err(_) => body = Body::default(),
        }
        timeout(WRITE_TIMEOUT, sender.send(frame)).await.ok()??;
    }
    drop(body);
    let finishing = async {
        sender.end().await?;
        sender.unless_dropped(pending()).await
    };
    timeout(WRITE_TIMEOUT, finishing).await.ok()?
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::support::testing::assert_takes;

    #[tokio::test(start_paused = true)]
    async fn a_response_that_is_left_unread_breaks_off_after_5_minutes() {
        let (sender, unread) = body::channel();
        assert_takes(300, relay(body::full("page"), sender)).await;
        assert!(unread.collect().await.is_err());
    }
}
