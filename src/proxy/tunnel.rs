//! Answers a CONNECT.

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
    /// We read the requests inside it, and handle each one. Its first byte shows whether they use TLS.
    Intercepted(AuthorizedTarget),
    /// Its bytes are copied to and from this stream to a passthrough host.
    Untouched(AuthorizedTarget, Box<dyn Stream>),
}

impl Proxy {
    /// Opens a tunnel, or returns the response that refuses it.
    ///
    /// A known client gets an intercepted tunnel at once, and the site is not contacted. Any refusal
    /// comes later, as the response to a request, because most clients can't read that of a CONNECT.
    pub async fn open_tunnel(&self, head: &Parts) -> Result<Tunnel, Response<Body>> {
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
        let record = self.recorder.open(Some(Method::CONNECT));
        let untouched = async {
            let (client, Target { origin, .. }) =
                authenticate(&settings, credentials.as_ref(), target, &record)?;
            client.check_host(&origin.host)?;
            client.check_rate()?;
            let stream = self.services().upstream.tunnel(&origin).await;
            let stream = stream.map_err(|failure| failure.refusal(&origin))?;
            record.set_outcome(RequestOutcome::Tunnelled(StatusCode::OK));
            Ok(Tunnel::Untouched(
                AuthorizedTarget {
                    credentials,
                    origin,
                },
                stream,
            ))
        };
        untouched
            .instrument(record.span.clone())
            .await
            .map_err(|refusal| refuse(&record, refusal))
    }
}
