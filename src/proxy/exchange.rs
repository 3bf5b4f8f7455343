//! A request's dealings with its site: the wait for a turn, the attempt, and any retries.
//!
//! The decisions are made in [`crate::rules::admission`] and [`crate::rules::pace::retry`].

use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::Duration;

use http::{Response, header};
use hyper::body::Body as _;
use hyper::ext::ReasonPhrase;
use tokio::time::timeout;
use tracing::debug;

use super::attempt::{self, Attempt, AttemptResult};
use super::bandwidth;
use super::buffer_permit::BufferPermit;
use super::cached::CachedRequest;
use super::context::RequestContext;
use super::headers;
use super::outgoing::Outgoing;
use super::peek::block_page::{self, Verdict};
use super::slow_reader;
use super::transfer::Transfer;
use crate::robots::{RobotsCopy, Wanted};
use crate::rules::admission::{Admission, TurnDecision};
use crate::rules::pace::retry::{self, Retry};
use crate::rules::pace::{QueueRequest, RequestKind, UrlKey};
use crate::rules::policy::Grouping;
use crate::rules::refusal::Refusal;
use crate::rules::target::Target;
use crate::rules::{budget, challenge};
use crate::scheduler::{Lease, Ticket};
use crate::support::clock;
use crate::support::fair_share::Holder;
use crate::support::http::body::{Body, Buffered};
use crate::telemetry::{HoldCause, RequestOutcome};
use crate::upstream::ConnectionKind;

/// The largest error page that is kept while its request is retried, in case no better answer
/// comes.
pub(super) const MAX_KEPT_PAGE: usize = 256 * 1024;
/// How long such an error page may take to arrive.
const KEPT_PAGE_TIMEOUT: Duration = Duration::from_secs(5);

/// The state that lasts from a request's first attempt to its last.
pub struct Exchange<'a> {
    context: &'a mut Arc<RequestContext>,
    outgoing: Outgoing,
    ticket: Ticket,
    admission: Admission<RobotsCopy>,
    /// Whether tdmrep.json has a say on the request, and has yet to be obtained.
    awaits_tdmrep: bool,
    connection_kind: ConnectionKind,
    /// Whether the last turn was interrupted, so that its attempt goes on at the next.
    is_interrupted: bool,
    /// The latest answer or failure. The client gets it if there is no time for another.
    last_result: Option<Result<Response<Body>, Refusal>>,
}

impl<'a> Exchange<'a> {
    /// Judges the request by the site's files, and takes a place in the host's queue. If they have
    /// yet to be fetched, the request takes its place first and is judged there.
    pub fn check_robots_and_queue(
        context: &'a mut Arc<RequestContext>,
        outgoing: Outgoing,
    ) -> Result<Self, Refusal> {
        let (admission, awaits_tdmrep) = admit(context)?;
        let request = queue_request(context, context.claim_kind(), &outgoing, &admission);
        let ticket = context.site.queue(request)?;
        Ok(Self {
            context,
            connection_kind: outgoing.connection_kind(),
            outgoing,
            ticket,
            admission,
            awaits_tdmrep,
            is_interrupted: false,
            last_result: None,
        })
    }

    /// Waits until the request may go, by the settings, robots.txt, blocks and budgets of that moment.
    /// Its attempt is then counted, in the budgets and in its record alike.
    /// It breaks off with the cache's answer to a `cacheable` request, if a peer has stored one.
    pub async fn wait_for_turn(
        &mut self,
        cacheable: Option<&CachedRequest<'_>>,
    ) -> Result<ControlFlow<Box<Response<Body>>, Lease>, Refusal> {
        let lease = self.wait_for_lease().await?;
        if let Some(rate) = self.context.site.policy.pace.bandwidth {
            Box::pin(bandwidth::wait_for_bytes_read(self.context, rate)).await?;
        }
        let pacer = &self.context.proxy.pacer;
        pacer.directives.check(&self.context.target.origin.host)?;
        self.context.recheck_tdmrep()?;
        if let Some(request) = cacheable
            && let Some(stored) = Box::pin(request.stored_meanwhile()).await
        {
            return Ok(ControlFlow::Break(stored.into()));
        }
        if !self.is_interrupted {
            if let Some(drawn) = &self.context.budgets {
                Box::pin(pacer.budgets.take_request(drawn)).await?;
            }
            self.context.record.begin_attempt();
        }
        Ok(ControlFlow::Continue(lease))
    }

    async fn wait_for_lease(&mut self) -> Result<Lease, Refusal> {
        let mut unused_lease = None;
        loop {
            if self.context.is_outdated() {
                self.follow_reload()?;
            }
            let Self {
                context,
                ticket,
                admission,
                ..
            } = self;
            let (site, robots) = (&context.site, &context.proxy.robots);
            let judge = |copy: &RobotsCopy| context.judge(copy);
            let fetch = (admission.timing().is_none() && !self.awaits_tdmrep)
                .then(|| robots.fetch(Wanted::robots_txt(site)));
            // The fetch is queued before the turn is given back, so that it goes ahead of other
            // pages.
            drop(unused_lease.take());
            if admission.timing().is_none() {
                debug!("waiting for robots.txt");
                let copy = async {
                    match fetch {
                        Some(fetch) => fetch.wait(ticket).await,
                        None => Box::pin(context.wait_for_tdmrep(ticket)).await,
                    }
                };
                let Some(copy) =
                    Box::pin(context.hold_until_reload(HoldCause::Robots, copy)).await?
                else {
                    continue;
                };
                self.awaits_tdmrep = false;
                admission.fetched(&copy, judge)?;
                ticket.set_timing(admission.timing());
            }
            debug!("waiting for a turn on {}", site.scheduler.pace_key);
            let explain = |denial| {
                admission.explain(denial, &site.origin, clock::now(), clock::since_epoch())
            };
            let turn = async { ticket.turn().await.map_err(explain) };
            unused_lease = context.hold_until_reload(HoldCause::Pace, turn).await?;
            let Some(lease) = unused_lease.take_if(|_| !context.is_outdated()) else {
                continue;
            };
            // It was judged just now, as it arrived.
            if !ticket.was_held() {
                return Ok(lease);
            }
            let grace = admission.grace(|| ticket.interval());
            let current = robots.current(Wanted::robots_txt(site), grace);
            match admission.take_turn(current, site.policy.robots.visit_time, judge)? {
                TurnDecision::Send => return Ok(lease),
                TurnDecision::WaitAgain => ticket.set_timing(admission.timing()),
            }
            unused_lease = Some(lease);
        }
    }

    /// Judges the request as if it had arrived under the settings that are now in force. It keeps
    /// its place in the queue.
    fn follow_reload(&mut self) -> Result<(), Refusal> {
        *self.context = self.context.renewed()?.into();
        let context = &**self.context;
        if !self.is_interrupted {
            context.check_budgets()?;
        }
        (self.admission, self.awaits_tdmrep) = admit(context)?;
        self.outgoing.set_identity(&context.client.identity);
        let kind = self.ticket.kind();
        self.ticket.renew(queue_request(
            context,
            kind,
            &self.outgoing,
            &self.admission,
        ));
        Ok(())
    }

    /// Sends the request, and reads the head of the answer for what it says about the host's pace.
    pub fn send_and_read_answer(&mut self, lease: Lease) -> impl Future<Output = Attempt> {
        let requester = (self.ticket.requester().cloned())
            .unwrap_or_else(|| self.context.requester(&self.outgoing.head));
        attempt::make(
            self.context,
            self.connection_kind,
            &mut self.outgoing,
            requester,
            lease,
        )
    }

    /// Returns the response if the attempt's result is final, or None if the request is queued
    /// again.
    pub async fn deliver_or_retry(
        &mut self,
        Attempt { result, lease }: Attempt,
    ) -> Result<Option<Response<Body>>, Refusal> {
        let retry = self.ticket.retry(result.end(), self.outgoing.replay());
        result.show_failure(&self.context.site);
        self.is_interrupted = matches!(result, AttemptResult::Interrupted);
        if let Some(retry) = retry {
            debug!("queued again: {retry}");
        }
        let context = &**self.context;
        let origin = &context.site.origin;
        match (result, retry) {
            (AttemptResult::Answered(response, outcome), None) => {
                let declared = response.body().size_hint().lower();
                let on_slow = lease.open_reporter();
                let mut response = Transfer::start(response, lease, context, &self.outgoing).await;
                if let Some(limit) = context.max_response().filter(|limit| declared > *limit) {
                    return Err(budget::too_large(&context.target, declared, limit));
                }
                block_page::inspect(context, &mut response, outcome).await;
                if let Some(location) = redirect_within_host(context, &response) {
                    self.ticket
                        .redirected(UrlKey::decoded(&location.origin, &location.path));
                }
                let response = response.map(|body| slow_reader::watch(body, on_slow));
                return Ok(Some(self.deliver(response)));
            }
            (AttemptResult::Failed(failure), None) => return Err(failure.refusal(origin)),
            (AttemptResult::Blocked(refusal), _) => return Err(refusal),
            (AttemptResult::Interrupted, _) => {}
            (AttemptResult::Failed(_), Some(Retry::SamePlace)) => {
                self.connection_kind = ConnectionKind::Fresh;
            }
            (AttemptResult::Failed(failure), Some(_)) => {
                self.last_result = Some(Err(failure.refusal(origin)));
            }
            (AttemptResult::Answered(response, outcome), Some(_)) => {
                let mut response = Transfer::start(response, lease, context, &self.outgoing).await;
                // A block page is no passing fault. It is retried only if the site asks us to wait.
                if block_page::inspect(context, &mut response, outcome).await
                    && outcome.is_failure()
                {
                    return Ok(Some(self.deliver(response)));
                }
                let buffering = buffer_error_page(response, &context.holder);
                self.last_result = Some(Box::pin(buffering).await);
            }
        }
        Ok(None)
    }

    /// Ends a request that has been refused its turn. See [`retry::final_result`].
    pub fn last_answer_or(&mut self, refusal: Refusal) -> Result<Response<Body>, Refusal> {
        retry::final_result(refusal, self.last_result.take()).map(|response| self.deliver(response))
    }

    fn deliver(&self, response: Response<Body>) -> Response<Body> {
        let mut response = headers::clean_response(response);
        let mut record = self.context.record.lock();
        record.outcome = RequestOutcome::Forwarded(response.status());
        record.is_block_page = (response.extensions().get()).is_some_and(Verdict::is_block_page);
        if record.is_block_page {
            challenge::add_notice(response.headers_mut());
        }
        headers::add_wait_headers(
            response.headers_mut(),
            record.waited(),
            record.attempts.len(),
        );
        response
    }
}

/// Judges a request by those of its site's files that are at hand. Also returns whether it awaits
/// tdmrep.json, and then it has no timing yet.
fn admit(context: &RequestContext) -> Result<(Admission<RobotsCopy>, bool), Refusal> {
    let admission = Admission::new(context.current_robots(), |copy| context.judge(copy))?;
    if admission.timing().is_some() && context.check_current_tdmrep()? {
        return Ok((admission, false));
    }
    Ok((Admission::PENDING, context.wanted_tdmrep().is_some()))
}

/// Where `response` redirects to, if a request for that may wait in the same queue.
fn redirect_within_host(context: &RequestContext, response: &Response<Body>) -> Option<Target> {
    let is_redirect = response.status().is_redirection();
    let target = is_redirect.then(|| context.target.location(response.headers()))??;
    let is_grouped = context.site.policy.pace.group != Grouping::Host;
    (is_grouped || target.origin.host == context.target.origin.host).then_some(target)
}

fn queue_request<'a>(
    context: &'a RequestContext,
    kind: RequestKind,
    outgoing: &Outgoing,
    admission: &Admission<RobotsCopy>,
) -> QueueRequest<'a> {
    QueueRequest {
        fairness_key: context.client.name.clone(),
        origin: &context.site.origin,
        kind,
        policy: context.site.policy.clone(),
        requester: Some(context.requester(&outgoing.head)),
        max_wait: context.time_left(),
        // A client that names a limit of its own is held to it.
        outwaits_refusals: context.asked_wait == Duration::MAX,
        timing: admission.timing(),
    }
}

/// Reads an error page into memory. If it is too large or too slow, only its head is kept. If it
/// breaks off, the copy breaks off at the same byte. If the memory budget has no room for a large
/// head, that refusal is kept in the page's place.
async fn buffer_error_page(
    response: Response<Body>,
    holder: &Holder,
) -> Result<Response<Body>, Refusal> {
    let (mut head, mut body) = response.into_parts();
    let reason = head.extensions.get::<ReasonPhrase>();
    let reason_length = reason.map_or(0, |reason| reason.as_bytes().len());
    if let Some(permit) = BufferPermit::for_head(holder, reason_length, &head.headers)? {
        // There it lasts as long as the head does.
        head.extensions.insert(Arc::new(permit));
    }
    let read = async {
        let permit = BufferPermit::reserve(holder, body.size_hint(), MAX_KEPT_PAGE).ok()?;
        let (mut page, error) = Buffered::read_until_error(&mut body, MAX_KEPT_PAGE).await;
        page.data = permit.attach_to(page.data);
        match error {
            Some(error) => Some(page.break_off(error)),
            None => page.is_whole.then(|| page.resume(None)),
        }
    };
    let page = timeout(KEPT_PAGE_TIMEOUT, read)
        .await
        .ok()
        .flatten()
        .unwrap_or_else(|| {
            head.headers.remove(header::CONTENT_LENGTH);
            head.headers.remove(header::CONTENT_ENCODING);
            Body::default()
        });
    Ok(Response::from_parts(head, page))
}

#[cfg(test)]
mod tests {
    use http_body_util::BodyExt;
    use hyper::body::Frame;

    use super::*;
    use crate::support::http::body;
    use crate::support::testing::assert_takes;

    async fn kept_length(page: Body) -> usize {
        let kept = buffer_error_page(Response::new(page), &Holder::default()).await;
        let page = kept.unwrap().into_body().collect().await;
        page.unwrap().to_bytes().len()
    }

    #[tokio::test(start_paused = true)]
    async fn an_error_page_is_kept_only_within_256_kib_and_5_seconds() {
        for (size, kept) in [(256 << 10, 256 << 10), ((256 << 10) + 1, 0)] {
            assert_eq!(kept_length(body::full(vec![0; size])).await, kept);
        }
        let (sender, stalled) = body::channel();
        sender.send(Ok(Frame::data("start".into()))).await.unwrap();
        assert_eq!(assert_takes(5, kept_length(stalled)).await, 0);
    }

    #[tokio::test]
    async fn a_head_over_8_kib_counts_against_the_budget_while_it_is_kept() {
        let holder = Holder {
            client: "keeper of heads".into(),
            ..Holder::default()
        };
        for (size, counted) in [(8192, 0), (8193, 8193)] {
            let response = Response::builder().header("x", "a".repeat(size - 1));
            let kept = buffer_error_page(response.body(Body::default()).unwrap(), &holder).await;
            assert_eq!(BufferPermit::held_by(&holder), counted);
            drop(kept);
            assert_eq!(BufferPermit::held_by(&holder), 0);
        }
    }
}
