//! Odd sites, each fetched by curl and by requests, over HTTP and HTTPS, both direct and through
//! Courtesy. What a client gets direct is what it must get through Courtesy.

mod cases;
mod clients;
mod raw_urls;
mod short_bodies;
mod site;
mod sloppy;

use self::cases::{Case, Verdict};
use self::clients::{Client, Fetched, Route};
use self::site::OddSite;
use crate::support::*;

/// The odd sites share one host, which their failures must not close.
const SETTINGS: &str = "backoff.breaker_urls = 1000\nbackoff.retries = 0";

/// What a fetch came to, on both of its ends.
#[derive(Debug, PartialEq, Eq)]
struct Outcome {
    fetched: Fetched,
    /// The last URL that the site was asked for, as it reads it.
    url: Option<String>,
}

#[test]
#[ignore = "needs curl and Python with requests"]
fn what_works_direct_works_through_courtesy() {
    let cases = cases::all();
    let proxy = Courtesy::start(SETTINGS);
    let faults = in_parallel(2, |index| {
        let scheme = ["http", "https"][index];
        let [curl, requests] = [Client::Curl, Client::Requests].map(|client| {
            [Route::Direct, Route::Proxied]
                .map(|route| visit(&cases, scheme, client, route, &proxy))
        });
        let mut faults = Vec::new();
        for (index, case) in cases.iter().enumerate() {
            let direct = [&curl[0][index], &requests[0][index]];
            let proxied = [&curl[1][index], &requests[1][index]];
            if !is_as_expected(case, direct, proxied) {
                faults.push(format!(
                    "{} over {scheme}, for curl and requests:\n  direct: {direct:?}\n  proxied: {proxied:?}",
                    case.name
                ));
            }
        }
        faults
    });
    assert!(faults.concat().is_empty(), "{}", faults.concat().join("\n"));
}

/// Fetches each case once, from a site of its own.
fn visit(
    cases: &[Case],
    scheme: &str,
    client: Client,
    route: Route,
    proxy: &Courtesy,
) -> Vec<Outcome> {
    let sites: Vec<_> = cases.iter().map(OddSite::start).collect();
    let urls = sites.iter().map(|site| site.url(scheme));
    let fetched = client.fetch(cases.iter().zip(urls), route, proxy);
    assert_eq!(fetched.len(), cases.len());
    let outcome = |(fetched, site): (_, OddSite)| Outcome {
        fetched,
        url: site.last_url(),
    };
    fetched.into_iter().zip(sites).map(outcome).collect()
}

fn is_as_expected(case: &Case, direct: [&Outcome; 2], proxied: [&Outcome; 2]) -> bool {
    let gets_page = |outcome: &&Outcome| outcome.fetched == case.expected();
    match case.verdict {
        Verdict::Same => proxied == direct && direct.iter().all(gets_page),
        Verdict::CurlOnly => proxied == direct && gets_page(&direct[0]),
        Verdict::BestOfBoth => {
            let is_no_worse = |(direct, proxied)| !gets_page(&direct) || direct == proxied;
            direct.iter().any(gets_page)
                && proxied.iter().all(gets_page)
                && direct.into_iter().zip(proxied).all(is_no_worse)
        }
        Verdict::Tolerated => proxied.iter().all(gets_page),
        Verdict::Fails(words) => {
            !direct.iter().any(gets_page) && proxied.iter().all(|it| it.fetched.is_refusal(words))
        }
        Verdict::BrokenOff => {
            let broken = Fetched {
                is_whole: false,
                ..case.expected()
            };
            direct.iter().any(gets_page) && proxied.iter().all(|it| it.fetched == broken)
        }
        Verdict::Refused(words) => {
            direct.iter().any(gets_page) && proxied.iter().all(|it| it.fetched.is_refusal(words))
        }
    }
}
