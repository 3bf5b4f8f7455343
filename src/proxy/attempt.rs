//! One attempt at a site, under one lease.

use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::SystemTime;

use http::Response;

use super::case::Case;
use super::outgoing::Outgoing;
use crate::body::Body;
use crate::pace::{Lease, Outcome};
use crate::upstream::{Failure, Wanted};

pub enum Attempt {
    Answered(Response<Body>, Outcome),
    Failed(Failure),
    /// The host closed while it was being dialled, so nothing was sent.
    Interrupted,
}

/// The host has heard how it went by the time this returns. The lease comes back still held.
pub async fn make(
    case: Case<'_>,
    wanted: Wanted,
    outgoing: &mut Outgoing,
    lease: Lease,
) -> (Attempt, Lease) {
    let (upstream, receipt) = (case.site.charter.upstream.clone(), case.receipt.clone());
    lease.dial();
    let connection = match upstream.connect(&case.site.origin, wanted).await {
        Ok(connection) if lease.confirm() => connection,
        Ok(_) => return (Attempt::Interrupted, lease),
        Err(failure) => return conclude(Err(failure), lease),
    };
    let request = outgoing.next_request();
    // Once sent, it is read to its headers even if its client leaves, so a 429 is never missed.
    Unstoppable::new(async move {
        receipt.sending();
        let on_written = lease.is_spaced_by_start().then_some(|| lease.written());
        let result = upstream.send(connection, request, on_written).await;
        conclude(result, lease)
    })
    .await
}

fn conclude(result: Result<Response<Body>, Failure>, lease: Lease) -> (Attempt, Lease) {
    let (outcome, attempt) = match result {
        Ok(response) => {
            let outcome = Outcome::of(response.status(), response.headers(), SystemTime::now);
            (Some(outcome), Attempt::Answered(response, outcome))
        }
        Err(failure) => (failure.outcome(), Attempt::Failed(failure)),
    };
    if let Some(outcome) = outcome {
        lease.report(outcome);
    }
    (attempt, lease)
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
