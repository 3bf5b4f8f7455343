//! Real programs, with no proxy or certificate code of their own.

use std::collections::HashSet;
use std::fmt::Write;
use std::os::unix::fs::PermissionsExt;

use crate::support::*;

/// Forbids `/private`, asks for a gap, and throttles `/busy` once, for `pause` seconds.
fn strict_site(pause: u64) -> Site {
    Site::with_rules("Disallow: /private\nCrawl-delay: 0.2", move |hit| {
        match (hit.path(), hit.repeat) {
            ("/busy", 0) => Reply::status(429).header("Retry-After", &pause.to_string()),
            _ => Reply::ok(),
        }
    })
}

fn assert_polite(pause: u64, crawl: impl FnOnce(&[&str]) -> Finished) {
    let site = strict_site(pause);
    let urls = ["/a", "/private", "/busy", "/b"].map(|path| site.url(path));
    let finished = crawl(&urls.each_ref().map(String::as_str));
    let statuses: Vec<&str> = finished
        .stdout
        .lines()
        .filter_map(|line| line.strip_prefix("status "))
        .collect();
    assert_eq!(statuses, ["200", "403", "200", "200"], "{finished:#?}");
    assert!(
        finished
            .assert_exit(0)
            .stdout
            .contains("Disallow: /private")
    );

    assert_eq!(site.paths(), ["/robots.txt", "/a", "/busy", "/busy", "/b"]);
    assert_spaced(&site.pages(), ms(200));
    assert_spaced(&site.pages()[1..3], ms(pause * 1000));
    assert!(
        site.hits()
            .iter()
            .all(|hit| hit.header("user-agent") == Some(AGENT))
    );
}

/// Crawls with `program` under `courtesy run`. The 9 s pause spans two heartbeats, and is longer
/// than the 5 s read timeout that some of the clients have.
fn under_run(program: &str, arguments: &[&str]) {
    under_run_with_pause(9, program, arguments);
}

fn under_run_with_pause(pause: u64, program: &str, arguments: &[&str]) {
    // The space and the apostrophe check that each client is given its paths correctly quoted.
    let setup = Setup::new("server.state_dir = \"the crawler's state\"");
    assert_polite(pause, |urls| {
        let mut command = setup.command(&[&["run", "--", program], arguments, urls].concat());
        command.envs([("NO_PROXY", "*"), ("no_proxy", ".test")]);
        finish(command.envs(std::env::var_os("NODE_PATH").map(|path| ("NODE_PATH", path))))
    });
}

fn script(name: &str) -> String {
    repository_file(&format!("tests/clients/{name}"))
}

const CURL: [&str; 3] = ["-sS", "-w", "\nstatus %{http_code}\n"];

#[test]
#[ignore = "needs curl and python3 with requests"]
fn curl_and_requests_need_only_the_exports_that_serve_prints() {
    let fetch = script("fetch.py");
    for (program, arguments) in [
        (program("curl", &["--version"]), &CURL[..]),
        (python("requests"), &[&fetch, "requests"]),
    ] {
        let proxy = Courtesy::start("");
        let log = proxy.log();
        let exports: Vec<&str> = log
            .lines()
            .filter(|line| line.starts_with("export "))
            .collect();
        let shell = format!("{}\nexec \"$@\"", exports.join("\n"));
        assert_polite(1, |urls| {
            finish(
                bare("sh")
                    .args(["-c", &shell, "sh", &program])
                    .args(arguments)
                    .args(urls),
            )
        });
        assert!(!proxy.log().contains("does not trust"));
    }
}

#[test]
#[ignore = "needs curl"]
fn a_client_that_does_not_trust_the_ca_gives_one_line() {
    let curl = program("curl", &["--version"]);
    let site = Site::plain();
    let proxy = Courtesy::start("");
    for host in [
        "https://shop.test",
        "https://shop.test",
        "https://other.test",
    ] {
        let through = format!("http://{}", proxy.address);
        finish(bare(&curl).args(["-sS", "-x", &through, &site.url_at(host, "/")])).assert_exit(60);
    }
    assert_eq!(proxy.log_lines("does not trust"), 1);
    assert!(proxy.log().lines().last().unwrap().contains("ca.pem") && site.hits().is_empty());
}

#[test]
#[ignore = "needs curl"]
fn curl() {
    under_run(&program("curl", &["--version"]), &CURL);
}

#[test]
#[ignore = "needs wget"]
fn wget() {
    let fetch = r#"for url; do "$0" -qS -T 5 -t 1 --content-on-error -O page "$url" 2> head
        cat page; echo; awk '/^  HTTP/ { status = $2 } END { print "status", status }' head; done"#;
    under_run("sh", &["-c", fetch, &program("wget", &["--version"])]);
}

#[test]
#[ignore = "needs python3"]
fn python_urllib() {
    under_run(&python("ssl"), &[&script("fetch.py"), "urllib"]);
}

#[test]
#[ignore = "needs python3 of version 3.13 or later"]
fn python_3_13_with_its_strict_certificate_checks() {
    let probe = ["-c", "import sys; assert sys.version_info >= (3, 13)"];
    under_run(
        &program_from("NEW_PYTHON", "python3", &probe),
        &[&script("fetch.py"), "urllib"],
    );
}

#[test]
#[ignore = "needs python3 with requests"]
fn a_40_second_pause_is_ridden_out_by_requests_with_a_5_second_timeout() {
    under_run_with_pause(40, &python("requests"), &[&script("fetch.py"), "requests"]);
}

#[test]
#[ignore = "needs python3 with httpx"]
fn a_40_second_pause_is_ridden_out_by_default_httpx() {
    under_run_with_pause(40, &python("httpx"), &[&script("fetch.py"), "httpx"]);
}

#[test]
#[ignore = "needs python3 with aiohttp"]
fn python_aiohttp() {
    under_run(&python("aiohttp"), &[&script("fetch.py"), "aiohttp"]);
}

#[test]
#[ignore = "needs python3 with scrapy"]
fn python_scrapy() {
    under_run(&python("scrapy"), &[&script("fetch.py"), "scrapy"]);
}

/// A Node that has `NODE_USE_ENV_PROXY`, or one that lacks it.
fn node(is_new: bool, module: &str) -> String {
    let probe = format!(
        "require('{module}'); require('assert')(process.allowedNodeEnvironmentFlags.has('--use-env-proxy') === {is_new})"
    );
    let paths = std::env::var("NODE_PATH").unwrap_or_default();
    let probe = format!("module.paths.push({paths:?}); {probe}");
    program_from(
        if is_new { "NEW_NODE" } else { "OLD_NODE" },
        "node",
        &["-e", &probe],
    )
}

#[test]
#[ignore = "needs node, both with and without NODE_USE_ENV_PROXY"]
fn node_fetch_and_https() {
    let cases = [
        (true, "fetch"),
        (true, "https"),
        (false, "fetch"),
        (false, "https"),
    ];
    let nodes = cases.map(|(is_new, library)| (node(is_new, "https"), library));
    each(&nodes, |(node, library)| {
        under_run(node, &[&script("fetch.cjs"), library]);
    });
}

#[test]
#[ignore = "needs axios, and node both with and without NODE_USE_ENV_PROXY"]
fn node_axios() {
    each(&[node(true, "axios"), node(false, "axios")], |node| {
        under_run(node, &[&script("fetch.cjs"), "axios"]);
    });
}

#[test]
#[ignore = "needs go"]
fn go() {
    let go = program("go", &["version"]);
    let cache = concat!(env!("CARGO_TARGET_TMPDIR"), "/go");
    let binary = concat!(env!("CARGO_TARGET_TMPDIR"), "/fetch");
    let variables = [
        ("GOCACHE", cache),
        ("GOPATH", cache),
        ("GOPROXY", "off"),
        ("CGO_ENABLED", "0"),
    ];
    finish(
        bare(go)
            .args(["build", "-o", binary, &script("fetch.go")])
            .envs(variables),
    )
    .assert_exit(0);
    under_run(binary, &[]);
}

#[test]
#[ignore = "needs javac and java"]
fn java() {
    // Running a source file takes the compiler too.
    program("javac", &["-version"]);
    let java = program("java", &["-version"]);
    each(&["HttpClient", "HttpURLConnection"], |library| {
        under_run(&java, &[&script("Fetch.java"), library]);
    });
}

fn links(paths: impl Iterator<Item = usize>) -> Reply {
    let page = paths.fold(String::new(), |page, path| {
        page + &format!("<a href='/{path}'>next</a>")
    });
    Reply::new(200, page).header("Content-Type", "text/html")
}

test_on_both_runtimes!(
    #[ignore = "needs python3 with scrapy"]
    scrapy_at_16_requests_at_once_loses_none_of_200_pages_to_429s
);
fn scrapy_at_16_requests_at_once_loses_none_of_200_pages_to_429s(threads: Threads) {
    let python = python("scrapy");
    let site = Site::with_rules("", |hit| match hit.path()[1..].parse::<usize>().unwrap() {
        // Four 429s in a row are more than Scrapy itself would retry.
        page if page % 50 == 25 && hit.repeat < 4 => {
            Reply::status(429).header("Retry-After", "0.3")
        }
        page => links((page * 20 + 1..=page * 20 + 20).filter(|linked| *linked < 200)),
    });
    // These 429s come at any pace, so learning from them would only make the test slow.
    let setup = Setup::new("pace.delay = '10ms'\npace.learn = false").with_threads(threads);
    setup.write(
        "sixteen.py",
        "CONCURRENT_REQUESTS = CONCURRENT_REQUESTS_PER_DOMAIN = 16\n",
    );
    let finished = setup.crawl(&[&python, &script("spider.py"), "sixteen.py", &site.url("/0")]);
    assert_eq!(
        finished
            .assert_exit(0)
            .stdout
            .lines()
            .collect::<HashSet<_>>()
            .len(),
        200
    );
    assert_eq!(site.pages().len(), 200 + 4 * 4);
    assert_spaced(&site.pages(), ms(10));
}

#[test]
#[ignore = "needs python3 with scrapy"]
fn with_the_documented_scrapy_settings_two_paused_shops_do_not_stall_28_others() {
    let python = python("scrapy");
    let is_paused = |hit: &Hit| ["shop0.test", "shop1.test"].contains(&hit.host());
    // The two paused shops have the most pages. The others' first pages are held until Scrapy has
    // queued those.
    let site = Site::with_rules("", move |hit| {
        match hit.path()[1..].parse::<usize>().unwrap() {
            0 if is_paused(hit) => links(1..100),
            _ if is_paused(hit) => Reply::status(429).header("Retry-After", "3600"),
            0 => links(1..2).held(),
            page => links((page + 1..10).take(1)),
        }
    });
    let setup = Setup::new("");
    let starts: Vec<String> = (0..30)
        .map(|shop| site.url_at(&format!("https://shop{shop}.test"), "/0"))
        .collect();
    let settings = repository_file("docs/recipes/scrapy_settings.py");
    let mut command = setup.command(&["run", "--", &python, &script("spider.py"), &settings]);
    let mut run = Process::spawn(
        command
            .args(starts)
            .stdout(std::process::Stdio::null())
            .stderr(std::process::Stdio::null()),
    );
    let is_done = || site.pages().iter().filter(|hit| !is_paused(hit)).count() == 28 * 10;
    let waited = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
        eventually("the two pauses", || {
            site.pages().iter().filter(|hit| is_paused(hit)).count() >= 2 * 2
        });
        site.release("/0");
        eventually("the other shops' pages", is_done);
    }));
    // Scrapy handles INT and TERM by waiting for the two paused shops, and under nohup it ignores
    // HUP. So it is ended with USR1.
    run.signal(Signal::USR1);
    let code = run.exit_code();
    waited.unwrap();
    assert_eq!(code, Some(128 + Signal::USR1.as_raw()));
    assert_eq!(
        site.pages().iter().filter(|hit| is_paused(hit)).count(),
        2 * 2
    );
}

#[test]
#[ignore = "needs chromium and python3 with playwright"]
fn playwright_loads_a_page_with_40_assets_by_the_documented_recipe() {
    let python = python("playwright");
    let chromium = program("chromium", &["--version"]);
    let mut page = String::from("<!doctype html><body data-loaded=0><img src=/logo.png>");
    for asset in 0..40 {
        write!(page, "<script src=/{asset}.js></script>").unwrap();
    }
    let site = Site::with_rules("", move |hit| match hit.path() {
        "/" => Reply::new(200, page.clone()).header("Content-Type", "text/html"),
        _ => Reply::new(200, "document.body.dataset.loaded++")
            .header("Content-Type", "text/javascript"),
    });
    let setup = Setup::new(&format!("pace.delay = '100ms'\n{NO_PUBLIC_HOSTS}"));
    setup.write(
        "browser",
        format!("#!/bin/sh\nexec {chromium} '{OFFLINE_CHROMIUM}' \"$@\"\n"),
    );
    std::fs::set_permissions(setup.path("browser"), PermissionsExt::from_mode(0o755)).unwrap();
    let mut command = setup.command(&[
        "run",
        "--",
        &python,
        &repository_file("docs/recipes/browse.py"),
        &site.url("/"),
    ]);
    let finished = finish(command.env("CHROMIUM", setup.path("browser")));

    assert!(
        finished
            .assert_exit(0)
            .stdout
            .contains(r#"data-loaded="40""#),
        "{finished:#?}"
    );
    assert_spaced(&site.pages(), ms(100));
    assert!(!site.paths().contains(&"/logo.png".into()));
    let is_honest =
        |hit: &Hit| hit.header("user-agent") == Some(AGENT) && hit.header("sec-ch-ua").is_none();
    assert!(site.hits().iter().all(is_honest));
}

/// A browser calls home by itself. This keeps the proxy from looking anything up on its behalf.
const NO_PUBLIC_HOSTS: &str =
    "[[site]]\nhosts = ['*.com', '*.net', '*.org', '*.goog', '*.google', '*.dev']\nblock = true";
