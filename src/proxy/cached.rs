//! A request for a site that is cached: answered from a copy, or sent and its answer stored.

use std::sync::Arc;
use std::time::Duration;

use http::header::{self, HeaderMap, HeaderName};
use http::request::Parts;
use http::{Response, StatusCode};
use hyper::body::Body as _;
use tokio::time::timeout;

use super::context::Case;
use super::outgoing::Outgoing;
use super::{exchange, headers};
use crate::cache::{Cache, CacheEntry, CacheKey, CacheMatch, Flight};
use crate::rules::http_cache::{self, CacheRules, CachedHead};
use crate::rules::refusal::{Reason, Refusal};
use crate::support::clock;
use crate::support::http::body::{self, Body};
use crate::telemetry::{CacheSavings, RequestOutcome};

const CACHE_STATUS: HeaderName = HeaderName::from_static("cache-status");

type Answer = Result<Response<Body>, Refusal>;

struct Lookup<'a> {
    case: Case<'a>,
    cache: &'a Arc<Cache>,
    head: &'a Parts,
    key: CacheKey,
    rules: CacheRules,
    max_wait: Duration,
}

pub async fn answer(
    case: Case<'_>,
    cache: &Arc<Cache>,
    outgoing: Outgoing,
    max_wait: Duration,
) -> Answer {
    let key = CacheKey::new(
        case.client.proven_name(),
        case.client.identity.name(),
        case.target,
        &outgoing.head.headers,
    );
    let Some(why) = http_cache::bypass(
        &outgoing.head.method,
        &outgoing.head.headers,
        outgoing.has_body(),
    ) else {
        let rules = CacheRules {
            keep: case.site.policy.cache.keep,
            is_shared: case.site.snapshot.serves_strangers,
        };
        return Lookup {
            case,
            cache,
            head: &outgoing.head,
            key,
            rules,
            max_wait,
        }
        .answer()
        .await;
    };
    let method = outgoing.head.method.clone();
    let response = exchange::run(case, outgoing, max_wait).await?;
    if http_cache::invalidates(&method, response.status()) {
        cache.invalidate(key).await;
    }
    Ok(labelled(response, why))
}

impl Lookup<'_> {
    async fn answer(self) -> Answer {
        let (flights, ignores_cookies) = (
            &self.cache.flights,
            self.case.site.policy.cache.ignore_cookies,
        );
        let flight_key = if ignores_cookies {
            CacheKey {
                cookies: [0; 32],
                ..self.key
            }
        } else {
            self.key
        };
        let (arrived, mut has_followed, mut may_follow) = (clock::since_epoch(), false, true);
        let (found, flight) = loop {
            // Before the lookup, so that a flight that lands meanwhile isn't missed.
            let ahead = flights.follow(flight_key);
            let mut found = self
                .cache
                .find(self.key, self.request(), ignores_cookies)
                .await;
            if let CacheMatch::Entry(entry) = &found {
                let is_collapsed = has_followed && entry.head.received >= arrived;
                if self.is_served_by(entry)
                    || (is_collapsed && entry.head.may_be_shared_with(self.request()))
                {
                    match self.hit(entry, is_collapsed).await? {
                        Some(response) => return Ok(response),
                        None => found = CacheMatch::Nothing,
                    }
                }
            }
            if http_cache::directive(self.request(), "only-if-cached").is_some() {
                return Err(Reason::UpstreamTimeout
                    .because("The cache has no fresh copy of this. Ask without only-if-cached."));
            }
            let follower = match ahead.map_or_else(|| flights.lead(flight_key), Err) {
                Ok(flight) => break (found, Some(flight)),
                Err(_) if !may_follow => break (found, None),
                Err(follower) => follower,
            };
            // If the first never got an answer, another takes its place.
            let finished = async { Ok(timeout(self.time_left(), follower.finished()).await) };
            (has_followed, may_follow) = (true, self.case.hold(finished).await? == Ok(false));
        };
        self.fetch(found, flight).await
    }

    async fn hit(
        &self,
        entry: &CacheEntry,
        is_collapsed: bool,
    ) -> Result<Option<Response<Body>>, Refusal> {
        let Case {
            proxy,
            site,
            record,
            ..
        } = self.case;
        // A closed host can't be asked for a newer robots.txt, and a hit costs it nothing.
        let copy = if site.scheduler.closed_until() > clock::now()
            && let Some(copy) = proxy.robots.last_known(&site.origin).await
        {
            copy
        } else {
            self.case
                .hold(proxy.robots.obtain(site, self.time_left()))
                .await?
        };
        self.case.judge(&copy)?;
        let Some(mut response) = self.replay(entry).await else {
            return Ok(None);
        };
        response.headers_mut().insert(
            header::AGE,
            entry.head.age(clock::since_epoch()).as_secs().into(),
        );
        headers::add_wait_headers(response.headers_mut(), record.waited(), 0);
        record.add_savings(CacheSavings {
            requests: 1,
            bytes: entry.length,
            ..CacheSavings::default()
        });
        record.set_outcome(RequestOutcome::Cached(response.status()));
        Ok(Some(labelled(
            response,
            if is_collapsed {
                "fwd=uri-miss; collapsed"
            } else {
                "hit"
            },
        )))
    }

    async fn fetch(&self, found: CacheMatch, flight: Option<Flight>) -> Answer {
        let (cause, stale) = match found {
            CacheMatch::Entry(entry)
                if entry
                    .head
                    .serves(&HeaderMap::new(), clock::since_epoch(), self.rules) =>
            {
                ("fwd=request", Some(entry))
            }
            CacheMatch::Entry(entry) => ("fwd=stale", Some(entry)),
            CacheMatch::WithOtherCookies(entry) => {
                self.case.record.add_savings(CacheSavings {
                    lost_to_cookies: self.is_served_by(&entry).into(),
                    ..CacheSavings::default()
                });
                ("fwd=vary-miss", None)
            }
            CacheMatch::OtherVariant => ("fwd=vary-miss", None),
            CacheMatch::Nothing => ("fwd=uri-miss", None),
        };

        let validators: HeaderMap = stale
            .iter()
            .filter(|_| !http_cache::is_conditional(self.request()))
            .flat_map(|entry| entry.head.validators())
            .collect();
        let is_revalidating = !validators.is_empty();

        let mut response = self.send(validators).await?;
        if let Some(entry) = stale {
            if is_revalidating && response.status() == StatusCode::NOT_MODIFIED {
                if let Some(response) = self.confirm(entry, response).await {
                    flight.inspect(Flight::answered);
                    return Ok(labelled(response, &format!("{cause}; fwd-status=304")));
                }
                response = self.send(HeaderMap::new()).await?;
            } else if http_cache::supersedes(response.status()) {
                self.cache.remove(entry).await;
            }
        }
        flight.as_ref().inspect(|flight| flight.answered());
        let (response, is_stored) = self.store(response, flight).await;
        Ok(labelled(
            response,
            &format!("{cause}{}", if is_stored { "; stored" } else { "" }),
        ))
    }

    async fn send(&self, validators: HeaderMap) -> Answer {
        let mut outgoing = Outgoing::without_body(self.head.clone());
        outgoing.head.headers.extend(validators);
        exchange::run(self.case, outgoing, self.time_left()).await
    }

    /// The entry that a 304 has confirmed, unless its body is gone.
    async fn confirm(
        &self,
        mut entry: CacheEntry,
        mut answer: Response<Body>,
    ) -> Option<Response<Body>> {
        entry.head.refresh(head_of(&answer));
        let mut response = self.replay(&entry).await?;
        response
            .headers_mut()
            .extend(headers::take_wait_headers(answer.headers_mut()));
        self.case.record.add_savings(CacheSavings {
            bytes: entry.length,
            ..CacheSavings::default()
        });
        self.case
            .record
            .set_outcome(RequestOutcome::Forwarded(response.status()));
        if entry.head.may_be_stored(self.rules) {
            self.cache.update(entry, self.request()).await;
        } else {
            self.cache.remove(entry).await;
        }
        Some(response)
    }

    async fn store(
        &self,
        response: Response<Body>,
        flight: Option<Flight>,
    ) -> (Response<Body>, bool) {
        let head = head_of(&response);
        if !head.may_be_stored(self.rules) {
            return (response, false);
        }
        let writer = self.cache.begin(
            self.key,
            self.request(),
            head,
            self.case.site.policy.cache.max_size,
            flight,
        );
        if !writer.has_room_for(response.body().size_hint().lower()) {
            return (response, false);
        }
        let (head, body) = response.into_parts();
        let body = writer.tee(body, head.extensions.get().cloned()).await;
        (Response::from_parts(head, body), true)
    }

    async fn replay(&self, entry: &CacheEntry) -> Option<Response<Body>> {
        let (status, body) = if entry.head.is_known_to(self.request()) {
            (StatusCode::NOT_MODIFIED, body::full(""))
        } else if let Some(body) = self.cache.body(entry).await {
            (entry.head.status, body)
        } else {
            return None;
        };
        let mut response = Response::new(body);
        (*response.status_mut(), *response.headers_mut()) = (status, entry.head.headers.clone());
        if !matches!(status, StatusCode::NOT_MODIFIED | StatusCode::NO_CONTENT) {
            response
                .headers_mut()
                .insert(header::CONTENT_LENGTH, entry.length.into());
        }
        Some(response)
    }

    fn is_served_by(&self, entry: &CacheEntry) -> bool {
        entry
            .head
            .serves(self.request(), clock::since_epoch(), self.rules)
    }

    fn request(&self) -> &HeaderMap {
        &self.head.headers
    }

    fn time_left(&self) -> Duration {
        self.max_wait.saturating_sub(self.case.record.waited())
    }
}

/// What is stored of a response besides its body.
fn head_of(response: &Response<Body>) -> CachedHead {
    let mut headers = response.headers().clone();
    headers::take_wait_headers(&mut headers);
    headers.remove(header::CONTENT_LENGTH);
    headers.remove(header::TRAILER);
    CachedHead {
        status: response.status(),
        headers,
        received: clock::since_epoch(),
    }
}

/// RFC 9211.
fn labelled(mut response: Response<Body>, parameters: &str) -> Response<Body> {
    if let Ok(value) = format!("courtesy; {parameters}").try_into() {
        response.headers_mut().append(CACHE_STATUS, value);
    }
    response
}
