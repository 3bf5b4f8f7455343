//! Programs that ignore the proxy variables, under `run --capture`. [`by_default`] has plain `run`.
#![cfg(target_os = "linux")]

mod by_default;
mod probes;

use std::process::Command;

use super::*;

const COURTESY: &str = env!("CARGO_BIN_EXE_courtesy");
/// Runs a command as user 1000, which leaves it no capabilities.
const UNPRIVILEGED: [&str; 3] = ["unshare", "--map-user=1000", "--map-group=1000"];

const PRIVATE: &str = "10.0.0.1";

/// Gives loopback another address, inside a test's namespace.
fn add_address(ip: &str) {
    finish(bare("ip").args(["address", "add", ip, "dev", "lo"])).assert_exit(0);
}

/// A row of the matrix. The site has a random port, which `--capture-port` names.
fn under_capture(program: &str, arguments: &[&str]) {
    assert_polite(9, |urls| {
        let port = url::Url::parse(urls[0]).unwrap().port().unwrap();
        let run = ["run", "--capture-port", &port.to_string(), "--", program];
        Setup::new("").run(&[&run, arguments, urls].concat())
    });
}

/// A site at `address` that forbids `/private`.
fn site_at(address: &str) -> Site {
    Site::at(address, |hit| {
        if hit.is_robots() {
            Reply::rules("Disallow: /private")
        } else {
            Reply::ok()
        }
    })
}

/// The command line for a scenario of direct.py. With `-I`, Python loads no shim.
fn direct(scenario: &[&str]) -> Vec<String> {
    let start = [python("ssl"), "-I".into(), script("direct.py")];
    let scenario = scenario.iter().map(ToString::to_string);
    start.into_iter().chain(scenario).collect()
}

/// `courtesy run --capture FLAGS` with a scenario of direct.py.
fn capturing(setup: &Setup, flags: &[&str], scenario: &[&str]) -> Command {
    let mut command = setup.command(&["run", "--capture"]);
    command.args(flags).arg("--").args(direct(scenario));
    command
}

/// Runs a scenario to its end with the usual settings, and returns what it printed.
#[track_caller]
fn output_of(scenario: &[&str]) -> String {
    let finished = finish(&mut capturing(&Setup::new(""), &[], scenario));
    finished.assert_exit(0).stdout.clone()
}

/// Runs `courtesy run FLAGS -- SCRAPER` as the last arguments of the command `wrapper`.
fn wrapped(
    setup: &Setup,
    wrapper: &[impl AsRef<str>],
    flags: &[&str],
    scraper: &[impl AsRef<str>],
) -> Finished {
    finish(
        bare(wrapper[0].as_ref())
            .args(wrapper[1..].iter().map(AsRef::as_ref))
            .args([COURTESY, "run", "--config=courtesy.toml"])
            .args(flags)
            .arg("--")
            .args(scraper.iter().map(AsRef::as_ref))
            .current_dir(setup.path("")),
    )
}

#[track_caller]
fn assert_saw_only_us(site: &Site, paths: &[&str]) {
    assert_eq!(site.paths(), paths);
    for hit in site.hits() {
        assert_eq!(hit.header("user-agent"), Some(AGENT));
    }
}

#[test]
#[ignore = "needs go, unshare and ip"]
fn a_static_go_binary_with_its_own_transport() {
    in_namespace(|| under_capture(&build_go("direct"), &[]));
}

#[test]
#[ignore = "needs python3, unshare and ip"]
fn isolated_python_with_http_client() {
    in_namespace(|| under_capture(&python("ssl"), &["-I", &script("direct.py"), "fetch"]));
}

#[test]
#[ignore = "needs php, unshare and ip"]
fn php_file_get_contents() {
    in_namespace(|| under_capture(&program("php", &["-v"]), &["-n", &script("direct.php")]));
}

#[test]
#[ignore = "needs httrack, unshare and ip"]
fn httrack() {
    in_namespace(|| {
        let httrack = program("httrack", &["--version"]);
        // On any port but 443, httrack puts the port in its SNI.
        let site = Site::at("127.0.0.1:8443", |hit| match (hit.path(), hit.repeat) {
            ("/robots.txt", _) => Reply::rules("Disallow: /private"),
            ("/busy", 0) => Reply::status(429).header("Retry-After", "9"),
            _ => Reply::ok(),
        });
        let setup = Setup::new("");
        // It ignores robots.txt, and gives up for good after 5 s of silence.
        let options = ["--robots=0", "--timeout=5", "--retries=0", "-q"];
        let mut command = setup.command(&["run", "--capture", "--", &httrack]);
        let urls = ["a", "private", "busy"].map(|page| site.url(&format!("/{page}")));
        finish(command.args(urls).args(options)).assert_exit(0);

        let log = setup.read("hts-log.txt");
        assert!(log.contains("(403)"), "{log}");
        for page in ["a", "busy"] {
            assert!(
                setup
                    .read(&format!("shop.test_8443/{page}.html"))
                    .contains("page")
            );
        }
        let mut paths = site.paths();
        paths.sort();
        assert_eq!(paths, ["/a", "/busy", "/busy", "/robots.txt"]);
        let is_ours = |hit: &Hit| hit.header("user-agent") == Some(AGENT);
        assert!(site.hits().iter().all(is_ours));
    });
}

#[test]
#[ignore = "needs python3, unshare and ip"]
fn the_variables_choose_the_mode_unless_they_are_empty_or_false() {
    in_namespace(|| {
        add_address(PRIVATE);
        let _sites = ["127.0.0.1:80", "10.0.0.1:80", "10.0.0.1:9002"].map(site_at);
        let urls = ["shop.test", "10.0.0.1", "10.0.0.1:9002"];
        for (name, value, expected) in [
            ("COURTESY_CAPTURE", "1", ["403", "403", "200"]),
            ("COURTESY_CAPTURE", "false", ["403", "200", "200"]),
            ("COURTESY_CAPTURE_PORT", "9001, 9002", ["403", "403", "403"]),
            ("COURTESY_CAPTURE_PORT", "", ["403", "200", "200"]),
            ("COURTESY_NO_CAPTURE", "1", ["200", "200", "200"]),
            ("COURTESY_NO_CAPTURE", "", ["403", "200", "200"]),
        ] {
            let setup = Setup::new("");
            let mut command = setup.command(&["run", "--"]);
            command.env(name, value).args(direct(&["fetch"]));
            let finished = finish(command.args(urls.map(|it| format!("http://{it}/private"))));
            assert_eq!(statuses(&finished.stdout), expected, "{name} {finished:#?}");
        }
    });
}

#[test]
fn capture_and_no_capture_together_are_a_usage_error() {
    let finished = Setup::new("").run(&["run", "--capture", "--no-capture", "--", "echo", "ran"]);
    assert!(finished.assert_exit(2).stdout.is_empty());
    assert!(finished.stderr.contains("contradicts"));
}

#[test]
fn a_bad_port_is_a_usage_error() {
    for port in ["0", "65536", "https"] {
        let finished = Setup::new("").run(&["run", "--capture-port", port, "--", "echo", "ran"]);
        assert!(finished.assert_exit(2).stdout.is_empty());
        assert!(finished.stderr.contains("give a port from 1 to 65535"));
    }
}

#[test]
#[ignore = "needs python3, unshare and ip"]
fn a_local_service_is_left_alone_unless_its_network_is_allowed() {
    in_namespace(|| {
        let local = site_at("127.0.0.1:8080");
        let crawled = site_at("127.0.0.2:8080");
        let setup = Setup::new("upstream.allow_networks = ['127.0.0.2']");
        let urls = [
            "http://localhost:8080/private",
            "http://127.0.0.2:8080/private",
        ];
        let finished = finish(capturing(&setup, &[], &["fetch"]).args(urls));
        assert_eq!(statuses(&finished.assert_exit(0).stdout), ["200", "403"]);
        assert_eq!(local.paths(), ["/private"]);
        assert_saw_only_us(&crawled, &["/robots.txt"]);
    });
}

#[test]
#[ignore = "needs python3, unshare and ip"]
fn threads_children_and_orphans_are_captured() {
    in_namespace(|| {
        let site = site_at("127.0.0.1:80");
        let output = output_of(&["threads_and_children", "http://shop.test/private"]);
        assert_eq!(statuses(&output), ["403"; 42]);
        assert_saw_only_us(&site, &["/robots.txt"]);
    });
}

#[test]
#[ignore = "needs python3, unshare and ip"]
fn every_kind_of_tcp_socket_is_captured_and_goes_by_its_address_if_it_names_no_host() {
    in_namespace(|| {
        let sites = ["127.0.0.1:80", "[::1]:80"].map(site_at);
        let output = output_of(&["every_kind_of_socket"]);
        assert_eq!(output, "403 403 403 403\n".repeat(3));
        for site in &sites {
            assert_saw_only_us(site, &["/robots.txt"]);
        }
    });
}

#[test]
#[ignore = "needs python3, unshare and ip"]
fn a_proxy_that_the_scraper_names_itself_is_replaced() {
    in_namespace(|| {
        let their_proxy = site_at("127.0.0.1:8080");
        let site = site_at("127.0.0.1:443");
        assert_eq!(output_of(&["own_proxy"]), "200\n200\n");
        assert_saw_only_us(&site, &["/robots.txt", "/a", "/robots.txt", "/b"]);
        assert!(their_proxy.hits().is_empty());
    });
}

#[test]
#[ignore = "needs python3, unshare and ip"]
fn a_body_that_breaks_off_reaches_the_scraper_as_a_reset() {
    in_namespace(|| {
        let _site = Site::at("127.0.0.1:80", |hit| {
            if hit.is_robots() {
                Reply::rules("")
            } else {
                Reply::raw("HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n4\r\nhalf\r\n")
            }
        });
        assert_eq!(output_of(&["read_to_end"]), "read ECONNRESET\n");
    });
}

#[test]
#[ignore = "needs python3, unshare and ip"]
fn past_the_limit_a_connection_is_refused_until_others_close() {
    in_namespace(|| {
        let _site = site_at("127.0.0.1:80");
        let limited = ["prlimit", "--nofile=128"];
        let finished = wrapped(
            &Setup::new(""),
            &limited,
            &["--capture"],
            &direct(&["too_many"]),
        );
        assert_eq!(finished.assert_exit(0).stdout, "19\n403\n");
        assert!(finished.stderr.contains("raise the limit on open files"));
    });
}

#[test]
#[ignore = "needs python3, unshare and ip"]
fn udp_reaches_port_53_but_no_captured_port() {
    in_namespace(|| {
        assert_eq!(
            output_of(&["datagrams", "443"]),
            "sendto EPERM\nsendmsg EPERM\nsendmmsg EPERM\n\
             own address 127.0.0.1\nsend EPIPE\narrived 0\n"
        );
        assert_eq!(
            output_of(&["datagrams", "53"]),
            "sendto ok\nsendmsg ok\nsendmmsg ok\nown address 127.0.0.1\nsend ok\narrived 4\n"
        );
    });
}

#[test]
#[ignore = "needs python3, unshare and ip"]
fn fast_open_and_io_uring_are_refused() {
    in_namespace(|| {
        let site = site_at("127.0.0.1:80");
        assert_eq!(
            output_of(&["without_connect"]),
            "sendto ENOTSUP\nsendmsg ENOTSUP\nio_uring ENOSYS\n"
        );
        site.wait_until_disconnected();
        assert!(site.hits().is_empty());
    });
}

#[test]
#[ignore = "needs python3, unshare and ip"]
fn it_needs_neither_root_nor_any_capability() {
    in_namespace(|| {
        let site = site_at("127.0.0.1:443");
        let show = r#"id -u && grep CapEff "/proc/$PPID/status" && exec "$@""#;
        let mut scraper = Vec::from(["sh", "-c", show, "sh"].map(String::from));
        scraper.extend(direct(&["fetch", "https://shop.test/a"]));
        let finished = wrapped(&Setup::new(""), &UNPRIVILEGED, &["--capture"], &scraper);
        assert_eq!(
            finished.assert_exit(0).stdout,
            "1000\nCapEff:\t0000000000000000\npage\nstatus 200\n"
        );
        assert_saw_only_us(&site, &["/robots.txt", "/a"]);
    });
}

#[test]
#[ignore = "needs python3, unshare and ip"]
fn where_the_kernel_refuses_capture_only_a_plain_run_starts_the_scraper() {
    in_namespace(|| {
        // The outer run's variables would make the inner one stop for another reason.
        let supervised = [COURTESY, "run", "--state-dir=outer", "--contact=a@b.test"];
        let supervised = [&supervised[..], &["--", "env", "-i"]].concat();
        let yama = r#"cd /proc/sys && mount -t tmpfs none kernel && mkdir kernel/yama &&
            echo 3 > kernel/yama/ptrace_scope && cd "$OLDPWD" && exec "$@""#;
        let yama = ["unshare", "-m", "sh", "-c", yama, "sh"];
        for (wrapper, cause) in [
            (&supervised[..], "already supervises this one"),
            (&yama, "ptrace_scope is 3"),
            (&["unshare", "--pid", "--fork"], "without a /proc"),
        ] {
            for (flags, code, output) in [(&["--capture"][..], 1, ""), (&[], 0, "ran\n")] {
                let finished = wrapped(&Setup::new(""), wrapper, flags, &["/bin/echo", "ran"]);
                assert_eq!(finished.assert_exit(code).stdout, output);
                assert_eq!(finished.stderr.matches(cause).count(), 1, "{finished:#?}");
            }
        }
    });
}

#[test]
#[ignore = "needs python3, unshare and ip"]
fn a_gateway_gets_the_credentials_of_its_url() {
    in_namespace(|| {
        let site = site_at("127.0.0.1:443");
        let gateway = Courtesy::start(&client_entry("ann", ""));
        let laptop = Setup::new("");
        laptop.write("team.pem", gateway.ca_pem());
        let crawl = |token: &str| {
            let url = format!("http://ann:{token}@{}", gateway.address);
            let flags = ["--proxy", &url, "--ca", "team.pem"];
            let scenario = ["fetch", "https://shop.test/a"];
            finish(&mut capturing(&laptop, &flags, &scenario))
        };
        assert_eq!(statuses(&crawl("ann%2Dtoken").stdout), ["200"]);
        let log = crawl("hunter2").assert_exit(1).stderr.clone();
        assert!(log.contains("answered 407") && !log.contains("hunter2"));
        assert_saw_only_us(&site, &["/robots.txt", "/a"]);
    });
}

#[test]
#[ignore = "needs curl, python3, unshare and ip"]
fn the_proxy_is_told_of_capture_and_of_python_and_is_not_captured_itself() {
    in_namespace(|| {
        let proxy = Site::at("127.0.0.1:8080", |_| Reply::status(403));
        let setup = Setup::new("");
        setup.write("ca.pem", setup.read("sites.pem"));
        let flags = ["--proxy=http://localhost:8080", "--ca=ca.pem"];
        let url = "https://shop.test/";
        finish(&mut capturing(&setup, &flags, &["fetch", url]));
        let curl = program("curl", &["--version"]);
        for option in ["--noproxy *", "--proxy-header User-Agent:curl"] {
            let mut command = setup.command(&["run", "--capture"]);
            command.args(flags).args(["--", &curl, url]);
            finish(command.args(option.split(' ')));
        }

        let hits = proxy.hits();
        let connects = hits.iter().filter(|hit| hit.path() == "shop.test:443");
        let seen: Vec<_> = connects
            .map(|hit| ["user-agent", "courtesy-library"].map(|name| hit.header(name)))
            .collect();
        let expected = [
            [Some("courtesy-capture"), Some("python")],
            [Some("courtesy-capture"), None],
            [Some("curl"), None],
        ];
        assert_eq!(seen, expected);
    });
}
