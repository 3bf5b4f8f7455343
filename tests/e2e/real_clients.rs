//! Unmodified programs, set up with nothing but the exports that `serve` prints.

use crate::support::*;

/// A site that forbids `/private`, asks for a gap, and throttles `/busy` once.
fn strict_site() -> Site {
    Site::with_rules("Disallow: /private\nCrawl-delay: 0.2", |hit| {
        match (hit.path(), hit.repeat) {
            ("/busy", 0) => Reply::status(429).header("Retry-After", "1"),
            _ => Reply::ok(),
        }
    })
}

fn with_exports(proxy: &Courtesy, command: &[&str]) -> Finished {
    let log = proxy.log();
    let exports: Vec<&str> = log
        .lines()
        .filter(|line| line.trim().starts_with("export "))
        .collect();
    let script = format!("{}\nexec \"$@\"", exports.join("\n"));
    finish(bare("sh").args(["-c", &script, "sh"]).args(command))
}

fn assert_crawls_politely(command: &[&str]) {
    let (site, proxy) = (strict_site(), Courtesy::start(""));
    let urls = ["/a", "/private", "/busy", "/b"].map(|path| site.url(path));
    let finished = with_exports(
        &proxy,
        &[command, &urls.each_ref().map(String::as_str)].concat(),
    );
    let statuses: Vec<&str> = finished
        .assert_exit(0)
        .stdout
        .lines()
        .filter_map(|line| line.strip_prefix("status "))
        .collect();
    assert_eq!(statuses, ["200", "403", "200", "200"]);
    assert!(finished.stdout.contains("Disallow: /private"));

    assert_eq!(site.paths(), ["/robots.txt", "/a", "/busy", "/busy", "/b"]);
    assert_spaced(&site.pages(), ms(200));
    assert_spaced(&site.pages()[1..3], ms(1000));
    assert!(
        site.hits()
            .iter()
            .all(|hit| hit.header("user-agent") == Some(AGENT))
    );
    assert!(!proxy.log().contains("does not trust"));
}

#[test]
fn curl_crawls_politely() {
    if let Some(curl) = program("curl", &["--version"]) {
        assert_crawls_politely(&[&curl, "-sS", "-w", "\nstatus %{http_code}\n"]);
    }
}

#[test]
fn python_requests_crawls_politely() {
    let script = "import requests, sys\nfor url in sys.argv[1:]: r = requests.get(url); print(f'{r.text}\\nstatus {r.status_code}')";
    if let Some(python) = python("requests") {
        assert_crawls_politely(&[&python, "-c", script]);
    }
}

#[test]
fn a_client_that_does_not_trust_the_ca_gives_one_line() {
    let Some(curl) = program("curl", &["--version"]) else {
        return;
    };
    let (site, proxy) = (Site::plain(), Courtesy::start(""));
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
