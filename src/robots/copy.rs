//! A robots.txt as it is kept in memory.

use std::collections::BTreeMap;
use std::ops::Deref;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::rules::refusal::Refusal;
use crate::rules::robots::RobotsResponse;
use crate::rules::robots_txt::RobotsRules;

/// An origin's response, with the parsed rules and the counts that requests share.
#[derive(Debug)]
pub struct RobotsCopy {
    response: RobotsResponse,
    /// The rules for each name that we crawl under, parsed on first use.
    compiled: Mutex<Vec<(Box<str>, Arc<RobotsRules>)>>,
    /// How many requests each line has refused, for the dashboard.
    refusals: Mutex<BTreeMap<u32, u64>>,
}

impl RobotsCopy {
    pub fn new(response: RobotsResponse) -> Arc<Self> {
        Arc::new(Self {
            response,
            compiled: Mutex::default(),
            refusals: Mutex::default(),
        })
    }

    /// The rules that apply to the crawler named `agent`.
    pub fn rules(&self, agent: &str) -> Arc<RobotsRules> {
        let mut compiled = self.compiled.lock();
        if let Some((_, rules)) = compiled.iter().find(|(name, _)| **name == *agent) {
            return rules.clone();
        }
        let rules = Arc::new(RobotsRules::parse(&self.file(), agent));
        compiled.reserve_exact(1);
        compiled.push((agent.into(), rules.clone()));
        rules
    }

    /// Counts a refusal against the line that it cites.
    pub fn count_refusal(&self, refusal: &Refusal) {
        if let Some(line) = refusal.citation.as_ref().and_then(|citation| citation.line) {
            *self.refusals.lock().entry(line).or_default() += 1;
        }
    }

    pub fn refusals_by_line(&self) -> BTreeMap<u32, u64> {
        self.refusals.lock().clone()
    }
}

impl Deref for RobotsCopy {
    type Target = RobotsResponse;

    fn deref(&self) -> &RobotsResponse {
        &self.response
    }
}
