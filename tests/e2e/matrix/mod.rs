//! The client matrix: real programs, with no proxy or certificate code of their own.
//!
//! Each fetches a page, is refused a forbidden one, rides out a pause that is longer than its read
//! timeout, and shows the site only our identity.

mod browsers;
mod capture;
mod libraries;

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
