//! Whether robots.txt allows a request, and what gap it asks for.

use std::time::Duration;

use super::RobotsResponse;
use crate::rules::pace::{Gap, GapSource};
use crate::rules::policy::{AllowOrDeny, SitePolicy};
use crate::rules::refusal::{Citation, Reason, Refusal};
use crate::rules::robots_txt::{ContentSignal, MatchPath, RobotsRules, Rule};
use crate::rules::target::Target;

/// The parts of a request that robots.txt is checked against.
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
    /// Allowed by this rule, or because no rule matches.
    Allowed(Option<Rule<'a>>),
    /// robots.txt forbids it, but a `permit` in the settings overrules that.
    Permitted,
    Disallowed(Rule<'a>),
    /// This Content-Signal line refuses this one of the crawl's purposes.
    PurposeRefused(&'a ContentSignal, &'a str),
    /// The site refused to show robots.txt, and `robots.on_forbidden` is "deny".
    Forbidden,
}

impl<'a> Verdict<'a> {
    /// `rules` are those that `response` has for the request's agent.
    pub fn of(page: PageRequest<'a>, response: &RobotsResponse, rules: &'a RobotsRules) -> Self {
        if page.target.is_robots_txt() {
            return Self::Allowed(None);
        }
        let verdicts = MatchPath::readings(page.target.path.as_str())
            .map(|path| Self::of_reading(&path, page, response, rules));
        // Of equally strict verdicts, that of the path as it was sent is kept.
        let stricter = |one: Self, other: Self| {
            if other.strictness() > one.strictness() {
                other
            } else {
                one
            }
        };
        verdicts.reduce(stricter).unwrap_or(Self::Allowed(None))
    }

    fn strictness(self) -> u8 {
        match self {
            Self::Allowed(_) => 0,
            Self::Permitted => 1,
            Self::Disallowed(_) | Self::PurposeRefused(..) | Self::Forbidden => 2,
        }
    }

    /// The verdict on one way to read the request's path.
    fn of_reading(
        path: &MatchPath<'_>,
        page: PageRequest<'a>,
        response: &RobotsResponse,
        rules: &'a RobotsRules,
    ) -> Self {
        let PageRequest {
            purposes, policy, ..
        } = page;
        let refused_purpose = |purpose: &'a String| {
            Some(Self::PurposeRefused(
                rules.refusing_signal(path, purpose)?,
                purpose,
            ))
        };
        let denial = match rules.deciding_rule(path) {
            Some(rule) if !rule.allows() => Self::Disallowed(rule),
            _ if response.is_forbidden() && policy.robots.on_forbidden == AllowOrDeny::Deny => {
                Self::Forbidden
            }
            rule => match purposes.iter().find_map(refused_purpose) {
                Some(denial) => denial,
                None => return Self::Allowed(rule),
            },
        };
        if policy.permits(path) {
            Self::Permitted
        } else {
            denial
        }
    }

    /// The refusal to send to the client. None if the request may go.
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

/// The gap that robots.txt asks for: the longer of Crawl-delay and Request-rate, up to
/// `backoff.max_pause`.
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

/// The base gap: the longer of [`asked_gap`] and `pace.delay`.
pub fn gap(rules: &RobotsRules, policy: &SitePolicy) -> Duration {
    asked_gap(rules, policy).length.max(policy.pace.delay)
}
