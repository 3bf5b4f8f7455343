//! One attempt to send a request: connect, send, and read the head of the answer.

use std::sync::Arc;

use http::{Method, Response};
use tracing::debug;

use super::context::RequestContext;
use super::outgoing::Outgoing;
use super::peek;
use crate::rules::pace::body_signals::{self, BodySignal};
use crate::rules::pace::quota::Requester;
use crate::rules::pace::retry::AttemptEnd;
use crate::rules::pace::{Outcome, ResponseSignals};
use crate::rules::refusal::Refusal;
use crate::runtime::detach::DetachOnDrop;
use crate::scheduler::{Lease, Site};
use crate::support::clock;
use crate::support::fair_share::Holder;
use crate::support::http::body::Body;
use crate::support::http::header_list::is_event_stream;
use crate::support::text::printable;
use crate::telemetry::metrics::METRICS;
use crate::telemetry::{AttemptRecord, MeteredHost, Obstacle, OpenRecord};
use crate::upstream::{ConnectionKind, Failure, Http2Use, Route};

/// A finished attempt. Its result has already been reported to the host's scheduler.
pub struct Attempt {
    pub result: AttemptResult,
    /// Still held, so that a retry can be queued before the next request gets its turn.
    pub lease: RecordedLease,
}

/// How an attempt ended.
pub enum AttemptResult {
    /// The site's response, with its body still unread, and what it means for the host's pace.
    Answered(Response<Body>, Outcome),
    Failed(Failure),
    /// Nothing was sent, because the host became unavailable or the lease lapsed while we were connecting.
    Interrupted,
    /// The host was blocked before the answer came, and the request has been given up.
    Blocked(Refusal),
}

impl AttemptResult {
    /// Tells the operator's view of `site` why there was no answer, if there was none.
    pub fn show_failure(&self, site: &Site) {
        if let Self::Failed(failure) = self {
            let obstacle = Obstacle::of(&failure.refusal(&site.origin));
            site.scheduler.set_obstacle(&site.origin.host, obstacle);
        }
    }

    /// This result, in the form that the retry rules take.
    pub fn end(&self) -> AttemptEnd {
        match self {
            Self::Answered(_, outcome) => AttemptEnd::Answered(*outcome),
            Self::Failed(failure) => failure.attempt_end(),
            Self::Interrupted => AttemptEnd::Interrupted,
            Self::Blocked(_) => AttemptEnd::Failed {
                outcome: None,
                is_unsent: false,
            },
        }
    }
}

/// A lease with the record of its attempt, which goes to the request's record when it is dropped.
pub struct RecordedLease {
    turn: Lease,
    pub attempt: AttemptRecord,
    record: Arc<OpenRecord>,
}

impl RecordedLease {
    /// See [`Lease::open_reporter`].
    pub fn open_reporter(&self) -> impl FnOnce() + use<> {
        self.turn.open_reporter()
    }

    /// Shows the attempt in the counts while it is still under way.
    pub fn show_progress(&self) {
        self.record.update_attempt(self.attempt, Some(clock::now()));
    }
}

impl Drop for RecordedLease {
    fn drop(&mut self) {
        self.attempt.ended = clock::now();
        self.record.update_attempt(self.attempt, None);
    }
}

/// Makes one attempt, using the request's turn on the host.
pub async fn make(
    context: &RequestContext,
    connection_kind: ConnectionKind,
    outgoing: &mut Outgoing,
    requester: Requester,
    turn: Lease,
) -> Attempt {
    let upstream = context.proxy.settings.load().upstream.clone();
    let origin = &context.site.origin;
    if context.browser_request.is_some() && turn.is_exempt() {
        context.record.lock().is_paced_asset = false;
    }
    let mut lease = RecordedLease {
        turn,
        attempt: AttemptRecord::default(),
        record: context.record.clone(),
    };
    let route = Route {
        origin,
        policy: &context.site.policy.upstream,
        kind: connection_kind,
        http2: Http2Use::of(&outgoing.head),
        dedicated: context.dedicated.as_ref(),
        etiquette: &*context.proxy.robots,
    };
    let connection = match lease.turn.connect(&upstream, route).await {
        Ok(Some(connection)) => connection,
        Ok(None) => {
            return Attempt {
                result: AttemptResult::Interrupted,
                lease,
            };
        }
        Err(failure) => return finish(report_failure(failure, &lease), lease).await,
    };
    let is_stack_exchange = body_signals::is_stack_exchange(&context.target);
    let holder = context.holder.clone();
    let directives = context.proxy.pacer.directives.clone();
    let host = origin.host.clone();
    let is_head = outgoing.head.method == Method::HEAD;
    let mut request = outgoing.next_request();
    context
        .client
        .identity
        .sign(request.headers_mut(), origin.scheme);
    // Once the request is out, its answer is awaited even if the client leaves, so that a 429 is
    // never missed.
    DetachOnDrop::new(async move {
        debug!("sending it to the site");
        lease.attempt.sent = Some(clock::now());
        lease.record.update_attempt(lease.attempt, None);
        let turn = &lease.turn;
        let on_written = turn.is_spaced_by_start().then_some(|| turn.written());
        let answer = tokio::select! {
            biased;
            answer = upstream.send(connection, request, on_written) => Ok(answer),
            refusal = directives.blocked(&host) => Err(refusal),
        };
        let result = match answer {
            Ok(Ok(response)) => {
                report_answer(
                    response,
                    &requester,
                    is_stack_exchange,
                    is_head,
                    &holder,
                    &mut lease,
                )
                .await
            }
            Ok(Err(failure)) => report_failure(failure, &lease),
            Err(refusal) => AttemptResult::Blocked(refusal),
        };
        finish(result, lease).await
    })
    .await
}

/// Tells the host's state what the answer says: by its status, `Retry-After` and rate-limit headers,
/// and for a few services by its body.
async fn report_answer(
    mut response: Response<Body>,
    requester: &Requester,
    is_stack_exchange: bool,
    is_head: bool,
    holder: &Holder,
    lease: &mut RecordedLease,
) -> AttemptResult {
    let status = response.status();
    let mut signals = ResponseSignals::of_page(
        status,
        response.headers(),
        clock::system_time(),
        lease.turn.policy(),
    );
    if is_head {
        signals.outcome = signals.outcome.for_head(status);
    }
    if let Some(signal) = BodySignal::of(signals.outcome, response.headers(), is_stack_exchange) {
        let with_body = Box::pin(peek::read_signal(&mut response, signal, signals, holder)).await;
        signals = with_body.unwrap_or(signals);
    }
    lease.attempt.paused_until = lease.turn.report_for(Some(requester), signals);
    if status.is_success() && is_event_stream(response.headers()) {
        lease.open_reporter()();
    }
    lease.attempt.status = Some(status);
    debug!("the site answered {}", status.as_u16());
    if let Some(sent) = lease.attempt.sent {
        METRICS.count_answer(status, clock::now() - sent);
    }
    if lease.attempt.is_throttled() {
        lease.show_progress();
    }
    AttemptResult::Answered(response, signals.outcome)
}

fn report_failure(failure: Failure, lease: &RecordedLease) -> AttemptResult {
    debug!("the attempt failed: {}", printable(&format!("{failure:?}")));
    if let Some(outcome) = failure.outcome() {
        lease.turn.report(outcome.into());
    }
    AttemptResult::Failed(failure)
}

/// Waits until any pause is persisted, so that a crash can't lose one that the client has heard of.
async fn finish(result: AttemptResult, lease: RecordedLease) -> Attempt {
    lease.turn.wait_until_persisted().await;
    Attempt { result, lease }
}
