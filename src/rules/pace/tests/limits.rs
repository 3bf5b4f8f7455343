//! A host's state against sites that enforce limits, hidden and advertised, on simulated time.

use std::collections::VecDeque;
use std::time::Duration;

use http::StatusCode;

use crate::rules::pace::feedback::Feedback;
use crate::rules::pace::outcome::{Jitter, Outcome, ResponseSignals};
use crate::rules::pace::quota::Allowance;
use crate::rules::pace::state::{HostState, Pace};
use crate::rules::pace::{Purpose, UrlKey};
use crate::rules::policy::SitePolicy;
use crate::support::duration::DAY;
use crate::support::time::Moment;

const OK: Outcome = Outcome::Success(StatusCode::OK);
const REQUESTS: u32 = 1000;
const LATENCY: Duration = Duration::from_millis(50);

#[derive(Debug, Clone, Copy)]
enum Kind {
    TokenBucket,
    FixedWindow,
    SlidingWindow,
}
const KINDS: [Kind; 3] = [Kind::TokenBucket, Kind::FixedWindow, Kind::SlidingWindow];

/// Allows `burst` requests at once, and one for each interval in the long run.
struct Limiter {
    kind: Kind,
    burst: u32,
    admitted: VecDeque<Moment>,
    /// When the bucket is full again, or the window ends.
    resets: Moment,
    interval: Option<Duration>,
    round: fn(f64) -> f64,
}

impl Limiter {
    fn new(kind: Kind, burst: u32) -> Self {
        Self {
            kind,
            burst,
            admitted: VecDeque::new(),
            resets: Moment::EPOCH,
            interval: None,
            round: f64::ceil,
        }
    }

    /// Whether a request is let in, and what is left then.
    fn ask(&mut self, now: Moment, interval: Duration) -> (bool, Allowance) {
        let window = interval * self.burst;
        let round = self.round;
        let rounded = |wait: Duration| Duration::from_secs_f64(round(wait.as_secs_f64()));
        let answer = |is_in, remaining, reset| {
            (
                is_in,
                Allowance {
                    remaining,
                    reset: rounded(reset),
                },
            )
        };
        match self.kind {
            Kind::TokenBucket => {
                // When the limit changes, the bucket keeps its tokens.
                let change =
                    interval.div_duration_f64(self.interval.replace(interval).unwrap_or(interval));
                self.resets = now + (self.resets - now).mul_f64(change);
                let debt = (self.resets - now) + interval;
                let Some(credit) = window.checked_sub(debt) else {
                    return answer(false, 0, debt.saturating_sub(window));
                };
                self.resets = now + debt;
                return answer(
                    true,
                    (credit.as_millis() / interval.as_millis())
                        .try_into()
                        .unwrap(),
                    debt,
                );
            }
            Kind::FixedWindow if now >= self.resets => {
                self.admitted.clear();
                self.resets = Moment::EPOCH
                    + window.mul_f64((now - Moment::EPOCH).div_duration_f64(window).floor() + 1.0);
            }
            Kind::FixedWindow => {}
            Kind::SlidingWindow => {
                self.admitted.retain(|time| *time + window > now);
                self.resets = *self.admitted.front().unwrap_or(&now) + window;
            }
        }
        let left = self.burst - u32::try_from(self.admitted.len()).unwrap();
        self.admitted.extend((left > 0).then_some(now));
        answer(left > 0, left.saturating_sub(1), self.resets - now)
    }
}

/// A scraper that always has a request waiting.
struct Crawl {
    state: HostState,
    policy: SitePolicy,
    now: Moment,
}

impl Crawl {
    fn new(delay: Duration) -> Self {
        let mut policy = SitePolicy::default();
        policy.pace.delay = delay;
        Self {
            state: HostState::default(),
            policy,
            now: Moment::EPOCH + DAY,
        }
    }

    fn pace(&self) -> Pace {
        Pace {
            gap: self.policy.pace.delay,
            concurrency: 1,
        }
    }

    fn request(&mut self, answer: impl FnOnce(Moment) -> ResponseSignals) {
        self.now = self.now.max(self.state.earliest_start(self.pace()));
        let lease = self
            .state
            .acquire(self.now, self.pace(), Purpose::Page(UrlKey(0)))
            .unwrap();
        assert!(self.state.confirm(self.now, lease));
        let feedback = Feedback {
            signals: answer(self.now),
            may_pause: true,
            jitter: Jitter::default(),
        };
        self.now = self.now + LATENCY;
        self.state
            .record(self.now, Some(lease), feedback, &self.policy);
        self.state.release(self.now, lease);
    }

    /// How many requests were refused, and what part of the limit was used. The limit is one
    /// request in so many seconds, for each half of the crawl.
    fn against(
        mut self,
        mut limiter: Limiter,
        intervals: [Duration; 2],
        read: impl Fn(bool, Allowance) -> ResponseSignals,
    ) -> (u32, f64) {
        let (start, mut refused, mut earned) = (self.now, 0, Duration::ZERO);
        for index in 0..REQUESTS {
            let interval = intervals[usize::from(index >= REQUESTS / 2)];
            self.request(|now| {
                let (is_in, allowance) = limiter.ask(now, interval);
                refused += u32::from(!is_in);
                earned += interval * u32::from(is_in);
                read(is_in, allowance)
            });
        }
        (refused, earned.div_duration_f64(self.now - start))
    }
}

fn too_many(retry_after: Option<Duration>) -> ResponseSignals {
    Outcome::Throttled {
        status: StatusCode::TOO_MANY_REQUESTS,
        retry_after,
    }
    .into()
}

#[test]
fn a_hidden_limit_draws_under_2_percent_429s_and_is_70_percent_used() {
    let limits = [
        [2, 2],
        [5, 5],
        [20, 20],
        [2, 5],
        [5, 2],
        [5, 20],
        [20, 5],
        [2, 20],
        [20, 2],
    ];
    let mut worst = [(0, 1f64); 2];
    for (kind, seconds) in KINDS
        .into_iter()
        .flat_map(|kind| limits.map(|seconds| (kind, seconds)))
    {
        for (burst, names_time) in [1, 3, 10, 30, 60]
            .into_iter()
            .flat_map(|burst| [(burst, true), (burst, false)])
        {
            let read = |is_in, allowance: Allowance| {
                if is_in {
                    OK.into()
                } else {
                    too_many(names_time.then_some(allowance.reset))
                }
            };
            // It takes three or four doublings of a pause to find the end of so long a window.
            let is_blind = !names_time && u64::from(burst) * seconds[0].max(seconds[1]) >= 600;
            let (most, least) = if is_blind {
                (REQUESTS * 3 / 100, 0.65)
            } else {
                (REQUESTS / 50, 0.7)
            };
            let (refused, used) = Crawl::new(Duration::from_secs(1)).against(
                Limiter::new(kind, burst),
                seconds.map(Duration::from_secs),
                read,
            );
            assert!(
                refused < most && used >= least,
                "{kind:?} {seconds:?} {burst} {names_time}: {refused}, {used}"
            );
            let worst = &mut worst[usize::from(is_blind)];
            *worst = (worst.0.max(refused), worst.1.min(used));
        }
    }
    println!(
        "hidden limits, most refused and least used; then the same in long windows: {worst:.3?}"
    );
}

/// Requests, and the milliseconds in which they are allowed.
const QUOTAS: [(u32, u64); 7] = [
    (5, 1000),
    (10, 1000),
    (20, 2000),
    (3, 10_000),
    (5, 10_000),
    (50, 5000),
    (60, 420_000),
];

fn against_advertised(
    kind: Kind,
    (burst, window): (u32, u64),
    round: fn(f64) -> f64,
) -> (u32, f64) {
    let read = |is_in, allowance: Allowance| ResponseSignals {
        outcome: if is_in {
            OK
        } else {
            too_many(allowance.pause()).outcome
        },
        allowance: Some(allowance),
    };
    let mut crawl = Crawl::new(Duration::ZERO);
    crawl.now = crawl.now + Duration::from_millis(370);
    crawl.against(
        Limiter {
            round,
            ..Limiter::new(kind, burst)
        },
        [Duration::from_millis(window) / burst; 2],
        read,
    )
}

#[test]
fn an_advertised_limit_draws_no_429_and_is_85_percent_used() {
    let mut least_used = [1f64; 2];
    for kind in KINDS {
        for quota in QUOTAS.into_iter().chain([(1, 1000)]) {
            let (refused, used) = against_advertised(kind, quota, f64::ceil);
            // Whole seconds say too little about when such a limit has room again.
            let is_blurred = !matches!(kind, Kind::FixedWindow) && quota.1 <= 2000;
            assert!(
                refused == 0 && used >= if is_blurred { 0.75 } else { 0.85 },
                "{kind:?} {quota:?}: {refused}, {used}"
            );
            let least = &mut least_used[usize::from(is_blurred)];
            *least = least.min(used);
        }
    }
    println!(
        "advertised limits, least used; then in short buckets and sliding windows: {least_used:.3?}"
    );
}

#[test]
fn a_reset_that_is_not_rounded_up_costs_one_429_at_most() {
    for (quota, round) in QUOTAS
        .into_iter()
        .flat_map(|quota| [f64::floor, f64::round].map(|round| (quota, round)))
    {
        for kind in KINDS {
            let (refused, _) = against_advertised(kind, quota, round);
            assert!(refused <= 1, "{kind:?} {quota:?}: {refused}");
        }
    }
}

#[test]
fn a_lesson_stays_within_its_bounds_and_fades_with_successes_or_time() {
    let delay = Duration::from_secs(1);
    let (mut busy, mut idle) = (Crawl::new(delay), Crawl::new(delay));
    for crawl in [&mut busy, &mut idle] {
        for _ in 0..30 {
            crawl.request(|_| too_many(Some(delay)));
        }
        assert_eq!(crawl.state.gap(crawl.pace()), 60 * delay);
    }
    for _ in 0..400 {
        busy.request(|_| OK.into());
    }
    idle.now = idle.now + DAY;
    idle.request(|_| OK.into());
    assert_eq!(
        [busy.state.gap(busy.pace()), idle.state.gap(idle.pace())],
        [delay; 2]
    );
}

#[test]
fn the_latency_factor_multiplies_the_last_response_time_up_to_30_seconds() {
    for (factor, gap) in [
        (0.0, Duration::ZERO),
        (4.0, 4 * LATENCY),
        (1000.0, Duration::from_secs(30)),
    ] {
        let mut crawl = Crawl::new(Duration::ZERO);
        crawl.policy.pace.latency_factor = factor;
        crawl.request(|_| OK.into());
        assert_eq!(crawl.state.earliest_start(crawl.pace()), crawl.now + gap);
    }
}
