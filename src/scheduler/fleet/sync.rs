//! Keeps a gate in step with the other replicas, for as long as it has anything to do.

use std::sync::Arc;

use tokio::sync::{Notify, oneshot};

use crate::config::Outage;
use crate::rules::pace::fleet::member::Member;
use crate::rules::pace::fleet::replica_state::{Account, Others};
use crate::rules::pace::state::{HostState, Share};
use crate::scheduler::host::{Gate, Inner};
use crate::store::{Accounts, Link, Valkey};
use crate::support::clock::Moment;

/// A gate's line to the fleet.
pub struct Uplink {
    pub member: Member,
    valkey: Arc<Valkey>,
    /// Wakes the task that exchanges accounts, while there is one.
    task: Option<Arc<Notify>>,
    /// Dropped after the next exchange. Any of them calls for one.
    listeners: Vec<oneshot::Sender<()>>,
    /// Whether the last exchange failed.
    is_behind: bool,
}

enum Plan {
    Exchange(Box<Account>, Vec<oneshot::Sender<()>>),
    WaitUntil(Moment),
    End,
}

impl Uplink {
    pub fn new(valkey: Arc<Valkey>) -> Box<Self> {
        Box::new(Self {
            member: Member::default(),
            valkey,
            task: None,
            listeners: Vec::new(),
            is_behind: false,
        })
    }

    /// Tells the state how things stand with the store and the other replicas.
    pub fn brief(&mut self, now: Moment, state: &mut HostState) {
        let settings = &self.valkey.settings;
        let (share, blind_until) = match self.valkey.link() {
            Link::Up(session) if now >= session.trusted_from && !self.is_behind => {
                (Share::Agreed, session.blind_until)
            }
            Link::Down { since } if settings.on_outage == Outage::Local => {
                self.member.forget_others(state);
                (Share::OneOf(settings.replicas), since)
            }
            _ => (Share::Nothing, Moment::EPOCH),
        };
        state.share = share;
        state.history.blind_until = state.history.blind_until.max(blind_until);
        self.member.brief(state);
    }
}

impl Gate {
    /// Sets off an exchange, if a change has called for one.
    pub(in crate::scheduler) fn follow_up(self: &Arc<Self>, inner: &mut Inner, now: Moment) {
        let Inner {
            uplink: Some(uplink),
            state,
            queue,
            ..
        } = inner
        else {
            return;
        };
        uplink.member.line_up(now, state, queue);
        if !uplink.member.has_news(state, queue) && uplink.listeners.is_empty() {
            return;
        }
        if let Some(task) = &uplink.task {
            task.notify_one();
        } else if let Ok(runtime) = tokio::runtime::Handle::try_current() {
            let wake = uplink.task.insert(Arc::default()).clone();
            runtime.spawn(self.clone().keep_in_step(uplink.valkey.clone(), wake));
        }
    }

    /// In a fleet, returns once the others know what we know now, and we what they do.
    pub async fn catch_up(self: &Arc<Self>) {
        if let Some(done) = self.call_exchange() {
            done.await.ok();
        }
    }

    pub(in crate::scheduler) fn call_exchange(self: &Arc<Self>) -> Option<oneshot::Receiver<()>> {
        self.store.valkey.as_ref()?;
        let (listener, done) = oneshot::channel();
        self.change(|inner, _| {
            inner
                .uplink
                .as_mut()
                .map(|uplink| uplink.listeners.push(listener))
        });
        Some(done)
    }

    /// Whether a store that has lost our writes, or is about to lose us, needs to hear from it.
    pub(in crate::scheduler) fn has_something_to_say(&self, now: Moment) -> bool {
        self.inspect(|inner| {
            let is_unsaid = |uplink: &Uplink| uplink.is_behind || uplink.task.is_some();
            inner.uplink.as_deref().is_some_and(is_unsaid)
                || inner.state.history.worth_keeping_until() > now
        })
    }

    async fn keep_in_step(self: Arc<Self>, valkey: Arc<Valkey>, wake: Arc<Notify>) {
        let (mut links, mut taken_over) = (valkey.links(), Accounts::new());
        loop {
            match self.inspect(|inner| plan(inner, Moment::now())) {
                Plan::End => return,
                Plan::Exchange(account, _listeners) => {
                    self.exchange(&valkey, *account, &mut taken_over).await;
                }
                Plan::WaitUntil(due) => tokio::select! {
                    () = due.reached() => {}
                    () = wake.notified() => {}
                    _ = links.changed() => self.change(|_, _| ()),
                },
            }
        }
    }

    async fn exchange(
        self: &Arc<Self>,
        valkey: &Valkey,
        account: Account,
        taken_over: &mut Accounts,
    ) {
        let keep = account.history.keep_for(account.written);
        let text = serde_json::to_vec(&account.shifted(valkey.shift())).unwrap_or_default();
        let accounts = valkey
            .exchange(self.unit.as_str(), &text, keep, taken_over)
            .await;
        let mut others = accounts
            .map(|accounts| Others::read(accounts, &valkey.name, Moment::now(), -valkey.shift()));
        *taken_over = others
            .as_mut()
            .map(|others| std::mem::take(&mut others.spent))
            .unwrap_or_default();
        self.change(|inner, now| {
            let Some(uplink) = &mut inner.uplink else {
                return;
            };
            uplink.is_behind = others.is_none();
            uplink.brief(now, &mut inner.state);
            for (ticket, lease) in
                uplink
                    .member
                    .hear(now, others, &mut inner.state, &mut inner.queue)
            {
                inner.mail.deliver(ticket, Ok(lease));
            }
        });
    }
}

fn plan(inner: &mut Inner, now: Moment) -> Plan {
    let Inner {
        uplink: Some(uplink),
        state,
        queue,
        origins,
        ..
    } = inner
    else {
        return Plan::End;
    };
    state.expire(now);
    if uplink.listeners.is_empty() && !uplink.member.has_news(state, queue) {
        let Some(mut due) = uplink.member.next_exchange(state, queue) else {
            uplink.member.forget_others(state);
            uplink.task = None;
            return Plan::End;
        };
        if let Link::Up(session) = uplink.valkey.link()
            && state.share == Share::Nothing
            && !uplink.is_behind
            && !queue.is_empty()
        {
            due = due.min(session.trusted_from);
        }
        if due > now {
            return Plan::WaitUntil(due);
        }
    }
    let account = Account {
        origins: origins
            .iter()
            .map(|(origin, _)| origin.to_string())
            .collect(),
        ..uplink.member.file(now, state, queue)
    };
    Plan::Exchange(account.into(), std::mem::take(&mut uplink.listeners))
}
