//! Answers a CONNECT.

use std::net::IpAddr;

use http::request::Parts;
use http::{Method, Response, StatusCode};
use tracing::Instrument;

use super::pipeline::{authenticate, refuse};
use super::{AuthorizedTarget, Credentials, Proxy, destination};
use crate::rules::target::Target;
use crate::support::http::body::Body;
use crate::telemetry::RequestOutcome;
use crate::upstream::Stream;

/// What a CONNECT leads to.
pub enum Tunnel {
    /// We read the requests inside the tunnel, and handle each one. The tunnel's first byte shows
    /// whether they use TLS.
    Intercepted(AuthorizedTarget),
    /// The tunnel's bytes are copied, unread, to and from this stream to a passthrough host.
    Passthrough(AuthorizedTarget, Box<dyn Stream>),
}

impl Proxy {
    /// Opens a tunnel, or returns the response that refuses it.
    ///
    /// A known client gets an intercepted tunnel at once, and the site is not contacted. Any
    /// refusal comes later, as the response to a request inside the tunnel, because most clients
    /// can't read the response to a failed CONNECT.
    pub async fn open_tunnel(
        &self,
        head: &Parts,
        source: IpAddr,
    ) -> Result<Tunnel, Response<Body>> {
        let settings = self.settings();
        let target = destination::of_connect(&head.uri);
        let credentials = Credentials::of(&head.headers);
        if let Ok(Target { origin, .. }) = &target
            && settings.clients.authenticate(credentials.as_ref()).is_ok()
            && !settings.sites.policy(&origin.host).passthrough
        {
            // The tunnel itself is not recorded, because each request inside it is.
            return Ok(Tunnel::Intercepted(AuthorizedTarget {
                credentials,
                origin: origin.clone(),
            }));
        }
        // What remains is a passthrough host, a bad target or an unknown client. The last two are
        // refused by `authenticate`.
        let record = self.recorder.open(Some(Method::CONNECT));
        record.set_source(source);
        let passthrough = async {
            let (client, Target { origin, .. }) =
                authenticate(&settings, credentials.as_ref(), target, &record)?;
            client.check_host(&origin.host)?;
            client.check_rate()?;
            let stream = self.services().upstream.tunnel(&origin).await;
            let stream = stream.map_err(|failure| failure.refusal(&origin))?;
            record.set_outcome(RequestOutcome::Tunnelled(StatusCode::OK));
            Ok(Tunnel::Passthrough(
                AuthorizedTarget {
                    credentials,
                    origin,
                },
                stream,
            ))
        };
        passthrough
            .instrument(record.span.clone())
            .await
            .map_err(|refusal| refuse(&record, refusal))
    }
}
