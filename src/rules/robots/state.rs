//! The cached copy of one origin's robots.txt: whether it may be used, and when to fetch it again.

use std::ops::Deref;
use std::sync::Arc;
use std::time::Duration;

use super::RobotsResponse;
use crate::rules::pace::Outcome;
use crate::rules::policy::{AllowOrDeny, SitePolicy};
use crate::support::duration::{DAY, doubled};
use crate::support::time::{ClockOffset, Moment};

/// How long a copy of robots.txt may be used while fetches fail (RFC 9309, section 2.3.1.4).
pub const MAX_ROBOTS_AGE: Duration = DAY.saturating_mul(30);

/// One origin's copy of robots.txt, and the state of the attempts to refresh it.
///
/// `C` is a [`RobotsResponse`], with whatever the caller keeps beside it.
#[derive(Debug)]
pub struct RobotsState<C> {
    copy: Option<Arc<C>>,
    /// When the copy was last fetched or revalidated.
    confirmed: Moment,
    /// When a fetch last gave waiting requests a copy, even if only an old one.
    last_fetch: Moment,
    /// How far the wall clock was ahead of the monotonic one when those two were last adjusted.
    wall_offset: Option<ClockOffset>,
    /// How many fetches have failed since the last one that succeeded.
    failures: u32,
    /// After a failure, the earliest time for the next fetch.
    pub next_attempt: Moment,
}

/// Whether requests can be judged by the cached copy.
#[derive(Debug)]
pub enum Freshness<'a, C> {
    /// The copy is within its TTL.
    Fresh(&'a Arc<C>),
    /// The last good copy is used because fetches are failing. Requests don't wait for the next
    /// fetch, which runs in the background.
    Stale {
        copy: &'a Arc<C>,
        /// Whether it is time for that fetch.
        due: bool,
    },
    /// There is no usable copy, so requests must wait for a fetch.
    Unknown,
}

// `Default` and `Clone` are written by hand, because deriving them would require them of `C` too.
impl<C> Default for RobotsState<C> {
    fn default() -> Self {
        Self {
            copy: None,
            confirmed: Moment::EPOCH,
            last_fetch: Moment::EPOCH,
            wall_offset: None,
            failures: 0,
            next_attempt: Moment::EPOCH,
        }
    }
}

impl<C> Clone for RobotsState<C> {
    fn clone(&self) -> Self {
        Self {
            copy: self.copy.clone(),
            ..*self
        }
    }
}

impl<C: Deref<Target = RobotsResponse>> RobotsState<C> {
    /// The state as it holds under `policy`, with the wall clock at `wall_offset`.
    ///
    /// The monotonic clock stands still while a laptop sleeps, so the copy also ages by any forward
    /// jump of the wall clock. A stand-in that was made under other settings is dropped.
    pub fn seen_with(mut self, wall_offset: ClockOffset, policy: &SitePolicy) -> Self {
        let earlier = self.wall_offset.replace(wall_offset);
        let jump = earlier
            .map(|earlier| wall_offset.beyond(earlier))
            .unwrap_or_default();
        self.confirmed = self.confirmed.before(jump);
        self.last_fetch = self.last_fetch.before(jump);
        let allows_stand_in = policy.robots.on_unreachable == AllowOrDeny::Allow;
        self.copy
            .take_if(|copy| copy.status.is_server_error() && !allows_stand_in);
        self
    }

    /// The copy, even if it has expired, as long as a fetch ended less than `grace` ago.
    pub fn just_fetched(&self, now: Moment, grace: Duration) -> Option<&Arc<C>> {
        self.copy.as_ref().filter(|_| now < self.last_fetch + grace)
    }

    pub fn note_fetch(&mut self, now: Moment) {
        self.last_fetch = now;
    }

    pub fn freshness(&self, now: Moment, policy: &SitePolicy) -> Freshness<'_, C> {
        match self.fallback(now) {
            Some(copy) if self.is_failing() => Freshness::Stale {
                copy,
                due: now >= self.next_attempt,
            },
            Some(copy) if now < self.confirmed + policy.robots.ttl => Freshness::Fresh(copy),
            _ => Freshness::Unknown,
        }
    }

    /// The copy to use if robots.txt can't be fetched. It may be past its TTL.
    pub fn fallback(&self, now: Moment) -> Option<&Arc<C>> {
        self.copy
            .as_ref()
            .filter(|_| now < self.confirmed + MAX_ROBOTS_AGE)
    }

    pub fn copy(&self) -> Option<&Arc<C>> {
        self.copy.as_ref()
    }

    pub fn is_failing(&self) -> bool {
        self.failures > 0
    }

    /// Records a completed fetch, and returns the copy that applies from now on.
    pub fn confirm(&mut self, now: Moment, fetched: Arc<C>) -> Arc<C> {
        // A 401 or 403 never replaces a copy that has rules: being blocked must not lift them.
        let kept = self
            .copy
            .take()
            .filter(|old| fetched.is_forbidden() && old.has_rules());
        let copy = kept.unwrap_or(fetched);
        *self = Self {
            copy: Some(copy.clone()),
            confirmed: now,
            wall_offset: self.wall_offset,
            ..Self::default()
        };
        copy
    }

    /// Uses a copy from the store, if it was confirmed later than ours.
    pub fn adopt(&mut self, confirmed: Moment, copy: Arc<C>) {
        // The margin ignores our own copy, whose time shifts a little on its way through the store.
        if self.copy.is_none() || confirmed > self.confirmed + Duration::from_millis(100) {
            self.confirm(confirmed, copy);
        }
    }

    /// The copy, and how long ago it was confirmed. None for a stand-in, which the site never sent
    /// and which is recognised by its 5xx status.
    pub fn confirmed_copy(&self, now: Moment) -> Option<(&Arc<C>, Duration)> {
        self.fallback(now)
            .filter(|copy| !copy.status.is_server_error())
            .map(|copy| (copy, now - self.confirmed))
    }

    /// With `on_unreachable = "allow"`: uses `stand_in` as if it were the last good copy.
    pub fn use_stand_in(&mut self, now: Moment, stand_in: Arc<C>) {
        self.copy = Some(stand_in);
        self.confirmed = now;
    }

    /// The `outcome` of the site's 429 or 5xx, if the failed fetch may be retried for it.
    ///
    /// There is no retry if the site gave no answer, or if there is an older copy for requests to go by.
    pub fn outcome_to_retry(&self, now: Moment, outcome: Option<Outcome>) -> Option<Outcome> {
        outcome.filter(|_| self.fallback(now).is_none())
    }

    /// Records a failed fetch, and sets the time of the next.
    pub fn fail(&mut self, now: Moment, policy: &SitePolicy) {
        let initial = policy.backoff.initial;
        // Back off exponentially only if there is a copy to use, since then no request is waiting.
        let doublings = if self.fallback(now).is_some() {
            self.failures
        } else {
            0
        };
        let longest = policy.robots.ttl.max(initial);
        self.next_attempt = now + doubled(initial, doublings).min(longest);
        self.failures = self.failures.saturating_add(1);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::rules::target::Target;
    use crate::support::duration::HOUR;

    #[expect(
        clippy::redundant_allocation,
        reason = "the box stands for the proxy's own wrapper"
    )]
    fn copy(status: u16, text: &str) -> Arc<Box<RobotsResponse>> {
        let url = Target::parse("https://shop.test/robots.txt").unwrap();
        let headers = http::HeaderMap::new();
        Arc::new(Box::new(RobotsResponse::new(
            url,
            status.try_into().unwrap(),
            &headers,
            text.as_bytes(),
        )))
    }

    #[test]
    fn the_last_good_copy_serves_for_thirty_days_of_failure() {
        let policy = SitePolicy::default();
        let start = Moment::EPOCH + DAY;
        let mut state = RobotsState::default();
        state.confirm(start, copy(200, ""));
        assert!(matches!(
            state.freshness(start + HOUR / 2, &policy),
            Freshness::Fresh(_)
        ));
        assert!(matches!(
            state.freshness(start + HOUR, &policy),
            Freshness::Unknown
        ));

        state.fail(start + HOUR, &policy);
        assert!(matches!(
            state.freshness(start + HOUR, &policy),
            Freshness::Stale { due: false, .. }
        ));
        assert!(matches!(
            state.freshness(start + DAY * 29, &policy),
            Freshness::Stale { due: true, .. }
        ));
        assert!(matches!(
            state.freshness(start + DAY * 30, &policy),
            Freshness::Unknown
        ));
    }

    #[test]
    fn only_being_blocked_leaves_old_rules_in_place() {
        let rules = "User-agent: *\nDisallow: /";
        for (old, answer, kept) in [
            (rules, 401, 200),
            (rules, 403, 200),
            (rules, 404, 404),
            ("", 403, 403),
        ] {
            let mut state = RobotsState::default();
            state.confirm(Moment::EPOCH, copy(200, old));
            assert_eq!(state.confirm(Moment::EPOCH, copy(answer, "")).status, kept);
        }
    }
}
