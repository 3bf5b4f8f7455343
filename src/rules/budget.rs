//! Budgets: how many requests and bytes a host or a client may use in one period.
//!
//! A period begins with the first request that is counted. Times are on the wall clock, since the
//! Unix epoch.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::refusal::{Reason, Refusal};
use super::target::{Host, Target};
use crate::support::duration::{DAY, Human};
use crate::support::time::Until;

/// Why a body is cut once it has passed [`Budget::response`].
pub const TOO_LARGE: &str = "it is larger than budget.response";

/// The keys of `[budget]`. None is no limit.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Budget {
    pub requests: Option<u64>,
    /// Bytes of response bodies.
    pub bytes: Option<u64>,
    pub per: Duration,
    /// The largest single response, in bytes.
    pub response: Option<u64>,
}

impl Default for Budget {
    fn default() -> Self {
        Self {
            requests: None,
            bytes: None,
            per: DAY,
            response: None,
        }
    }
}

/// Whose budget it is.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub enum Spender {
    Host(Host),
    Client(Arc<str>),
}

/// Requests that were sent, and body bytes that were received.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Amount {
    #[serde(rename = "requests")]
    pub requests: u64,
    #[serde(rename = "bytes")]
    pub bytes: u64,
}

/// What has been used of a budget in its current period. It is a stored format.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Spending {
    #[serde(rename = "used")]
    pub used: Amount,
    /// When the period ends. Zero if none has begun.
    #[serde(rename = "ends")]
    pub ends: Duration,
}

impl Amount {
    pub const ONE_REQUEST: Self = Self {
        requests: 1,
        bytes: 0,
    };

    pub fn plus(self, other: Self) -> Self {
        Self {
            requests: self.requests.saturating_add(other.requests),
            bytes: self.bytes.saturating_add(other.bytes),
        }
    }

    /// The greater count of requests, and the greater of bytes.
    pub fn max(self, other: Self) -> Self {
        Self {
            requests: self.requests.max(other.requests),
            bytes: self.bytes.max(other.bytes),
        }
    }
}

impl Spending {
    /// This spending as it stands at `now`. It never ends more than one period ahead, even if the
    /// period has been shortened or the clock set back.
    pub fn at(self, now: Duration, per: Duration) -> Self {
        if self.ends <= now {
            return Self::default();
        }
        Self {
            ends: self.ends.min(now + per),
            ..self
        }
    }

    /// This spending with `amount` added, in a new period if the last has ended.
    pub fn adding(self, amount: Amount, now: Duration, per: Duration) -> Self {
        let current = self.at(now, per);
        Self {
            used: current.used.plus(amount),
            ends: if current.ends.is_zero() {
                now + per
            } else {
                current.ends
            },
        }
    }
}

impl Budget {
    /// Whether anything has to be counted from one request to the next.
    pub fn is_counted(&self) -> bool {
        self.requests.is_some() || self.bytes.is_some()
    }

    /// The part that is used of the limit that is nearest to being reached. 1 or more is spent.
    #[allow(clippy::cast_precision_loss, reason = "it is only shown")]
    pub fn used_ratio(&self, used: Amount) -> f64 {
        let ratio =
            |used: u64, limit: Option<u64>| limit.map_or(0.0, |limit| used as f64 / limit as f64);
        ratio(used.requests, self.requests).max(ratio(used.bytes, self.bytes))
    }

    /// Refuses another request if the budget is spent.
    pub fn check(
        &self,
        spender: &Spender,
        spending: Spending,
        now: Duration,
    ) -> Result<(), Refusal> {
        let Spending { used, ends } = spending.at(now, self.per);
        let (limit, unit) = match (self.requests, self.bytes) {
            (Some(limit), _) if used.requests >= limit => (limit, "requests"),
            (_, Some(limit)) if used.bytes >= limit => (limit, "bytes"),
            _ => return Ok(()),
        };
        let left = ends.saturating_sub(now);
        let refusal = Reason::BudgetSpent.because(format!(
            "The budget of {spender}, {limit} {unit} in {}, is spent {}. \
             Try again then, or ask the operator to raise budget.{unit}.",
            Human(self.per),
            Until::new(now, left)
        ));
        Err(refusal.retry_after(left))
    }

    /// The time that `requests` more need at the least, if the budget is unused now.
    pub fn time_for(&self, requests: u64, gap: Duration) -> Duration {
        let Some(limit) = self.requests else {
            return Duration::ZERO;
        };
        let times = |length: Duration, count: u64| {
            length.saturating_mul(count.try_into().unwrap_or(u32::MAX))
        };
        let before_last = requests.saturating_sub(1);
        times(self.per, before_last / limit).saturating_add(times(gap, before_last % limit))
    }
}

/// What a replica tells the store about one budget.
#[derive(Clone)]
pub struct Charge {
    pub spender: Spender,
    pub budget: Budget,
    /// The fleet's spending as the replica last saw it, without `new`. It counts if the store has less.
    pub known: Spending,
    /// What the replica has used, and the store doesn't know of yet.
    pub new: Amount,
}

/// Adds each charge to its budget's spending. With `wants_request`, it also takes a request from
/// each, unless one of them is spent. Returns whether it took one.
pub fn charge(
    spendings: &mut [Spending],
    charges: &[Charge],
    wants_request: bool,
    now: Duration,
) -> bool {
    let mut is_taken = wants_request;
    for (spending, charge) in spendings.iter_mut().zip(charges) {
        let [stored, known] = [*spending, charge.known].map(|it| it.at(now, charge.budget.per));
        let ends = [stored.ends, known.ends];
        *spending = Spending {
            used: stored.used.max(known.used),
            // The replica may have shortened the period.
            ends: (ends.into_iter().filter(|end| !end.is_zero()).min()).unwrap_or_default(),
        };
        if charge.new != Amount::default() {
            *spending = spending.adding(charge.new, now, charge.budget.per);
        }
        is_taken &= charge.budget.check(&charge.spender, *spending, now).is_ok();
    }
    for (spending, charge) in spendings.iter_mut().zip(charges).filter(|_| is_taken) {
        *spending = spending.adding(Amount::ONE_REQUEST, now, charge.budget.per);
    }
    is_taken
}

/// The lower of two limits, where None is no limit.
pub fn lower(one: Option<u64>, other: Option<u64>) -> Option<u64> {
    one.into_iter().chain(other).min()
}

/// The refusal for a response whose declared `length` is past `limit`.
pub fn too_large(target: &Target, length: u64, limit: u64) -> Refusal {
    Reason::ResponseTooLarge.because(format!(
        "The response for {}{} has {length} bytes, and the limit is {limit}. \
         Leave it out of the crawl, or ask the operator to raise budget.response.",
        target.origin,
        target.path.path()
    ))
}

impl Spender {
    /// The name under which its spending is stored.
    pub fn key(&self) -> String {
        match self {
            Self::Host(host) => format!("host:{host}"),
            Self::Client(name) => format!("client:{name}"),
        }
    }

    pub fn from_key(key: &str) -> Option<Self> {
        match key.split_once(':')? {
            ("host", host) => Host::parse(host).ok().map(Self::Host),
            ("client", name) => Some(Self::Client(name.into())),
            _ => None,
        }
    }
}

impl fmt::Display for Spender {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Host(host) => host.fmt(f),
            Self::Client(name) => write!(f, "the client {name}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::support::duration::HOUR;

    const TWO_A_DAY: Budget = Budget {
        requests: Some(2),
        bytes: Some(1000),
        per: DAY,
        response: None,
    };

    fn wait_at(spending: Spending, now: Duration) -> Option<u64> {
        let refusal = TWO_A_DAY
            .check(&Spender::Client("a".into()), spending, now)
            .err()?;
        refusal.to_response().headers()["retry-after"]
            .to_str()
            .unwrap()
            .parse()
            .ok()
    }

    #[test]
    fn a_period_runs_from_its_first_request() {
        let one = Spending::default().adding(Amount::ONE_REQUEST, HOUR, DAY);
        assert_eq!(wait_at(one, HOUR), None);
        let two = one.adding(Amount::ONE_REQUEST, 24 * HOUR, DAY);
        assert_eq!(wait_at(two, 24 * HOUR), Some(3600));
        assert_eq!(wait_at(two, 25 * HOUR), None);
        let next = two.adding(Amount::ONE_REQUEST, 30 * HOUR, DAY);
        assert_eq!((next.used, next.ends), (Amount::ONE_REQUEST, 54 * HOUR));
    }

    #[test]
    fn a_clock_that_is_set_back_costs_one_period_at_most() {
        let bytes = Amount {
            requests: 0,
            bytes: 1000,
        };
        let spent = Spending::default().adding(bytes, 100 * DAY, DAY);
        assert_eq!(wait_at(spent, DAY), Some(86_400));
    }

    #[test]
    fn a_list_past_the_budget_takes_whole_periods() {
        let times =
            [0, 1, 2, 3, 6].map(|requests| TWO_A_DAY.time_for(requests, HOUR).as_secs() / 3600);
        assert_eq!(times, [0, 0, 1, 24, 49]);
    }

    #[test]
    fn a_charge_takes_a_request_from_every_budget_or_from_none() {
        let used = |requests| Amount { requests, bytes: 0 };
        let spending = |requests| Spending::default().adding(used(requests), HOUR, DAY);
        let charge_of = |known, new| Charge {
            spender: Spender::Client("a".into()),
            budget: TWO_A_DAY,
            known: spending(known),
            new: used(new),
        };
        // The second budget's count in the store, its count as the replica knows it, and its news.
        for (stored, known, new, expected) in [
            (1, 0, 0, (true, [1, 2])),
            (0, 1, 0, (true, [1, 2])),
            (1, 1, 1, (false, [0, 2])),
            (0, 2, 0, (false, [0, 2])),
        ] {
            let mut spendings = [Spending::default(), spending(stored)];
            let charges = [charge_of(0, 0), charge_of(known, new)];
            let is_taken = charge(&mut spendings, &charges, true, 2 * HOUR);
            assert_eq!((is_taken, spendings.map(|it| it.used.requests)), expected);
        }
    }
}
