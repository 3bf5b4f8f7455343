//! Recognises the requests that a browser makes for itself: updates, telemetry and the like.
//!
//! A request must both go to a browser maker's service and have the headers that only the browser's
//! own code sends. So a page that uses such a service is served, and so is a scraper that asks for
//! it with headers copied from a page's request. In doubt, a request is not a background one.

use http::HeaderMap;

use super::target::Target;

/// The domains that hold Chromium's services.
const GOOGLE_DOMAINS: [&str; 5] = [
    "google.com",
    "googleapis.com",
    "gstatic.com",
    "gvt1.com",
    "gvt2.com",
];

/// Firefox's services, each as a host and the start of a path. They are listed one by one, because
/// Firefox's own headers are less distinctive than Chromium's.
const FIREFOX_SERVICES: [(&str, &str); 11] = [
    ("ads.mozilla.org", "/v1/"),
    ("aus5.mozilla.org", "/update/"),
    ("detectportal.firefox.com", "/"),
    ("firefox.settings.services.mozilla.com", "/"),
    ("incoming.telemetry.mozilla.org", "/submit/"),
    ("location.services.mozilla.com", "/v1/country"),
    ("normandy.cdn.mozilla.net", "/api/"),
    ("push.services.mozilla.com", "/"),
    ("safebrowsing.googleapis.com", "/"),
    (
        "services.addons.mozilla.org",
        "/api/v4/addons/search/?guid=",
    ),
    ("update.googleapis.com", "/service/update2/"),
];

/// Whether a browser sent this request for itself. `headers` are as the client sent them.
pub fn is_background(target: &Target, headers: &HeaderMap) -> bool {
    (is_chromiums_own(target, headers) || is_firefoxs_own(target, headers))
        && !is_for_a_page(headers)
}

/// Whether the headers show a navigation, or a request that a page made.
fn is_for_a_page(headers: &HeaderMap) -> bool {
    headers.contains_key("referer")
        || headers.contains_key("upgrade-insecure-requests")
        || value(headers, "sec-fetch-mode") == Some("navigate")
        || value(headers, "sec-fetch-site").is_some_and(|site| site != "none")
}

/// Chromium sends `Accept` with every request of a page, and with none of its own.
fn is_chromiums_own(target: &Target, headers: &HeaderMap) -> bool {
    let is_within = |domain: &&str| {
        let subdomain = target.origin.host.as_str().strip_suffix(domain);
        subdomain.is_some_and(|subdomain| subdomain.ends_with('.'))
    };
    let has_no_initiator = || {
        value(headers, "sec-fetch-site") == Some("none")
            && value(headers, "sec-fetch-mode") == Some("no-cors")
    };
    // Plain HTTP has no `Sec-Fetch-*`. What Chromium sends that way is either signed by its Client
    // Update Protocol, or the captive-portal check that follows a navigation held for 30 s.
    let is_plain_service = || {
        let path = target.path.as_str();
        (path.contains("?cup2key=") || path == "/generate_204")
            && value(headers, "accept-encoding") == Some("gzip, deflate")
    };
    GOOGLE_DOMAINS.iter().any(is_within)
        && !headers.contains_key("accept")
        && (has_no_initiator() || is_plain_service())
}

fn is_firefoxs_own(target: &Target, headers: &HeaderMap) -> bool {
    let is_target = |(host, path): &(&str, &str)| {
        target.origin.host.as_str() == *host && target.path.as_str().starts_with(path)
    };
    // Firefox offers fewer codings only in its captive-portal check and in a range request.
    let has_firefoxs_codings = || match value(headers, "accept-encoding") {
        Some("gzip, deflate, br, zstd") => true,
        Some("gzip, deflate") => headers.contains_key("pragma"),
        Some("identity") => headers.contains_key("range"),
        _ => false,
    };
    FIREFOX_SERVICES.iter().any(is_target)
        && value(headers, "user-agent").is_some_and(|agent| agent.contains(" Firefox/"))
        && matches!(value(headers, "accept"), Some("*/*" | "application/json"))
        && headers.contains_key("accept-language")
        && has_firefoxs_codings()
}

fn value<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::support::testing::headers;

    // The URLs and headers are those that Chromium 156 and Firefox 153 sent to a proxy, with long
    // values cut short.
    const CHROMIUM: &str = "User-Agent: Mozilla/5.0 (X11; Linux x86_64) HeadlessChrome/156.0.0.0";
    const FIREFOX: &str = "User-Agent: Mozilla/5.0 (X11; rv:153.0) Gecko/20100101 Firefox/153.0";
    const LANGUAGE: &str = "Accept-Language: en-US,en;q=0.9";
    const TLS_CODINGS: &str = "Accept-Encoding: gzip, deflate, br, zstd";
    const PLAIN_CODINGS: &str = "Accept-Encoding: gzip, deflate";
    const ANY: &str = "Accept: */*";
    const HTML: &str = "Accept: text/html,application/xhtml+xml\nUpgrade-Insecure-Requests: 1";
    const NO_INITIATOR: &str =
        "Sec-Fetch-Site: none\nSec-Fetch-Mode: no-cors\nSec-Fetch-Dest: empty";
    const NAVIGATION: &str =
        "Sec-Fetch-Site: none\nSec-Fetch-Mode: navigate\nSec-Fetch-Dest: document";
    const CROSS_SITE: &str =
        "Sec-Fetch-Site: cross-site\nSec-Fetch-Mode: no-cors\nSec-Fetch-Dest: empty";
    const WEBSOCKET: &str = "Sec-Fetch-Site: none\nSec-Fetch-Mode: websocket\n\
                             Origin: wss://push.services.mozilla.com/";

    /// Sets of headers, each with the URLs that it was sent to.
    const BACKGROUND: &[(&[&str], &[&str])] = &[
        (
            &[CHROMIUM, TLS_CODINGS, NO_INITIATOR],
            &[
                "https://update.googleapis.com/service/update2/json?cup2key=ML-DSA-44-16:3E",
                "https://content-autofill.googleapis.com/v1/pages/ChVDaHJvbWUv",
                "https://optimizationguide-pa.googleapis.com/v1:GetModels?key=A",
                "https://redirector.gvt1.com/edgedl/chrome/dict/en-us-10-2.bdic",
            ],
        ),
        (
            &[CHROMIUM, PLAIN_CODINGS],
            &[
                "http://clients2.google.com/time/1/current?cup2key=ML-DSA-44-10:kC",
                "http://update.googleapis.com/service/update2/json?cup2key=ML-DSA-44-16:dk",
            ],
        ),
        (
            &[CHROMIUM, PLAIN_CODINGS, LANGUAGE, "Pragma: no-cache"],
            &["http://connectivitycheck.gstatic.com/generate_204"],
        ),
        (
            &[FIREFOX, ANY, LANGUAGE, TLS_CODINGS],
            &[
                "https://firefox.settings.services.mozilla.com/v1/",
                "https://firefox.settings.services.mozilla.com/v1/buckets/monitor/collections",
                "https://location.services.mozilla.com/v1/country?key=9",
                "https://ads.mozilla.org/v1/ads-preflight",
                "https://aus5.mozilla.org/update/3/GMP/153.9.0/20261202012535",
                "https://services.addons.mozilla.org/api/v4/addons/search/?guid=default-theme",
            ],
        ),
        (
            &[FIREFOX, ANY, LANGUAGE, TLS_CODINGS, NO_INITIATOR],
            &[
                "https://safebrowsing.googleapis.com/v5/hashLists:batchGet?key=A",
                "https://incoming.telemetry.mozilla.org/submit/firefox-desktop/usage-reporting/1",
            ],
        ),
        (
            &[FIREFOX, "Accept: application/json", LANGUAGE, TLS_CODINGS],
            &["https://normandy.cdn.mozilla.net/api/v1/"],
        ),
        (
            &[FIREFOX, ANY, LANGUAGE, TLS_CODINGS, WEBSOCKET],
            &["https://push.services.mozilla.com/"],
        ),
        (
            &[FIREFOX, ANY, LANGUAGE, PLAIN_CODINGS, "Pragma: no-cache"],
            &["http://detectportal.firefox.com/success.txt?ipv4"],
        ),
        (
            &[
                FIREFOX,
                ANY,
                LANGUAGE,
                "Accept-Encoding: identity\nRange: bytes=0-0",
            ],
            &["https://update.googleapis.com/service/update2/crx?response=redirect"],
        ),
    ];

    const PAGES: [&str; 5] = [
        "https://www.google.com/search?q=tea",
        "https://accounts.google.com/x",
        "https://www.googleapis.com/books/v1/volumes?q=tea",
        "https://www.mozilla.org/privacy/firefox/",
        "https://services.addons.mozilla.org/api/v4/addons/search/?q=tea",
    ];

    #[track_caller]
    fn assert_verdict(url: &str, lines: &[&str], expected: bool) {
        let verdict = is_background(&Target::parse(url).unwrap(), &headers(&lines.join("\n")));
        assert_eq!(verdict, expected, "{url} with {lines:#?}");
    }

    fn assert_never_background(lines: &[&str]) {
        let services = BACKGROUND.iter().flat_map(|(_, urls)| *urls);
        for url in services.chain(&PAGES) {
            assert_verdict(url, lines, false);
        }
    }

    #[test]
    fn the_browsers_own_requests_are_recognised() {
        for (lines, urls) in BACKGROUND {
            for url in *urls {
                assert_verdict(url, lines, true);
            }
        }
    }

    #[test]
    fn a_pages_requests_and_copies_of_them_are_never_background() {
        let referer = "Referer: http://shop.test/";
        for browser in [CHROMIUM, FIREFOX] {
            assert_never_background(&[browser, LANGUAGE, TLS_CODINGS, HTML, NAVIGATION]);
            assert_never_background(&[browser, LANGUAGE, TLS_CODINGS, ANY, CROSS_SITE]);
            assert_never_background(&[browser, LANGUAGE, PLAIN_CODINGS, HTML]);
            assert_never_background(&[browser, LANGUAGE, PLAIN_CODINGS, ANY, referer]);
            // A scraper may copy only some of the headers.
            assert_never_background(&[browser, LANGUAGE, TLS_CODINGS, ANY, referer]);
            assert_never_background(&[browser, LANGUAGE, TLS_CODINGS, ANY, NAVIGATION]);
        }
    }

    #[test]
    fn a_library_that_calls_itself_a_browser_is_never_background() {
        for browser in [CHROMIUM, FIREFOX] {
            assert_never_background(&[browser, ANY]);
            assert_never_background(&[browser, "Accept-Encoding: identity"]);
            assert_never_background(&[browser, ANY, TLS_CODINGS]);
            assert_never_background(&[browser, ANY, LANGUAGE, PLAIN_CODINGS]);
        }
    }

    #[test]
    fn the_same_headers_are_not_background_on_other_hosts() {
        for (lines, _) in BACKGROUND {
            for host in ["shop.test", "notgoogle.com", "google.com.shop.test"] {
                assert_verdict(&format!("https://{host}/v1/?cup2key=1"), lines, false);
            }
        }
    }
}
