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

pub use self::client::{Client, Clients, Credentials};
use self::context::Case;
use self::outgoing::Outgoing;
pub use self::settings::{AuthorizedTarget, SettingsSnapshot, Site};
use crate::robots::Robots;
use crate::rules::refusal::Refusal;
use crate::rules::target::Target;
use crate::support::http::body::{self, Body};
use crate::support::log_throttle::LogThrottle;
use crate::telemetry::{OpenRecord, RequestOutcome, RequestRecorder};
use crate::upstream::{ConnectionKind, Stream};

pub struct Proxy {
    pub snapshot: ArcSwap<SettingsSnapshot>,
    reloaded: Notify,
    pub robots: Arc<Robots>,
    recorder: Arc<RequestRecorder>,
    stopping: CancellationToken,
    log_throttle: LogThrottle,
}

/// What the connection knows about a request.
#[derive(Clone, Copy)]
pub struct Caller<'a> {
    pub tunnel: Option<&'a AuthorizedTarget>,
    pub wants_heartbeat: &'a AtomicBool,
}

/// What a CONNECT leads to.
pub enum Tunnel {
    /// Requests that are each judged. Whether they come in TLS shows only with the first byte.
    Intercepted(AuthorizedTarget),
    Untouched(AuthorizedTarget, Box<dyn Stream>),
}

impl Proxy {
    pub fn new(
        snapshot: Arc<SettingsSnapshot>,
        robots: Arc<Robots>,
        recorder: RequestRecorder,
        stopping: CancellationToken,
    ) -> Self {
        Self {
            snapshot: snapshot.into(),
            reloaded: Notify::new(),
            robots,
            recorder: recorder.into(),
            stopping,
            log_throttle: LogThrottle::default(),
        }
    }

    /// Answers a request, with the site's answer or with our refusal.
    pub async fn handle(&self, request: Request<Incoming>, caller: Caller<'_>) -> Response<Body> {
        let record = self.recorder.open(Some(request.method().clone()));
        let result = self.forward(request, caller, &record).await;
        result.unwrap_or_else(|refusal| refuse(&record, refusal))
    }

    async fn forward(
        &self,
        request: Request<Incoming>,
        caller: Caller<'_>,
        record: &Arc<OpenRecord>,
    ) -> Result<Response<Body>, Refusal> {
        let (mut head, body) = request.into_parts();
        let snapshot = self.snapshot.load_full();
        let target = destination::resolve(
            &mut head,
            caller.tunnel.map(|authorized| &authorized.origin),
        );
        let credentials = match caller.tunnel {
            Some(authorized) => authorized.credentials.clone(),
            None => Credentials::of(&head.headers),
        };
        let (client, target) = identify(&snapshot, credentials.as_ref(), target, record)?;
        let (target, authorized) = (
            &target,
            &AuthorizedTarget {
                credentials,
                origin: target.origin.clone(),
            },
        );
        client.check_host(&target.origin.host)?;
        client.check_rate()?;
        if snapshot.sites.policy(&target.origin.host).passthrough {
            let response = Box::pin(pass_through(&snapshot, head, body, target, record)).await?;
            return Ok(with_authorization(response, authorized));
        }

        let site = &snapshot.site(target.origin.clone()).await?;
        record.set_host(&site.origin.host, site.scheduler.clone());
        let case = Case {
            proxy: self,
            client,
            authorized,
            site,
            target,
            record,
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
        let response = match snapshot
            .cache
            .as_ref()
            .filter(|_| site.policy.cache.enabled)
        {
            Some(cache) => Box::pin(cached::answer(case, cache, outgoing, max_wait)).await?,
            None => exchange::run(case, outgoing, max_wait).await?,
        };
        Ok(with_authorization(response, authorized))
    }

    async fn show_robots_txt(
        &self,
        case: Case<'_>,
        max_wait: Duration,
    ) -> Result<Response<Body>, Refusal> {
        let copy = case.hold(self.robots.obtain(case.site, max_wait)).await?;
        let mut response = copy.to_response();
        headers::add_wait_headers(response.headers_mut(), case.record.waited(), 0);
        case.record
            .set_outcome(RequestOutcome::Cached(response.status()));
        Ok(response.map(body::full))
    }

    /// Answers a CONNECT. Unless it is for a passthrough host, a known client gets a yes at once,
    /// without touching the site: only inside a tunnel can clients read a no.
    pub async fn open_tunnel(&self, head: &Parts) -> Result<Tunnel, Response<Body>> {
        let snapshot = self.snapshot.load_full();
        let (target, credentials) = (
            destination::of_connect(&head.uri),
            Credentials::of(&head.headers),
        );
        if let Ok(Target { origin, .. }) = &target
            && snapshot.clients.authenticate(credentials.as_ref()).is_ok()
            && !snapshot.sites.policy(&origin.host).passthrough
        {
            // Each request inside it gets a receipt of its own.
            return Ok(Tunnel::Intercepted(AuthorizedTarget {
                credentials,
                origin: origin.clone(),
            }));
        }
        let record = self.recorder.open(Some(Method::CONNECT));
        let untouched = async {
            let (client, Target { origin, .. }) =
                identify(&snapshot, credentials.as_ref(), target, &record)?;
            client.check_host(&origin.host)?;
            client.check_rate()?;
            let stream = snapshot
                .upstream
                .tunnel(&origin)
                .await
                .map_err(|failure| failure.refusal(&origin))?;
            record.set_outcome(RequestOutcome::Tunnelled(StatusCode::OK));
            Ok(Tunnel::Untouched(
                AuthorizedTarget {
                    credentials,
                    origin,
                },
                stream,
            ))
        };
        untouched.await.map_err(|refusal| refuse(&record, refusal))
    }

    pub fn reload(&self, snapshot: Arc<SettingsSnapshot>) {
        self.snapshot.store(snapshot);
        self.reloaded.notify_waiters();
    }

    /// Returns once a reload has voided `authorized`.
    pub async fn revoked(&self, authorized: &AuthorizedTarget) {
        loop {
            let reloaded = self.reloaded.notified();
            if self.snapshot.load().authorize(authorized).is_err() {
                return;
            }
            reloaded.await;
        }
    }

    /// Records a refusal of something that never became a request.
    pub fn note_refusal(&self, refusal: Refusal) {
        self.recorder
            .open(None)
            .set_outcome(RequestOutcome::Refused(refusal));
    }
}

/// Who asks for what. A stranger hears nothing but that it must prove its name.
fn identify<'a>(
    snapshot: &'a SettingsSnapshot,
    credentials: Option<&Credentials>,
    target: Result<Target, Refusal>,
    record: &OpenRecord,
) -> Result<(&'a Client, Target), Refusal> {
    let target = target.inspect(|target| record.set_target(target));
    let client = snapshot.clients.authenticate(credentials)?;
    record.set_client(client.name.clone());
    Ok((client, target?))
}

/// An upgraded connection outlives its request, and lasts only as long as its pass.
fn with_authorization(
    mut response: Response<Body>,
    authorized: &AuthorizedTarget,
) -> Response<Body> {
    if response.status() == StatusCode::SWITCHING_PROTOCOLS {
        response.extensions_mut().insert(authorized.clone());
    }
    response
}

fn refuse(record: &OpenRecord, refusal: Refusal) -> Response<Body> {
    let response = refusal.to_response().map(body::full);
    record.set_outcome(RequestOutcome::Refused(refusal));
    response
}

/// A request for a passthrough host that came without a tunnel.
async fn pass_through(
    snapshot: &SettingsSnapshot,
    head: Parts,
    body: Incoming,
    target: &Target,
    record: &OpenRecord,
) -> Result<Response<Body>, Refusal> {
    let mut outgoing = Outgoing::read(head, body, target, None).await?;
    // It gets one attempt, so it can't risk a pooled connection that has gone stale.
    let connection_kind = match outgoing.connection() {
        ConnectionKind::Any => ConnectionKind::Fresh,
        connection_kind => connection_kind,
    };
    let sent = async {
        let connection = snapshot
            .upstream
            .connect(&target.origin, connection_kind)
            .await?;
        snapshot
            .upstream
            .send(connection, outgoing.next_request(), None::<fn()>)
            .await
    };
    let response = sent
        .await
        .map_err(|failure| failure.refusal(&target.origin))?;
    record.set_outcome(RequestOutcome::Tunnelled(response.status()));
    Ok(headers::clean_response(response))
}
