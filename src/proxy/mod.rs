//! The path of one request, from the client's head to the site's answer.

mod attempt;
mod case;
mod destination;
mod exchange;
mod headers;
mod outgoing;
mod visit;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use arc_swap::ArcSwap;
use http::request::Parts;
use http::{Method, Request, Response, StatusCode, header};
use hyper::body::Incoming;
use tokio_util::sync::CancellationToken;

use self::case::Case;
use self::outgoing::Outgoing;
use self::visit::Visit;
use crate::body::{self, Body};
use crate::books::{Books, Fate, Receipt};
use crate::charter::Charter;
use crate::log::Throttle;
use crate::refusal::Refusal;
use crate::robots::Robots;
use crate::target::{Origin, Target};
use crate::upstream::{Stream, Wanted};

pub struct Proxy {
    pub charter: ArcSwap<Charter>,
    robots: Arc<Robots>,
    books: Arc<Books>,
    stopping: CancellationToken,
    mentioned: Throttle,
}

/// What the connection knows about a request.
#[derive(Clone, Copy)]
pub struct Caller<'a> {
    pub tunnel: Option<&'a Origin>,
    pub wants_heartbeat: &'a AtomicBool,
}

/// What a CONNECT leads to.
pub enum Tunnel {
    /// Requests that are each judged. Whether they come in TLS shows only with the first byte.
    Intercepted(Origin),
    Untouched(Box<dyn Stream>),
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
        let client = &charter.anonymous;
        let target = &destination::resolve(&mut head, caller.tunnel)?;
        receipt.bound_for(target);
        if charter.sites.policy(&target.origin.host).passthrough {
            return Box::pin(pass_through(&charter, head, body, target, receipt)).await;
        }

        let site = &charter.site(target.origin.clone())?;
        receipt.visiting(site);
        let case = Case {
            proxy: self,
            client,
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
        let response = exchange::run(case, Visit::begin(case, max_wait)?, outgoing).await?;
        receipt.settle(Fate::Forwarded(response.status()));
        Ok(response)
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

    /// Answers a CONNECT. Unless it is for a passthrough host, that is a yes at once, without
    /// touching the site: only inside a tunnel can clients read a no.
    pub async fn open_tunnel(&self, head: &Parts) -> Result<Tunnel, Response<Body>> {
        let receipt = || self.books.open(Some(Method::CONNECT));
        let target =
            destination::of_connect(&head.uri).map_err(|refusal| refuse(&receipt(), refusal))?;
        let charter = self.charter.load_full();
        if !charter.sites.policy(&target.origin.host).passthrough {
            return Ok(Tunnel::Intercepted(target.origin));
        }
        let receipt = receipt();
        receipt.bound_for(&target);
        let stream = charter.upstream.tunnel(&target.origin).await;
        let stream = stream.map_err(|failure| refuse(&receipt, failure.refusal(&target.origin)))?;
        receipt.settle(Fate::Tunnelled(StatusCode::OK));
        Ok(Tunnel::Untouched(stream))
    }

    /// Records a refusal of something that never became a request.
    pub fn note_refusal(&self, refusal: Refusal) {
        self.books.open(None).settle(Fate::Refused(refusal));
    }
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
