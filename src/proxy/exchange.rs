//! Sends a request in its turn, and again for as long as the site's answers call for it.

use std::time::Duration;

use http::{Response, StatusCode, header};
use http_body_util::BodyExt;
use hyper::body::Body as _;
use tokio::time::timeout;

use super::attempt::{self, AttemptResult};
use super::buffer_permit::BufferPermit;
use super::context::Case;
use super::outgoing::Outgoing;
use super::visit::Visit;
use super::{Site, headers};
use crate::rules::refusal::{Reason, Refusal};
use crate::support::http::body::{Body, Buffered, OnEnd};
use crate::telemetry::RequestOutcome;
use crate::telemetry::metrics::METRICS;
use crate::upstream::{ConnectionKind, Failure};

/// How much of an error page is kept, in case the retries come to nothing, and how long for.
const MAX_KEPT_PAGE: usize = 256 * 1024;
const KEEP_TIMEOUT: Duration = Duration::from_secs(5);

pub async fn run(
    case: Case<'_>,
    mut outgoing: Outgoing,
    max_wait: Duration,
) -> Result<Response<Body>, Refusal> {
    let Site { origin, policy, .. } = case.site;
    let mut visit = Visit::begin(case, max_wait)?;
    let mut connection_kind = outgoing.connection();
    let mut attempts = 0;
    let mut count_attempt = || {
        attempts += 1;
        if attempts > 1 {
            METRICS.retries.inc();
        }
    };
    let mut last_result = None;
    let response = loop {
        let lease = match case.hold(visit.turn()).await {
            Ok(lease) => lease,
            Err(refusal) if overrules_last_result(&refusal) => return Err(refusal),
            Err(refusal) => break last_result.unwrap_or(Err(refusal))?,
        };
        // Each arm lines the request up again before the turn ends, so that it keeps its place.
        let (attempt, turn) = attempt::make(case, connection_kind, &mut outgoing, lease).await;
        match attempt {
            AttemptResult::Interrupted => visit.ticket.rejoin(),
            AttemptResult::Failed(failure @ Failure::Stale { .. })
                if outgoing.may_follow_failure(&failure) =>
            {
                connection_kind = ConnectionKind::Fresh;
                visit.ticket.rejoin();
            }
            AttemptResult::Failed(failure) => {
                count_attempt();
                let outcome = failure
                    .outcome()
                    .filter(|_| outgoing.may_follow_failure(&failure));
                let refusal = failure.refusal(origin);
                if !outcome.is_some_and(|outcome| visit.ticket.retry(outcome)) {
                    return Err(refusal);
                }
                last_result = Some(Err(refusal));
            }
            AttemptResult::Answered(response, outcome) => {
                count_attempt();
                if !(outgoing.may_follow_answer(outcome, &policy.backoff)
                    && visit.ticket.retry(outcome))
                {
                    break response.map(|body| OnEnd::new(body, || drop(turn)).boxed_unsync());
                }
                last_result = Some(Ok(Box::pin(keep(response)).await));
            }
        }
    };

    let mut response = headers::clean_response(response);
    headers::add_wait_headers(response.headers_mut(), case.record.waited(), attempts);
    case.record
        .set_outcome(RequestOutcome::Forwarded(response.status()));
    Ok(response)
}

/// When time runs out between attempts the client gets the last result, but not after these.
fn overrules_last_result(refusal: &Refusal) -> bool {
    matches!(refusal.reason, Reason::ShuttingDown | Reason::AuthRequired)
        || refusal.reason.status() == StatusCode::FORBIDDEN
}

/// Reads an error page into memory. Of one too large or too slow, only the head is kept.
async fn keep(response: Response<Body>) -> Response<Body> {
    let (mut head, mut body) = response.into_parts();
    let read = async {
        let permit = BufferPermit::reserve(body.size_hint(), MAX_KEPT_PAGE).ok()?;
        let mut page = Buffered::read(&mut body, MAX_KEPT_PAGE).await.ok()?;
        page.data = permit.fill(page.data);
        page.is_whole.then_some(page)
    };
    let page = timeout(KEEP_TIMEOUT, read)
        .await
        .ok()
        .flatten()
        .unwrap_or_else(|| {
            head.headers.remove(header::CONTENT_LENGTH);
            head.headers.remove(header::CONTENT_ENCODING);
            Buffered::default()
        });
    Response::from_parts(head, page.resume(None))
}
