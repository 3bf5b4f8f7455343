//! What is known of one origin's robots.txt, and whether that is enough. Pure: time is an argument.

use std::ops::Deref;
use std::sync::Arc;
use std::time::Duration;

use super::RobotsResponse;
use crate::rules::policy::SitePolicy;
use crate::support::duration::{DAY, doubled};
use crate::support::time::Moment;

/// How long a copy of robots.txt can be of use (RFC 9309, section 2.3.1.4).
pub const MAX_ROBOTS_AGE: Duration = DAY.saturating_mul(30);

/// `C` is a [`RobotsResponse`], with whatever the caller keeps beside it.
#[derive(Debug)]
pub struct RobotsState<C> {
    copy: Option<Arc<C>>,
    /// When the site last vouched for the copy.
    confirmed: Moment,
    /// Failed attempts since then.
    failures: u32,
    pub next_attempt: Moment,
}

#[derive(Debug)]
pub enum Freshness<'a, C> {
    Fresh(&'a Arc<C>),
    /// Serves because the site fails. Nobody waits for the next attempt, which may be `due`.
    Stale {
        copy: &'a Arc<C>,
        due: bool,
    },
    /// Nothing passes until the site has been asked.
    Unknown,
}

// Written out, because deriving these would demand them of `C` too.
impl<C> Default for RobotsState<C> {
    fn default() -> Self {
        Self {
            copy: None,
            confirmed: Moment::EPOCH,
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

    /// The copy that serves if the site can't be asked.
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

    /// Takes in what the site answered, and returns the copy that holds from now on.
    pub fn confirm(&mut self, now: Moment, fetched: Arc<C>) -> Arc<C> {
        // Being blocked must not unlock a site.
        let kept = self
            .copy
            .take()
            .filter(|old| fetched.is_forbidden() && old.has_rules());
        let copy = kept.unwrap_or(fetched);
        *self = Self {
            copy: Some(copy.clone()),
            confirmed: now,
            ..Self::default()
        };
        copy
    }

    /// Takes in a copy from the store, if the site vouched for it later than for ours.
    pub fn adopt(&mut self, confirmed: Moment, copy: Arc<C>) {
        // Clocks make our own copy come back a little newer or older.
        if self.copy.is_none() || confirmed > self.confirmed + Duration::from_millis(100) {
            self.confirm(confirmed, copy);
        }
    }

    /// The copy, and how long ago the site vouched for it. A stand-in is none.
    pub fn confirmed_copy(&self, now: Moment) -> Option<(&Arc<C>, Duration)> {
        self.fallback(now)
            .filter(|copy| !copy.status.is_server_error())
            .map(|copy| (copy, now - self.confirmed))
    }

    /// With `on_unreachable = "allow"`: serves `stand_in` as if it were a last good copy.
    pub fn use_stand_in(&mut self, now: Moment, stand_in: Arc<C>) {
        self.copy = Some(stand_in);
        self.confirmed = now;
    }

    pub fn fail(&mut self, now: Moment, policy: &SitePolicy) {
        let initial = policy.backoff.initial;
        // Tries that nobody waits for can afford to grow rarer.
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
