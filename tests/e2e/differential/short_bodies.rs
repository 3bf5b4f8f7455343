//! A body that breaks off reaches the client as far as it came, and then breaks off there too.

use std::io::Read;
use std::sync::Arc;

use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::Runtime;

use super::SETTINGS;
use crate::support::*;

/// How often each break is tried, since it races with the bytes before it.
const ROUNDS: usize = 10;

fn with_and_without_cache(threads: Threads) -> [Courtesy; 2] {
    ["", "cache.keep = '1h'"]
        .map(|cache| Courtesy::start_on(threads, &format!("{SETTINGS}\n{cache}")))
}

#[track_caller]
fn assert_breaks_after(proxy: &Courtesy, url: &str, body: &str) {
    for _ in 0..ROUNDS {
        let answer = proxy.get(url);
        let found = (answer.status, &*answer.text(), answer.is_complete);
        assert_eq!(found, (200, body, false), "{url}");
    }
}

test_on_both_runtimes!(every_byte_before_a_break_in_http1_arrives);
fn every_byte_before_a_break_in_http1_arrives(threads: Threads) {
    let site = Site::with_rules("", |hit| {
        Reply::raw(match hit.path() {
            "/length" => "HTTP/1.1 200 OK\r\nContent-Length: 90\r\n\r\n8 bytes.",
            "/chunk" => "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n5a\r\n8 bytes.",
            _ => "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n8\r\n8 bytes.oops\r\n",
        })
    });
    for proxy in with_and_without_cache(threads) {
        for path in ["/length", "/chunk", "/malformed"] {
            assert_breaks_after(&proxy, &site.url(path), "8 bytes.");
            assert_breaks_after(&proxy, &site.url_at("http://shop.test", path), "8 bytes.");
        }
    }
}

#[test]
fn an_error_page_that_was_kept_for_a_retry_breaks_off_where_the_sites_did() {
    let cases = [
        (
            "HTTP/1.1 500 Oops\r\nContent-Length: 90\r\n\r\n8 bytes.",
            "8 bytes.",
        ),
        ("HTTP/1.1 500 Oops\r\nContent-Length: 90\r\n\r\n", ""),
        (
            "HTTP/1.1 500 Oops\r\nTransfer-Encoding: chunked\r\n\r\n5a\r\n8 bytes.",
            "8 bytes.",
        ),
    ];
    each(&cases, |&(sent, body)| {
        let site = Site::with_rules("", move |hit| match hit.path() {
            "/bad" => Reply::raw(sent),
            _ => Reply::status(429).header("Retry-After", "3600"),
        });
        let proxy = Courtesy::start("backoff.initial = '100s'");
        let mut waiting = proxy.begin("GET", &site.url("/bad"), "");
        site.wait_for("/bad");
        // This pause leaves no time for the retry.
        proxy.get(&site.url("/pause")).assert_forwarded(429, 1);
        let answer = waiting.answer();
        let found = (answer.status, &*answer.text(), answer.is_complete);
        assert_eq!(found, (500, body, false), "{sent}");
    });
}

test_on_both_runtimes!(a_slow_client_gets_every_byte_before_the_break);
fn a_slow_client_gets_every_byte_before_the_break(threads: Threads) {
    /// More than the sockets' buffers hold, so that the break finds bytes waiting in the proxy.
    const SENT: usize = 12 << 20;
    let site = Site::with_rules("", |_| {
        Reply::takeover(|stream| {
            stream.write_all(b"HTTP/1.1 200 OK\r\nContent-Length: 20000000\r\n\r\n")?;
            stream.write_all(&vec![b'x'; SENT])
        })
    });
    for proxy in with_and_without_cache(threads) {
        for version in ["1.1", "1.0"] {
            let mut tunnel = proxy.tunnel(&site.url("/"));
            tunnel.send(format!("GET / HTTP/{version}\r\nHost: shop.test\r\n\r\n"));
            assert_eq!(tunnel.head().status, 200);
            let mut received = 0;
            while let Ok(length @ 1..) = tunnel.stream.read(&mut [0; 16_384]) {
                received += length;
                std::thread::sleep(ms(1));
            }
            assert_eq!(received, SENT, "HTTP/{version}");
        }
    }
}

test_on_both_runtimes!(a_short_body_in_http2_breaks_off);
fn a_short_body_in_http2_breaks_off(threads: Threads) {
    let runtime = Runtime::new().unwrap();
    let listener = runtime.block_on(TcpListener::bind("127.0.0.1:0")).unwrap();
    let origin = format!("https://{}", listener.local_addr().unwrap());
    runtime.spawn(async move {
        while let Ok((tcp, _)) = listener.accept().await {
            tokio::spawn(serve_http2(tcp));
        }
    });
    for proxy in with_and_without_cache(threads) {
        for path in ["/reset", "/close", "/end"] {
            assert_breaks_after(&proxy, &format!("{origin}{path}"), "8 bytes.");
        }
        // A deliberate difference: the frame that ends a stream too early is malformed as a whole.
        assert_breaks_after(&proxy, &format!("{origin}/end-with-data"), "");
    }
}

/// Sends 8 bytes of a declared 90, and then stops in the way that the path names.
async fn serve_http2(tcp: TcpStream) {
    let mut config = (**SITE_CONFIG).clone();
    config.alpn_protocols = vec![b"h2".to_vec()];
    tcp.set_nodelay(true).unwrap();
    let acceptor = tokio_rustls::TlsAcceptor::from(Arc::new(config));
    let tls = acceptor.accept(tcp).await.unwrap();
    let mut connection = h2::server::handshake(tls).await.unwrap();
    while let Some(Ok((request, mut respond))) = connection.accept().await {
        let path = request.uri().path();
        let head = http::Response::builder();
        if path == "/robots.txt" {
            respond.send_response(head.body(()).unwrap(), true).unwrap();
            continue;
        }
        let head = head.header("content-length", 90).body(()).unwrap();
        let mut body = respond.send_response(head, false).unwrap();
        body.send_data("8 bytes.".into(), path == "/end-with-data")
            .unwrap();
        // One poll writes what is queued, which a reset would otherwise discard.
        std::future::poll_fn(|context| {
            let _ = connection.poll_closed(context);
            std::task::Poll::Ready(())
        })
        .await;
        match path {
            "/reset" => body.send_reset(h2::Reason::INTERNAL_ERROR),
            "/end" => body.send_data("".into(), true).unwrap(),
            "/close" => return,
            _ => {}
        }
    }
}
