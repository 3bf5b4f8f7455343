//! Answers a CONNECT.

use std::sync::Arc;

use bytes::Bytes;
use http::request::Parts;
use http::{Response, StatusCode};
use tokio_util::sync::CancellationToken;
use tracing::{Instrument, warn};

use super::hold::Hold;
use super::pipeline::{authenticate, refuse};
use super::{AuthorizedTarget, Credentials, Proxy, destination};
use crate::rules::policy::SitePolicy;
use crate::rules::refusal::Refusal;
use crate::rules::target::{Origin, Target};
use crate::telemetry::{OpenHandshake, OpenRecord, RequestOutcome, Subscription};
use crate::upstream::Stream;

/// What a CONNECT leads to.
pub enum Tunnel {
    /// We read the requests inside the tunnel, and handle each one. The tunnel's first byte shows
    /// whether they use TLS.
    Intercepted(AuthorizedTarget),
    /// The tunnel's bytes are copied, unread, to and from this stream to a service.
    Passthrough(AuthorizedTarget, Box<dyn Stream>),
}

impl Proxy {
    /// The host of the CONNECT with which `run --proxy` asks for its counts. It is never looked up.
    pub const RUN_UPDATES_HOST: &str = "courtesy-run-updates.invalid";

    /// Opens a tunnel, or returns the response that refuses it.
    ///
    /// A known client gets an intercepted tunnel at once, and the site is not contacted. Any
    /// refusal comes later, as the response to a request inside the tunnel, because most clients
    /// can't read the response to a failed CONNECT.
    pub async fn open_tunnel(
        &self,
        head: &Parts,
        credentials: Credentials,
        displaced: &CancellationToken,
    ) -> Result<Tunnel, Response<Bytes>> {
        let target = destination::of_connect(&head.uri);
        if let Ok(target @ Target { origin, .. }) = &target
            && self.settings().clients.authenticate(&credentials).is_ok()
            && !(self.is_passthrough(origin)
                && self.settings().policy_for(target, head).await.passthrough)
        {
            // The tunnel itself is not recorded, because each request inside it is.
            return Ok(Tunnel::Intercepted(AuthorizedTarget {
                credentials,
                origin: origin.clone(),
            }));
        }
        // What remains is a service, a bad target or an unknown client. The last two are
        // refused by `authenticate`.
        let record = self
            .recorder
            .open(credentials.source, Some((&head.method, &head.headers)));
        self.pass_through(head, target, credentials, displaced, &record)
            .instrument(record.span.clone())
            .await
            .map_err(|refusal| refuse(&record, refusal))
    }

    async fn pass_through(
        &self,
        head: &Parts,
        target: Result<Target, Refusal>,
        credentials: Credentials,
        displaced: &CancellationToken,
        record: &OpenRecord,
    ) -> Result<Tunnel, Refusal> {
        let settings = self.settings();
        let (client, target) = authenticate(&settings, &credentials, target, record)?;
        let origin = &target.origin;
        let hold = Hold {
            proxy: self,
            record,
            host: &origin.host,
            state: None,
            displaced,
        };
        let check = |policy: &SitePolicy| policy.check_block(&origin.host);
        let admitted = hold.admit(settings, client, &credentials, (&target, head), check);
        let (upstream, policy) = hold.admit_service(admitted.await?).await?;
        let target = AuthorizedTarget {
            credentials,
            origin: target.origin,
        };
        // A reload may have changed that while the client's rate held the request.
        let tunnel = if policy.passthrough {
            let stream = upstream.tunnel(&target.origin, &policy.upstream).await;
            let stream = stream.map_err(|failure| failure.refusal(&target.origin))?;
            Tunnel::Passthrough(target, stream)
        } else {
            Tunnel::Intercepted(target)
        };
        record.set_outcome(RequestOutcome::Tunnelled(StatusCode::OK));
        Ok(tunnel)
    }

    /// Whether a tunnel to this origin is relayed unread, as far as its name shows it. A block wins
    /// over that.
    pub fn is_passthrough(&self, Origin { host, port, .. }: &Origin) -> bool {
        let settings = self.settings();
        let is_listed = || settings.configured.no_proxy.is_service(host, *port);
        let may_be_own = || settings.sites.services.for_own_server(host).is_some();
        (settings.sites.policy(host).passthrough || is_listed() || may_be_own())
            && self.pacer.directives.check(host).is_ok()
    }

    /// The name of the client that `credentials` are valid for at the moment.
    pub fn client_name(&self, credentials: &Credentials) -> Option<Arc<str>> {
        let settings = self.settings();
        let client = settings.clients.authenticate(credentials).ok()?;
        Some(client.name.clone())
    }

    /// Starts counting the requests that come with these credentials. None if they are not valid or
    /// name no run, or if too many runs have subscribed.
    pub fn subscribe(&self, credentials: &Credentials) -> Option<Subscription> {
        let client = self.client_name(credentials)?;
        let source = credentials.source;
        let subscription = self
            .recorder
            .subscribers
            .subscribe(client, credentials.run?, source);
        if subscription.is_none() && self.log_throttle.allow((source, "subscribe")) {
            warn!("a run at {source} gets no summary, because too many runs are getting one");
        }
        subscription
    }

    /// Opens the record of a TLS handshake with the client that has these credentials.
    pub fn open_handshake(&self, credentials: &Credentials) -> OpenHandshake {
        let client = self.client_name(credentials);
        self.recorder
            .open_handshake(client.as_deref(), credentials.run)
    }
}
