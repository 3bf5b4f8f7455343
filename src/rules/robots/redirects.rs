//! The redirects of one fetch of a site's file, and the cookies and the login that go along.

use http::header::{self, HeaderMap, HeaderValue};

use crate::rules::public_suffix::registered_domain;
use crate::rules::target::{Scheme, Target};

/// How many redirects a fetch follows (RFC 9309, section 2.3.1.2).
const MAX_REDIRECTS: usize = 5;
/// How many cookies a fetch keeps, and how long each one's line may be (RFC 6265, section 6.1).
const MAX_COOKIES: usize = 50;
const MAX_COOKIE_SIZE: usize = 4096;

/// What one fetch has met so far. Nothing of it outlasts the fetch.
#[derive(Default)]
pub struct RedirectChain {
    /// Each URL that has redirected, with the cookies that it was sent.
    visited: Vec<(Target, String)>,
    cookies: Vec<Cookie>,
    /// The `Authorization` to send. It is dropped when a redirect leaves the origin.
    login: Option<HeaderValue>,
}

struct Cookie {
    name: String,
    value: String,
    /// The host that set it or, if it `covers_subdomains`, the domain that it named.
    domain: String,
    covers_subdomains: bool,
    is_secure: bool,
}

impl RedirectChain {
    pub fn new(login: Option<HeaderValue>) -> Self {
        Self {
            login,
            ..Self::default()
        }
    }

    /// Records a redirect with the `headers` of its response, and returns the URL to fetch next.
    /// None if the chain loops, is too long or has no valid Location. Coming back to a URL with
    /// other cookies is no loop.
    pub fn follow(&mut self, from: Target, headers: &HeaderMap) -> Option<Target> {
        let to = from.location(headers)?;
        let sent = self.cookies_for(&from);
        let lines = headers.get_all(header::SET_COOKIE).into_iter();
        for new in lines.filter_map(|line| Cookie::parse(line, from.origin.host.as_str())) {
            let is_replaced = |old: &Cookie| old.name == new.name && old.domain == new.domain;
            self.cookies.retain(|old| !is_replaced(old));
            if !new.value.is_empty() && self.cookies.len() < MAX_COOKIES {
                self.cookies.push(new);
            }
        }
        self.login.take_if(|_| to.origin != from.origin);
        self.visited.push((from, sent));
        let is_loop = self.visited.contains(&(to.clone(), self.cookies_for(&to)));
        (self.visited.len() <= MAX_REDIRECTS && !is_loop).then_some(to)
    }

    /// Adds the login and the cookies to the `headers` of the next request, which is for `url`.
    pub fn add_headers(&self, url: &Target, headers: &mut HeaderMap) {
        let cookies = HeaderValue::try_from(self.cookies_for(url)).ok();
        let cookies = cookies.filter(|cookies| !cookies.is_empty());
        headers.extend(cookies.map(|cookies| (header::COOKIE, cookies)));
        headers.extend(self.login.clone().map(|it| (header::AUTHORIZATION, it)));
    }

    fn cookies_for(&self, url: &Target) -> String {
        let host = url.origin.host.as_str();
        let is_sent = |cookie: &&Cookie| {
            (host == cookie.domain || (cookie.covers_subdomains && is_below(host, &cookie.domain)))
                && (!cookie.is_secure || url.origin.scheme == Scheme::Https)
        };
        let pair = |cookie: &Cookie| format!("{}={}", cookie.name, cookie.value);
        let pairs: Vec<_> = self.cookies.iter().filter(is_sent).map(pair).collect();
        pairs.join("; ")
    }
}

impl Cookie {
    /// Reads a Set-Cookie line from `host`. None if it names a domain that the host can't speak for.
    fn parse(line: &HeaderValue, host: &str) -> Option<Self> {
        let line = line
            .to_str()
            .ok()
            .filter(|it| it.len() <= MAX_COOKIE_SIZE)?;
        let mut parts = line.split(';');
        let (name, value) = parts.next()?.split_once('=')?;
        let attributes: Vec<_> = parts.map(|it| it.trim().to_ascii_lowercase()).collect();
        let named = attributes.iter().find_map(|it| it.strip_prefix("domain="));
        let domain = named.map_or(host, |domain| domain.trim_start_matches('.'));
        let is_own =
            domain == host || (is_below(host, domain) && registered_domain(domain).is_some());
        is_own.then(|| Self {
            name: name.trim().into(),
            value: value.trim().into(),
            domain: domain.into(),
            covers_subdomains: named.is_some(),
            is_secure: attributes.iter().any(|attribute| attribute == "secure"),
        })
    }
}

/// Whether `host` is a subdomain of `domain`. An IP address is none.
fn is_below(host: &str, domain: &str) -> bool {
    host.parse::<std::net::IpAddr>().is_err()
        && host
            .strip_suffix(domain)
            .is_some_and(|it| it.ends_with('.'))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::support::testing::headers;

    fn follow(chain: &mut RedirectChain, from: &str, lines: &str) -> Option<Target> {
        chain.follow(Target::parse(from).unwrap(), &headers(lines))
    }

    #[test]
    fn a_chain_ends_at_a_sixth_redirect_a_loop_or_a_bad_location() {
        let hop = |chain: &mut RedirectChain, from: u8, to: u8| {
            let from = format!("https://shop.test/{from}");
            follow(chain, &from, &format!("Location: /{to}")).is_some()
        };
        let mut long = RedirectChain::default();
        assert!((0..5).all(|from| hop(&mut long, from, from + 1)));
        assert!(!hop(&mut long, 5, 6));

        let mut looping = RedirectChain::default();
        assert!(hop(&mut looping, 0, 1) && !hop(&mut looping, 1, 0));
        for lines in ["", "Location: ftp://shop.test/"] {
            let chain = &mut RedirectChain::default();
            assert_eq!(follow(chain, "https://shop.test/", lines), None);
        }
    }

    #[test]
    fn a_cookie_goes_where_it_belongs_and_the_login_stays_on_its_origin() {
        for (attributes, to, has_cookie, has_login) in [
            ("", "https://www.shop.test/", true, true),
            ("", "http://www.shop.test/", true, false),
            ("; Secure", "http://www.shop.test/", false, false),
            ("", "https://id.shop.test/", false, false),
            ("; Domain=.Shop.test", "https://id.shop.test/", true, false),
            ("; Domain=shop.test", "https://myshop.test/", false, false),
            ("; Domain=test", "https://other.test/", false, false),
            ("; Domain=other.test", "https://other.test/", false, false),
        ] {
            let mut chain = RedirectChain::new(Some(HeaderValue::from_static("Bearer a")));
            let lines = format!("Location: {to}\nSet-Cookie: id=1{attributes}");
            let next = follow(&mut chain, "https://www.shop.test/", &lines).unwrap();
            let mut sent = HeaderMap::new();
            chain.add_headers(&next, &mut sent);
            let found = ["cookie", "authorization"].map(|name| sent.contains_key(name));
            assert_eq!(found, [has_cookie, has_login], "{lines}");
        }
    }
}
