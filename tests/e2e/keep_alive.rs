//! A site's keep-alive timer, and its read timeout.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::Instant;

use crate::support::*;

/// A site that drops a request which comes when its connection has been idle for `timer`, as if the
/// request had crossed the close on the wire.
fn site_with_timer(rules: &'static str, timer: u64, announcement: Option<&'static str>) -> Site {
    let last_used = Mutex::new(HashMap::new());
    Site::start(move |hit| {
        let last = last_used
            .lock()
            .unwrap()
            .insert(hit.connection, Instant::now());
        let reply = match last {
            Some(last) if last.elapsed() >= ms(timer) => return Reply::hang_up(),
            _ if hit.is_robots() => Reply::rules(rules),
            _ => Reply::ok(),
        };
        announcement
            .into_iter()
            .fold(reply, |reply, value| reply.header("Keep-Alive", value))
    })
}

#[test]
fn no_post_is_lost_to_a_timer_as_long_as_the_gap() {
    each(&[Some("timeout=3, max=100"), None], |announcement| {
        let site = site_with_timer("Crawl-delay: 3", 3000, *announcement);
        let proxy = Courtesy::start("");
        for _ in 0..3 {
            proxy
                .upload("POST", &site.url("/order"), b"one")
                .assert_forwarded(200, 1);
        }
        assert_eq!(site.pages().len(), 3);
    });
}

#[test]
fn posts_share_a_connection_well_within_the_announced_timer() {
    let site = site_with_timer("Crawl-delay: 0.6", 60_000, Some("timeout=60"));
    let proxy = Courtesy::start("");
    for _ in 0..3 {
        proxy
            .upload("POST", &site.url("/order"), b"one")
            .assert_forwarded(200, 1);
    }
    assert!(site.hits().iter().all(|hit| hit.connection == 0));
}

#[test]
fn a_site_can_have_a_read_timeout_of_its_own() {
    let site = Site::with_rules("", |_| Reply::ok().after(ms(2500)));
    let proxy = Courtesy::start(
        "upstream.read_timeout = '2s'\n[[site]]\nhosts = ['other.test']\nupstream.read_timeout = '5m'",
    );
    each(
        &[("https://shop.test", 504), ("https://other.test", 200)],
        |(host, status)| {
            assert_eq!(proxy.get(&site.url_at(host, "/report")).status, *status);
        },
    );
}
