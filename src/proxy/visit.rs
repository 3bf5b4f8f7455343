//! A request from its judgement by robots.txt to its turn, and again for each retry.

use std::time::Duration;

use super::context::Case;
use crate::robots::RobotsCopy;
use crate::rules::admission::{Admission, TurnDecision};
use crate::rules::pace::Purpose;
use crate::rules::refusal::Refusal;
use crate::scheduler::{Lease, Ticket};
use crate::support::clock;

pub struct Visit<'a> {
    case: Case<'a>,
    pub ticket: Ticket,
    admission: Admission<RobotsCopy>,
}

impl<'a> Visit<'a> {
    pub fn begin(case: Case<'a>, max_wait: Duration) -> Result<Self, Refusal> {
        let admission = Admission::new(case.proxy.robots.current(case.site), |copy| {
            case.judge(copy)
        })?;
        let purpose = Purpose::Page(case.target.into());
        let ticket = case.site.join(
            case.client.fairness_key.clone(),
            purpose,
            max_wait,
            admission.timing(),
        )?;
        Ok(Self {
            case,
            ticket,
            admission,
        })
    }

    pub async fn turn(&mut self) -> Result<Lease, Refusal> {
        let Self {
            case,
            ticket,
            admission,
        } = self;
        let Case { proxy, site, .. } = *case;
        let judge = |copy: &RobotsCopy| case.judge(copy);
        let mut unused_lease = None;
        loop {
            let fetch = admission
                .timing()
                .is_none()
                .then(|| proxy.robots.fetch(site));
            drop(unused_lease.take());
            if let Some(fetch) = fetch {
                admission.fetched(fetch.wait(site, ticket).await?, judge)?;
                ticket.set_timing(admission.timing());
            }
            let lease = ticket.turn().await.map_err(|denial| {
                admission.explain(denial, &site.origin, clock::now(), clock::since_epoch())
            })?;
            let may_differ = site.policy.robots.visit_time || case.is_outdated();
            if admission.take_turn(proxy.robots.current(site), may_differ, judge)?
                == TurnDecision::Send
            {
                return Ok(lease);
            }
            ticket.set_timing(admission.timing());
            unused_lease = Some(lease);
        }
    }
}
