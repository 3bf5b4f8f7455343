//! What an origin answered for its robots.txt, and what that means for a request.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::header::{self, HeaderMap, HeaderValue};
use http::{Response, StatusCode};
use parking_lot::Mutex;

use crate::rules::pace::{Gap, GapSource};
use crate::rules::policy::{AllowOrDeny, SitePolicy};
use crate::rules::refusal::{Citation, Reason, Refusal};
use crate::rules::robots_txt::{self, ContentSignal, MatchPath, RobotsRules, Rule};
use crate::rules::target::Target;

#[derive(Debug)]
pub struct RobotsCopy {
    /// Where it was found, after any redirects.
    pub url: Target,
    pub status: StatusCode,
    pub bytes: Bytes,
    content_type: Option<HeaderValue>,
    etag: Option<HeaderValue>,
    last_modified: Option<HeaderValue>,
    /// Compiled on first use, for each name that we crawl under.
    compiled: Mutex<Vec<(Box<str>, Arc<RobotsRules>)>>,
    /// How many requests each line has refused.
    pub refusals: Mutex<BTreeMap<u32, u64>>,
}

impl RobotsCopy {
    pub fn new(url: Target, status: StatusCode, headers: &HeaderMap, bytes: &[u8]) -> Self {
        // Copied, or each value would keep a connection's whole read buffer alive.
        let keep = |name| HeaderValue::from_bytes(headers.get(name)?.as_bytes()).ok();
        Self {
            url,
            status,
            bytes: Bytes::copy_from_slice(bytes),
            content_type: keep(header::CONTENT_TYPE),
            etag: keep(header::ETAG),
            last_modified: keep(header::LAST_MODIFIED),
            compiled: Mutex::default(),
            refusals: Mutex::default(),
        }
    }

    /// The file itself. The body of any answer but a 2xx is none.
    pub fn file(&self) -> Bytes {
        if self.status.is_success() {
            self.bytes.clone()
        } else {
            Bytes::new()
        }
    }

    pub fn has_rules(&self) -> bool {
        robots_txt::has_rules(&self.file())
    }

    pub fn sitemaps(&self) -> Vec<String> {
        robots_txt::sitemaps(&self.file())
    }

    pub fn is_forbidden(&self) -> bool {
        matches!(
            self.status,
            StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN
        )
    }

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

    /// Makes a request for the same URL conditional.
    pub fn add_validators(&self, headers: &mut HeaderMap) {
        for (name, value) in [
            (header::IF_NONE_MATCH, &self.etag),
            (header::IF_MODIFIED_SINCE, &self.last_modified),
        ] {
            if let Some(value) = value.as_ref().filter(|_| self.status.is_success()) {
                headers.insert(name, value.clone());
            }
        }
    }

    /// The answer to a client that asks for robots.txt itself.
    pub fn to_response(&self) -> Response<Bytes> {
        let mut response = Response::new(self.bytes.clone());
        *response.status_mut() = self.status;
        for (name, value) in [
            (header::CONTENT_TYPE, &self.content_type),
            (header::ETAG, &self.etag),
            (header::LAST_MODIFIED, &self.last_modified),
        ] {
            response
                .headers_mut()
                .extend(value.clone().map(|value| (name, value)));
        }
        response
    }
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
    pub fn of(
        target: &Target,
        copy: &RobotsCopy,
        rules: &'a RobotsRules,
        purposes: &'a [String],
        policy: &SitePolicy,
    ) -> Self {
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
            _ if copy.is_forbidden() && policy.robots.on_forbidden == AllowOrDeny::Deny => {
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

    pub fn refusal(self, target: &Target, agent: &str) -> Option<Refusal> {
        let robots_url = || target.origin.robots_txt();
        match self {
            Self::Allowed(_) | Self::Permitted => None,
            Self::Disallowed(rule) => {
                let (url, line, path) = (robots_url(), rule.line(), target.path.path());
                let refusal = Reason::RobotsDisallowed.because(format!(
                    "{url} forbids {path} to {agent}: line {line} says \"{rule}\". Leave it out of the crawl. \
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
                let (url, line) = (robots_url(), signal.line);
                let refusal = Reason::PurposeDisallowed.because(format!(
        "{url} says no to {purpose}, which is one of identity.purposes: line {line} says \"{signal}\". \
         Leave it out of the crawl, or ask its owner."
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
