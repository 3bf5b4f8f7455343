//! Fetches the intermediate certificates that a site leaves out, from the `caIssuers` URLs in those
//! that it sends. What is fetched is only ever a link in a chain, never a root.
//!
//! Those URLs come from a certificate that is not yet trusted, so anyone can make them point at a
//! third party. Hence the limits on how many requests a site can cause, and a host can get.
//!
//! On macOS the system's verifier also fetches intermediates, outside these limits and the address guard.

mod bundle;
mod download;

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use http::response::Parts;
use http::{HeaderMap, StatusCode};
use rustls::pki_types::CertificateDer;
use tokio::time::timeout;
use tracing::debug;

pub use self::bundle::parse_bundle;
use self::download::Download;
use super::Chain;
use super::certificate::Certificate;
use crate::rules::pace_key::PaceKey;
use crate::rules::target::{Host, Target};
use crate::support::clock;
use crate::support::duration::{DAY, Human, MINUTE};
use crate::support::future::BoxFuture;
use crate::support::lru::{Expiry, LruCache};
use crate::support::single_flight::Flights;
use crate::support::time::Moment;
use crate::upstream::dial::Dialler;

/// How many URLs are tried for one chain.
const MAX_URLS: usize = 5;
/// How many redirects are followed from one URL.
const MAX_REDIRECTS: usize = 2;
/// How long one URL gets. Once a chain has taken this long, no further URL is tried for it.
const FETCH_TIMEOUT: Duration = Duration::from_secs(5);
/// How many URLs' results are kept, and for how long.
const MAX_RESULTS: usize = 256;
const SUCCESS_TTL: Duration = DAY;
const FAILURE_TTL: Duration = MINUTE;
/// How many requests the sites of one registered domain may cause in a minute.
const REQUESTS_FROM_A_DOMAIN: u32 = 8;
/// How many requests one host may get in a minute. One domain alone can't use them up.
const REQUESTS_TO_A_HOST: u32 = 16;
/// How many domains, and how many hosts, have their requests counted at one time.
const MAX_COUNTERS: usize = 10_000;

/// What the layers above know about how to behave toward the host of a `caIssuers` URL.
pub trait IssuerEtiquette: Send + Sync {
    /// Adds the headers that say who we are.
    fn identify(&self, headers: &mut HeaderMap);

    /// Why `host` may get no request now, as a clause; `None` if it may.
    fn objection<'a>(&'a self, host: &'a Host) -> BoxFuture<'a, Option<String>>;

    /// Takes in the head of an answer from `host`, which may ask for a pause.
    fn report<'a>(&'a self, host: &'a Host, head: &'a Parts) -> BoxFuture<'a, ()>;

    /// Puts on record the GET of `url` that was `sent`, and has just ended.
    fn record(&self, url: &Target, sent: Moment, status: Option<StatusCode>);
}

pub struct Issuers {
    results: LruCache<Target, Fetched>,
    fetches: Flights<Target, ()>,
    requests_from: RequestCounter,
    requests_to: RequestCounter,
}

#[derive(Clone)]
struct Fetched {
    certificates: Result<Vec<CertificateDer<'static>>, String>,
    expires: Moment,
}

impl Default for Issuers {
    fn default() -> Self {
        Self {
            fetches: Flights::default(),
            results: LruCache::new(MAX_RESULTS),
            requests_from: RequestCounter::new(REQUESTS_FROM_A_DOMAIN),
            requests_to: RequestCounter::new(REQUESTS_TO_A_HOST),
        }
    }
}

impl Issuers {
    /// Begins the search for what is missing from the chain of `site`.
    pub(super) fn search<'a>(
        &'a self,
        site: &'a Host,
        dialler: &'a Dialler,
        etiquette: &'a dyn IssuerEtiquette,
    ) -> Search<'a> {
        Search {
            issuers: self,
            site,
            dialler,
            etiquette,
            deadline: clock::now() + FETCH_TIMEOUT,
            tried: Vec::new(),
            problem: None,
        }
    }
}

/// The search for one chain's missing intermediates.
pub(super) struct Search<'a> {
    issuers: &'a Issuers,
    site: &'a Host,
    dialler: &'a Dialler,
    etiquette: &'a dyn IssuerEtiquette,
    deadline: Moment,
    tried: Vec<Target>,
    /// What went wrong with the first URL that failed.
    pub problem: Option<String>,
}

impl Search<'_> {
    /// Adds the certificates at the next URL that has any. Returns false if no URL is left.
    pub async fn extend(&mut self, chain: &mut Chain) -> bool {
        while let Some(url) = self.next_url(chain) {
            match self.certificates_at(&url).await {
                Ok(certificates) => {
                    chain.intermediates.extend(certificates);
                    return true;
                }
                Err(problem) => self.problem.get_or_insert(format!(
                    "its issuer's certificate can't be fetched from {} ({problem})",
                    url.origin
                )),
            };
        }
        false
    }

    /// The last certificate is asked first, since the gap is most likely to come after it.
    fn next_url(&mut self, chain: &Chain) -> Option<Target> {
        let is_first = self.tried.is_empty();
        if self.tried.len() >= MAX_URLS || (!is_first && clock::now() >= self.deadline) {
            return None;
        }
        let url = (chain.intermediates.iter().rev().chain([&chain.leaf]))
            .filter_map(|der| Certificate::parse(der))
            .flat_map(|certificate| certificate.issuer_urls())
            .find(|url| !self.tried.contains(url))?;
        self.tried.push(url.clone());
        Some(url)
    }

    /// The kept result for `url`, or else that of a new fetch.
    async fn certificates_at(&self, url: &Target) -> Result<Vec<CertificateDer<'static>>, String> {
        let Issuers {
            results, fetches, ..
        } = self.issuers;
        let _flight = loop {
            let flight = fetches.lead(url.clone());
            if let Some(kept) = results.get(url).filter(|kept| kept.expires > clock::now()) {
                return kept.certificates;
            }
            match flight {
                Ok(flight) => break flight,
                Err(mut follower) => follower.finished().await,
            };
        };
        // This refusal is not kept, or one site could spoil a URL for all the others.
        self.admit(url).await?;
        let certificates = timeout(FETCH_TIMEOUT, self.follow(url)).await;
        let certificates =
            certificates.unwrap_or_else(|_| Err(format!("it took over {}", Human(FETCH_TIMEOUT))));
        let fetched = Fetched {
            expires: clock::now() + certificates.as_ref().map_or(FAILURE_TTL, |_| SUCCESS_TTL),
            certificates: certificates.clone(),
        };
        results.insert(url.clone(), fetched);
        certificates
    }

    /// Downloads `url`, following its redirects.
    async fn follow(&self, url: &Target) -> Result<Vec<CertificateDer<'static>>, String> {
        let mut url = url.clone();
        for redirects in 0..=MAX_REDIRECTS {
            if redirects > 0 {
                self.admit(&url).await?;
            }
            debug!("fetching an intermediate certificate from {}", url.origin);
            match download::get(&url, self.etiquette, self.dialler).await? {
                Download::Certificates(certificates) => return Ok(certificates),
                Download::Redirect(next) => url = next,
            }
        }
        Err("it redirects too often".into())
    }

    /// Checks that a request for `url` may be sent now, and counts it.
    async fn admit(&self, url: &Target) -> Result<(), String> {
        let host = &url.origin.host;
        if let Some(objection) = self.etiquette.objection(host).await {
            return Err(objection);
        }
        let is_within_limits = (self.issuers.requests_from).count(PaceKey::domain_of(self.site))
            && self.issuers.requests_to.count(host.into());
        (is_within_limits.then_some(()))
            .ok_or_else(|| "too many were fetched in the last minute; try again later".into())
    }
}

/// Counts each key's requests over the minute that starts with its first.
struct RequestCounter {
    counts: LruCache<PaceKey, Arc<AtomicU32>>,
    limit: u32,
}

impl RequestCounter {
    fn new(limit: u32) -> Self {
        let counts = LruCache::new(MAX_COUNTERS).expiring(Expiry::AfterWrite(MINUTE));
        Self { counts, limit }
    }

    /// Counts one request, and returns whether it is within the limit.
    fn count(&self, key: PaceKey) -> bool {
        let count = self.counts.get_or_insert_with(key, Arc::default);
        count.fetch_add(1, Ordering::Relaxed) < self.limit
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::support::testing::kept_of;

    #[test]
    fn requests_are_counted_for_at_most_10_000_keys() {
        let keys = (0..10_001).map(|number| PaceKey::named(&format!("h{number}.test")));
        assert_eq!(
            kept_of(&RequestCounter::new(1).counts, keys, &Arc::default()),
            10_000
        );
    }
}
