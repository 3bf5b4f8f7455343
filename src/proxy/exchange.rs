//! Sends a request in its turn, and again for as long as the site's answers call for it.

use std::time::Duration;

use http::{Response, header};
use http_body_util::BodyExt;
use hyper::body::Body as _;
use tokio::time::timeout;

use super::attempt::{self, AttemptResult};
use super::buffer_permit::BufferPermit;
use super::context::Case;
use super::outgoing::Outgoing;
use super::visit::Visit;
use super::{Site, headers};
use crate::rules::pace::retry::{self, AttemptEnd, Retry};
use crate::rules::refusal::Refusal;
use crate::support::http::body::{Body, Buffered, OnEnd};
use crate::telemetry::RequestOutcome;
use crate::telemetry::metrics::METRICS;
use crate::upstream::ConnectionKind;

/// How much of an error page is kept, in case the retries come to nothing, and how long for.
const MAX_KEPT_PAGE: usize = 256 * 1024;
const KEEP_TIMEOUT: Duration = Duration::from_secs(5);

pub async fn run(
    case: Case<'_>,
    mut outgoing: Outgoing,
    max_wait: Duration,
) -> Result<Response<Body>, Refusal> {
    let Site { origin, .. } = case.site;
    let mut visit = Visit::begin(case, max_wait)?;
    let mut connection_kind = outgoing.connection();
    let mut attempts = 0;
    let mut last_result = None;
    let response = loop {
        let lease = match case.hold(visit.turn()).await {
            Ok(lease) => lease,
            Err(refusal) => break retry::final_result(refusal, last_result)?,
        };
        let (attempt, turn) = attempt::make(case, connection_kind, &mut outgoing, lease).await;
        let end = match &attempt {
            AttemptResult::Answered(_, outcome) => AttemptEnd::Answered(*outcome),
            AttemptResult::Failed(failure) => failure.attempt_end(),
            AttemptResult::Interrupted => AttemptEnd::Interrupted,
        };
        let retry = visit.ticket.retry(end, outgoing.replay());
        if retry != Some(Retry::SamePlace) {
            attempts += 1;
            if attempts > 1 {
                METRICS.retries.inc();
            }
        }
        match (attempt, retry) {
            (AttemptResult::Interrupted, _) => {}
            (AttemptResult::Failed(_), Some(Retry::SamePlace)) => {
                connection_kind = ConnectionKind::Fresh
            }
            (AttemptResult::Failed(failure), Some(_)) => {
                last_result = Some(Err(failure.refusal(origin)))
            }
            (AttemptResult::Failed(failure), None) => return Err(failure.refusal(origin)),
            (AttemptResult::Answered(response, _), Some(_)) => {
                last_result = Some(Ok(Box::pin(keep(response)).await))
            }
            (AttemptResult::Answered(response, _), None) => {
                break response.map(|body| OnEnd::new(body, || drop(turn)).boxed_unsync());
            }
        }
    };

    let mut response = headers::clean_response(response);
    headers::add_wait_headers(response.headers_mut(), case.record.waited(), attempts);
    case.record
        .set_outcome(RequestOutcome::Forwarded(response.status()));
    Ok(response)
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
