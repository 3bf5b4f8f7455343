//! One HTTP connection to a site. It carries one request at a time, even in HTTP/2, so that a
//! request never waits in a queue that the scheduler doesn't know of.

use std::error::Error as _;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use http::header::{self, HeaderValue};
use http::{Request, Response, StatusCode, Uri, Version};
use http_body_util::BodyExt;
use hyper::body::{Body as _, Incoming};
use hyper::client::conn::{TrySendError, http1, http2};
use hyper_util::rt::{TokioExecutor, TokioIo};
use parking_lot::Mutex;
use tokio::task::AbortHandle;

use super::dial::Dialled;
use super::io_probe::{IoProbe, ProbedStream, Unframed};
use super::{Failure, parent};
use crate::config::ParentProxy;
use crate::rules::target::Origin;
use crate::support::clock;
use crate::support::http::body::{Body, BodyError};
use crate::support::time::Moment;

/// The largest response head, in bytes.
const MAX_HEAD_SIZE: u32 = 256 * 1024;
/// The most headers in an HTTP/1 response.
const MAX_HEADERS: usize = 500;
/// The HTTP/2 flow-control window: how many bytes a site may send ahead of the client's reading.
const HTTP2_WINDOW: u32 = 1024 * 1024;

enum Sender {
    Http1(http1::SendRequest<Body>),
    Http2(http2::SendRequest<Body>),
}

pub struct Connection {
    pub(super) origin: Origin,
    /// Whether it has been in the pool, where the site may have closed it unnoticed.
    pub(super) is_reused: bool,
    sender: Sender,
    /// Set if the connection is to a parent proxy that forwards plain HTTP requests to the site.
    parent: Option<ParentProxy>,
    probe: Arc<IoProbe>,
    /// The task in which hyper drives the connection.
    task: AbortHandle,
}

impl Connection {
    /// Starts HTTP/1.1 or HTTP/2 on a connected stream.
    pub(super) async fn open(origin: Origin, dialled: Dialled) -> Result<Self, hyper::Error> {
        let probe = Arc::new(IoProbe::default());
        let stream = TokioIo::new(ProbedStream {
            stream: dialled.stream,
            probe: probe.clone(),
        });
        let (sender, task) = if dialled.speaks_http2 {
            let (sender, driver) = http2::Builder::new(TokioExecutor::new())
                .initial_stream_window_size(HTTP2_WINDOW)
                .initial_connection_window_size(HTTP2_WINDOW)
                .max_header_list_size(MAX_HEAD_SIZE)
                .handshake(stream)
                .await?;
            (Sender::Http2(sender), tokio::spawn(driver).abort_handle())
        } else {
            let (sender, driver) = http1::Builder::new()
                .preserve_header_case(true)
                .title_case_headers(true)
                .max_headers(MAX_HEADERS)
                .max_buf_size(MAX_HEAD_SIZE as usize)
                // Sites send malformed headers that browsers tolerate, so we tolerate them too.
                .allow_spaces_after_header_name_in_responses(true)
                .allow_obsolete_multiline_headers_in_responses(true)
                .ignore_invalid_headers_in_responses(true)
                .handshake(stream)
                .await?;
            let task = tokio::spawn(driver.with_upgrades());
            (Sender::Http1(sender), task.abort_handle())
        };
        Ok(Self {
            origin,
            is_reused: false,
            sender,
            parent: dialled.parent,
            probe,
            task,
        })
    }

    pub(super) fn is_closed(&self) -> bool {
        match &self.sender {
            Sender::Http1(sender) => sender.is_closed(),
            Sender::Http2(sender) => sender.is_closed(),
        }
    }

    /// Whether it can take a request, once its task has caught up with the last response.
    pub(super) async fn is_ready(&mut self) -> bool {
        match &mut self.sender {
            Sender::Http1(sender) => sender.ready().await.is_ok(),
            Sender::Http2(sender) => sender.ready().await.is_ok(),
        }
    }

    /// Sends a request in origin form, and waits for the head of the response. It times out after
    /// `limit`, which starts again whenever a streamed upload makes progress.
    pub(super) async fn send(
        &mut self,
        request: Request<Body>,
        limit: Duration,
        on_written: Option<impl FnOnce()>,
    ) -> Result<Response<Incoming>, Failure> {
        let (request, last_progress) = watch_upload(request);
        let probe = self.probe.clone();
        // Clear the flag, so that it shows only reads that come after this request.
        probe.take_has_read();
        let wrote = probe.wrote.notified();
        let report_written = async {
            if let Some(on_written) = on_written {
                wrote.await;
                on_written();
            }
            std::future::pending().await
        };
        let idle_timeout = async {
            let mut since = clock::now();
            loop {
                clock::sleep_until(since + limit).await;
                match last_progress.as_ref().map(|moment| *moment.lock()) {
                    Some(progress) if progress > since => since = progress,
                    _ => return Err(Failure::ReadTimeout(limit)),
                }
            }
        };
        let exchange = pin!(self.exchange(request));
        tokio::select! {
            biased;
            result = exchange => result,
            never = report_written => never,
            timeout = idle_timeout => timeout,
        }
    }

    /// Adapts the request to the connection's protocol, sends it, and validates the response's
    /// head.
    async fn exchange(
        &mut self,
        mut request: Request<Body>,
    ) -> Result<Response<Incoming>, Failure> {
        let asked_upgrade = request.headers().contains_key(header::UPGRADE);
        if let Some(parent) = &self.parent {
            *request.uri_mut() = absolute(
                &self.origin,
                self.origin.authority().as_bytes(),
                request.uri(),
            )?;
            parent::authorize(parent, &mut request);
        }
        let result = match &mut self.sender {
            Sender::Http1(sender) => sender.try_send_request(for_http1(request)).await,
            Sender::Http2(sender) => {
                sender
                    .try_send_request(for_http2(request, &self.origin)?)
                    .await
            }
        };
        let mut response = result.map_err(|error| self.classify_error(error))?;
        match response.status() {
            // This 407 is the parent's. Mistaken for the site's answer to a fetch of robots.txt, it
            // would mean that the site has no rules.
            status @ StatusCode::PROXY_AUTHENTICATION_REQUIRED if self.parent.is_some() => {
                return Err(Failure::Parent(status));
            }
            StatusCode::SWITCHING_PROTOCOLS if !asked_upgrade => {
                return Err(Failure::Protocol("it switches protocols unasked".into()));
            }
            _ => {}
        }
        let mut codings = response.headers().get_all(header::TRANSFER_ENCODING).iter();
        if codings.any(|coding| !is_known_coding(coding)) {
            return Err(Failure::Protocol(
                "it has a Transfer-Encoding that was not asked for".into(),
            ));
        }
        let is_chunked = || {
            response
                .headers()
                .get(header::TRANSFER_ENCODING)
                .is_some_and(|coding| coding.as_bytes().eq_ignore_ascii_case(b"chunked"))
        };
        if response.body().size_hint().exact().is_none()
            && response.version() != Version::HTTP_2
            && !is_chunked()
        {
            response
                .extensions_mut()
                .insert(Unframed(self.probe.clone()));
        }
        Ok(response)
    }

    /// Classifies an error from hyper, which determines whether the request may be retried.
    fn classify_error(&self, mut error: TrySendError<Request<Body>>) -> Failure {
        let was_never_sent = error.take_message().is_some();
        let error = error.into_error();
        let cause = error.source();
        if let Some(upload) = cause.and_then(|cause| cause.downcast_ref::<BodyError>()) {
            return Failure::Upload(upload.to_string());
        }
        let http2 = cause.and_then(|cause| cause.downcast_ref::<h2::Error>());
        // Both GOAWAY and REFUSED_STREAM say that the request was not processed (RFC 9113, section
        // 8.7).
        let was_declined = http2.is_some_and(|error| {
            error.is_remote()
                && (error.is_go_away() || error.reason() == Some(h2::Reason::REFUSED_STREAM))
        });
        let began_answer = match self.sender {
            Sender::Http1(_) => self.probe.take_has_read(),
            Sender::Http2(_) => http2.is_some_and(h2::Error::is_library),
        };
        let description = cause.map_or_else(|| error.to_string(), ToString::to_string);
        if self.is_reused && (was_never_sent || was_declined) {
            Failure::Stale {
                maybe_processed: false,
            }
        } else if began_answer {
            Failure::Protocol(description)
        } else if self.is_reused && !http2.is_some_and(h2::Error::is_reset) {
            Failure::Stale {
                maybe_processed: true,
            }
        } else {
            Failure::Broken(description)
        }
    }

    /// Closes the connection even if hyper is stuck writing to a site that has stopped reading.
    pub(super) fn abort(self) {
        self.task.abort();
    }
}

/// Whether a Transfer-Encoding leaves nothing for us to decode once hyper has read the body.
fn is_known_coding(coding: &HeaderValue) -> bool {
    ["chunked", "identity"]
        .iter()
        .any(|known| coding.as_bytes().eq_ignore_ascii_case(known.as_bytes()))
}

/// For a body of unknown length, tracks when its last frame was sent. A site that is still
/// accepting an upload must not time out for not having answered.
fn watch_upload(request: Request<Body>) -> (Request<Body>, Option<Arc<Mutex<Moment>>>) {
    if request.body().size_hint().exact().is_some() {
        return (request, None);
    }
    let progress = Arc::new(Mutex::new(clock::now()));
    let last_progress = progress.clone();
    let watched = |body: Body| {
        body.inspect_frame(move |_| *last_progress.lock() = clock::now())
            .boxed_unsync()
    };
    (request.map(watched), Some(progress))
}

fn for_http1(mut request: Request<Body>) -> Request<Body> {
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
    *request.version_mut() = Version::HTTP_11;
    request
}

/// Host becomes `:authority` (RFC 9113, section 8.3.1); some sites reject a request with both.
fn for_http2(request: Request<Body>, origin: &Origin) -> Result<Request<Body>, Failure> {
    let (mut head, body) = request.into_parts();
    let host = head.headers.remove(header::HOST);
    let authority = host.as_ref().map_or(&[][..], HeaderValue::as_bytes);
    head.uri = absolute(origin, authority, &head.uri)?;
    head.version = Version::HTTP_2;
    Ok(Request::from_parts(head, body))
}

/// Builds an absolute URI from the scheme of `origin`, an authority and a path.
fn absolute(origin: &Origin, authority: &[u8], path: &Uri) -> Result<Uri, Failure> {
    let mut parts = path.clone().into_parts();
    parts.scheme = origin.scheme.as_str().parse().ok();
    parts.authority = authority.try_into().ok();
    Uri::from_parts(parts).map_err(|error| Failure::Protocol(error.to_string()))
}
