//! Sites that speak only HTTP/2.

use std::sync::{Arc, Mutex};

use bytes::Bytes;
use h2::server::SendResponse;
use http::request::Parts;
use http::{HeaderMap, Response};
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::Runtime;
use tokio::sync::Notify;

use crate::support::*;

/// The connection's number, the head, and the length of the body.
type Log = Arc<Mutex<Vec<(usize, Parts, usize)>>>;

struct Http2Site {
    port: u16,
    log: Log,
    /// Tells the site to reset the stream of `/reset`, whose body it has begun.
    reset: Arc<Notify>,
    _runtime: Runtime,
}

impl Http2Site {
    fn start() -> Self {
        let runtime = Runtime::new().unwrap();
        let log = Log::default();
        let listener = runtime.block_on(TcpListener::bind("127.0.0.1:0")).unwrap();
        let port = listener.local_addr().unwrap().port();
        let shared = log.clone();
        let reset = Arc::new(Notify::new());
        let shared_reset = reset.clone();
        runtime.spawn(async move {
            for number in 0.. {
                tokio::spawn(serve(
                    listener.accept().await.unwrap().0,
                    number,
                    shared.clone(),
                    shared_reset.clone(),
                ));
            }
        });
        Self {
            port,
            log,
            reset,
            _runtime: runtime,
        }
    }

    fn url(&self, path: &str) -> String {
        format!("https://shop.test:{}{path}", self.port)
    }

    fn connections(&self) -> Vec<usize> {
        self.log
            .lock()
            .unwrap()
            .iter()
            .map(|(connection, ..)| *connection)
            .collect()
    }
}

async fn serve(tcp: TcpStream, number: usize, log: Log, reset: Arc<Notify>) {
    let mut config = (**SITE_CONFIG).clone();
    config.alpn_protocols = vec![b"h2".to_vec()];
    let tls = tokio_rustls::TlsAcceptor::from(Arc::new(config))
        .accept(tcp)
        .await
        .unwrap();
    let mut connection = h2::server::handshake(tls).await.unwrap();
    while let Some(Ok((request, respond))) = connection.accept().await {
        if request.uri().path() == "/goaway" {
            connection.graceful_shutdown();
        }
        let log = log.clone();
        let reset = reset.clone();
        tokio::spawn(async move {
            let (head, mut body) = request.into_parts();
            let mut length = 0;
            while let Some(Ok(data)) = body.data().await {
                body.flow_control().release_capacity(data.len()).unwrap();
                length += data.len();
            }
            let path = head.uri.path().to_owned();
            log.lock().unwrap().push((number, head, length));
            answer(&path, number, respond, &reset).await;
        });
    }
}

async fn answer(path: &str, connection: usize, mut respond: SendResponse<Bytes>, reset: &Notify) {
    if path == "/refused" && connection == 0 {
        return respond.send_reset(h2::Reason::REFUSED_STREAM);
    }
    let mut head = Response::builder();
    if path == "/trailers" {
        head = head
            .header("trailer", "x-sum, courtesy-reason")
            .header("content-length", 4);
    }
    let mut body = respond
        .send_response(head.body(()).unwrap(), false)
        .unwrap();
    body.send_data("page".into(), !matches!(path, "/trailers" | "/reset"))
        .unwrap();
    if path == "/trailers" {
        let fields = [("x-sum", "7"), ("courtesy-reason", "forged")];
        body.send_trailers(HeaderMap::from_iter(
            fields.map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap())),
        ))
        .unwrap();
    } else if path == "/reset" {
        reset.notified().await;
        body.send_reset(h2::Reason::INTERNAL_ERROR);
    }
}

#[test]
fn requests_share_one_connection_and_host_becomes_the_authority() {
    let site = Http2Site::start();
    let proxy = Courtesy::start("");
    let answer = proxy.get_with(
        &site.url("/a?b"),
        "Connection: keep-alive\r\nCookie: c=d\r\n",
    );
    assert_eq!(
        answer.assert_forwarded(200, 1).start_line,
        "HTTP/1.1 200 OK"
    );
    proxy
        .upload("PUT", &site.url("/small"), b"data")
        .assert_forwarded(200, 1);
    assert_eq!(site.connections(), [0; 3]);
    proxy
        .upload("PUT", &site.url("/large"), &vec![7; 3 << 20])
        .assert_forwarded(200, 1);

    let log = site.log.lock().unwrap();
    let head = &log[1].1;
    assert_eq!(head.uri.to_string(), site.url("/a?b"));
    assert_eq!(
        head.headers
            .keys()
            .map(http::HeaderName::as_str)
            .collect::<std::collections::BTreeSet<_>>(),
        ["cookie", "from", "user-agent"].into()
    );
    assert_eq!((log[2].2, log[3].2), (4, 3 << 20));
}

#[test]
fn trailers_reach_a_client_that_takes_them_after_a_hold_or_none() {
    for settings in ["", "pace.delay = 0.1"] {
        let site = Http2Site::start();
        let proxy = Courtesy::start(settings);
        let answer = proxy.get_with(&site.url("/trailers"), "TE: trailers\r\n");
        assert_eq!(
            answer.assert_forwarded(200, 1).trailers,
            [("X-Sum".to_owned(), "7".to_owned())]
        );
        assert_eq!(site.log.lock().unwrap()[1].1.headers["te"], "trailers");
        let answer = proxy.get(&site.url("/trailers"));
        assert_eq!(answer.assert_forwarded(200, 1).text(), "page");
        assert_eq!(answer.trailers, []);
    }
}

#[test]
fn a_goaway_or_a_refused_stream_loses_not_even_a_post() {
    each(&["/goaway", "/refused"], |path| {
        let site = Http2Site::start();
        let proxy = Courtesy::start("backoff.retries = 0");
        for path in [path, "/next"] {
            let answer = proxy.upload("POST", &site.url(path), b"order");
            assert_eq!((answer.status, &*answer.text()), (200, "page"));
        }
        assert_eq!(site.connections().last(), Some(&1));
    });
}

#[test]
fn a_refused_stream_counts_as_an_attempt() {
    let site = Http2Site::start();
    let proxy = Courtesy::start("server.audit_log = 'audit.jsonl'");
    proxy.get(&site.url("/refused")).assert_forwarded(200, 2);
    assert_eq!(site.connections(), [0, 0, 1]);
    assert_eq!(proxy.audited_statuses(1), [None, Some(200)]);
}

#[test]
fn a_stream_that_is_reset_never_looks_complete() {
    let site = Http2Site::start();
    let proxy = Courtesy::start("");
    let mut connection = proxy.begin("GET", &site.url("/reset"), "");
    let head = connection.head();
    assert_eq!(head.status, 200);
    site.reset.notify_one();
    assert!(!connection.rest_of(head).is_complete);
    proxy.get(&site.url("/next")).assert_forwarded(200, 1);
}
