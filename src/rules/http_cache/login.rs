//! Which stored pages a login or another write depends on.
//!
//! A site ties a form's token to a session cookie, and both stop working once they have been used or
//! have expired. So the page with the form, and the pages that set the cookie, must come from the
//! site on the next run.

use std::mem::take;

use http::header::{self, HeaderMap};
use http::uri::PathAndQuery;

use super::negotiation::media_type;

/// What the name of a login page ends with, once its punctuation is removed.
const LOGIN_SUFFIXES: [&str; 7] = [
    "login",
    "loginform",
    "logon",
    "signin",
    "csrf",
    "csrfcookie",
    "csrftoken",
];
/// Other names of login pages. These must be the whole name, since they also end ordinary ones.
const LOGIN_NAMES: [&str; 5] = ["auth", "authenticate", "authorize", "session", "token"];
/// The most pages that are suspended for one login.
const MAX_SUSPENDED: usize = 32;

/// Whether a URL is named like a login page, as `/users/sign_in` and `/ucp.php?mode=login` are.
pub fn is_login_page(url: &PathAndQuery) -> bool {
    let stems = url
        .path()
        .rsplit('/')
        .filter_map(|segment| segment.split('.').next());
    let mut names = stems.filter(|stem| !matches!(*stem, "" | "index" | "new"));
    let fields = url.query().into_iter().flat_map(|query| query.split('&'));
    let mut values = fields.filter_map(|field| Some(field.split_once('=')?.1));
    let ends_like_login = |name: &str| {
        let name = name.to_ascii_lowercase().replace(['-', '_'], "");
        LOGIN_SUFFIXES.iter().any(|suffix| name.ends_with(suffix))
    };
    let is_login_name = |name: &str| LOGIN_NAMES.contains(&name) || ends_like_login(name);
    names.next().is_some_and(is_login_name) || values.any(ends_like_login)
}

/// Whether a response is a page or data, and not an image, a script or the like that a page loads.
pub fn is_document(response: &HeaderMap) -> bool {
    const ASSETS: [&str; 6] = ["image/", "font", "audio/", "video/", "/css", "javascript"];
    media_type(response).is_none_or(|kind| !ASSETS.iter().any(|asset| kind.contains(asset)))
}

/// Whether a write looks as if it sends back a token that is tied to its session.
fn returns_token(request: &HeaderMap) -> bool {
    let is_form = media_type(request).is_some_and(|kind| {
        kind == "application/x-www-form-urlencoded" || kind == "multipart/form-data"
    });
    let mut names = request.keys().map(header::HeaderName::as_str);
    let has_token_header = names.any(|name| name.contains("csrf") || name.contains("xsrf"));
    request.contains_key(header::COOKIE) && (is_form || has_token_header)
}

/// The latest documents that one client got from one domain. `P` identifies a page.
#[derive(Debug)]
pub struct RecentPages<P> {
    latest: Option<P>,
    latest_login: Option<P>,
    /// The pages of a login that the client has neither submitted nor moved on from. If the run ends
    /// here, it may have been killed before its POST, so the next run must not replay them.
    suspended: Vec<P>,
}

impl<P> Default for RecentPages<P> {
    fn default() -> Self {
        Self {
            latest: None,
            latest_login: None,
            suspended: Vec::new(),
        }
    }
}

impl<P: Copy + PartialEq> RecentPages<P> {
    /// Notes a login page, and returns the pages to suspend. `cookie_sources` set the cookies that
    /// it was requested with.
    pub fn got_login_page(&mut self, page: P, cookie_sources: &[P]) -> Vec<P> {
        self.latest = Some(page);
        self.latest_login = Some(page);
        for needed in [page].iter().chain(cookie_sources) {
            if self.suspended.len() < MAX_SUSPENDED && !self.suspended.contains(needed) {
                self.suspended.push(*needed);
            }
        }
        self.suspended.clone()
    }

    /// Notes any other document, and returns the pages that may be replayed again: a client that
    /// moves on from a login page was only crawling it.
    pub fn got_document(&mut self, page: P) -> Vec<P> {
        self.latest = Some(page);
        take(&mut self.suspended)
    }

    /// Notes a write, and returns the pages that may have held its form.
    pub fn sends_write(&mut self, request: &HeaderMap) -> Vec<P> {
        let form = self.latest.take_if(|_| returns_token(request));
        let mut pages = take(&mut self.suspended);
        pages.extend(form.into_iter().chain(self.latest_login.take()));
        pages
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::support::testing::headers;

    #[test]
    fn which_urls_are_named_like_a_login_page() {
        for (url, expected) in [
            ("/login", true),
            ("/accounts/login/?next=/", true),
            ("/users/sign_in", true),
            ("/wp-login.php", true),
            ("/login/index.php", true),
            ("/session/new", true),
            ("/Account/LogOn", true),
            ("/ucp.php?mode=login", true),
            ("/sanctum/csrf-cookie", true),
            ("/", false),
            ("/blog/login-tips", false),
            ("/auth/docs", false),
            ("/talks/opening-session", false),
            ("/search?token=a", false),
        ] {
            let found = is_login_page(&PathAndQuery::from_static(url));
            assert_eq!(found, expected, "{url}");
        }
    }

    #[test]
    fn the_latest_page_is_taken_for_the_form_only_if_the_write_returns_a_token() {
        const FORM: &str = "Content-Type: application/x-www-form-urlencoded; charset=UTF-8";
        for (request, expected) in [
            (format!("Cookie: id=1\n{FORM}"), &["item", "login"][..]),
            ("Cookie: id=1\nX-CSRFToken: t".into(), &["item", "login"]),
            ("Cookie: id=1\nContent-Type: text/plain".into(), &["login"]),
            (FORM.into(), &["login"]),
        ] {
            let mut recent = RecentPages::default();
            assert_eq!(recent.got_login_page("login", &["home"]), ["login", "home"]);
            assert_eq!(recent.got_document("item"), ["login", "home"]);
            assert_eq!(recent.sends_write(&headers(&request)), expected);
        }
    }
}
