//! A client's connection is the same after it has been parked, for a held request or for lying idle.

use std::io::Read;
use std::thread;

use crate::support::*;

fn get(path: &str, site: &Site, headers: &str) -> String {
    let port = site.port;
    format!("GET {path} HTTP/1.1\r\nHost: shop.test:{port}\r\n{headers}\r\n")
}

#[test]
fn held_requests_that_are_pipelined_keep_their_order_and_their_spelling() {
    let site = Site::plain();
    let proxy = Courtesy::start("pace.delay = 0.05");
    let long = format!("X-Long: {}\r\n", "a".repeat(20_000));
    let headers = [
        "X-One: 1\r\n",
        &long,
        "x-API: 3\r\n",
        "Connection: close\r\n",
    ];
    let requests = (0..).zip(headers);
    let requests = requests.map(|(number, it)| get(&format!("/{number}"), &site, it));
    let mut connection = proxy.tunnel(&site.url("/"));
    connection.send(requests.collect::<String>());
    for closes in [false, false, false, true] {
        let answer = connection.answer();
        assert_eq!(answer.assert_forwarded(200, 1).text(), "page");
        assert_eq!(answer.header("connection"), closes.then_some("close"));
    }
    assert_eq!(connection.stream.read(&mut [0]).unwrap(), 0);
    assert_eq!(site.paths(), ["/robots.txt", "/0", "/1", "/2", "/3"]);
    for (hit, name) in site.pages().iter().zip(["X-One", "X-Long", "x-API"]) {
        assert!(hit.headers.iter().any(|it| it.0 == name), "{name}");
    }
}

#[test]
fn an_idle_connection_takes_any_request_and_is_closed_at_a_stop() {
    let site = Site::plain();
    let proxy = Courtesy::start("");
    let [mut uploader, mut idler] = [(); 2].map(|()| proxy.tunnel(&site.url("/")));
    for connection in [&mut uploader, &mut idler] {
        connection
            .send(get("/", &site, ""))
            .answer()
            .assert_forwarded(200, 1);
    }
    // They are parked after a second.
    thread::sleep(ms(1500));
    let body = "b".repeat(5000);
    let upload = get("/é", &site, "Content-Length: 5000\r\n").replace("GET", "POST") + &body;
    uploader.send(upload).answer().assert_forwarded(200, 1);
    assert_eq!(site.pages()[2].text(), body);

    proxy.stop(Signal::TERM);
    assert_eq!(idler.stream.read(&mut [0]).unwrap(), 0);
}
