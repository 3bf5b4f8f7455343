//! One attempt at a site, under one lease.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::SystemTime;

use http::Response;

use super::context::Case;
use super::outgoing::Outgoing;
use crate::rules::pace::{Outcome, ResponseSignals};
use crate::scheduler::Lease;
use crate::support::http::body::Body;
use crate::telemetry::OpenRecord;
use crate::upstream::{ConnectionKind, Failure};

pub enum AttemptResult {
    Answered(Response<Body>, Outcome),
    Failed(Failure),
    /// The host closed while it was being dialled, so nothing was sent.
    Interrupted,
}

/// A lease whose end goes on the request's receipt.
pub struct RecordedLease {
    lease: Lease,
    record: Arc<OpenRecord>,
}

impl Drop for RecordedLease {
    fn drop(&mut self) {
        self.record.attempt_ended();
    }
}

/// The host has heard how it went by the time this returns. The turn comes back still held.
pub async fn make(
    case: Case<'_>,
    connection_kind: ConnectionKind,
    outgoing: &mut Outgoing,
    lease: Lease,
) -> (AttemptResult, RecordedLease) {
    let upstream = case.site.snapshot.upstream.clone();
    let turn = RecordedLease {
        lease,
        record: case.record.clone(),
    };
    turn.lease.dial().await;
    let connection = match upstream.connect(&case.site.origin, connection_kind).await {
        Ok(connection) if turn.lease.confirm() => connection,
        Ok(_) => return (AttemptResult::Interrupted, turn),
        Err(failure) => return conclude(Err(failure), turn).await,
    };
    let mut request = outgoing.next_request();
    case.client
        .identity
        .sign(request.headers_mut(), case.site.origin.scheme);
    // Once sent, it is read to its headers even if its client leaves, so a 429 is never missed.
    DetachOnDrop::new(async move {
        let RecordedLease { lease, record } = &turn;
        record.attempt_sent();
        let on_written = lease.is_spaced_by_start().then_some(|| lease.written());
        let result = upstream.send(connection, request, on_written).await;
        conclude(result, turn).await
    })
    .await
}

async fn conclude(
    result: Result<Response<Body>, Failure>,
    turn: RecordedLease,
) -> (AttemptResult, RecordedLease) {
    let attempt = match result {
        Ok(response) => {
            let signals =
                ResponseSignals::of(response.status(), response.headers(), SystemTime::now());
            let paused_until = turn.lease.report(signals);
            turn.record
                .attempt_answered(response.status(), paused_until);
            AttemptResult::Answered(response, signals.outcome)
        }
        Err(failure) => {
            if let Some(outcome) = failure.outcome() {
                turn.lease.report(outcome.into());
            }
            AttemptResult::Failed(failure)
        }
    };
    // A pause is on disk before the scraper hears of it.
    turn.lease.stored().await;
    (attempt, turn)
}

/// A future that moves to a task of its own if it is dropped before it ends.
struct DetachOnDrop<F: Future<Output: Send> + Send + 'static>(Option<Pin<Box<F>>>);

impl<F: Future<Output: Send> + Send + 'static> DetachOnDrop<F> {
    fn new(future: F) -> Self {
        Self(Some(Box::pin(future)))
    }
}

impl<F: Future<Output: Send> + Send + 'static> Future for DetachOnDrop<F> {
    type Output = F::Output;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<F::Output> {
        let Some(future) = &mut self.0 else {
            return Poll::Pending;
        };
        let output = ready!(future.as_mut().poll(context));
        self.0 = None;
        Poll::Ready(output)
    }
}

impl<F: Future<Output: Send> + Send + 'static> Drop for DetachOnDrop<F> {
    fn drop(&mut self) {
        if let (Some(future), Ok(runtime)) = (self.0.take(), tokio::runtime::Handle::try_current())
        {
            runtime.spawn(future);
        }
    }
}
