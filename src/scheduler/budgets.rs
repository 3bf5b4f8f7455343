//! Counts what each host and client has used of its budget.
//!
//! The store has the count that decides. While that is down, a replica that may go on without it
//! goes by its own count, and syncs what it has used afterwards.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use crate::config::LONGEST;
use crate::rules::budget::{Amount, Budget, Charge, Spender, Spending};
use crate::rules::refusal::{Reason, Refusal};
use crate::store::{Commit, RestoredState, Store};
use crate::support::clock;

/// How often the table may be swept for ended periods, when it is full.
const SWEEP_INTERVAL: Duration = Duration::from_secs(10);
/// How many budgets are written back in one call.
const WRITE_BACK_BATCH: usize = 200;

/// The budgets that one request draws on: its host's and its client's, if they are set.
pub type Drawn = [(Spender, Budget)];

pub struct Budgets {
    table: Mutex<Table>,
    store: Arc<Store>,
    /// How many hosts' budgets are counted at once.
    max_hosts: usize,
}

#[derive(Default)]
struct Table {
    accounts: HashMap<Spender, Account>,
    last_swept: Duration,
    /// The budgets whose last sync has failed, or whose period has been shortened since.
    behind: HashMap<Spender, Budget>,
}

#[derive(Default)]
struct Account {
    spending: Spending,
    /// The part of `spending` that the fleet's store is known to have had.
    synced: Amount,
    /// The part of `spending` that the fleet's store has yet to hear of.
    unsynced: Amount,
}

impl Account {
    /// Takes in the store's count for the current period. That never lowers ours, since the replies
    /// to calls that are out together may be handled in any order.
    fn learn(&mut self, fleets: Spending) {
        self.synced = self.synced.max(fleets.used);
        // More may have been used here while the call was out.
        self.spending = Spending {
            used: self.synced.plus(self.unsynced),
            ends: fleets.ends,
        };
    }
}

impl Budgets {
    pub fn new(max_hosts: usize, store: Arc<Store>, restored: &RestoredState) -> Self {
        let account = |(key, spending): &(String, Spending)| {
            let account = Account {
                spending: *spending,
                synced: spending.used,
                unsynced: Amount::default(),
            };
            Some((Spender::from_key(key)?, account))
        };
        let table = Table {
            accounts: restored.budgets.iter().filter_map(account).collect(),
            ..Table::default()
        };
        Self {
            table: table.into(),
            store,
            max_hosts,
        }
    }

    /// The spending as this process knows it.
    pub fn spending(&self, spender: &Spender, budget: &Budget) -> Spending {
        let accounts = &self.table.lock().accounts;
        let known = accounts.get(spender).map(|account| account.spending);
        known
            .unwrap_or_default()
            .at(clock::since_epoch(), budget.per)
    }

    /// Refuses a request if this process knows that one of its budgets is spent.
    pub fn check(&self, drawn: &Drawn) -> Result<(), Refusal> {
        if drawn.is_empty() {
            return Ok(());
        }
        self.check_in(&mut self.table.lock(), drawn)
    }

    /// Takes one request from each budget, or refuses if one is spent. It returns once that is
    /// stored, so that a crash gives no request back.
    pub async fn take_request(&self, drawn: &Drawn) -> Result<(), Refusal> {
        self.check(drawn)?;
        let commit = match self.sync(drawn, true).await {
            Some((true, commit)) => commit,
            None if self.store.is_required() => {
                return Err(Reason::StoreUnavailable.because(
                    "The fleet's store can't say what is left of the budget. Try again later.",
                ));
            }
            // If the store has refused, its count is ours by now, and so refuses too.
            _ => {
                let table = &mut *self.table.lock();
                self.check_in(table, drawn)?;
                self.add(table, drawn, Amount::ONE_REQUEST)
            }
        };
        if let Some(commit) = commit {
            commit.wait().await;
        }
        Ok(())
    }

    /// Counts bytes that have been received. They are synced in the background.
    pub fn add_bytes(self: &Arc<Self>, drawn: &Arc<Drawn>, bytes: u64) {
        self.add(&mut self.table.lock(), drawn, Amount { requests: 0, bytes });
        if let Ok(runtime) = tokio::runtime::Handle::try_current() {
            let budgets = self.clone();
            let drawn = drawn.clone();
            runtime.spawn(async move { budgets.refresh(&drawn).await });
        }
    }

    /// Syncs the budgets on which the store is behind, until a sync fails.
    pub(super) async fn sync_all(&self) {
        let next = || {
            let table = self.table.lock();
            let (spender, budget) = table.behind.iter().next()?;
            Some((spender.clone(), *budget))
        };
        while let Some(entry) = next()
            && self.sync(&[entry], false).await.is_some()
        {}
    }

    /// Tells the store of every budget that we know, in case it has lost them.
    pub(super) async fn write_back(&self) {
        self.sync_all().await;
        let spenders: Vec<_> = self.table.lock().accounts.keys().cloned().collect();
        // With this period, each budget keeps the end that it has.
        let budget = Budget {
            per: LONGEST,
            ..Budget::default()
        };
        for batch in spenders.chunks(WRITE_BACK_BATCH) {
            let drawn: Vec<_> = batch.iter().map(|it| (it.clone(), budget)).collect();
            if self.sync(&drawn, false).await.is_none() {
                return;
            }
        }
    }

    /// Tells the store what we have used, and learns what the other replicas have.
    pub async fn refresh(&self, drawn: &Drawn) {
        self.sync(drawn, false).await;
    }

    fn check_in(&self, table: &mut Table, drawn: &Drawn) -> Result<(), Refusal> {
        let now = clock::since_epoch();
        for (spender, budget) in drawn {
            match table.accounts.get_mut(spender) {
                Some(Account { spending, .. }) => {
                    if spending.ends > now + budget.per {
                        table.behind.insert(spender.clone(), *budget);
                    }
                    *spending = spending.at(now, budget.per);
                    budget.check(spender, *spending, now)?;
                }
                None if matches!(spender, Spender::Host(_)) => self.make_room(table, now)?,
                None => {}
            }
        }
        Ok(())
    }

    /// Forgets the budgets whose periods have ended, if the table is full or about to grow. Refuses
    /// if it is full all the same.
    fn make_room(&self, table: &mut Table, now: Duration) -> Result<(), Refusal> {
        let accounts = &mut table.accounts;
        if accounts.len() >= self.max_hosts.min(accounts.capacity())
            && now.abs_diff(table.last_swept) > SWEEP_INTERVAL
        {
            table.last_swept = now;
            accounts.retain(|_, account| account.spending.ends > now);
            table
                .behind
                .retain(|spender, _| accounts.contains_key(spender));
        }
        if accounts.len() < self.max_hosts {
            return Ok(());
        }
        Err(Reason::Overloaded.because(format!(
            "Courtesy is counting {} budgets already. \
             Try again later, raise server.max_hosts, or shorten budget.per.",
            self.max_hosts
        )))
    }

    fn add(&self, table: &mut Table, drawn: &Drawn, amount: Amount) -> Option<Commit> {
        let now = clock::since_epoch();
        let mut commit = None;
        for (spender, budget) in drawn {
            let account = table.account(spender, budget, now);
            account.spending = account.spending.adding(amount, now, budget.per);
            account.unsynced = account.unsynced.plus(amount);
            commit = self.save(spender, account.spending, now);
        }
        commit
    }

    /// Makes one call to the fleet's store: see [`FleetStore::charge`](crate::store::FleetStore::charge). Returns whether it took a request,
    /// and the write of the result's backup. None if the store fails.
    async fn sync(&self, drawn: &Drawn, wants_request: bool) -> Option<(bool, Option<Commit>)> {
        let fleet = self.store.fleet().filter(|_| !drawn.is_empty())?;
        let charges = self.table.lock().take_charges(drawn, clock::since_epoch());
        let reply = fleet.charge(&charges, wants_request).await;
        let now = clock::since_epoch();
        let table = &mut *self.table.lock();
        let Some((is_taken, spendings)) = reply else {
            for charge in charges {
                let account = table.account(&charge.spender, &charge.budget, now);
                account.unsynced = account.unsynced.plus(charge.new);
                table.behind.insert(charge.spender, charge.budget);
            }
            return None;
        };
        let mut commit = None;
        for ((spender, budget), fleets) in drawn.iter().zip(spendings) {
            table.behind.remove(spender);
            if fleets.at(now, budget.per).used != Amount::default() {
                let account = table.account(spender, budget, now);
                account.learn(fleets);
                commit = self.save(spender, account.spending, now);
            }
        }
        Some((is_taken, commit))
    }

    /// Call it under the table's lock, so that the writes are queued in order.
    fn save(&self, spender: &Spender, spending: Spending, now: Duration) -> Option<Commit> {
        let keep = spending.ends.saturating_sub(now);
        Some(
            self.store
                .backup()?
                .save_budget(spender.key(), &spending, keep),
        )
    }
}

impl Table {
    /// The account of `spender`, emptied if its period has ended.
    fn account(&mut self, spender: &Spender, budget: &Budget, now: Duration) -> &mut Account {
        let account = self.accounts.entry(spender.clone()).or_default();
        account.spending = account.spending.at(now, budget.per);
        if account.spending.ends.is_zero() {
            *account = Account::default();
        }
        account
    }

    /// What to tell the store about each budget. That counts as synced from here on.
    fn take_charges(&mut self, drawn: &Drawn, now: Duration) -> Vec<Charge> {
        let charge = |(spender, budget): &(Spender, Budget)| {
            let account = self
                .accounts
                .get_mut(spender)
                .filter(|account| account.spending.ends > now);
            let take = |account: &mut Account| {
                let known = Spending {
                    used: account.synced,
                    ..account.spending
                };
                (known, std::mem::take(&mut account.unsynced))
            };
            let (known, new) = account.map(take).unwrap_or_default();
            Charge {
                spender: spender.clone(),
                budget: *budget,
                known,
                new,
            }
        };
        drawn.iter().map(charge).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reply_that_is_handled_late_gives_nothing_back() {
        let mut account = Account::default();
        for (requests, bytes) in [(20, 70), (19, 76)] {
            account.learn(Spending {
                used: Amount { requests, bytes },
                ends: LONGEST,
            });
        }
        let (requests, bytes) = (20, 76);
        assert_eq!(account.synced, Amount { requests, bytes });
        assert_eq!(account.spending.used, account.synced);
    }
}
