//! The cache's part in a request: the lookup before it is sent, and the update after its answer.

use std::sync::Arc;

use http::header::{self, HeaderMap, HeaderName};
use http::request::Parts;
use http::{Response, StatusCode};
use hyper::body::Body as _;
use tokio::time::timeout;
use tracing::debug;

use super::context::RequestContext;
use super::outgoing::Outgoing;
use super::{headers, pipeline};
use crate::cache::{Cache, CacheEntry, CacheKey, CacheMatch, Flight};
use crate::rules::http_cache::{self, CacheRules, CachedHead};
use crate::rules::refusal::{Reason, Refusal};
use crate::support::clock;
use crate::support::http::body::{self, Body};
use crate::telemetry::{CacheSavings, RequestOutcome};

const CACHE_STATUS: HeaderName = HeaderName::from_static("cache-status");

/// The result of looking for a request in the cache.
pub enum Lookup<'a> {
    /// The site is not cached.
    Disabled,
    Hit(Response<Body>),
    Miss(Box<Miss<'a>>),
}

/// A request that the site must answer, and what the cache will do with the response.
pub struct Miss<'a> {
    request: CachedRequest<'a>,
    /// Why the site is asked, as a `Cache-Status` parameter.
    cause: &'static str,
    /// The request is of a kind whose responses are never stored.
    is_bypass: bool,
    /// The entry that matches the request, but can't be served unless the site revalidates it.
    stale: Option<CacheEntry>,
    /// Whether the request carries the validators of `stale`.
    is_revalidating: bool,
    /// Set if this request leads a [`Flight`]. Identical requests wait until it is dropped.
    flight: Option<Flight>,
    /// Keeps a large head counted against the memory budget while we hold a copy of it.
    _original: Option<Outgoing>,
}

/// A request for a cached site.
struct CachedRequest<'a> {
    context: &'a RequestContext,
    cache: &'a Arc<Cache>,
    /// The request's head as it will be sent, but without the validators that we may add.
    head: Parts,
    key: CacheKey,
    rules: CacheRules,
}

/// Looks for a response to `outgoing`. If there is a stale one, `outgoing` is made conditional on
/// it.
pub async fn look_up<'a>(
    context: &'a RequestContext,
    outgoing: &mut Outgoing,
) -> Result<Lookup<'a>, Refusal> {
    let RequestContext {
        client,
        services,
        settings,
        site,
        ..
    } = context;
    let Some(cache) = services
        .cache
        .as_ref()
        .filter(|_| site.policy.cache.enabled)
    else {
        return Ok(Lookup::Disabled);
    };
    let head = outgoing.head.clone();
    let request = CachedRequest {
        context,
        cache,
        key: CacheKey::new(
            client.authenticated_name(),
            client.identity.name(),
            &context.target,
            &head.headers,
        ),
        head,
        rules: CacheRules {
            keep: site.policy.cache.keep,
            is_shared: settings.allows_anonymous,
        },
    };
    // Boxed, so that this large future doesn't add to the size of requests for uncached sites.
    Box::pin(request.look_up(outgoing)).await
}

impl<'a> CachedRequest<'a> {
    /// Answers from the cache if it can. If an identical request is already in flight, waits for
    /// that one and looks again, so that the site is asked only once (request collapsing).
    async fn look_up(self, outgoing: &mut Outgoing) -> Result<Lookup<'a>, Refusal> {
        if let Some(cause) =
            http_cache::bypass(&self.head.method, self.headers(), outgoing.has_body())
        {
            let miss = Miss {
                request: self,
                cause,
                is_bypass: true,
                stale: None,
                is_revalidating: false,
                flight: None,
                _original: None,
            };
            return Ok(Lookup::Miss(miss.into()));
        }
        let flights = &self.cache.flights;
        let ignores_cookies = self.context.site.policy.cache.ignore_cookies;
        let flight_key = if ignores_cookies {
            CacheKey {
                cookies: [0; 32],
                ..self.key
            }
        } else {
            self.key
        };
        let arrived = clock::since_epoch();
        let mut has_followed = false;
        let mut may_follow = true;
        let (found, flight) = loop {
            // Subscribe before the lookup, so that a flight that finishes in between isn't missed.
            let subscription = flights.follow(flight_key);
            let mut found = self
                .cache
                .find(self.key, self.headers(), ignores_cookies)
                .await;
            if let CacheMatch::Entry(entry) = &found {
                // A response that arrived while we waited for it may be used even if it isn't
                // fresh.
                let is_collapsed = has_followed && entry.head.received >= arrived;
                if self.is_served_by(entry)
                    || (is_collapsed && entry.head.may_be_shared_with(self.headers()))
                {
                    match self.hit(entry, is_collapsed).await? {
                        Some(response) => return Ok(Lookup::Hit(response)),
                        None => found = CacheMatch::Nothing,
                    }
                }
            }
            if http_cache::directive(self.headers(), "only-if-cached").is_some() {
                return Err(Reason::UpstreamTimeout
                    .because("The cache has no fresh copy of this. Ask without only-if-cached."));
            }
            // Follow the flight that we subscribed to. If there was none, try to lead one.
            let follower = match subscription.map_or_else(|| flights.lead(flight_key), Err) {
                Ok(flight) => break (found, Some(flight)),
                Err(_) if !may_follow => break (found, None),
                Err(follower) => follower,
            };
            let finished =
                async { Ok(timeout(self.context.time_left(), follower.finished()).await) };
            // A request follows a second leader only if the first never got an answer.
            may_follow = self.context.hold(finished).await? == Ok(false);
            has_followed = true;
        };
        Ok(Lookup::Miss(self.miss(found, flight, outgoing).into()))
    }

    /// Answers from `entry` if robots.txt still allows the request. None if the entry's body is
    /// gone.
    async fn hit(
        &self,
        entry: &CacheEntry,
        is_collapsed: bool,
    ) -> Result<Option<Response<Body>>, Refusal> {
        let RequestContext {
            services,
            site,
            record,
            ..
        } = self.context;
        // A paused host can't be asked for a newer robots.txt. A hit sends nothing to the host, so
        // the last known copy is good enough.
        let copy = if site.scheduler.closed_until() > clock::now()
            && let Some(copy) = services.robots.cache.last_known(&site.origin).await
        {
            copy
        } else {
            self.context.obtain_robots().await?
        };
        self.context.judge(&copy)?;
        let Some(mut response) = self.response_from(entry).await else {
            return Ok(None);
        };
        let age = entry.head.age(clock::since_epoch()).as_secs();
        response.headers_mut().insert(header::AGE, age.into());
        headers::add_wait_headers(response.headers_mut(), record.waited(), 0);
        record.add_savings(CacheSavings {
            requests: 1,
            bytes: entry.length,
            ..CacheSavings::default()
        });
        record.set_outcome(RequestOutcome::Cached(response.status()));
        let status = if is_collapsed {
            "fwd=uri-miss; collapsed"
        } else {
            "hit"
        };
        Ok(Some(with_cache_status(response, status)))
    }

    /// Works out why the site must be asked, and adds the validators of a stale entry to
    /// `outgoing`, unless the client has sent its own.
    fn miss(self, found: CacheMatch, flight: Option<Flight>, outgoing: &mut Outgoing) -> Miss<'a> {
        let is_fresh = |entry: &CacheEntry| {
            entry
                .head
                .serves(&HeaderMap::new(), clock::since_epoch(), self.rules)
        };
        let (cause, stale) = match found {
            CacheMatch::Entry(entry) if is_fresh(&entry) => ("fwd=request", Some(entry)),
            CacheMatch::Entry(entry) => ("fwd=stale", Some(entry)),
            CacheMatch::WithOtherCookies(entry) => {
                self.context.record.add_savings(CacheSavings {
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
            .filter(|_| !http_cache::is_conditional(self.headers()))
            .flat_map(|entry| entry.head.validators())
            .collect();
        let is_revalidating = !validators.is_empty();
        let original = std::mem::replace(outgoing, Outgoing::without_body(self.head.clone()));
        outgoing.head.headers.extend(validators);
        Miss {
            request: self,
            cause,
            is_bypass: false,
            stale,
            is_revalidating,
            flight,
            _original: Some(original),
        }
    }

    /// Refreshes `entry`, which the site has revalidated with a 304, and answers from it. None if
    /// the entry's body is gone.
    async fn serve_revalidated(
        &self,
        mut entry: CacheEntry,
        mut not_modified: Response<Body>,
    ) -> Option<Response<Body>> {
        entry.head.refresh(head_of(&not_modified));
        let mut response = self.response_from(&entry).await?;
        response
            .headers_mut()
            .extend(headers::take_wait_headers(not_modified.headers_mut()));
        self.context.record.add_savings(CacheSavings {
            bytes: entry.length,
            ..CacheSavings::default()
        });
        self.record_forwarded(&response);
        if entry.head.may_be_stored(self.rules) {
            self.cache.update(entry, self.headers()).await;
        } else {
            self.cache.remove(entry).await;
        }
        Some(response)
    }

    /// Arranges for the body to be stored while the client reads it, if the response is cacheable
    /// and fits. Also returns whether it is being stored.
    async fn tee(
        &self,
        response: Response<Body>,
        flight: Option<Flight>,
    ) -> (Response<Body>, bool) {
        let head = head_of(&response);
        if !head.may_be_stored(self.rules) {
            return (response, false);
        }
        let max_size = self.context.site.policy.cache.max_size;
        let writer = self
            .cache
            .begin(self.key, self.headers(), head, max_size, flight);
        if !writer.has_room_for(response.body().size_hint().lower()) {
            return (response, false);
        }
        let (head, body) = response.into_parts();
        let body = writer.tee(body, head.extensions.get().cloned()).await;
        (Response::from_parts(head, body), true)
    }

    /// The response that `entry` holds, or a 304 if the client has it already. None if its body is
    /// gone.
    async fn response_from(&self, entry: &CacheEntry) -> Option<Response<Body>> {
        let (status, body) = if entry.head.matches_validators(self.headers()) {
            (StatusCode::NOT_MODIFIED, body::full(""))
        } else {
            (entry.head.status, self.cache.body(entry).await?)
        };
        let mut response = Response::new(body);
        *response.status_mut() = status;
        *response.headers_mut() = entry.head.headers.clone();
        if !matches!(status, StatusCode::NOT_MODIFIED | StatusCode::NO_CONTENT) {
            response
                .headers_mut()
                .insert(header::CONTENT_LENGTH, entry.length.into());
        }
        Some(response)
    }

    /// Whether `entry` may answer this request without revalidation.
    /// Corrects the record when the client gets another response than the site's first.
    fn record_forwarded(&self, response: &Response<Body>) {
        self.context
            .record
            .set_outcome(RequestOutcome::Forwarded(response.status()));
    }

    fn is_served_by(&self, entry: &CacheEntry) -> bool {
        entry
            .head
            .serves(self.headers(), clock::since_epoch(), self.rules)
    }

    fn headers(&self) -> &HeaderMap {
        &self.head.headers
    }
}

impl Miss<'_> {
    /// Brings the cache up to date with the site's response, and returns what the client is to get.
    ///
    /// If the site confirms an entry whose body is gone, the request is sent a second time.
    pub async fn update_cache(
        self,
        mut response: Response<Body>,
    ) -> Result<Response<Body>, Refusal> {
        let Self {
            request,
            cause,
            flight,
            ..
        } = self;
        if self.is_bypass {
            if http_cache::invalidates(&request.head.method, response.status()) {
                request.cache.invalidate(request.key).await;
            }
            return Ok(with_cache_status(response, cause));
        }
        if let Some(entry) = self.stale {
            if self.is_revalidating && response.status() == StatusCode::NOT_MODIFIED {
                if let Some(response) = request.serve_revalidated(entry, response).await {
                    flight.inspect(Flight::mark_answered);
                    return Ok(with_cache_status(
                        response,
                        &format!("{cause}; fwd-status=304"),
                    ));
                }
                // The body was evicted while the request waited, so the site must send it after
                // all.
                let unconditional = Outgoing::without_body(request.head.clone());
                response = pipeline::ask_site(request.context, unconditional).await?;
                request.record_forwarded(&response);
            } else if http_cache::supersedes(response.status()) {
                request.cache.remove(entry).await;
            }
        }
        flight.as_ref().inspect(|flight| flight.mark_answered());
        let (response, is_stored) = request.tee(response, flight).await;
        let stored = if is_stored { "; stored" } else { "" };
        Ok(with_cache_status(response, &format!("{cause}{stored}")))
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

/// Adds our member to `Cache-Status` (RFC 9211).
fn with_cache_status(mut response: Response<Body>, parameters: &str) -> Response<Body> {
    debug!("cache: {parameters}");
    if let Ok(value) = format!("courtesy; {parameters}").try_into() {
        response.headers_mut().append(CACHE_STATUS, value);
    }
    response
}
