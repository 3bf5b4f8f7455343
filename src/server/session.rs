//! HTTP/1.1 with one client, on its own connection or inside its tunnel.

use std::convert::Infallible;
use std::future::poll_fn;
use std::sync::Arc;
use std::time::Duration;

use http::{Method, Request, Response, Version};
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::timeout;

use super::Server;
use super::reply::Reply;
use super::socket::{Socket, Transport};
use super::wire::{HEAD_TIMEOUT, Phase, Progress, Wire};
use crate::body::{self, Body};
use crate::duration::Human;
use crate::refusal::{Reason, Refusal};
use crate::target::{self, Host, Origin};

const MAX_HEAD_SIZE: usize = 128 * 1024;
const MAX_HEADERS: usize = 200;
/// How much of a response hyper may hold for a slow client, beyond what the kernel does.
const READ_AHEAD: usize = 1024 * 1024;
/// How long a closing connection goes on reading. Unread bytes would make the kernel send a
/// reset, and the client would lose our answer.
const LINGER: Duration = Duration::from_secs(2);

/// How a session ended.
pub enum Ending {
    /// The client left without a request.
    Unused,
    Closed,
    Tunnel {
        socket: Socket,
        host: Host,
        port: u16,
    },
}

struct Session {
    server: Arc<Server>,
    tunnel: Option<Origin>,
    progress: Progress,
    last_request: Mutex<Option<LastRequest>>,
}

struct LastRequest {
    version: Version,
    connect: Option<(Host, u16)>,
}

pub async fn serve(
    server: &Arc<Server>,
    transport: impl Transport,
    tunnel: Option<Origin>,
) -> Ending {
    let session = Arc::new(Session {
        server: server.clone(),
        tunnel,
        progress: Progress::default(),
        last_request: Mutex::default(),
    });
    let service = service_fn(|request: Request<Incoming>| {
        session.progress.set(Phase::Serving);
        Box::pin(session.clone().answer(request))
    });
    let mut connection = http1::Builder::new()
        .preserve_header_case(true)
        .title_case_headers(true)
        .max_headers(MAX_HEADERS)
        .max_header_size(MAX_HEAD_SIZE)
        .max_buf_size(READ_AHEAD)
        .header_read_timeout(None)
        .serve_connection(
            TokioIo::new(Wire::new(transport, session.progress.clone())),
            service,
        );
    let result = tokio::select! {
        biased;
        result = poll_fn(|context| connection.poll_without_shutdown(context)) => result,
        () = server.stopping.cancelled() => {
            std::pin::Pin::new(&mut connection).graceful_shutdown();
            poll_fn(|context| connection.poll_without_shutdown(context)).await
        }
    };

    let http1::Parts { io, read_buf, .. } = connection.into_parts();
    let Wire {
        transport,
        owes_refusal,
        ..
    } = io.into_inner();
    let last_request = session.last_request.lock().take();
    match (result, last_request) {
        (Err(error), _) if owes_refusal || error.is_parse() => {
            let refusal = malformed(&error);
            server.proxy.mention(session.tunnel.as_ref(), &refusal);
            Box::pin(close(transport, &refusal.to_wire())).await;
        }
        (_, None) => return Ending::Unused,
        (
            Ok(()),
            Some(LastRequest {
                connect: Some((host, port)),
                ..
            }),
        ) => {
            let mut socket = transport.into_socket();
            socket.put_back(&read_buf);
            return Ending::Tunnel { socket, host, port };
        }
        (Ok(()), _) => Box::pin(close(transport, b"")).await,
        // In HTTP/1.0 a plain close can mean that the body is complete.
        (
            Err(_),
            Some(LastRequest {
                version: Version::HTTP_10,
                ..
            }),
        ) => transport.into_socket().reset(),
        (Err(_), _) => {}
    }
    Ending::Closed
}

impl Session {
    async fn answer(
        self: Arc<Self>,
        request: Request<Incoming>,
    ) -> Result<Response<Reply>, Infallible> {
        let version = request.version();
        *self.last_request.lock() = Some(LastRequest {
            version,
            connect: None,
        });
        let response = if request.method() == Method::CONNECT && self.tunnel.is_none() {
            self.open_tunnel(&request)
        } else {
            self.server
                .proxy
                .handle(request, self.tunnel.as_ref())
                .await
        };
        Ok(response.map(|body| Reply::new(body, self.progress.clone())))
    }

    /// Says yes at once, without touching the site: only inside a tunnel can clients read a no.
    fn open_tunnel(&self, request: &Request<Incoming>) -> Response<Body> {
        match connect_target(request.uri()) {
            Ok(target) => {
                let (version, connect) = (request.version(), Some(target));
                *self.last_request.lock() = Some(LastRequest { version, connect });
                Response::new(body::full(""))
            }
            Err(refusal) => self.server.proxy.refuse(None, &refusal),
        }
    }
}

fn connect_target(uri: &http::Uri) -> Result<(Host, u16), Refusal> {
    let authority = uri.authority().filter(|_| uri.scheme().is_none());
    match authority.map(target::split_authority).transpose()? {
        Some((host, Some(port))) => Ok((host, port)),
        _ => {
            Err(Reason::BadRequest
                .because("CONNECT takes a host and a port, like shop.example:443."))
        }
    }
}

fn malformed(error: &hyper::Error) -> Refusal {
    if error.is_parse_too_large() {
        Reason::HeadersTooLarge.because(format!(
            "The request's head is too large. Keep it within {} KiB and {MAX_HEADERS} headers, and its URL within 64 KiB.",
            MAX_HEAD_SIZE / 1024
        ))
    } else if error.is_parse() {
        Reason::BadRequest.because(format!(
            "The request is not valid HTTP/1.1: {error}. If the proxy's URL starts with https://, make it http://."
        ))
    } else {
        Reason::BadRequest.because(format!(
            "The request's head took longer than {}. Send it at once.",
            Human(HEAD_TIMEOUT)
        ))
    }
}

async fn close(mut transport: impl Transport, last_words: &[u8]) {
    let farewell = async {
        transport.write_all(last_words).await?;
        transport.shutdown().await?;
        let mut socket = transport.into_socket();
        while socket.read(&mut [0; 4096]).await? > 0 {}
        std::io::Result::Ok(())
    };
    // A client that has gone needs no farewell.
    timeout(LINGER, farewell).await.ok();
}
