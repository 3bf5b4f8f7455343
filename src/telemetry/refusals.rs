//! The latest refusals, in all and for each host, for the dashboard.

use std::collections::VecDeque;
use std::sync::Arc;

use jiff::Timestamp;
use parking_lot::Mutex;
use serde::Serialize;

use super::RequestId;
use super::record::RequestRecord;
use crate::rules::refusal::Refusal;
use crate::rules::secrets;
use crate::support::lru::LruCache;

const MAX_IN_ALL: usize = 100;
/// How many are kept for one host or one client.
pub(super) const MAX_FOR_ONE: usize = 20;
/// The memory for all hosts' lists. Past it, those that were used longest ago go.
const MAX_BYTES: usize = 8 * 1024 * 1024;
/// URLs and details are cut to this many bytes.
const MAX_TEXT: usize = 1000;
/// About what a refusal takes beside its texts, with its part of a list.
const OVERHEAD: usize = 512;

#[derive(Serialize)]
pub struct RecentRefusal {
    id: RequestId,
    time: Timestamp,
    client: String,
    host: Option<String>,
    url: Option<String>,
    reason: &'static str,
    /// The line of robots.txt that caused it, and that line's number.
    rule: Option<String>,
    line: Option<u32>,
    detail: String,
}

/// Refusals, oldest first.
#[derive(Clone, Default, Serialize)]
pub struct RefusalList(VecDeque<Arc<RecentRefusal>>);

impl RefusalList {
    /// Appends `refusal`, and drops the oldest if there are `limit` already.
    pub(super) fn push(&mut self, refusal: &Arc<RecentRefusal>, limit: usize) {
        if self.0.len() == limit {
            self.0.pop_front();
        }
        self.0.push_back(refusal.clone());
    }

    fn memory_size(&self) -> usize {
        let size = |refusal: &Arc<RecentRefusal>| {
            let texts = [&refusal.host, &refusal.url, &refusal.rule]
                .into_iter()
                .flatten();
            OVERHEAD + refusal.detail.len() + texts.map(String::len).sum::<usize>()
        };
        self.0.iter().map(size).sum()
    }
}

pub struct RecentRefusals {
    in_all: Mutex<RefusalList>,
    /// By the name of a host or of a group.
    by_host: LruCache<String, RefusalList>,
}

impl Default for RecentRefusals {
    fn default() -> Self {
        Self {
            in_all: Mutex::default(),
            by_host: LruCache::weighted(MAX_BYTES, RefusalList::memory_size),
        }
    }
}

impl RecentRefusals {
    pub fn in_all(&self) -> RefusalList {
        self.in_all.lock().clone()
    }

    pub fn of_host(&self, name: &str) -> RefusalList {
        self.by_host.get(name).unwrap_or_default()
    }

    pub(super) fn add(&self, record: &RequestRecord, refusal: &Refusal) -> Arc<RecentRefusal> {
        let cut = |text: &str| text[..text.floor_char_boundary(MAX_TEXT)].to_owned();
        let target = record.target.as_ref();
        let host = target.map(|target| target.origin.host.as_str());
        let refused = Arc::new(RecentRefusal {
            id: record.id,
            time: Timestamp::now(),
            client: record.client().to_owned(),
            host: host.map(str::to_owned),
            url: target.map(|target| cut(&secrets::redacted(target))),
            reason: refusal.reason.name(),
            rule: refusal.rule().map(cut),
            line: refusal.citation.as_ref().and_then(|citation| citation.line),
            detail: cut(&refusal.detail),
        });
        self.in_all.lock().push(&refused, MAX_IN_ALL);
        let group = record.host.as_ref().map(|host| host.pace_key().as_str());
        for name in host.into_iter().chain(group.filter(|_| group != host)) {
            self.by_host.update(name.to_owned(), |list| {
                let mut list = list.unwrap_or_default();
                list.push(&refused, MAX_FOR_ONE);
                list
            });
        }
        refused
    }
}
