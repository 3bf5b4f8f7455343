//! One attempt at a site, under one lease.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::SystemTime;

use http::Response;

use super::context::Case;
use super::outgoing::Outgoing;
use crate::rules::pace::{Outcome, Reading};
use crate::scheduler::Lease;
use crate::support::http::body::Body;
use crate::telemetry::Receipt;
use crate::upstream::{Failure, Wanted};

pub enum Attempt {
    Answered(Response<Body>, Outcome),
    Failed(Failure),
    /// The host closed while it was being dialled, so nothing was sent.
    Interrupted,
}

/// A lease whose end goes on the request's receipt.
pub struct Turn {
    lease: Lease,
    receipt: Arc<Receipt>,
}

impl Drop for Turn {
    fn drop(&mut self) {
        self.receipt.ended();
    }
}

/// The host has heard how it went by the time this returns. The turn comes back still held.
pub async fn make(
    case: Case<'_>,
    wanted: Wanted,
    outgoing: &mut Outgoing,
    lease: Lease,
) -> (Attempt, Turn) {
    let upstream = case.site.charter.upstream.clone();
    let turn = Turn {
        lease,
        receipt: case.receipt.clone(),
    };
    turn.lease.dial().await;
    let connection = match upstream.connect(&case.site.origin, wanted).await {
        Ok(connection) if turn.lease.confirm() => connection,
        Ok(_) => return (Attempt::Interrupted, turn),
        Err(failure) => return conclude(Err(failure), turn).await,
    };
    let mut request = outgoing.next_request();
    case.client
        .identity
        .sign(request.headers_mut(), case.site.origin.scheme);
    // Once sent, it is read to its headers even if its client leaves, so a 429 is never missed.
    Unstoppable::new(async move {
        let Turn { lease, receipt } = &turn;
        receipt.sending();
        let on_written = lease.is_spaced_by_start().then_some(|| lease.written());
        let result = upstream.send(connection, request, on_written).await;
        conclude(result, turn).await
    })
    .await
}

async fn conclude(result: Result<Response<Body>, Failure>, turn: Turn) -> (Attempt, Turn) {
    let attempt = match result {
        Ok(response) => {
            let reading = Reading::of(response.status(), response.headers(), SystemTime::now);
            let paused_until = turn.lease.report(reading);
            turn.receipt.answered(response.status(), paused_until);
            Attempt::Answered(response, reading.outcome)
        }
        Err(failure) => {
            if let Some(outcome) = failure.outcome() {
                turn.lease.report(outcome.into());
            }
            Attempt::Failed(failure)
        }
    };
    // A pause is on disk before the scraper hears of it.
    turn.lease.stored().await;
    (attempt, turn)
}

/// A future that moves to a task of its own if it is dropped before it ends.
struct Unstoppable<F: Future<Output: Send> + Send + 'static>(Option<Pin<Box<F>>>);

impl<F: Future<Output: Send> + Send + 'static> Unstoppable<F> {
    fn new(future: F) -> Self {
        Self(Some(Box::pin(future)))
    }
}

impl<F: Future<Output: Send> + Send + 'static> Future for Unstoppable<F> {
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

impl<F: Future<Output: Send> + Send + 'static> Drop for Unstoppable<F> {
    fn drop(&mut self) {
        if let (Some(future), Ok(runtime)) = (self.0.take(), tokio::runtime::Handle::try_current())
        {
            runtime.spawn(future);
        }
    }
}
