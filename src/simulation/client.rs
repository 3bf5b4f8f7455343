//! The simulated scrapers. They retry, follow redirects, and keep requests open.

use std::convert::Infallible;
use std::future::ready;
use std::net::Ipv4Addr;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use http::response::Parts;
use http::{Request, StatusCode, header};
use http_body_util::{BodyExt, Empty};
use hyper::service::service_fn;
use hyper::{client, server};
use hyper_util::rt::TokioIo;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::scenario::{ClientRequest, Page, SEQUEL};
use super::world::World;
use crate::proxy::{ClientConnection, ConnectionMode, Proxy};

/// How long a client waits between opening a long poll and asking for its sequel.
const POLL_LEAD: Duration = Duration::from_secs(1);

/// Makes a request and all that follows from it, until the client's patience ends. Returns whether
/// every page arrived whole.
pub async fn send(world: World, proxy: Arc<Proxy>, request: ClientRequest) -> bool {
    let patience = request.patience;
    let client = Client {
        world,
        proxy,
        request,
    };
    timeout(patience, client.run()).await == Ok(true)
}

struct Client {
    world: World,
    proxy: Arc<Proxy>,
    request: ClientRequest,
}

impl Client {
    async fn run(&self) -> bool {
        let path = &self.request.path;
        let sequel = format!("{path}{SEQUEL}");
        match Page::of(path) {
            Page::Plain | Page::Broken | Page::Moved => self.get(path).await,
            Page::Events | Page::List => {
                let mut has_sequel = false;
                let meanwhile = async { has_sequel = self.get(&sequel).await };
                let head = self.fetch(path, meanwhile).await;
                head.is_some_and(|head| head.status == StatusCode::OK) && has_sequel
            }
            Page::Poll => {
                let later = async {
                    sleep(POLL_LEAD).await;
                    self.get(&sequel).await
                };
                tokio::join!(self.get(path), later) == (true, true)
            }
        }
    }

    /// Like Scrapy, it follows redirects, and retries at once whatever the Retry-After.
    async fn get(&self, path: &str) -> bool {
        let mut path = path.to_owned();
        let mut retries = self.request.retries;
        while let Some(head) = self.fetch(&path, ready(())).await {
            match head.status.as_u16() {
                302 => {
                    let location = head.headers[header::LOCATION].to_str().unwrap();
                    path = location.replace(&self.url(""), "");
                }
                429 | 500..600 if retries > 0 => retries -= 1,
                status => return status == 200,
            }
        }
        false
    }

    fn url(&self, path: &str) -> String {
        format!("http://{}{path}", self.request.host)
    }

    /// Makes one request, on a connection of its own. It awaits `meanwhile` before it reads the body
    /// of a 200. Returns the head, if the whole response arrived.
    async fn fetch(&self, path: &str, meanwhile: impl Future<Output = ()>) -> Option<Parts> {
        let (proxy, request) = (self.proxy.clone(), &self.request);
        *self.world.state().sent.entry(self.url(path)).or_default() += 1;
        let (near, far) = tokio::io::duplex(64 * 1024);
        tokio::spawn(async move {
            let connection = ClientConnection {
                source: Ipv4Addr::LOCALHOST.into(),
                mode: ConnectionMode::Proxy,
                hold: Arc::default(),
                has_left: Arc::default(),
                run: OnceLock::new(),
                dedicated: Arc::default(),
                displaced: CancellationToken::new(),
            };
            let service = service_fn(|request| async {
                Ok::<_, Infallible>(proxy.handle(Box::new(request), &connection).await)
            });
            let mut builder = server::conn::http1::Builder::new();
            builder.header_read_timeout(None).max_buf_size(16 * 1024);
            builder.serve_connection(TokioIo::new(far), service).await
        });
        let login = BASE64_STANDARD.encode(format!("team{0}:token{0}", request.client));
        let mut head = Request::get(self.url(path))
            .header(header::HOST, request.host)
            .header(header::USER_AGENT, "Mozilla/5.0 (a disguise)")
            .header(header::PROXY_AUTHORIZATION, format!("Basic {login}"));
        if let Some(token) = request.token {
            head = head.header(header::AUTHORIZATION, format!("Bearer {token}"));
        }
        let (mut sender, connection) = client::conn::http1::handshake(TokioIo::new(near))
            .await
            .ok()?;
        let exchange = async move {
            let response = sender
                .send_request(head.body(Empty::<Bytes>::new()).unwrap())
                .await
                .ok()?;
            let (head, body) = response.into_parts();
            if head.status == StatusCode::OK {
                meanwhile.await;
            }
            body.collect().await.ok().map(|_| head)
        };
        tokio::join!(exchange, connection).0
    }
}
