//! A request's turn on a host.

use std::sync::Arc;

use super::host::HostScheduler;
use crate::rules::pace::ResponseSignals;
use crate::rules::pace::state::{LeaseId, Share};
use crate::rules::policy::SitePolicy;
use crate::support::clock;
use crate::support::time::Moment;

/// One turn on a host. Dropping it starts the gap, unless the site saw nothing of it.
pub struct Lease {
    pub(super) scheduler: Arc<HostScheduler>,
    pub(super) id: LeaseId,
    pub(super) policy: Arc<SitePolicy>,
    pub(super) may_pause: bool,
    pub(super) is_spaced_by_start: bool,
}

impl Lease {
    /// From here on the site may hear from us, so a long gap goes on record first.
    pub async fn dial(&self) {
        self.scheduler.change(|inner, _| inner.state.dial(self.id));
        self.stored().await;
    }

    pub async fn stored(&self) {
        self.scheduler.stored().await;
    }

    /// Whether the host is still open and the turn still ours, asked just before the request is written.
    pub fn confirm(&self) -> bool {
        self.scheduler.inspect(|inner| {
            let now = clock::now();
            let leases_are_valid = matches!(inner.state.share, Share::OneOf(_))
                || inner
                    .fleet_sync
                    .as_ref()
                    .is_none_or(|fleet_sync| fleet_sync.member.leases_are_valid(now));
            inner.state.confirm(now, self.id) && leases_are_valid
        })
    }

    /// Whether the next request is waiting to hear that this one is [`written`](Self::written).
    pub fn is_spaced_by_start(&self) -> bool {
        self.is_spaced_by_start
    }

    pub fn written(&self) {
        self.scheduler
            .change(|inner, now| inner.state.written(now, self.id));
    }

    /// Returns the end of the pause, if the answer began one.
    pub fn report(&self, signals: ResponseSignals) -> Option<Moment> {
        self.scheduler
            .record(Some(self.id), signals, self.may_pause, &self.policy)
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.scheduler
            .change(|inner, now| inner.state.release(now, self.id));
    }
}
