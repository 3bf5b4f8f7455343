//! The per-host queue.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, mpsc};
use std::time::Instant;

use crate::support::*;

test_on_both_runtimes!(twenty_clients_look_like_one_polite_crawler);
fn twenty_clients_look_like_one_polite_crawler(threads: Threads) {
    let site = Site::with_robots(|hit| match hit.host() {
        "shop.test" => Reply::rules("Disallow: /private\nCrawl-delay: 0.5").held(),
        _ => Reply::status(404),
    });
    let proxy = Courtesy::start_on(threads, "robots.timeout = '1m'");
    in_parallel(21, |client| match client {
        20 => {
            site.wait_for("/robots.txt");
            proxy.wait_until_held("shop.test", 20);
            site.release("/robots.txt");
            // The second host is crawled while the first still has its whole queue ahead.
            eventually("the first page", || !site.pages().is_empty());
            for _ in 0..20 {
                proxy
                    .get(&site.url_at("https://other.test", "/"))
                    .assert_forwarded(200, 1);
            }
        }
        _ if client % 4 == 3 => drop(
            proxy
                .get(&site.url("/private/x"))
                .assert_refused(403, "robots_disallowed"),
        ),
        _ => {
            proxy
                .get(&site.url(&format!("/page/{client}")))
                .assert_forwarded(200, 1);
        }
    });

    let (shop, other): (Vec<Hit>, Vec<Hit>) = site
        .hits()
        .into_iter()
        .partition(|hit| hit.host() == "shop.test");
    assert!(shop[0].is_robots() && shop[1..].iter().all(|hit| hit.path().starts_with("/page/")));
    assert_eq!(shop.len(), 16);
    assert_spaced(&shop, ms(0));
    assert_spaced(&shop[1..], ms(500));
    assert!(
        site.hits()
            .iter()
            .all(|hit| hit.header("user-agent") == Some(AGENT))
    );
    assert!(
        other[20].arrived < shop[15].arrived,
        "the second host waited for the first"
    );
}

test_on_both_runtimes!(one_host_has_one_pace_across_schemes_ports_and_spellings);
fn one_host_has_one_pace_across_schemes_ports_and_spellings(threads: Threads) {
    let site = Site::plain();
    let annex = Site::plain();
    let proxy = Courtesy::start_on(threads, "pace.delay = '200ms'");
    let urls = [
        site.url("/"),
        site.url_at("http://shop.test", "/"),
        site.url_at("http://SHOP.test.", "/"),
        annex.url("/"),
    ];
    each(&urls, |url| {
        proxy.get(url).assert_forwarded(200, 1);
    });
    let mut pages = [site.pages(), annex.pages()].concat();
    pages.sort_by_key(|hit| hit.arrived);
    assert_spaced(&pages, ms(200));
    assert_eq!(
        site.hits().len() + annex.hits().len(),
        4 + 3,
        "one robots.txt for each origin"
    );
}

#[test]
fn the_gap_is_the_largest_that_anyone_asks_for() {
    let site_entry = "[[site]]\nhosts = ['shop.test']\npace.delay = '400ms'";
    let cases = [
        ("pace.delay = '400ms'", "Crawl-delay: 0.1"),
        (
            "pace.delay = '100ms'",
            "Crawl-delay: 0,4\nRequest-rate: 10/1s",
        ),
        ("", "Crawl-delay: 0.1\nRequest-rate: 150/1m"),
        ("backoff.max_pause = '400ms'", "Crawl-delay: 1e30"),
        (site_entry, "Crawl-delay: inf"),
    ];
    each(&cases, |(settings, rules)| {
        // The site is slow, to show that the gap runs from the end of a response.
        let site = Site::with_rules(rules, |_| Reply::ok().after(ms(100)));
        let proxy = Courtesy::start(settings);
        in_parallel(3, |_| {
            proxy.get(&site.url("/")).assert_forwarded(200, 1);
        });
        assert_spaced(&site.pages(), ms(400));
    });
}

#[test]
fn a_day_long_delay_lets_the_first_page_through_at_once_and_no_second() {
    let site = Site::with_rules("Crawl-delay: 86400", |_| Reply::ok());
    let proxy = Courtesy::start("pace.max_wait = '2s'");
    proxy.get(&site.url("/1")).assert_forwarded(200, 1);
    let start = Instant::now();
    let answer = proxy.get(&site.url("/2"));
    answer.assert_refused(429, "wait_exceeded");
    assert!(start.elapsed() >= ms(2000) && answer.number("retry-after") > 86_000.0);
    assert_eq!(site.paths(), ["/robots.txt", "/1"]);
    assert_eq!(proxy.log_lines("asks for 1d between requests"), 1);
}

test_on_both_runtimes!(concurrency_is_used_and_never_exceeded);
fn concurrency_is_used_and_never_exceeded(threads: Threads) {
    let site = Site::with_rules("", |_| Reply::ok().held());
    let proxy = Courtesy::start_on(threads, "pace.concurrency = 3\npace.delay = '100ms'");
    let start = Instant::now();
    let connections = in_parallel(6, |_| proxy.begin("GET", &site.url("/"), ""));
    eventually("three in flight", || site.pages().len() >= 3);
    // Five more gaps go by while this waits, and no fourth request may start in them.
    proxy
        .get_with(&site.url("/"), "Courtesy-Max-Wait: 0.5\r\n")
        .assert_refused(429, "wait_exceeded");
    site.release("/");
    for mut connection in connections {
        connection.answer().assert_forwarded(200, 1);
    }
    let pages = site.pages();
    let in_flight = |at: Instant| {
        pages
            .iter()
            .filter(|hit| hit.arrived <= at && Some(at) < hit.ended)
            .count()
    };
    assert_eq!(
        pages.iter().map(|hit| in_flight(hit.arrived)).max(),
        Some(3)
    );
    // Measured from the start of the test, because a busy site may record any one arrival late.
    assert!(
        (0..)
            .zip(&pages)
            .all(|(index, hit)| hit.arrived >= start + ms(100) * index)
    );
}

test_on_both_runtimes!(requests_go_in_arrival_order_even_while_robots_txt_is_awaited);
fn requests_go_in_arrival_order_even_while_robots_txt_is_awaited(threads: Threads) {
    let site = Site::start(|hit| match hit.path() {
        "/robots.txt" => Reply::rules("").held(),
        "/0" => Reply::ok().held(),
        _ => Reply::ok(),
    });
    let proxy = Courtesy::start_on(threads, "pace.delay = '200ms'\nrobots.timeout = '1m'");
    let mut connections = Vec::new();
    let mut send = |path, then_held| {
        connections.push(proxy.begin("GET", &site.url_at("http://shop.test", path), ""));
        // Until then, the fetch of robots.txt counts among the held requests.
        site.wait_for("/robots.txt");
        proxy.wait_until_held("shop.test", then_held);
    };
    for (path, then_held) in ["/0", "/1", "/2", "/3", "/4"].into_iter().zip(1..) {
        send(path, then_held);
    }
    site.release("/robots.txt");
    site.wait_for("/0");
    // These two are judged on arrival, and still go behind those that had to wait for the rules.
    send("/5", 5);
    send("/6", 6);
    site.release("/0");
    for mut connection in connections {
        connection.answer().assert_forwarded(200, 1);
    }
    assert_eq!(
        site.paths()[1..],
        ["/0", "/1", "/2", "/3", "/4", "/5", "/6"]
    );
}

test_on_both_runtimes!(a_client_that_gives_up_while_held_costs_the_site_nothing);
fn a_client_that_gives_up_while_held_costs_the_site_nothing(threads: Threads) {
    let site = Site::plain();
    let proxy = Courtesy::start_on(threads, "pace.delay = '3s'");
    proxy.get(&site.url("/first"));
    // The pause keeps them held for however long they take to come and go.
    proxy.admin_post("/api/v1/hosts/shop.test/pause", r#"{"for":"1h"}"#);
    let mut leavers = vec![
        proxy.begin("GET", &site.url("/left"), ""),
        proxy.begin("GET", &site.url_at("http://shop.test", "/left"), ""),
        proxy.begin("POST", &site.url("/left"), "Content-Length: 200000\r\n"),
    ];
    leavers[2].send(vec![b'x'; 200_000]);
    leavers.push(proxy.connect());
    leavers[3].send(format!(
        "GET {0} HTTP/1.1\r\n\r\nGET {0} HTTP/1.1\r\nHo",
        site.url("/left")
    ));
    proxy.wait_until_held("shop.test", 4);
    leavers[0].send("\r\n");
    drop(leavers);
    proxy.wait_until_held("shop.test", 0);
    proxy.admin_post("/api/v1/hosts/shop.test/resume", "");
    // Had any of them used a turn, this would have to wait for a second gap.
    proxy
        .get_with(&site.url("/last"), "Courtesy-Max-Wait: 5\r\n")
        .assert_forwarded(200, 1);
    assert_eq!(site.paths(), ["/robots.txt", "/first", "/last"]);
}

test_on_both_runtimes!(a_429_is_heard_even_if_its_client_has_left);
fn a_429_is_heard_even_if_its_client_has_left(threads: Threads) {
    let site = Site::with_rules("", |hit| match hit.path() {
        "/left" => Reply::status(429).header("Retry-After", "1").held(),
        _ => Reply::ok(),
    });
    let proxy = Courtesy::start_on(threads, "");
    let mut leaver = TcpStream::connect(proxy.address).unwrap();
    leaver.set_read_timeout(Some(WAIT_TIMEOUT)).unwrap();
    let url = site.url("/left");
    write!(leaver, "GET {url} HTTP/1.1\r\n\r\n").unwrap();
    site.wait_for("/left");
    // The proxy closes its side once it has seen the client go, and only then does the site answer.
    leaver.shutdown(Shutdown::Write).unwrap();
    assert_eq!(leaver.read(&mut [0]).unwrap(), 0);
    site.release("/left");
    proxy.get(&site.url("/next")).assert_forwarded(200, 1);
    assert_eq!(site.paths()[1..], ["/left", "/next"]);
    assert_spaced(&site.pages(), ms(1000));
}

#[test]
fn max_wait_zero_fails_fast_but_reaches_a_free_host() {
    // The site is slow, to show that its response time doesn't count as waiting.
    let site = Site::with_rules("Disallow: /no", |_| Reply::ok().after(ms(200)));
    let proxy = Courtesy::start("pace.delay = '1h'");
    proxy
        .get(&site.url("/no"))
        .assert_refused(403, "robots_disallowed");
    let hasty = || proxy.get_with(&site.url("/"), "Courtesy-Max-Wait: 0\r\n");
    hasty().assert_forwarded(200, 1);
    hasty().assert_refused(429, "wait_exceeded");
    assert_eq!(site.pages().len(), 1);
}

#[test]
fn the_wait_is_reported() {
    let site = Site::plain();
    let proxy = Courtesy::start("pace.delay = '2s'");
    proxy.get(&site.url("/"));
    let start = Instant::now();
    let waited = proxy.get(&site.url("/")).number("courtesy-waited");
    assert!(
        waited > 0.5 && waited <= start.elapsed().as_secs_f64(),
        "{waited}"
    );
}

test_on_both_runtimes!(a_full_queue_refuses_at_once);
fn a_full_queue_refuses_at_once(threads: Threads) {
    let site = Site::plain();
    let proxy = Courtesy::start_on(
        threads,
        "pace.delay = '1h'\npace.max_queue = 2\npace.max_wait = '8s'",
    );
    proxy.get(&site.url("/")).assert_forwarded(200, 1);
    let (sender, answers) = mpsc::channel();
    in_parallel(4, |_| {
        let answer = proxy.get(&site.url("/"));
        sender.send((answer, proxy.host("shop.test"))).unwrap();
    });
    for _ in 0..2 {
        let (answer, host) = answers.recv().unwrap();
        answer.assert_refused(429, "queue_full");
        assert_eq!(host["waiting"], 2, "it came while the others still waited");
    }
    for _ in 0..2 {
        let (answer, _) = answers.recv().unwrap();
        answer.assert_refused(429, "wait_exceeded");
    }
}

#[test]
fn an_unread_page_that_fits_the_read_ahead_does_not_hold_the_host() {
    let site = Site::with_rules("", |_| Reply::new(200, vec![b'x'; 200_000]));
    let proxy = Courtesy::start("pace.max_wait = '10s'");
    let mut idler = proxy.begin("GET", &site.url("/idle"), "");
    site.wait_for("/idle");
    proxy.get(&site.url("/next")).assert_forwarded(200, 1);
    assert_eq!(idler.answer().body.len(), 200_000);
}

/// A site whose `/big` has `length` bytes, and the count of those that it has written so far.
fn site_with_big_page(length: u64) -> (Site, Arc<AtomicU64>) {
    const BLOCK: u64 = 1 << 16;
    let written = Arc::new(AtomicU64::new(0));
    let counter = written.clone();
    let site = Site::with_rules("", move |hit| {
        if hit.path() != "/big" {
            return Reply::ok();
        }
        let counter = counter.clone();
        Reply::takeover(move |stream| {
            write!(
                stream,
                "HTTP/1.1 200 OK\r\nContent-Length: {length}\r\n\r\n"
            )?;
            let block = vec![7; BLOCK.try_into().unwrap()];
            while counter.load(Ordering::SeqCst) < length {
                stream.write_all(&block)?;
                counter.fetch_add(BLOCK, Ordering::SeqCst);
            }
            Ok(())
        })
    });
    (site, written)
}

/// Reads a body of `length` bytes without keeping it.
#[track_caller]
fn assert_body_arrives(connection: Connection, length: u64) {
    let mut body = connection.stream.take(length);
    assert_eq!(io::copy(&mut body, &mut io::sink()).unwrap(), length);
}

#[test]
fn an_unread_page_too_big_to_buffer_holds_the_host_for_2_seconds_and_still_arrives() {
    // Far more than the proxy's read-ahead and the kernel's socket buffers together.
    const SIZE: u64 = 256 << 20;
    let (site, written) = site_with_big_page(SIZE);
    let proxy = Courtesy::start("pace.max_wait = '20s'");
    let mut idler = proxy.begin("GET", &site.url("/big"), "");
    assert_eq!(idler.head().status, 200);

    proxy.get(&site.url("/next")).assert_forwarded(200, 1);
    assert_spaced(&site.pages(), ms(2000));
    assert!(
        written.load(Ordering::SeqCst) < SIZE,
        "the site met no backpressure"
    );
    assert_body_arrives(idler, SIZE);
}

#[cfg(target_os = "linux")]
#[test]
fn a_gibibyte_passes_in_little_memory() {
    const GIB: u64 = 1 << 30;
    let (site, written) = site_with_big_page(GIB);
    let proxy = Courtesy::start("");
    let mut connection = proxy.begin("GET", &site.url("/big"), "");
    assert_eq!(connection.head().status, 200);
    // A proxy that read ahead without a bound would take the whole page before the site stalled.
    eventually("the site to stall", || {
        let before = written.load(Ordering::SeqCst);
        // Time must pass here: a stall is a while without progress.
        std::thread::sleep(ms(500));
        written.load(Ordering::SeqCst) == before
    });
    assert!(
        written.load(Ordering::SeqCst) < GIB,
        "the site met no backpressure"
    );
    assert_body_arrives(connection, GIB);
    assert!(
        proxy.peak_memory() < 64 * 1024,
        "{} KiB",
        proxy.peak_memory()
    );
}
