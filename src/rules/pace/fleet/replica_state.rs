//! What a replica tells the others about a host, and what their accounts add up to. Pure.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::rules::pace::history::History;
use crate::rules::pace::state::Load;
use crate::store::Accounts;
use crate::support::clock::{Moment, Shift};

/// A replica that is silent for this long is taken for dead, and its requests for ended.
pub const LEASE_LIFE: Duration = Duration::from_secs(10);
/// After this long it loses its place in the line.
const PLACE_LIFE: Duration = Duration::from_secs(3);

/// A stored format: a field may be added, but none renamed or removed.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Account {
    #[serde(rename = "written")]
    pub written: Moment,
    #[serde(rename = "history")]
    pub history: History,
    #[serde(rename = "load")]
    pub load: Load,
    /// The replica that has waited longest goes next.
    #[serde(rename = "in_line_since")]
    pub in_line_since: Option<Moment>,
    #[serde(rename = "waiting")]
    pub waiting: usize,
    #[serde(rename = "origins")]
    pub origins: Vec<String>,
}

impl Account {
    pub fn shifted(self, shift: Shift) -> Self {
        Self {
            written: self.written.shifted(shift),
            history: self.history.shifted(shift),
            in_line_since: self.in_line_since.map(|since| since.shifted(shift)),
            ..self
        }
    }
}

/// The other replicas, taken together.
#[derive(Debug, Default)]
pub struct Others {
    pub history: History,
    pub load: Load,
    pub line: Vec<Moment>,
    pub waiting: usize,
    pub origins: Vec<String>,
    /// Accounts that say nothing beyond their history, and so can go once ours has that.
    pub spent: Accounts,
}

impl Others {
    /// `shift` leads from the store's clock to ours.
    pub fn read(accounts: Accounts, own_name: &str, now: Moment, shift: Shift) -> Self {
        let mut others = Self::default();
        for (name, text) in accounts {
            let mut account = serde_json::from_slice::<Account>(&text)
                .unwrap_or_default()
                .shifted(shift);
            let expires = account.written + LEASE_LIFE;
            if name == own_name {
                // It may remember more than we do, if the host was dropped from memory.
            } else if expires <= now {
                if account.load.in_flight > 0 {
                    (account.history.last_start, account.history.last_end) = (expires, expires);
                }
                others.spent.push((name, text));
            } else {
                others.load += account.load;
                if now < account.written + PLACE_LIFE {
                    others.line.extend(account.in_line_since);
                    others.waiting = others.waiting.saturating_add(account.waiting);
                }
            }
            others.history.merge(account.history);
            others.origins.append(&mut account.origins);
        }
        others
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::support::clock::OtherClock;

    fn at(seconds: u64) -> Moment {
        Moment::EPOCH + Duration::from_secs(seconds)
    }

    /// A replica that was busy at 1000 on our clock, read through a store that is an hour ahead.
    fn read_at(now: u64) -> Others {
        let shift = OtherClock::default().observe(at(1000), at(4600), at(1000));
        let account = Account {
            written: at(1000),
            load: Load {
                in_flight: 1,
                ..Load::default()
            },
            in_line_since: Some(at(990)),
            waiting: 5,
            ..Account::default()
        };
        let text = serde_json::to_vec(&account.shifted(shift)).unwrap();
        let accounts = vec![
            ("us".into(), text.clone()),
            ("other".into(), text),
            ("garbled".into(), b"?".into()),
        ];
        Others::read(accounts, "us", at(now), -shift)
    }

    #[test]
    fn a_silent_replica_loses_its_place_and_then_its_lease() {
        let seen = |others: Others| {
            (
                others.line,
                others.waiting,
                others.load.in_flight,
                others.history.last_end,
                others.spent.len(),
            )
        };
        assert_eq!(seen(read_at(1002)), (vec![at(990)], 5, 1, Moment::EPOCH, 1));
        assert_eq!(seen(read_at(1009)), (vec![], 0, 1, Moment::EPOCH, 1));
        assert_eq!(seen(read_at(1020)), (vec![], 0, 0, at(1010), 2));
    }
}
