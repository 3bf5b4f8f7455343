//! A broad crawl, in which a third of the hosts are dead. Its sites speak plain HTTP/1.1, or HTTP/2 in TLS.

use std::cell::RefCell;
use std::rc::Rc;
use std::time::{Duration, Instant};

use http::uri::Scheme;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use crate::client::{Connection, SOME_PAGE};
use crate::contender::Contender;
use crate::dead_hosts::DeadHosts;
use crate::offline::MEDIAN_FILE;
use crate::origin::{Origin, host, robots_txt};

/// How long before the end of a gap a scraper asks again, so that it is Courtesy that keeps the pace.
const LEAD: Duration = Duration::from_millis(100);
/// The hosts join the crawl over this time.
const RAMP: Duration = Duration::from_secs(20);
/// The soak passes this many hosts after 20 minutes, and from then on Courtesy has to forget some.
const MAX_HOSTS: u32 = 100_000;
/// How often the healthy host is timed.
const PROBE_INTERVAL: Duration = Duration::from_millis(20);

pub async fn crawl() {
    let dead = Rc::new(DeadHosts::start().await);
    // One core can't make the TLS handshakes of 20,000 hosts every 5 s.
    for (scheme, hosts, seconds) in [
        (Scheme::HTTP, 20_000, 5),
        (Scheme::HTTP, 4000, 1),
        (Scheme::HTTPS, 20_000, 20),
    ] {
        let gap = Duration::from_secs(seconds);
        let mut crawl = Crawl::start(&dead, scheme.clone(), hosts, gap, u32::MAX).await;
        crawl.measure(2 * RAMP).await;
        let figures = crawl.measure(Duration::from_secs(45)).await;
        println!("| A broad crawl of {hosts} {scheme} hosts at {seconds} s | {figures} | | | | |");
    }
}

/// An hour in which each host is left for a new one after 20 pages.
pub async fn soak() {
    let dead = Rc::new(DeadHosts::start().await);
    let mut crawl = Crawl::start(&dead, Scheme::HTTP, 20_000, Duration::from_secs(15), 20).await;
    for minutes in (5..=60).step_by(5) {
        let figures = crawl.measure(Duration::from_mins(5)).await;
        println!("| The soak after {minutes} minutes | {figures} | | | | |");
    }
}

struct Crawl {
    crawler: Rc<Crawler>,
    origin: Rc<Origin>,
    scrapers: JoinSet<()>,
}

/// What the scrapers share. There is one scraper for each host that is being crawled.
struct Crawler {
    courtesy: Contender,
    dead: Rc<DeadHosts>,
    scheme: Scheme,
    hosts: u32,
    gap: Duration,
    pages_a_host: u32,
    /// The connections to Courtesy that are not in use, and since when.
    idle: RefCell<Vec<(Connection, Instant)>>,
}

impl Crawl {
    async fn start(
        dead: &Rc<DeadHosts>,
        scheme: Scheme,
        hosts: u32,
        gap: Duration,
        pages_a_host: u32,
    ) -> Self {
        let origin = Origin::start(&robots_txt(MEDIAN_FILE, 3));
        origin.offers_http2.set(true);
        let settings = format!(
            "server.max_hosts = {MAX_HOSTS}\npace.delay = {}\nsite = [{{ hosts = ['{}'], pace.delay = 0 }}]",
            gap.as_secs(),
            host(0)
        );
        let crawler = Rc::new(Crawler {
            courtesy: Contender::courtesy(&origin, &settings).await,
            dead: dead.clone(),
            scheme,
            hosts,
            gap,
            pages_a_host,
            idle: RefCell::default(),
        });
        let mut scrapers = JoinSet::new();
        for first in 1..=hosts {
            scrapers.spawn_local(crawler.clone().scrape(first));
        }
        Self {
            crawler,
            origin,
            scrapers,
        }
    }

    /// Lets the crawl go on for `time`, and describes how it went.
    async fn measure(&mut self, time: Duration) -> String {
        let Contender { route, process, .. } = &self.crawler.courtesy;
        let mut probes = [route.plain().await, route.direct().await].map(|tcp| (tcp, Vec::new()));
        let probing = async {
            loop {
                for (connection, times) in &mut probes {
                    let start = Instant::now();
                    connection.get(host(0), SOME_PAGE).await;
                    times.push(start.elapsed());
                }
                sleep(PROBE_INTERVAL).await;
            }
        };
        tokio::select! {
            _ = timeout(time, probing) => {}
            _ = self.scrapers.join_next() => panic!("a scraper failed"),
        }
        let [proxied, direct] = probes.map(|(_, mut times)| {
            times.sort();
            times[times.len() * 99 / 100].as_secs_f64() * 1e3
        });
        let (pace, requests) = self.origin.take_pace(self.crawler.gap);
        format!(
            "{:.0} MiB, {} open files, {:.0} connections to 100 requests, {pace}, \
             a healthy host's p99 {proxied:.1} ms ({direct:.1} ms direct)",
            process.memory() / 1024.0,
            process.open_files(),
            100.0 * f64::from(self.origin.connections.take()) / requests as f64,
        )
    }
}

impl Crawler {
    /// Crawls the host with the number `first`, and then others that no other scraper takes.
    async fn scrape(self: Rc<Self>, first: u32) {
        sleep(RAMP.mul_f64(fastrand::f64())).await;
        for number in (first..).step_by(self.hosts as usize) {
            for _ in 0..self.pages_a_host {
                let mut connection = self.connection().await;
                connection.scheme = self.scheme.clone();
                if first.is_multiple_of(3) {
                    connection.get_refusal(&self.dead.authority(number)).await;
                } else {
                    connection.get(host(number), "/timed").await;
                }
                self.idle.borrow_mut().push((connection, Instant::now()));
                sleep(self.gap.saturating_sub(LEAD)).await;
            }
        }
    }

    async fn connection(&self) -> Connection {
        let newest = self.idle.borrow_mut().pop();
        // Courtesy closes a connection that has been idle for two minutes.
        match newest.filter(|(_, since)| since.elapsed() < Duration::from_mins(1)) {
            Some((connection, _)) => connection,
            None => self.courtesy.route.plain().await,
        }
    }
}
