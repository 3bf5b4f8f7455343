//! Browsers, under their drivers.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use super::*;

/// The command line that drives a browser, without the steps to take.
pub struct Driver(Vec<String>);

impl Driver {
    pub fn python(module: &str, browser: &str) -> Self {
        let script = script("browse.py");
        Self(vec![python(module), script, module.into(), path(browser)])
    }

    pub fn node(driver: &str, browser: &str) -> Self {
        Self::node_script("browse.cjs", driver, browser)
    }

    fn node_script(file: &str, driver: &str, browser: &str) -> Self {
        let node = program("node", &["--version"]);
        Self(vec![node, script(file), driver.into(), path(browser)])
    }

    /// Each way in which the shims start a browser. They are run one at a time, to spare the CPU.
    fn all() -> [Self; 6] {
        [
            Self::python("playwright", "chromium"),
            Self::node("playwright", "chromium"),
            Self::node("puppeteer", "chromium"),
            Self::node("puppeteer", "firefox-esr"),
            Self::python("selenium", "chromium"),
            Self::python("selenium", "firefox-esr"),
        ]
    }

    /// Appends this command line and `steps` to `command`, and runs that.
    pub fn finish(&self, command: &mut Command, steps: &[&str]) -> Finished {
        if self.0[2] == "selenium" {
            let drivers = ["chromedriver", "geckodriver"].map(path);
            command.env("SE_CHROMEDRIVER", &drivers[0]);
            command.env("SE_GECKODRIVER", &drivers[1]);
        }
        command.envs(env::var_os("NODE_PATH").map(|path| ("NODE_PATH", path)));
        // On this desktop, Chromium reads no proxy variable.
        command.env("XDG_CURRENT_DESKTOP", "GNOME");
        finish(command.args(&self.0).args(steps))
    }

    pub fn under_run(&self, setup: &Setup, steps: &[&str]) -> Finished {
        self.finish(&mut setup.command(&["run", "--no-capture", "--"]), steps)
    }
}

/// The absolute path of the program `name`.
pub fn path(name: &str) -> String {
    let program = program(name, &["--version"]);
    let folders: Vec<PathBuf> = env::split_paths(&env::var_os("PATH").unwrap()).collect();
    let mut paths = folders.iter().map(|folder| folder.join(&program));
    let path = paths.find(|path| path.is_file()).unwrap();
    path.display().to_string()
}

/// The statuses of the pages that were loaded.
#[track_caller]
pub fn page_statuses(finished: &Finished) -> Vec<&str> {
    statuses(&finished.assert_exit(0).stdout)
}

/// The site's hits, without the icon that a browser may ask for at any time.
fn pages(site: &Site) -> Vec<Hit> {
    let mut pages = site.pages();
    pages.retain(|hit| hit.path() != "/favicon.ico");
    pages
}

/// A row of the matrix. `pause` is in seconds, and outlasts the driver's default deadline.
fn assert_browses_politely(driver: &Driver, pause: u64) {
    let site = strict_site(pause);
    let setup = Setup::new(&format!(
        "server.state_dir = \"the crawler's state\"{NO_PUBLIC_HOSTS}"
    ));
    let users_store = setup.path(".pki/nssdb");
    fs::create_dir_all(&users_store).unwrap();
    let urls = ["/a", "/private", "/busy", "/b"].map(|path| site.url(path));
    let finished = driver.under_run(&setup, &urls.each_ref().map(String::as_str));

    let expected = ["200", "403", "200", "200"];
    assert_eq!(page_statuses(&finished), expected, "{finished:#?}");
    assert!(finished.stdout.contains("Disallow: /private"));
    // The browser's background requests were neither sent on to their blocked hosts nor counted.
    for clutter in [
        "site_blocked",
        "background",
        "google",
        "gstatic",
        "mozilla",
        "certificate",
    ] {
        assert!(!finished.stderr.contains(clutter), "{finished:#?}");
    }
    let pages = pages(&site);
    let paths: Vec<&str> = pages.iter().map(Hit::path).collect();
    assert_eq!(paths, ["/a", "/busy", "/busy", "/b"]);
    assert_spaced(&site.pages(), ms(200));
    assert_spaced(&pages[1..3], ms(pause * 1000));
    for hit in site.hits() {
        assert_eq!(hit.header("user-agent"), Some(AGENT));
        assert_eq!(hit.header("sec-ch-ua"), None);
    }
    assert!(!holds_our_ca(&users_store));
}

/// Whether any file in the NSS store `folder` has our CA's name in it.
fn holds_our_ca(folder: &Path) -> bool {
    fs::read_dir(folder).unwrap().any(|file| {
        let bytes = fs::read(file.unwrap().path()).unwrap_or_default();
        String::from_utf8_lossy(&bytes).contains("Courtesy CA")
    })
}

#[test]
#[ignore = "needs chromium, python3 with playwright, and node with playwright-core"]
fn playwright_for_python_and_for_node() {
    in_namespace(|| {
        let drivers = [Driver::python, Driver::node].map(|new| new("playwright", "chromium"));
        each(&drivers, |driver| assert_browses_politely(driver, 35));
    });
}

#[test]
#[ignore = "needs chromium, python3 with playwright, and node with playwright-core"]
fn playwrights_own_http_client_goes_through_the_proxy() {
    in_namespace(|| {
        for new in [Driver::python, Driver::node] {
            let site = strict_site(1);
            let urls = ["https://shop.test", "http://shop.test"]
                .map(|origin| ["/a", "/private"].map(|path| site.url_at(origin, path)));
            let mut steps = vec!["use_request"];
            steps.extend(urls.iter().flatten().map(String::as_str));
            let setup = Setup::new(NO_PUBLIC_HOSTS);
            let finished = new("playwright", "chromium").under_run(&setup, &steps);
            let expected = ["200", "403", "200", "403"];
            assert_eq!(page_statuses(&finished), expected, "{finished:#?}");
            assert_eq!(site.paths(), ["/robots.txt", "/a", "/robots.txt", "/a"]);
        }
    });
}

#[test]
#[ignore = "needs chromium, firefox-esr, python3 with playwright, and node with both drivers"]
fn a_pause_outlasts_neither_playwrights_http_client_nor_puppeteers_protocol() {
    in_namespace(|| {
        let cases = [
            (Driver::python("playwright", "chromium"), "use_request", 32),
            (Driver::node("playwright", "chromium"), "use_request", 32),
            (
                Driver::node("puppeteer", "chromium"),
                "hurry_protocol_timeout",
                17,
            ),
            (
                Driver::node("puppeteer", "firefox-esr"),
                "hurry_protocol_timeout",
                17,
            ),
        ];
        each(&cases, |(driver, step, pause)| {
            let site = strict_site(*pause);
            let finished =
                driver.under_run(&Setup::new(NO_PUBLIC_HOSTS), &[step, &site.url("/busy")]);
            assert_eq!(page_statuses(&finished), ["200"], "{finished:#?}");
        });
    });
}

#[test]
#[ignore = "needs chromium, and node with crawlee and playwright-core"]
fn crawlees_playwright_crawler() {
    in_namespace(|| {
        let driver = Driver::node_script("crawlee_browser.cjs", "crawlee", "chromium");
        assert_browses_politely(&driver, 65);
    });
}

#[test]
#[ignore = "needs chromium, firefox-esr, and node with puppeteer-core"]
fn puppeteer_with_chromium_and_with_firefox() {
    in_namespace(|| {
        let drivers = [
            Driver::node("puppeteer-esm", "chromium"),
            Driver::node("puppeteer", "firefox-esr"),
        ];
        each(&drivers, |driver| assert_browses_politely(driver, 35));
    });
}

#[test]
#[ignore = "needs chromium, firefox-esr, their drivers, and python3 with selenium"]
fn selenium_with_chromium_and_with_firefox() {
    in_namespace(|| {
        let drivers = ["chromium", "firefox-esr"].map(|name| Driver::python("selenium", name));
        each(&drivers, |driver| assert_browses_politely(driver, 123));
    });
}

#[test]
#[ignore = "needs chromium, firefox-esr, and all their drivers"]
fn a_browser_trusts_our_ca_and_still_rejects_another() {
    in_namespace(|| {
        let site = Site::plain();
        let setup = Setup::new(&format!(
            "[[site]]\nhosts = ['cdn.test']\npassthrough = true\nreason = 'Ours'{NO_PUBLIC_HOSTS}"
        ));
        let urls = [&*site.url("/"), &site.url_at("https://cdn.test", "/")];
        for driver in Driver::all() {
            let mut command = setup.command(&["run", "--"]);
            let finished = driver.finish(command.env("CHECK_CERTIFICATES", "1"), &urls);
            assert_eq!(page_statuses(&finished)[..1], ["200"], "{finished:#?}");
            let errors = [
                "ERR_CERT_AUTHORITY_INVALID",
                "SEC_ERROR_UNKNOWN_ISSUER",
                "InsecureCertificateException",
            ];
            let is_rejected = errors.iter().any(|error| finished.stdout.contains(error));
            assert!(is_rejected, "{finished:#?}");
        }
        assert!(site.hits().iter().all(|hit| hit.host() == "shop.test"));
    });
}

#[test]
#[ignore = "needs chromium, firefox-esr, and all their drivers"]
fn a_browser_logs_in_to_a_gateway_over_https_and_plain_http() {
    in_namespace(|| {
        let gateway = Courtesy::start(&(client_entry("me", "") + NO_PUBLIC_HOSTS));
        let laptop = Setup::new("");
        laptop.write("team.pem", gateway.ca_pem());
        let proxy = format!("http://me:me-token@{}", gateway.address);
        for driver in Driver::all() {
            let site = Site::plain();
            let plain = ["/b", "/c"].map(|path| site.url_at("http://shop.test", path));
            let mut command = laptop.unconfigured(&["run", "--proxy", &proxy, "--ca", "team.pem"]);
            command.arg("--").env("CHECK_CERTIFICATES", "1");
            let finished = driver.finish(&mut command, &[&site.url("/a"), &plain[0], &plain[1]]);
            assert_eq!(page_statuses(&finished), ["200"; 3], "{finished:#?}");
            for hit in site.hits() {
                assert_eq!(hit.header("user-agent"), Some(AGENT));
                assert_eq!(hit.header("proxy-authorization"), None);
            }
        }
    });
}

#[test]
#[ignore = "needs chromium, firefox-esr, and node with puppeteer-core"]
fn a_firefox_profile_that_the_user_keeps_gains_neither_our_ca_nor_our_proxy() {
    in_namespace(|| {
        let setup = Setup::new(NO_PUBLIC_HOSTS);
        let profile = setup.path("profile");
        fs::create_dir(&profile).unwrap();
        let mut command = setup.command(&["run", "--"]);
        command.env("PROFILE", &profile);
        let driver = Driver::node("puppeteer", "firefox-esr");
        driver.finish(&mut command, &[]).assert_exit(0);
        assert!(!holds_our_ca(&profile));
        assert!(
            !setup
                .read("profile/prefs.js")
                .contains("network.proxy.http")
        );
    });
}

#[test]
#[ignore = "needs chromium, firefox-esr, and all their drivers"]
fn a_scripts_own_deadline_and_the_wait_for_a_selector_stay_as_they_are() {
    in_namespace(|| {
        let browse = |driver: &Driver, first_steps: &[&str]| {
            let site = strict_site(600);
            let url = site.url("/busy");
            let steps = [first_steps, &["set_deadline", &url]].concat();
            driver
                .under_run(&Setup::new(NO_PUBLIC_HOSTS), &steps)
                .stdout
        };
        let drivers = [
            Driver::python("playwright", "chromium"),
            Driver::node("playwright", "chromium"),
            Driver::node("puppeteer", "chromium"),
        ];
        each(&drivers, |driver| {
            let errors = browse(driver, &["wait_for_selector"]).replace(" ms", "ms");
            assert!(errors.contains(" 30000ms exceeded"), "{errors}");
            assert!(errors.contains(" 1500ms exceeded"), "{errors}");
        });
        each(&drivers[..2], |driver| {
            let errors = browse(driver, &["use_request"]);
            assert!(errors.contains(" 1500ms exceeded"), "{errors}");
        });
        let errors = browse(&Driver::python("selenium", "firefox-esr"), &[]);
        assert!(errors.contains("timed out after 1500 ms"), "{errors}");
    });
}

/// A site whose front page has 20 scripts and 20 images, and counts the scripts that have run.
fn site_with_40_assets(rules: &'static str) -> Site {
    let assets =
        (0..20).map(|index| format!("<script src=/{index}.js></script><img src=/{index}.png>"));
    let page = "<!doctype html><link rel=icon href=data:,><body data-run=0>".to_owned()
        + &assets.collect::<String>();
    Site::with_rules(rules, move |hit| match hit.path() {
        "/" => Reply::new(200, page.clone()).header("Content-Type", "text/html"),
        // A browser may ask again for a preloaded image that it could not decode.
        path if path.contains(".png") => {
            Reply::new(200, "<svg xmlns='http://www.w3.org/2000/svg'/>")
                .header("Content-Type", "image/svg+xml")
        }
        _ => {
            Reply::new(200, "document.body.dataset.run++").header("Content-Type", "text/javascript")
        }
    })
}

#[test]
#[ignore = "needs chromium, firefox-esr, python3 with playwright, and node with puppeteer-core"]
fn with_no_pace_named_a_pages_40_assets_do_not_wait_for_the_gap() {
    in_namespace(|| {
        let drivers = [
            Driver::python("playwright", "chromium"),
            Driver::node("puppeteer", "firefox-esr"),
        ];
        for driver in &drivers {
            for origin in ["https://shop.test", "http://shop.test"] {
                let site = site_with_40_assets("");
                let setup = Setup::new(NO_PUBLIC_HOSTS).with_default_delay();
                let finished = driver.under_run(&setup, &[&site.url_at(origin, "/")]);
                assert!(
                    finished.stdout.contains(r#"data-run="20""#),
                    "{finished:#?}"
                );
                assert!(!finished.stderr.contains("--skip"), "{finished:#?}");
                // At the default gap, these would span 40 s.
                let pages = site.pages();
                assert_eq!(pages.len(), 41, "{:?}", site.paths());
                assert!(pages[40].arrived - pages[0].arrived < ms(25_000));
            }
        }
    });
}

#[test]
#[ignore = "needs chromium, and python3 with playwright"]
fn with_a_crawl_delay_every_asset_keeps_it_and_the_summary_suggests_skip() {
    in_namespace(|| {
        for (flags, requests) in [(&[][..], 41), (&["--skip", "image"], 21)] {
            let site = site_with_40_assets("Crawl-delay: 0.2");
            let setup = Setup::new(NO_PUBLIC_HOSTS);
            let mut command = setup.command(&[&["run"], flags, &["--"]].concat());
            let finished =
                Driver::python("playwright", "chromium").finish(&mut command, &[&site.url("/")]);
            assert!(
                finished.stdout.contains(r#"data-run="20""#),
                "{finished:#?}"
            );
            assert_eq!(site.pages().len(), requests);
            assert_spaced(&site.pages(), ms(200));
            assert_eq!(
                finished.stderr.contains("--skip image"),
                flags.is_empty(),
                "{finished:#?}"
            );
        }
    });
}
