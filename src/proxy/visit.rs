//! A request from its judgement by robots.txt to its turn, and again for each retry.

use std::sync::Arc;
use std::time::Duration;

use super::context::Case;
use crate::robots::RobotsCopy;
use crate::rules::pace::{Denial, Purpose};
use crate::rules::refusal::{Citation, Reason, Refusal};
use crate::scheduler::{Lease, RobotsTiming, Ticket};
use crate::support::clock;
use crate::support::time::Moment;

pub struct Visit<'a> {
    case: Case<'a>,
    pub ticket: Ticket,
    /// The copy that allowed the request, and on what terms; none while the site is being asked.
    judgement: Option<(Arc<RobotsCopy>, RobotsTiming)>,
}

impl<'a> Visit<'a> {
    /// Takes a place in the host's queue. Without a copy of robots.txt the request is judged
    /// later, in that place.
    pub fn begin(case: Case<'a>, max_wait: Duration) -> Result<Self, Refusal> {
        let copy = case.proxy.robots.current(case.site);
        let timing = copy.as_ref().map(|copy| case.judge(copy)).transpose()?;
        let (client, purpose) = (
            case.client.fairness_key.clone(),
            Purpose::Page(case.target.into()),
        );
        Ok(Self {
            case,
            ticket: case.site.join(client, purpose, max_wait, timing)?,
            judgement: copy.zip(timing),
        })
    }

    /// Waits until the request may go, by the robots.txt that holds at that moment.
    pub async fn turn(&mut self) -> Result<Lease, Refusal> {
        let Case { proxy, site, .. } = self.case;
        // Once is enough, or a TTL shorter than the gap would hold a request for ever.
        let mut has_asked_site = false;
        let mut spare_lease = None;
        loop {
            let Some((copy, timing)) = self.judgement.clone() else {
                let fetch = proxy.robots.fetch(site);
                // Given back only now, so that the fetch goes before any other page.
                drop(spare_lease.take());
                let copy = fetch.wait(site, &mut self.ticket).await?;
                let timing = self.case.judge(&copy)?;
                self.wait_on(Some((copy, timing)));
                has_asked_site = true;
                continue;
            };
            let lease = self
                .ticket
                .turn()
                .await
                .map_err(|denial| self.explain(denial, timing))?;

            let current = proxy.robots.current(site);
            let Some(current) = current.or_else(|| has_asked_site.then(|| copy.clone())) else {
                self.wait_on(None);
                spare_lease = Some(lease);
                continue;
            };
            if Arc::ptr_eq(&current, &copy)
                && !site.policy.robots.visit_time
                && !self.case.is_outdated()
            {
                return Ok(lease);
            }
            let new_timing = self.case.judge(&current)?;
            if new_timing.gap == timing.gap && new_timing.not_before == Moment::EPOCH {
                self.judgement = Some((current, new_timing));
                return Ok(lease);
            }
            self.wait_on(Some((current, new_timing)));
        }
    }

    fn wait_on(&mut self, judgement: Option<(Arc<RobotsCopy>, RobotsTiming)>) {
        self.ticket
            .set_timing(judgement.as_ref().map(|(_, timing)| *timing));
        self.judgement = judgement;
    }

    fn explain(&self, denial: Denial, timing: RobotsTiming) -> Refusal {
        let origin = &self.case.target.origin;
        if timing.not_before <= clock::now() {
            return denial.refusal(&origin.host);
        }
        let refusal = Reason::HostPaused.because(format!(
            "The Visit-time in its robots.txt closes {origin} {}. Try again then, or raise pace.max_wait.",
            clock::until(denial.retry_after)
        ));
        refusal
            .retry_after(denial.retry_after)
            .citing(Citation::file(&origin.robots_txt()))
    }
}
