//! HTTP/1.1 with one client, on its own connection or inside its tunnel.

use std::convert::Infallible;
use std::future::poll_fn;
use std::sync::Arc;
use std::time::Duration;

use http::{Method, Request, Response, StatusCode, Version};
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::{Instant, timeout};

use super::Server;
use super::heartbeat::Style;
use super::reply::Reply;
use super::socket::{Socket, Transport};
use super::splice::splice;
use super::wire::{HEAD_TIMEOUT, Phase, Progress, Wire};
use crate::proxy::{Caller, Pass, Tunnel};
use crate::rules::refusal::{Reason, Refusal};
use crate::support::duration::Human;
use crate::support::http::body;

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
    Tunnel(Socket, Pass),
}

struct Session {
    server: Arc<Server>,
    tunnel: Option<Pass>,
    progress: Arc<Progress>,
    sequel: Mutex<Option<Sequel>>,
}

/// What is to follow the last request.
enum Sequel {
    Http(Version),
    Tunnel(Tunnel),
    WebSocket(Pass, OnUpgrade),
}

pub async fn serve(
    server: &Arc<Server>,
    transport: impl Transport,
    tunnel: Option<Pass>,
) -> Ending {
    let session = Arc::new(Session {
        server: server.clone(),
        tunnel,
        progress: Arc::default(),
        sequel: Mutex::default(),
    });
    let service = service_fn(|request: Request<Incoming>| {
        let (since, heartbeat) = (Instant::now(), Style::for_request(&request));
        session.progress.set(Phase::Serving { since, heartbeat });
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
    let sequel = session.sequel.lock().take();
    match (result, sequel) {
        (Err(error), _) if owes_refusal || error.is_parse() => {
            Box::pin(turn_away(server, transport, malformed(&error))).await;
        }
        (_, None) => return Ending::Unused,
        (Ok(()), Some(Sequel::Http(_))) => Box::pin(close(transport, b"")).await,
        (Ok(()), Some(Sequel::Tunnel(Tunnel::Intercepted(pass)))) => {
            let mut socket = transport.into_socket();
            socket.put_back(&read_buf);
            return Ending::Tunnel(socket, pass);
        }
        (Ok(()), Some(Sequel::Tunnel(Tunnel::Untouched(pass, site)))) => {
            Box::pin(splice(
                transport,
                &read_buf,
                site,
                server.proxy.voids(&pass),
            ))
            .await;
        }
        (Ok(()), Some(Sequel::WebSocket(pass, upgrade))) => {
            if let Ok(Ok(site)) = timeout(LINGER, upgrade).await {
                Box::pin(splice(
                    transport,
                    &read_buf,
                    TokioIo::new(site),
                    server.proxy.voids(&pass),
                ))
                .await;
            }
        }
        // In HTTP/1.0 a plain close can mean that the body is complete.
        (Err(_), Some(Sequel::Http(Version::HTTP_10))) => transport.into_socket().reset(),
        (Err(_), _) => {}
    }
    Ending::Closed
}

impl Session {
    async fn answer(
        self: Arc<Self>,
        request: Request<Incoming>,
    ) -> Result<Response<Reply>, Infallible> {
        let proxy = &self.server.proxy;
        self.expect(Sequel::Http(request.version()));
        let mut response = if request.method() == Method::CONNECT && self.tunnel.is_none() {
            let opened = Box::pin(proxy.open_tunnel(&request.into_parts().0)).await;
            let refusal = opened
                .map(|tunnel| self.expect(Sequel::Tunnel(tunnel)))
                .err();
            refusal.unwrap_or_else(|| Response::new(body::full("")))
        } else {
            let caller = Caller {
                tunnel: self.tunnel.as_ref(),
                wants_heartbeat: &self.progress.wants_heartbeat,
            };
            proxy.handle(request, caller).await
        };
        if response.status() == StatusCode::SWITCHING_PROTOCOLS
            && let Some(pass) = response.extensions_mut().remove()
        {
            self.expect(Sequel::WebSocket(pass, hyper::upgrade::on(&mut response)));
        }
        Ok(response.map(|body| Reply::new(body, self.progress.clone())))
    }

    fn expect(&self, sequel: Sequel) {
        *self.sequel.lock() = Some(sequel);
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

/// Refuses what never became a request, and closes the connection.
pub async fn turn_away(server: &Server, transport: impl Transport, refusal: Refusal) {
    let last_words = refusal.to_wire();
    server.proxy.note_refusal(refusal);
    close(transport, &last_words).await;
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
