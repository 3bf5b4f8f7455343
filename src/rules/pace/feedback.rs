//! What the end of an attempt does to its host's history. Pure: time is an argument.

use std::time::Duration;

use http::StatusCode;

use super::UrlKey;
use super::history::{History, PauseCause};
use super::outcome::{Jitter, Outcome, Reading};
use super::quota::{Allowance, Hearing};
use crate::config::{BackoffPolicy, SitePolicy};
use crate::support::clock::Moment;
use crate::support::duration;

/// How many 403s in a row suggest that a site wants us gone.
pub const FORBIDDEN_STREAK: u32 = 20;
const MAX_LATENCY_GAP: Duration = Duration::from_secs(30);

#[derive(Debug, Clone, Copy)]
pub struct Report {
    pub reading: Reading,
    /// Whether a 429 or 503 that names no time pauses the host.
    pub may_pause: bool,
    pub jitter: Jitter,
}

/// How the attempt stood among the others.
#[derive(Debug, Clone, Copy, Default)]
pub struct Attempt {
    /// None for robots.txt.
    pub page: Option<UrlKey>,
    pub is_probe: bool,
    /// It went out before the latest pause began, and so belongs to that.
    pub is_straggler: bool,
    pub sent: Option<Moment>,
    /// The gap that the settings and robots.txt gave it.
    pub floor: Duration,
    /// Other requests that the site has yet to answer.
    pub unanswered: usize,
}

/// What a report changed that the operator should hear of.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct News {
    pub paused: Option<(PauseCause, Duration)>,
    pub learnt: Option<Duration>,
    pub breaker_opened: Option<Duration>,
    pub breaker_closed: bool,
    pub forbidden_streak: bool,
}

impl History {
    pub fn record(
        &mut self,
        now: Moment,
        attempt: Attempt,
        report: Report,
        policy: &SitePolicy,
    ) -> News {
        let Reading { outcome, allowance } = report.reading;
        self.conduct.revised = now;
        if allowance.is_some() || self.advice.is_some() {
            let bounded = |allowance: Allowance| Allowance {
                reset: allowance.reset.min(policy.backoff.max_pause),
                ..allowance
            };
            let hearing = Hearing {
                allowance: allowance.map(bounded),
                is_refusal: matches!(
                    outcome,
                    Outcome::Throttled {
                        status: StatusCode::TOO_MANY_REQUESTS,
                        ..
                    }
                ),
                sent: attempt.sent.unwrap_or(now),
                others: attempt.unanswered,
            };
            self.advice.get_or_insert_default().quota.hear(now, hearing);
        }
        let rest = self.rest(now, report, attempt, &policy.backoff);
        let mut news = News {
            paused: rest
                .filter(|(cause, length)| self.close(now, *length, *cause, attempt.is_straggler)),
            ..News::default()
        };
        let Some(url) = attempt.page else {
            return news;
        };
        news.learnt = self.learn(now, attempt, outcome, rest, policy);

        let conduct = &mut self.conduct;
        let is_forbidden = outcome == Outcome::Success(StatusCode::FORBIDDEN);
        conduct.forbidden_streak = if is_forbidden {
            conduct.forbidden_streak.saturating_add(1)
        } else {
            0
        };
        news.forbidden_streak = conduct.forbidden_streak == FORBIDDEN_STREAK;
        if let Outcome::Success(_) = outcome {
            if !attempt.is_straggler {
                conduct.strikes = [0; 2];
            }
            conduct.breaker.succeed(attempt.is_probe);
            news.breaker_closed = attempt.is_probe;
        } else if outcome.is_failure() {
            news.breaker_opened = conduct
                .breaker
                .fail(now, url, attempt.is_probe, &policy.backoff);
        }
        news
    }

    /// The pause that the report asks for, if it does.
    fn rest(
        &mut self,
        now: Moment,
        report: Report,
        attempt: Attempt,
        policy: &BackoffPolicy,
    ) -> Option<(PauseCause, Duration)> {
        let outcome = report.reading.outcome.as_call_for_rest();
        let Outcome::Throttled {
            status,
            retry_after,
        } = outcome
        else {
            report.reading.allowance?.pause()?;
            return Some((
                PauseCause::RateLimit,
                self.advice.as_ref()?.quota.resets() - now,
            ));
        };
        let length = match retry_after {
            Some(asked) => asked.min(policy.max_pause),
            None if report.may_pause => {
                let strikes = &mut self.conduct.strikes[usize::from(outcome.is_failure())];
                *strikes = strikes
                    .saturating_add(u32::from(!attempt.is_straggler))
                    .max(1);
                outcome.backoff(policy, *strikes - 1, report.jitter)
            }
            None => return None,
        };
        Some((PauseCause::Status(status.as_u16()), length))
    }

    /// Pauses the host, and says whether that is worth telling.
    fn close(
        &mut self,
        now: Moment,
        length: Duration,
        cause: PauseCause,
        is_straggler: bool,
    ) -> bool {
        // Stragglers prolong a pause by moments; one that does so by much is news of its own.
        let extension = (now + length) - self.pause.until.max(now);
        self.pause(now, length, cause);
        self.conduct.incidents = self
            .conduct
            .incidents
            .saturating_add(u64::from(!is_straggler));
        !extension.is_zero() && (!is_straggler || extension > length / 2)
    }

    /// Returns the learnt gap, if the answer widened it.
    fn learn(
        &mut self,
        now: Moment,
        attempt: Attempt,
        outcome: Outcome,
        rest: Option<(PauseCause, Duration)>,
        policy: &SitePolicy,
    ) -> Option<Duration> {
        let latency_gap = attempt
            .sent
            .and_then(|sent| duration::scale(now - sent, policy.pace.latency_factor));
        let rebuke = rest.filter(|(cause, _)| {
            *cause == PauseCause::Status(429) && policy.pace.learn && !attempt.is_straggler
        });
        if rebuke.is_some() || latency_gap.is_some_and(|gap| !gap.is_zero()) {
            self.advice.get_or_insert_default();
        }
        let advice = self.advice.as_mut()?;
        if let Some(gap) = latency_gap {
            advice.latency = (now, gap.min(MAX_LATENCY_GAP));
        }
        let lesson = &mut advice.lesson;
        if !policy.pace.learn {
            lesson.forget();
        } else if let Some((_, pause)) = rebuke {
            lesson.widen(now, attempt.floor.max(lesson.gap(now)), pause);
            return Some(lesson.gap(now)).filter(|gap| *gap > attempt.floor);
        } else if matches!(outcome, Outcome::Success(_)) && !attempt.is_straggler {
            lesson.narrow(attempt.floor);
        }
        None
    }
}
