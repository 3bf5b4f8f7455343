//! One GET of a robots.txt URL.

use std::io::Read;

use bytes::Bytes;
use flate2::read::{MultiGzDecoder, ZlibDecoder};
use http::header::{self, HeaderValue};
use http::{Request, Response, StatusCode};

use super::copy::RobotsCopy;
use crate::identity::Identity;
use crate::rules::robots::RobotsResponse;
use crate::rules::robots_txt::{self, MAX_SIZE};
use crate::rules::target::Target;
use crate::support::http::body::{self, Body, Buffered};
use crate::upstream::Failure;

/// How much of an error page is kept, to show to clients that ask for robots.txt themselves.
const MAX_ERROR_PAGE: usize = 64 * 1024;
/// How much of the file is read before decoding. It exceeds [`MAX_SIZE`] because compression can
/// make a file a little larger.
const MAX_COMPRESSED: usize = MAX_SIZE + 64 * 1024;

/// Builds the GET for `url`. If we have a copy from that URL, the request is conditional on it.
pub fn request(url: &Target, identity: &Identity, cached: Option<&RobotsCopy>) -> Request<Body> {
    let mut request = Request::new(body::full(""));
    *request.uri_mut() = url.path.clone().into();
    let headers = request.headers_mut();
    headers.insert(header::HOST, url.origin.host_header());
    identity.set_headers(headers);
    identity.sign(headers, url.origin.scheme);
    headers.insert(header::ACCEPT, HeaderValue::from_static("text/plain, */*"));
    headers.insert(header::ACCEPT_ENCODING, HeaderValue::from_static("gzip"));
    if let Some(copy) = cached {
        copy.add_validators(headers);
    }
    request
}

/// Reads and decodes a response's body, to be stored with `status`. A broken body is an error only
/// if it is the file itself; a broken error page is kept as an empty one.
pub async fn read(
    url: Target,
    status: StatusCode,
    response: Response<Body>,
) -> Result<RobotsResponse, Failure> {
    let (head, mut body) = response.into_parts();
    let coding = head.headers.get(header::CONTENT_ENCODING);
    let mut decoded = async |limit| decode(&Buffered::read(&mut body, limit).await?, coding);
    let bytes = if status.is_success() {
        robots_txt::clip(&decoded(MAX_COMPRESSED).await?)
    } else {
        let page = decoded(MAX_ERROR_PAGE).await.unwrap_or_default();
        page.slice(..page.len().min(MAX_ERROR_PAGE))
    };
    Ok(RobotsResponse::new(url, status, &head.headers, &bytes))
}

/// Undoes the Content-Encoding. The output stops just past [`MAX_SIZE`], which defuses a
/// decompression bomb.
fn decode(body: &Buffered, coding: Option<&HeaderValue>) -> Result<Bytes, Failure> {
    let coding = coding.map(|value| value.as_bytes().to_ascii_lowercase());
    let decoder: Box<dyn Read> = match coding.as_deref() {
        _ if body.data.is_empty() => return Ok(Bytes::new()),
        Some(b"gzip" | b"x-gzip") => Box::new(MultiGzDecoder::new(&*body.data)),
        Some(b"deflate") => Box::new(ZlibDecoder::new(&*body.data)),
        Some(b"br" | b"zstd" | b"compress") => {
            return Err(Failure::Protocol(
                "it has a Content-Encoding that was not asked for".into(),
            ));
        }
        // Sites also send `identity`, `none` or a character set as the encoding of a plain file.
        _ => return Ok(body.data.clone()),
    };
    let mut file = Vec::new();
    // Two bytes past the limit show whether the limit cuts the last line, even in UTF-16.
    match decoder.take(MAX_SIZE as u64 + 2).read_to_end(&mut file) {
        Ok(_) => Ok(file.into()),
        Err(error) => Err(Failure::Protocol(format!(
            "it does not decompress ({error})"
        ))),
    }
}
