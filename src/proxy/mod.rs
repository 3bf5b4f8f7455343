//! The path of one request, from the client's head to the site's answer.

mod attempt;
mod destination;
mod exchange;
mod headers;
mod outgoing;
mod visit;

use std::sync::Arc;
use std::time::Duration;

use http::request::Parts;
use http::{Method, Request, Response, header};
use hyper::body::Incoming;
use tokio_util::sync::CancellationToken;
use tracing::{debug, info};

use self::outgoing::Outgoing;
use self::visit::{Case, Visit};
use crate::body::{self, Body};
use crate::config::{Settings, Sites};
use crate::identity::Identity;
use crate::log::Throttle;
use crate::pace::Pacer;
use crate::refusal::{Reason, Refusal};
use crate::robots::Robots;
use crate::target::{Origin, Target};
use crate::text::printable;
use crate::upstream::Upstream;

pub struct Proxy {
    sites: Sites,
    identity: Identity,
    robots: Arc<Robots>,
    pacer: Arc<Pacer>,
    upstream: Arc<Upstream>,
    stopping: CancellationToken,
    mentioned: Throttle,
    anonymous: Arc<str>,
}

impl Proxy {
    pub fn new(
        settings: &Settings,
        identity: Identity,
        upstream: Upstream,
        stopping: CancellationToken,
    ) -> Self {
        let (upstream, pacer) = (
            Arc::new(upstream),
            Arc::new(Pacer::new(settings.server.max_hosts)),
        );
        Self {
            sites: settings.sites.clone(),
            robots: Arc::new(Robots::new(
                settings,
                identity.clone(),
                upstream.clone(),
                pacer.clone(),
            )),
            identity,
            pacer,
            upstream,
            stopping,
            mentioned: Throttle::default(),
            anonymous: "anonymous".into(),
        }
    }

    /// Answers a request, with the site's answer or with our refusal.
    pub async fn handle(
        &self,
        request: Request<Incoming>,
        tunnel: Option<&Origin>,
    ) -> Response<Body> {
        let (mut head, body) = request.into_parts();
        let target = match destination::resolve(&mut head, tunnel) {
            Ok(target) => target,
            Err(refusal) => return self.refuse(tunnel, &refusal),
        };
        let method = head.method.clone();
        let result = self.forward(head, body, &target).await;
        let response = result.unwrap_or_else(|refusal| self.refuse(Some(&target.origin), &refusal));
        debug!(
            "{method} {}{} {}",
            target.origin,
            printable(target.path.path()),
            response.status().as_u16()
        );
        response
    }

    async fn forward(
        &self,
        head: Parts,
        body: Incoming,
        target: &Target,
    ) -> Result<Response<Body>, Refusal> {
        let policy = self.sites.policy(&target.origin.host);
        policy.check_block(&target.origin.host)?;
        let max_wait = headers::max_wait(&head.headers)?
            .unwrap_or(Duration::MAX)
            .min(policy.pace.max_wait);
        if target.is_robots_txt() && matches!(head.method, Method::GET | Method::HEAD) {
            return self.show_robots_txt(&target.origin, max_wait).await;
        }

        let case = Case {
            proxy: self,
            target,
            policy,
        };
        if head.headers.contains_key(header::EXPECT) {
            // Reading the body would tell the client to send it.
            case.prejudge()?;
        }
        let outgoing = Outgoing::read(head, body, target, &self.identity).await?;
        let visit = Visit::begin(case, self.anonymous.clone(), max_wait)?;
        exchange::run(case, visit, outgoing).await
    }

    async fn show_robots_txt(
        &self,
        origin: &Origin,
        max_wait: Duration,
    ) -> Result<Response<Body>, Refusal> {
        let (copy, waited) = self
            .unless_stopping(self.robots.obtain(origin, max_wait))
            .await?;
        let mut response = copy.to_response();
        headers::add_receipt(response.headers_mut(), waited, 0);
        Ok(response.map(body::full))
    }

    /// Ends a wait when the proxy shuts down.
    async fn unless_stopping<T>(
        &self,
        wait: impl Future<Output = Result<T, Refusal>>,
    ) -> Result<T, Refusal> {
        tokio::select! {
            biased;
            result = wait => result,
            () = self.stopping.cancelled() => Err(Refusal::shutting_down()),
        }
    }

    pub fn refuse(&self, origin: Option<&Origin>, refusal: &Refusal) -> Response<Body> {
        self.mention(origin, refusal);
        refusal.to_response().map(body::full)
    }

    /// Logs the first refusal of a kind for a site, since a scraper may never show its own.
    pub fn mention(&self, origin: Option<&Origin>, refusal: &Refusal) {
        let reason = refusal.reason;
        // A failing fetch has a line of its own.
        if reason != Reason::RobotsUnreachable && self.mentioned.is_news((origin, reason)) {
            info!(
                "refused with {} {}: {}",
                reason.status().as_u16(),
                reason.name(),
                printable(&refusal.detail)
            );
        }
    }

    /// Lets go of idle connections.
    pub fn sweep_connections(&self) {
        self.upstream.sweep();
    }

    /// Lets go of idle hosts.
    pub fn sweep_hosts(&self) {
        self.pacer.sweep();
    }
}
