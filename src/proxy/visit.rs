//! A request from its judgement by robots.txt to its turn, and again for each retry.

use std::sync::Arc;
use std::time::Duration;

use tracing::warn;

use super::Proxy;
use crate::clock::{self, Moment, Until};
use crate::config::SitePolicy;
use crate::pace::{Application, Denial, Lease, Purpose, Terms, Ticket};
use crate::refusal::{Citation, Reason, Refusal};
use crate::robots::{self, RobotsCopy, Verdict};
use crate::target::Target;

/// What a request is judged by, and on whose behalf.
#[derive(Clone, Copy)]
pub struct Case<'a> {
    pub proxy: &'a Proxy,
    pub target: &'a Target,
    pub policy: &'a Arc<SitePolicy>,
}

impl Case<'_> {
    /// Refuses now what a copy that is already in hand forbids.
    pub fn prejudge(self) -> Result<(), Refusal> {
        let origin = &self.target.origin;
        let gate = self.proxy.pacer.gate(&origin.host)?;
        let copy = self.proxy.robots.current(origin, &gate, self.policy);
        copy.map_or(Ok(()), |copy| self.judge(&copy).map(drop))
    }

    fn judge(self, copy: &RobotsCopy) -> Result<Terms, Refusal> {
        let name = self.proxy.identity.name();
        let rules = copy.rules(name);
        if let Some(refusal) =
            Verdict::of(self.target, copy, &rules, self.policy).refusal(self.target, name)
        {
            return Err(refusal);
        }
        let mut terms = Terms {
            gap: robots::gap(&rules, self.policy),
            not_before: Moment::EPOCH,
        };
        if self.policy.robots.visit_time
            && let closed_for = rules.opens_in(clock::since_epoch())
            && !closed_for.is_zero()
        {
            terms.not_before = Moment::now() + closed_for;
            let origin = &self.target.origin;
            if self.proxy.mentioned.is_news(origin) {
                warn!(
                    "{origin} is outside its Visit-time: paused {}",
                    Until(closed_for)
                );
            }
        }
        Ok(terms)
    }
}

pub struct Visit<'a> {
    case: Case<'a>,
    pub ticket: Ticket,
    /// The copy that allowed the request, and on what terms; none while the site is being asked.
    judgement: Option<(Arc<RobotsCopy>, Terms)>,
}

impl<'a> Visit<'a> {
    /// Takes a place in the host's queue. Without a copy of robots.txt the request is judged
    /// later, in that place.
    pub fn begin(case: Case<'a>, client: Arc<str>, max_wait: Duration) -> Result<Self, Refusal> {
        let origin = &case.target.origin;
        let gate = case.proxy.pacer.gate(&origin.host)?;
        let copy = case.proxy.robots.current(origin, &gate, case.policy);
        let terms = copy.as_ref().map(|copy| case.judge(copy)).transpose()?;
        let application = Application {
            client,
            origin,
            purpose: Purpose::Page(case.target.into()),
            policy: case.policy.clone(),
            max_wait,
            terms,
        };
        Ok(Self {
            case,
            ticket: Ticket::join(gate, application)
                .map_err(|denial| denial.refusal(&origin.host))?,
            judgement: copy.zip(terms),
        })
    }

    /// Waits until the request may go, by the robots.txt that holds at that moment.
    pub async fn turn(&mut self) -> Result<Lease, Refusal> {
        let Case {
            proxy,
            target,
            policy,
        } = self.case;
        // Once is enough, or a TTL shorter than the gap would hold a request for ever.
        let mut has_asked_site = false;
        let mut spare_lease = None;
        loop {
            let Some((copy, terms)) = self.judgement.clone() else {
                let fetch = proxy
                    .robots
                    .fetch(&target.origin, self.ticket.gate(), policy);
                // Given back only now, so that the fetch goes before any other page.
                drop(spare_lease.take());
                let copy = fetch.wait(&mut self.ticket).await?;
                let terms = self.case.judge(&copy)?;
                self.wait_on(Some((copy, terms)));
                has_asked_site = true;
                continue;
            };
            let lease = self
                .ticket
                .turn()
                .await
                .map_err(|denial| self.explain(denial, terms))?;

            let current = proxy
                .robots
                .current(&target.origin, self.ticket.gate(), policy);
            let Some(current) = current.or_else(|| has_asked_site.then(|| copy.clone())) else {
                self.wait_on(None);
                spare_lease = Some(lease);
                continue;
            };
            if Arc::ptr_eq(&current, &copy) && !policy.robots.visit_time {
                return Ok(lease);
            }
            let new_terms = self.case.judge(&current)?;
            if new_terms.gap == terms.gap && new_terms.not_before == Moment::EPOCH {
                self.judgement = Some((current, new_terms));
                return Ok(lease);
            }
            self.wait_on(Some((current, new_terms)));
        }
    }

    fn wait_on(&mut self, judgement: Option<(Arc<RobotsCopy>, Terms)>) {
        self.ticket
            .set_terms(judgement.as_ref().map(|(_, terms)| *terms));
        self.judgement = judgement;
    }

    fn explain(&self, denial: Denial, terms: Terms) -> Refusal {
        let origin = &self.case.target.origin;
        if terms.not_before <= Moment::now() {
            return denial.refusal(&origin.host);
        }
        let refusal = Reason::HostPaused.because(format!(
            "The Visit-time in its robots.txt closes {origin} {}. Try again then, or raise pace.max_wait.",
            Until(denial.retry_after)
        ));
        refusal
            .retry_after(denial.retry_after)
            .citing(Citation::file(&origin.robots_txt()))
    }
}
