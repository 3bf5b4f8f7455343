//! Slowing a host, suspending a client, undoing safely, and the list of all that is set.

use std::io::Read;

use serde_json::{Value, json};

use crate::support::*;

const AUDITED: &str = "server.audit_log = 'audit.jsonl'\n";
const SERVICE: &str = "\n[[site]]\nhosts = ['cdn.test']\npassthrough = true\nreason = 'Ours'";

fn post_if(proxy: &Courtesy, route: &str, etag: &str, body: &Value) -> Answer {
    let condition = Some(format!("If-Match: {etag}\r\n")).filter(|_| !etag.is_empty());
    let path = format!("/api/v1/{route}");
    proxy.admin_request(
        "POST",
        &path,
        &condition.unwrap_or_default(),
        &body.to_string(),
    )
}

/// Returns the `ETag`.
#[track_caller]
fn act(proxy: &Courtesy, route: &str, body: &Value) -> String {
    let answer = post_if(proxy, route, "", body);
    assert_eq!(answer.status, 200, "{}", answer.text());
    answer.header("etag").unwrap().to_owned()
}

fn slow(proxy: &Courtesy, delay: &str) {
    act(
        proxy,
        "hosts/shop.test/pace",
        &json!({"delay": delay, "reason": "Asked"}),
    );
}

fn actions(proxy: &Courtesy, count: usize) -> Vec<Value> {
    let read = || {
        proxy
            .audit_lines()
            .into_iter()
            .filter(|it| it["client"] == "admin")
    };
    eventually("the audit lines", || read().count() == count);
    read().collect()
}

#[test]
fn a_pace_binds_held_requests_and_lasts_until_it_is_lifted() {
    let site = Site::with_rules("", |hit| match hit.path() {
        "/first" => Reply::ok().held(),
        _ => Reply::ok(),
    });
    let proxy = Courtesy::start(AUDITED);
    let mut first = proxy.begin("GET", &site.url("/first"), "");
    site.wait_for("/first");
    let mut held = ["/a", "/b"].map(|path| proxy.begin("GET", &site.url(path), ""));
    proxy.wait_until_held("shop.test", 2);
    slow(&proxy, "400ms");
    site.release("/first");
    for connection in held.iter_mut().chain([&mut first]) {
        connection.answer().assert_forwarded(200, 1);
    }
    assert_spaced(&site.pages(), ms(400));

    slow(&proxy, "1h");
    let proxy = proxy.restart(Signal::TERM);
    let mut held = proxy.begin("GET", &site.url("/c"), "");
    proxy.wait_until_held("shop.test", 1);
    let host = proxy.host("shop.test");
    assert_eq!(
        json!([host["gap"], host["gap_source"], host["pace"]["reason"]]),
        json!([3600.0, "operator", "Asked"])
    );
    proxy
        .get(&site.url_at("https://other.test", "/"))
        .assert_forwarded(200, 1);
    act(&proxy, "hosts/shop.test/pace", &json!({"delay": null}));
    held.answer().assert_forwarded(200, 1);
    let shown = |line: &Value| json!([line["action"], line["host"], line["delay"], line["reason"]]);
    let lines = actions(&proxy, 3);
    assert_eq!(shown(&lines[0]), json!(["pace", "shop.test", 0.4, "Asked"]));
    assert_eq!(shown(&lines[2]), json!(["pace", "shop.test", null, null]));
}

#[test]
fn a_pace_never_speeds_a_host_up() {
    let site = Site::with_rules("Crawl-delay: 0.3", |_| Reply::ok());
    let proxy = Courtesy::start("");
    slow(&proxy, "1ms");
    in_parallel(3, |_| {
        proxy.get(&site.url("/")).assert_forwarded(200, 1).status
    });
    assert_spaced(&site.pages(), ms(300));
    assert_eq!(proxy.host("shop.test")["gap_source"], "crawl_delay");
}

#[test]
fn a_pace_may_cover_subdomains_and_spaces_robots_txt_too() {
    let site = Site::with_rules("", |_| Reply::ok());
    let proxy =
        Courtesy::start("robots.ttl = '200ms'\nupstream.resolve.'www.shop.test' = '127.0.0.1'");
    let pace = json!({"delay": "300ms", "reason": "Asked", "subdomains": true});
    act(&proxy, "hosts/shop.test/pace", &pace);
    for _ in 0..2 {
        (proxy.get(&site.url_at("http://www.shop.test", "/"))).assert_forwarded(200, 1);
    }
    assert_spaced(&site.hits(), ms(300));
    assert_eq!(proxy.host("www.shop.test")["pace"]["name"], "shop.test");
}

#[test]
fn a_pause_that_changes_nothing_has_nothing_to_undo() {
    let proxy = Courtesy::start("");
    let pause = |body| act(&proxy, "hosts/shop.test/pause", &body);
    let long = pause(json!({"for": "24h", "reason": "Legal"}));
    let short = pause(json!({"for": "1m", "reason": "A test"}));
    assert_eq!(listed(&proxy)[0]["reason"], "Legal");
    let own = json!({"only": "operator"});
    let undo = |etag| post_if(&proxy, "hosts/shop.test/resume", etag, &own).status;
    assert_eq!([undo(&short), undo(&long)], [412, 200]);
}

#[test]
fn a_wrong_action_is_refused_and_changes_nothing() {
    let proxy = Courtesy::start(SERVICE);
    for (route, body, status) in [
        ("hosts/shop.test/pace", json!({"reason": "no delay"}), 400),
        ("hosts/shop.test/pace", json!({"delay": "10s"}), 400),
        (
            "hosts/shop.test/pace",
            json!({"delay": "-1s", "reason": "a"}),
            400,
        ),
        (
            "hosts/shop.test/pace",
            json!({"delay": 1, "reason": "a", "subdomains": "yes"}),
            400,
        ),
        (
            "hosts/shop.test/pace",
            json!({"delay": "0s", "reason": "a"}),
            400,
        ),
        (
            "hosts/cdn.test/pace",
            json!({"delay": 1, "reason": "a"}),
            409,
        ),
        (
            "hosts/shop.test/pause",
            json!({"for": 9, "reason": "a".repeat(501)}),
            400,
        ),
        (
            "hosts/shop.test:80/pace",
            json!({"delay": 1, "reason": "a"}),
            400,
        ),
        ("clients/anonymous/suspend", json!({}), 400),
        ("clients/nobody/suspend", json!({"reason": "a"}), 404),
        ("clients/nobody/resume", json!({}), 404),
    ] {
        assert_eq!(
            post_if(&proxy, route, "", &body).status,
            status,
            "{route} {body}"
        );
    }
    assert_eq!(
        proxy.admin_get("/api/v1/directives").json(),
        json!({"directives": []})
    );
}

#[test]
fn a_suspended_client_is_held_while_the_others_go_on() {
    let site = Site::with_rules("", |hit| match hit.path() {
        "/first" => Reply::ok().held(),
        _ => Reply::ok(),
    });
    let clients = ["wild", "tame"].map(|name| client_entry(name, "")).concat();
    let proxy = Courtesy::start(&format!("{AUDITED}{clients}{SERVICE}"));
    let (wild, tame) = (login("wild"), login("tame"));
    let _first = proxy.begin("GET", &site.url("/first"), &tame);
    site.wait_for("/first");
    let mut held = proxy.begin("GET", &site.url("/held"), &wild);
    let mut impatient = proxy.begin(
        "GET",
        &site.url("/lost"),
        &format!("{wild}Courtesy-Max-Wait: 3\r\n"),
    );
    proxy.wait_until_held("shop.test", 2);
    let mut tunnel = proxy.connect();
    let connect = format!(
        "CONNECT cdn.test:{0} HTTP/1.1\r\nHost: cdn.test:{0}\r\n{wild}\r\n",
        site.port
    );
    assert_eq!(tunnel.send(connect).head().status, 200);

    act(&proxy, "clients/wild/suspend", &json!({"reason": "A loop"}));
    assert_eq!(tunnel.stream.read(&mut [0]).unwrap(), 0);
    site.release("/first");
    proxy
        .get_with(&site.url("/other"), &tame)
        .assert_forwarded(200, 1);
    impatient.answer().assert_refused(429, "client_suspended");
    let history = proxy.admin_get("/api/v1/hosts/shop.test/history").json();
    assert_eq!(history["empty_in"], Value::Null);
    eventually("the warning", || {
        proxy
            .log()
            .contains("has suspended the client wild (A loop): its requests are held")
    });
    for host in ["https://other.test", "http://cdn.test"] {
        let answer = proxy.get_with(
            &site.url_at(host, "/"),
            &format!("{wild}Courtesy-Max-Wait: 0.1\r\n"),
        );
        answer.assert_refused(429, "client_suspended");
    }
    let mut new = proxy.begin("GET", &site.url("/new"), &wild);
    eventually("both", || {
        proxy.admin_get("/api/v1/clients/wild").json()["waiting"] == 2
    });
    assert_eq!(site.paths(), ["/robots.txt", "/first", "/other"]);

    act(&proxy, "clients/wild/resume", &json!({"by": "Night"}));
    held.answer().assert_forwarded(200, 1);
    new.answer().assert_forwarded(200, 1);
    let shown = actions(&proxy, 2)
        .into_iter()
        .map(|it| json!([it["action"], it["name"], it["reason"], it["by"]]));
    assert_eq!(
        json!(shown.collect::<Vec<_>>()),
        json!([
            ["suspend", "wild", "A loop", "127.0.0.1"],
            ["resume_client", "wild", null, "Night (127.0.0.1)"]
        ])
    );
    proxy.setup.run(&["report", "audit.jsonl"]).assert_exit(0);
}

#[test]
fn a_tunnel_that_was_being_opened_is_closed_by_a_suspension_or_a_pause() {
    let service = Site::plain();
    let (port, target) = (service.port, format!("cdn.test:{}", service.port));
    for (route, body) in [
        ("clients/anonymous/suspend", json!({"reason": "A loop"})),
        ("hosts/cdn.test/pause", json!({"for": "1h"})),
    ] {
        let parent = Site::start(move |_| Reply::tunnel(port).held());
        let settings = format!("upstream.proxy = 'http://127.0.0.1:{}'", parent.port);
        let proxy = Courtesy::start(&(settings + SERVICE));
        let mut tunnel = proxy.connect();
        tunnel.send(format!("CONNECT {target} HTTP/1.1\r\n\r\n"));
        parent.wait_for(&target);
        act(&proxy, route, &body);
        parent.release(&target);
        assert_eq!(tunnel.head().status, 200);
        assert_eq!(tunnel.stream.read(&mut [0]).unwrap(), 0, "{route}");
    }
}

/// Each kind's route and body to set it, and then those to lift it.
fn every_kind() -> [(&'static str, Value, &'static str, Value); 4] {
    [
        (
            "hosts/cdn.test/block",
            json!({}),
            "hosts/cdn.test/unblock",
            json!({}),
        ),
        (
            "hosts/other.test/pause",
            json!({"for": "1h"}),
            "hosts/other.test/resume",
            json!({"only": "operator"}),
        ),
        (
            "hosts/shop.test/pace",
            json!({"delay": "9s"}),
            "hosts/shop.test/pace",
            json!({"delay": null}),
        ),
        (
            "clients/anonymous/suspend",
            json!({}),
            "clients/anonymous/resume",
            json!({}),
        ),
    ]
}

fn listed(proxy: &Courtesy) -> Vec<Value> {
    let mut listing = proxy.admin_get("/api/v1/directives").json();
    serde_json::from_value(listing["directives"].take()).unwrap()
}

/// `ours` and `theirs` share a store.
fn assert_undo_spares_a_colleague(ours: &Courtesy, theirs: &Courtesy) {
    for (set, mut body, lift, lifting) in every_kind() {
        body["reason"] = "Ours".into();
        let old = act(ours, set, &body);
        act(theirs, lift, &lifting);
        assert_eq!(post_if(ours, lift, &old, &lifting).status, 412, "{lift}");
        (body["reason"], body["by"]) = ("Theirs".into(), "Night".into());
        let new = act(theirs, set, &body);
        let refused = post_if(ours, lift, &old, &lifting);
        assert_eq!(refused.status, 412, "{lift}");
        assert!(
            refused.text().contains("Night (127.0.0.1) has since")
                && refused.text().contains("(Theirs)")
        );
        let [entry] = &listed(ours)[..] else {
            panic!("{:?}", listed(ours));
        };
        assert_eq!(
            json!([entry["reason"], entry["etag"]]),
            json!(["Theirs", new])
        );
        assert_eq!(
            post_if(ours, lift, &format!("\"0\", {new}"), &lifting).status,
            200
        );
        assert!(listed(ours).is_empty());
    }
}

/// Two replicas get a change with the same tag at the same moment.
fn assert_only_one_of_two_changes_is_made(replicas: [&Courtesy; 2]) {
    let route = "hosts/cdn.test/block";
    let mut etag = act(replicas[0], route, &json!({"reason": "First"}));
    for _ in 0..4 {
        let mut answers = in_parallel(2, |n| {
            post_if(replicas[n], route, &etag, &json!({"reason": n.to_string()}))
        });
        answers.sort_by_key(|answer| answer.status);
        assert_eq!([answers[0].status, answers[1].status], [200, 412]);
        etag = answers[0].header("etag").unwrap().into();
    }
}

/// What `ours` sets binds `theirs`, which is then returned after a crash.
fn assert_shared_and_kept(ours: Courtesy, theirs: Courtesy) {
    let site = Site::plain();
    for (set, mut body, ..) in every_kind() {
        body["reason"] = "Asked".into();
        act(&ours, set, &body);
    }
    drop(ours);
    let check = |proxy: &Courtesy| {
        let kinds = listed(proxy).into_iter().map(|it| it["kind"].clone());
        assert_eq!(
            kinds.collect::<Vec<_>>(),
            ["block", "pace", "pause", "suspension"]
        );
        let answer = proxy.get_with(&site.url("/"), "Courtesy-Max-Wait: 0\r\n");
        answer.assert_refused(429, "client_suspended");
    };
    check(&theirs);
    let theirs = theirs.restart(Signal::KILL);
    check(&theirs);
    act(&theirs, "clients/anonymous/resume", &json!({}));
    theirs.get(&site.url("/")).assert_forwarded(200, 1);
    let answer = theirs.get_with(&site.url("/"), "Courtesy-Max-Wait: 1\r\n");
    answer.assert_refused(429, "wait_exceeded");
}

#[test]
#[ignore = "needs redis-server"]
fn every_kind_reaches_a_fleet_and_an_old_undo_gets_412() {
    let valkey = Valkey::start();
    let [ours, theirs] = valkey.replicas("");
    assert_undo_spares_a_colleague(&ours, &theirs);
    assert_only_one_of_two_changes_is_made([&ours, &theirs]);
    assert_shared_and_kept(ours, theirs);
}

#[test]
fn every_kind_reaches_the_peers_on_a_state_folder_and_an_old_undo_gets_412() {
    let setup = Setup::new("");
    let [ours, theirs] = [(); 2].map(|()| setup.clone().serve());
    assert_undo_spares_a_colleague(&ours, &theirs);
    assert_only_one_of_two_changes_is_made([&ours, &theirs]);
    assert_shared_and_kept(ours, theirs);
}

#[test]
#[ignore = "needs redis-server"]
fn an_undo_that_cannot_be_checked_is_not_carried_out() {
    let mut valkey = Valkey::start();
    let proxy = valkey.replica("");
    let etag = act(&proxy, "hosts/shop.test/block", &json!({"reason": "Asked"}));
    valkey.kill();
    assert_eq!(
        post_if(&proxy, "hosts/shop.test/unblock", &etag, &json!({})).status,
        503
    );
    assert_eq!(listed(&proxy).len(), 1);
}
