//! Past a limit there is a quick, clear refusal, and the proxy goes on.

use std::collections::HashSet;
use std::io::Read;

use crate::support::*;

#[test]
fn connections_past_the_open_files_are_refused_until_some_close() {
    let site = Site::plain();
    let proxy = Setup::new("").serve_under("-n 128");
    // More connections than the proxy has file descriptors for.
    let mut crowd: Vec<Connection> = (0..200).map(|_| proxy.connect()).collect();
    assert!(
        crowd[60]
            .answer()
            .assert_refused(503, "overloaded")
            .contains("56 connections")
    );
    drop(crowd);
    eventually("room", || {
        proxy.get(&site.url_at("http://shop.test", "/")).status == 200
    });
}

#[test]
fn a_crawl_of_more_hosts_than_the_pool_holds_still_uses_connections_again() {
    let site = Site::plain();
    let hosts = (0..100).map(|number| format!("h{number}.test"));
    let resolve = |host| format!("upstream.resolve.'{host}' = '127.0.0.1'");
    let settings: Vec<_> = hosts.clone().map(resolve).collect();
    // That leaves the pool room for 64.
    let proxy = Setup::new(&settings.join("\n")).serve_under("-n 256");
    for host in hosts.cycle().take(800) {
        let url = site.url_at(&format!("http://{host}"), "/");
        proxy.get(&url).assert_forwarded(200, 1);
    }
    // A pool that dropped its oldest connections would need a new one for each page.
    let connections: HashSet<_> = site.pages().iter().map(|hit| hit.connection).collect();
    assert!(connections.len() < 750, "{}", connections.len());
}

#[test]
#[cfg(target_os = "linux")]
fn the_soft_limit_on_open_files_is_raised() {
    let proxy = Setup::new("").serve_under("-Sn 64");
    let limits = std::fs::read_to_string(format!("/proc/{}/limits", proxy.process.id())).unwrap();
    let line = limits
        .lines()
        .find(|line| line.starts_with("Max open files"))
        .unwrap();
    assert!(
        line.split_whitespace()
            .nth(3)
            .unwrap()
            .parse::<u64>()
            .unwrap()
            > 64
    );
}

#[test]
#[cfg(target_os = "linux")]
fn a_request_that_finds_no_open_file_left_is_refused_and_a_later_one_is_served() {
    use rustix::process::{Pid, Resource, Rlimit, getrlimit, prlimit};

    let site = Site::start(|_| Reply::ok().header("Connection", "close"));
    let proxy = Courtesy::start("");
    let url = site.url_at("http://shop.test", "/");
    let mut client = proxy.connect();
    let mut get = || client.send(format!("GET {url} HTTP/1.1\r\n\r\n")).answer();
    get().assert_forwarded(200, 1);

    let pid = Pid::from_raw(proxy.process.id().cast_signed()).unwrap();
    let none = Rlimit {
        current: Some(0),
        ..getrlimit(Resource::Nofile)
    };
    let usual = prlimit(Some(pid), Resource::Nofile, none).unwrap();
    let detail = get().assert_refused(503, "overloaded");
    assert!(detail.contains("open files"), "{detail}");
    prlimit(Some(pid), Resource::Nofile, usual).unwrap();
    proxy.get(&url).assert_forwarded(200, 1);
}

#[test]
fn the_admin_listener_takes_a_body_of_4_kib_and_no_more() {
    let proxy = Courtesy::start("");
    for (size, status) in [(4096, 200), (4097, 413)] {
        let body = format!("{:size$}", r#"{"for":"1h"}"#);
        assert_eq!(
            proxy
                .admin_post("/api/v1/hosts/shop.test/pause", &body)
                .status,
            status
        );
    }
}

#[test]
fn uploads_and_large_heads_past_the_memory_for_held_bodies_are_refused() {
    let site = Site::plain();
    let proxy = Courtesy::start("");
    let url = site.url_at("http://shop.test", "/");
    let mut uploads = Vec::new();
    for _ in 0..256 {
        let mut upload = proxy.begin(
            "POST",
            &url,
            "Content-Length: 1048576\r\nExpect: 100-continue\r\n",
        );
        assert_eq!(upload.head().status, 100);
        uploads.push(upload);
    }
    assert!(
        proxy
            .upload("POST", &url, b"x")
            .assert_refused(503, "overloaded")
            .contains("256 MiB")
    );
    let with_cookie = |size| proxy.get_with(&url, &format!("Cookie: {}\r\n", "x".repeat(size)));
    with_cookie(8192 - 100).assert_forwarded(200, 1);
    with_cookie(8192).assert_refused(503, "overloaded");
    uploads.pop();
    eventually("room", || proxy.upload("POST", &url, b"x").status == 200);
}

#[test]
fn hosts_past_max_hosts_are_refused_while_none_is_idle() {
    let site = Site::plain();
    let proxy = Courtesy::start("server.max_hosts = 1");
    proxy.admin_post("/api/v1/hosts/other.test/pause", r#"{"for":"1h"}"#);
    assert!(
        proxy
            .get(&site.url("/"))
            .assert_refused(503, "overloaded")
            .contains("max_hosts")
    );
    proxy.admin_post("/api/v1/hosts/other.test/resume", "");
    eventually("room", || proxy.get(&site.url("/")).status == 200);
}

#[test]
fn a_slow_head_a_slow_handshake_and_a_silent_connection_are_closed() {
    let proxy = Courtesy::start("");
    let mut silent = proxy.connect();
    let mut head = proxy.connect();
    head.send("GET http://shop.test/ HTTP/1.1\r\nHo");
    let [tunnel, mut handshake] = [(); 2].map(|()| proxy.tunnel("http://shop.test:443"));
    handshake.send([0x16, 3, 1]);
    for mut connection in [tunnel, handshake] {
        connection.stream.read_to_end(&mut Vec::new()).unwrap();
    }
    assert!(
        head.answer()
            .assert_refused(400, "bad_request")
            .contains("20s")
    );
    assert_eq!(silent.stream.read(&mut [0]).unwrap(), 0);
}

#[test]
fn a_request_framed_twice_smuggles_nothing() {
    let site = Site::with_rules("Disallow: /private", |_| Reply::ok());
    let proxy = Courtesy::start("");
    let hidden = "GET /private HTTP/1.1\r\nHost: shop.test\r\n\r\n";
    let chunked = format!("{:x}\r\n{hidden}\r\n0\r\n\r\n", hidden.len());
    // RFC 9112 lets a server either reject both headers together or go by Transfer-Encoding.
    for (framing, allowed) in [
        (
            "Content-Length: 4\r\nTransfer-Encoding: chunked\r\n",
            &[200, 400][..],
        ),
        (
            "Transfer-Encoding: chunked\r\nContent-Length: 4\r\n",
            &[200, 400],
        ),
        ("Content-Length: 4\r\nContent-Length: 5\r\n", &[400]),
        (
            "Content-Length: 4\r\nTransfer-Encoding: xchunked\r\n",
            &[400],
        ),
    ] {
        let status = proxy
            .begin("POST", &site.url("/form"), framing)
            .send(&chunked)
            .answer()
            .status;
        assert!(allowed.contains(&status), "{status} for {framing:?}");
        proxy.get(&site.url("/next")).assert_forwarded(200, 1);
    }
    for hit in site.pages() {
        assert_eq!(
            (hit.path(), hit.text()),
            if hit.word(0) == "POST" {
                ("/form", hidden.into())
            } else {
                ("/next", String::new())
            }
        );
    }
}

#[test]
fn a_response_framed_twice_or_too_long_never_answers_the_next_request() {
    for wire in [
        "HTTP/1.1 200 OK\r\nContent-Length: 54\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nok\r\n0\r\n\r\nHTTP/1.1 200 OK\r\nContent-Length: 4\r\n\r\nevil",
        "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\nContent-Length: 1\r\n\r\n2\r\nok\r\n0\r\n\r\n",
        "HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nokHTTP/1.1 200 OK\r\nContent-Length: 4\r\n\r\nevil",
    ] {
        let site = Site::with_rules("", move |hit| match hit.path() {
            "/odd" => Reply::takeover(move |stream| {
                stream.write_all(wire.as_bytes())?;
                stream.read_exact(&mut [0])?;
                stream.write_all(b"HTTP/1.1 200 OK\r\nContent-Length: 4\r\n\r\npage")
            }),
            _ => Reply::ok(),
        });
        let proxy = Courtesy::start("");
        assert_eq!(
            proxy.get(&site.url("/odd")).assert_forwarded(200, 1).text(),
            "ok"
        );
        assert_eq!(proxy.get(&site.url("/next")).text(), "page");
    }
}
