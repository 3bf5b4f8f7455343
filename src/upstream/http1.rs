//! What is particular to HTTP/1 with a site.

use http::header::{self, HeaderValue};
use http::{Request, Response};
use hyper::body::{Body as _, Incoming};
use hyper::client::conn::http1::{Builder, SendRequest};
use hyper_util::rt::TokioIo;
use tokio::task::JoinHandle;

use super::Failure;
use super::connection::MAX_HEAD_SIZE;
use super::io_probe::ProbedStream;
use crate::support::http::body::Body;

/// The most headers in a response.
const MAX_HEADERS: usize = 500;

/// Starts HTTP/1.1 on `stream`, with a task that drives the connection.
pub async fn start(
    stream: ProbedStream,
) -> hyper::Result<(SendRequest<Body>, JoinHandle<hyper::Result<()>>)> {
    let (sender, driver) = Builder::new()
        .preserve_header_case(true)
        .title_case_headers(true)
        .max_headers(MAX_HEADERS)
        .max_buf_size(MAX_HEAD_SIZE as usize)
        // Sites send malformed headers that browsers tolerate, so we tolerate them too.
        .allow_spaces_after_header_name_in_responses(true)
        .allow_obsolete_multiline_headers_in_responses(true)
        .ignore_invalid_headers_in_responses(true)
        .handshake(TokioIo::new(stream))
        .await?;
    Ok((sender, tokio::spawn(driver.with_upgrades())))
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

/// Fails if a Transfer-Encoding leaves something to decode once hyper has read the body.
pub fn check_codings(response: &Response<Incoming>) -> Result<(), Failure> {
    let is_known = |coding: &HeaderValue| {
        ["chunked", "identity"]
            .iter()
            .any(|known| coding.as_bytes().eq_ignore_ascii_case(known.as_bytes()))
    };
    if response
        .headers()
        .get_all(header::TRANSFER_ENCODING)
        .iter()
        .all(is_known)
    {
        return Ok(());
    }
    Err(Failure::Protocol(
        "it has a Transfer-Encoding that was not asked for".into(),
    ))
}

/// Whether the body has no length and isn't chunked, and so ends only when its connection does.
pub fn is_close_delimited(response: &Response<Incoming>) -> bool {
    let coding = response.headers().get(header::TRANSFER_ENCODING);
    let is_chunked =
        coding.is_some_and(|coding| coding.as_bytes().eq_ignore_ascii_case(b"chunked"));
    response.body().size_hint().exact().is_none() && !is_chunked
}
