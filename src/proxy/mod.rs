//! The path of one request, from the client's head to the site's answer.

mod attempt;
mod buffer_permit;
mod cached;
mod client;
mod context;
mod destination;
mod exchange;
mod headers;
mod outgoing;
mod settings;
mod visit;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use arc_swap::ArcSwap;
use http::request::Parts;
use http::{Method, Request, Response, StatusCode, header};
use hyper::body::Incoming;
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

pub use self::client::{ANONYMOUS, Client, Clients, Credentials};
use self::context::Case;
use self::outgoing::Outgoing;
pub use self::settings::{Charter, Pass, Site};
use crate::robots::Robots;
use crate::rules::refusal::Refusal;
use crate::rules::target::Target;
use crate::support::http::body::{self, Body};
use crate::support::log_throttle::Throttle;
use crate::telemetry::{Books, Fate, Receipt};
use crate::upstream::{Stream, Wanted};

pub struct Proxy {
    pub charter: ArcSwap<Charter>,
    reloaded: Notify,
    pub robots: Arc<Robots>,
    books: Arc<Books>,
    stopping: CancellationToken,
    mentioned: Throttle,
}

/// What the connection knows about a request.
#[derive(Clone, Copy)]
pub struct Caller<'a> {
    pub tunnel: Option<&'a Pass>,
    pub wants_heartbeat: &'a AtomicBool,
}

/// What a CONNECT leads to.
pub enum Tunnel {
    /// Requests that are each judged. Whether they come in TLS shows only with the first byte.
    Intercepted(Pass),
    Untouched(Pass, Box<dyn Stream>),
}

impl Proxy {
    pub fn new(
        charter: Arc<Charter>,
        robots: Arc<Robots>,
        books: Books,
        stopping: CancellationToken,
    ) -> Self {
        Self {
            charter: charter.into(),
            reloaded: Notify::new(),
            robots,
            books: books.into(),
            stopping,
            mentioned: Throttle::default(),
        }
    }

    /// Answers a request, with the site's answer or with our refusal.
    pub async fn handle(&self, request: Request<Incoming>, caller: Caller<'_>) -> Response<Body> {
        let receipt = self.books.open(Some(request.method().clone()));
        let result = self.forward(request, caller, &receipt).await;
        result.unwrap_or_else(|refusal| refuse(&receipt, refusal))
    }

    async fn forward(
        &self,
        request: Request<Incoming>,
        caller: Caller<'_>,
        receipt: &Arc<Receipt>,
    ) -> Result<Response<Body>, Refusal> {
        let (mut head, body) = request.into_parts();
        let charter = self.charter.load_full();
        let target = destination::resolve(&mut head, caller.tunnel.map(|pass| &pass.origin));
        let credentials = match caller.tunnel {
            Some(pass) => pass.credentials.clone(),
            None => Credentials::of(&head.headers),
        };
        let (client, target) = identify(&charter, credentials.as_ref(), target, receipt)?;
        let (target, pass) = (
            &target,
            &Pass {
                credentials,
                origin: target.origin.clone(),
            },
        );
        client.check_host(&target.origin.host)?;
        client.check_rate()?;
        if charter.sites.policy(&target.origin.host).passthrough {
            let response = Box::pin(pass_through(&charter, head, body, target, receipt)).await?;
            return Ok(with_pass(response, pass));
        }

        let site = &charter.site(target.origin.clone()).await?;
        receipt.visiting(site);
        let case = Case {
            proxy: self,
            client,
            pass,
            site,
            target,
            receipt,
            wants_heartbeat: caller.wants_heartbeat,
        };
        let max_wait = headers::max_wait(&head.headers)?
            .unwrap_or(Duration::MAX)
            .min(site.policy.pace.max_wait);
        if target.is_robots_txt() && matches!(head.method, Method::GET | Method::HEAD) {
            return self.show_robots_txt(case, max_wait).await;
        }
        // Reading the body would tell the client to send it.
        if head.headers.contains_key(header::EXPECT)
            && let Some(copy) = self.robots.current(site)
        {
            case.judge(&copy)?;
        }

        let outgoing = Outgoing::read(head, body, target, Some(&client.identity)).await?;
        let response = match charter.cache.as_ref().filter(|_| site.policy.cache.enabled) {
            Some(cache) => Box::pin(cached::answer(case, cache, outgoing, max_wait)).await?,
            None => exchange::run(case, outgoing, max_wait).await?,
        };
        Ok(with_pass(response, pass))
    }

    async fn show_robots_txt(
        &self,
        case: Case<'_>,
        max_wait: Duration,
    ) -> Result<Response<Body>, Refusal> {
        let copy = case.hold(self.robots.obtain(case.site, max_wait)).await?;
        let mut response = copy.to_response();
        headers::add_receipt(response.headers_mut(), case.receipt.waited(), 0);
        case.receipt.settle(Fate::Cached(response.status()));
        Ok(response.map(body::full))
    }

    /// Answers a CONNECT. Unless it is for a passthrough host, a known client gets a yes at once,
    /// without touching the site: only inside a tunnel can clients read a no.
    pub async fn open_tunnel(&self, head: &Parts) -> Result<Tunnel, Response<Body>> {
        let charter = self.charter.load_full();
        let (target, credentials) = (
            destination::of_connect(&head.uri),
            Credentials::of(&head.headers),
        );
        if let Ok(Target { origin, .. }) = &target
            && charter.clients.authenticate(credentials.as_ref()).is_ok()
            && !charter.sites.policy(&origin.host).passthrough
        {
            // Each request inside it gets a receipt of its own.
            return Ok(Tunnel::Intercepted(Pass {
                credentials,
                origin: origin.clone(),
            }));
        }
        let receipt = self.books.open(Some(Method::CONNECT));
        let untouched = async {
            let (client, Target { origin, .. }) =
                identify(&charter, credentials.as_ref(), target, &receipt)?;
            client.check_host(&origin.host)?;
            client.check_rate()?;
            let stream = charter
                .upstream
                .tunnel(&origin)
                .await
                .map_err(|failure| failure.refusal(&origin))?;
            receipt.settle(Fate::Tunnelled(StatusCode::OK));
            Ok(Tunnel::Untouched(
                Pass {
                    credentials,
                    origin,
                },
                stream,
            ))
        };
        untouched.await.map_err(|refusal| refuse(&receipt, refusal))
    }

    pub fn reload(&self, charter: Arc<Charter>) {
        self.charter.store(charter);
        self.reloaded.notify_waiters();
    }

    /// Returns once a reload has voided `pass`.
    pub async fn voids(&self, pass: &Pass) {
        loop {
            let reloaded = self.reloaded.notified();
            if self.charter.load().honour(pass).is_err() {
                return;
            }
            reloaded.await;
        }
    }

    /// Records a refusal of something that never became a request.
    pub fn note_refusal(&self, refusal: Refusal) {
        self.books.open(None).settle(Fate::Refused(refusal));
    }
}

/// Who asks for what. A stranger hears nothing but that it must prove its name.
fn identify<'a>(
    charter: &'a Charter,
    credentials: Option<&Credentials>,
    target: Result<Target, Refusal>,
    receipt: &Receipt,
) -> Result<(&'a Client, Target), Refusal> {
    let target = target.inspect(|target| receipt.bound_for(target));
    let client = charter.clients.authenticate(credentials)?;
    receipt.sent_by(client);
    Ok((client, target?))
}

/// An upgraded connection outlives its request, and lasts only as long as its pass.
fn with_pass(mut response: Response<Body>, pass: &Pass) -> Response<Body> {
    if response.status() == StatusCode::SWITCHING_PROTOCOLS {
        response.extensions_mut().insert(pass.clone());
    }
    response
}

fn refuse(receipt: &Receipt, refusal: Refusal) -> Response<Body> {
    let response = refusal.to_response().map(body::full);
    receipt.settle(Fate::Refused(refusal));
    response
}

/// A request for a passthrough host that came without a tunnel.
async fn pass_through(
    charter: &Charter,
    head: Parts,
    body: Incoming,
    target: &Target,
    receipt: &Receipt,
) -> Result<Response<Body>, Refusal> {
    let mut outgoing = Outgoing::read(head, body, target, None).await?;
    // It gets one attempt, so it can't risk a pooled connection that has gone stale.
    let wanted = match outgoing.connection() {
        Wanted::Any => Wanted::Fresh,
        wanted => wanted,
    };
    let sent = async {
        let connection = charter.upstream.connect(&target.origin, wanted).await?;
        charter
            .upstream
            .send(connection, outgoing.next_request(), None::<fn()>)
            .await
    };
    let response = sent
        .await
        .map_err(|failure| failure.refusal(&target.origin))?;
    receipt.settle(Fate::Tunnelled(response.status()));
    Ok(headers::clean_response(response))
}
