//! Whether robots.txt allows a request, and what gap it asks for.

use std::time::Duration;

use super::RobotsResponse;
use crate::rules::pace::{Gap, GapSource};
use crate::rules::policy::{AllowOrDeny, SitePolicy};
use crate::rules::refusal::{Citation, Reason, Refusal};
use crate::rules::robots_txt::{ContentSignal, MatchPath, RobotsRules, Rule};
use crate::rules::target::Target;

/// A request, as far as robots.txt is concerned with it.
#[derive(Debug, Clone, Copy)]
pub struct PageRequest<'a> {
    pub target: &'a Target,
    /// The crawler's name, which User-agent lines are matched against.
    pub agent: &'a str,
    /// What the crawl is for, which Content-Signal lines are matched against.
    pub purposes: &'a [String],
    pub policy: &'a SitePolicy,
}

/// Whether a request may go, and on what grounds.
#[derive(Debug, Clone, Copy)]
pub enum Verdict<'a> {
    Allowed(Option<Rule<'a>>),
    /// Forbidden, but for a `permit` in the settings.
    Permitted,
    Disallowed(Rule<'a>),
    /// The site says no to this purpose of ours.
    PurposeRefused(&'a ContentSignal, &'a str),
    /// robots.txt itself was refused, and the settings take that for a no.
    Forbidden,
}

impl<'a> Verdict<'a> {
    /// `rules` are those that `response` has for the request's agent.
    pub fn of(page: PageRequest<'a>, response: &RobotsResponse, rules: &'a RobotsRules) -> Self {
        let PageRequest {
            target,
            purposes,
            policy,
            ..
        } = page;
        if target.is_robots_txt() {
            return Self::Allowed(None);
        }
        let path = MatchPath::new(target.path.as_str());
        let refused_purpose = |purpose: &'a String| {
            Some(Self::PurposeRefused(
                rules.refusing_signal(&path, purpose)?,
                purpose,
            ))
        };
        let denial = match rules.deciding_rule(&path) {
            Some(rule) if !rule.allows() => Self::Disallowed(rule),
            _ if response.is_forbidden() && policy.robots.on_forbidden == AllowOrDeny::Deny => {
                Self::Forbidden
            }
            rule => match purposes.iter().find_map(refused_purpose) {
                Some(denial) => denial,
                None => return Self::Allowed(rule),
            },
        };
        let is_permitted = policy.permit.iter().any(|pattern| pattern.matches(&path));
        if is_permitted {
            Self::Permitted
        } else {
            denial
        }
    }

    /// None if the request may go.
    pub fn refusal(self, page: PageRequest<'_>) -> Option<Refusal> {
        let PageRequest { target, agent, .. } = page;
        let robots_url = || target.origin.robots_txt();
        match self {
            Self::Allowed(_) | Self::Permitted => None,
            Self::Disallowed(rule) => {
                let url = robots_url();
                let line = rule.line();
                let path = target.path.path();
                let refusal = Reason::RobotsDisallowed.because(format!(
                    "{url} forbids {path} to {agent}: line {line} says \"{rule}\". \
                     Leave it out of the crawl. \
                     If it is an API that the owner documents for bots, list it under permit \
                     in a [[site]] entry, with the reason."
                ));
                Some(refusal.citing(Citation {
                    rule: Some(rule.to_string()),
                    line: Some(line),
                    ..Citation::file(&url)
                }))
            }
            Self::PurposeRefused(signal, purpose) => {
                let url = robots_url();
                let line = signal.line;
                let refusal = Reason::PurposeDisallowed.because(format!(
                    "{url} says no to {purpose}, which is one of identity.purposes: \
                     line {line} says \"{signal}\". Leave it out of the crawl, or ask its owner."
                ));
                Some(refusal.citing(Citation {
                    rule: Some(signal.to_string()),
                    line: Some(line),
                    ..Citation::file(&url)
                }))
            }
            Self::Forbidden => {
                let url = robots_url();
                let refusal = Reason::RobotsForbidden.because(format!(
                    "The site refuses to show {url}, and robots.on_forbidden is \"deny\". \
                     Ask its owner whether {agent} is welcome."
                ));
                Some(refusal.citing(Citation::file(&url)))
            }
        }
    }
}

/// The gap that a site's rules ask for.
pub fn asked_gap(rules: &RobotsRules, policy: &SitePolicy) -> Gap {
    let asked = [
        (rules.crawl_delay, GapSource::CrawlDelay),
        (rules.request_interval, GapSource::RequestRate),
    ];
    let gaps = asked.into_iter().filter_map(|(length, source)| {
        Some(Gap {
            length: length?.min(policy.backoff.max_pause),
            source,
        })
    });
    gaps.max().unwrap_or_default()
}

/// The gap that a site's rules and our settings ask for together.
pub fn gap(rules: &RobotsRules, policy: &SitePolicy) -> Duration {
    asked_gap(rules, policy).length.max(policy.pace.delay)
}
