//! Passthrough hosts, and a parent proxy.

use crate::support::*;

const OWN: &str =
    "[[site]]\nhosts = ['cdn.test']\npassthrough = true\nreason = 'Our own storage'\n";

#[test]
fn a_passthrough_host_gets_no_manners_and_no_interception() {
    let site = Site::with_rules("Disallow: /", |_| Reply::status(429));
    let proxy = Courtesy::start(&format!("pace.delay = '1h'\n{OWN}"));
    // From here on the test's client trusts the site's own CA, and not the proxy's.
    proxy
        .setup
        .write("state/certs/ca.pem", proxy.setup.read("sites.pem"));
    for host in ["https://cdn.test", "http://cdn.test"] {
        let answer = proxy.get_with(
            &site.url_at(host, "/file"),
            "User-Agent: Uploader\r\nFrom: me\r\n",
        );
        assert_eq!(
            (answer.status, answer.header("courtesy-attempts")),
            (429, None)
        );
    }
    assert_eq!(site.paths(), ["/file"; 2]);
    assert!(site.hits().iter().all(
        |hit| (hit.header("user-agent"), hit.header("from")) == (Some("Uploader"), Some("me"))
    ));
}

#[test]
fn the_passthrough_flag_needs_no_entry() {
    let site = Site::with_rules("Disallow: /", |_| Reply::ok());
    let setup = Setup::new("");
    let command = setup.command(&[
        "serve",
        "--passthrough",
        "cdn.test",
        "--passthrough",
        "other.test",
    ]);
    let proxy = setup.serve_with(command);
    let status = |host| proxy.get(&site.url_at(host, "/file")).status;
    assert_eq!(
        ["http://cdn.test", "http://other.test", "http://shop.test"].map(status),
        [200, 200, 403]
    );
    assert_eq!(site.paths(), ["/file", "/file", "/robots.txt"]);
}

#[test]
fn passthrough_yields_to_the_guard_and_to_blocks() {
    let site = Site::plain();
    let guarded = Courtesy::start(&format!("upstream.allow_networks = []\n{OWN}"));
    let connect = format!("CONNECT cdn.test:{} HTTP/1.1\r\n\r\n", site.port);
    guarded
        .connect()
        .send(connect)
        .answer()
        .assert_refused(403, "address_forbidden");
    guarded
        .get(&site.url_at("http://cdn.test", "/"))
        .assert_refused(403, "address_forbidden");
    let blocked = Courtesy::start(&format!("{OWN}[[site]]\nhosts = ['*.test']\nblock = true"));
    blocked
        .get(&site.url_at("https://cdn.test", "/"))
        .assert_refused(403, "site_blocked");
    assert!(site.hits().is_empty());
}

/// A parent that wants `me:p@ss`. It answers plain requests itself, and tunnels to loopback.
fn parent() -> Site {
    Site::start(
        |hit| match (hit.header("proxy-authorization"), hit.word(0)) {
            (Some("Basic bWU6cEBzcw=="), "CONNECT") => {
                Reply::tunnel(hit.path().rsplit_once(':').unwrap().1.parse().unwrap())
            }
            (Some("Basic bWU6cEBzcw=="), _) => Reply::rules("Disallow: /private"),
            _ => Reply::status(407),
        },
    )
}

#[test]
fn with_a_parent_every_request_goes_through_it_and_its_password_no_further() {
    let site = Site::with_rules("Disallow: /private", |_| Reply::ok());
    let parent = parent();
    let proxy = Courtesy::start(&format!(
        "upstream.proxy = 'http://me:p%40ss@127.0.0.1:{}'",
        parent.port
    ));
    for host in ["https://shop.test", "http://shop.test"] {
        proxy.get(&site.url_at(host, "/a")).assert_forwarded(200, 1);
        proxy
            .get(&site.url_at(host, "/private"))
            .assert_refused(403, "robots_disallowed");
    }
    let plain = |path| site.url_at("http://shop.test", path);
    assert_eq!(
        parent.paths(),
        [
            format!("shop.test:{}", site.port),
            plain("/robots.txt"),
            plain("/a")
        ]
    );
    assert_eq!(site.paths(), ["/robots.txt", "/a"]);
    assert!(
        site.hits()
            .iter()
            .all(|hit| hit.header("proxy-authorization").is_none())
    );
}

#[test]
fn the_target_is_judged_first_and_the_parent_is_exempt() {
    let parent = parent();
    let settings = format!(
        "upstream.proxy = 'http://me:p%40ss@127.0.0.1:{}'\nupstream.allow_networks = ['127.0.0.2']",
        parent.port
    );
    let proxy = Courtesy::start(&settings);
    proxy
        .get("http://shop.test:80/")
        .assert_refused(403, "address_forbidden");
    assert!(parent.hits().is_empty());
    proxy.get("http://127.0.0.2:80/").assert_forwarded(200, 1);
}

#[test]
fn a_parents_refusal_is_not_taken_for_a_site_without_rules() {
    let site = Site::plain();
    let parent = parent();
    let proxy = Courtesy::start(&format!(
        "upstream.proxy = 'http://me:hunter2@127.0.0.1:{}'",
        parent.port
    ));
    for host in ["https://shop.test", "http://shop.test"] {
        assert!(
            proxy
                .get(&site.url_at(host, "/"))
                .assert_refused(502, "upstream_connect")
                .contains("407")
        );
    }
    assert!(parent.hits().len() == 2 && !proxy.log().contains("hunter2"));
}

#[test]
fn no_parent_is_taken_from_the_environment() {
    let site = Site::plain();
    let parent = parent();
    let setup = Setup::new("");
    let mut command = setup.command(&["serve"]);
    command.envs(
        ["HTTPS_PROXY", "https_proxy"].map(|name| (name, parent.url_at("http://127.0.0.1", ""))),
    );
    setup
        .serve_with(command)
        .get(&site.url("/"))
        .assert_forwarded(200, 1);
    assert!(parent.hits().is_empty());
}
