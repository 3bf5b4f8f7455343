//! The connections that default capture opens itself, to see whether a port is open or speaks HTTP.

use std::net::TcpListener;
use std::thread;

use super::by_default::{PUBLIC, assert_says, echo_at, run_with};
use super::*;

#[test]
#[ignore = "needs python3, unshare and ip"]
fn tls_that_does_not_offer_http_is_captured_only_for_a_web_server() {
    in_namespace(|| {
        let _sites = ["127.0.0.1:443", "127.0.0.1:7000"].map(site_at);
        let web_server = TcpListener::bind("127.0.0.1:7001").unwrap();
        thread::spawn(move || {
            let mut config = (**SITE_CONFIG).clone();
            config.alpn_protocols = vec![b"http/1.1".into()];
            let mut tls = rustls::ServerConnection::new(config.into()).unwrap();
            let _scrapers = web_server.accept().unwrap();
            tls.complete_io(&mut web_server.accept().unwrap().0).ok();
            web_server.incoming().take(3).collect::<Vec<_>>()
        });
        assert_eq!(
            run_with(&[], &["tls", "7001", "", ""]).stdout,
            "another\nanother\n"
        );

        let elsewhere = run_with(&[], &["tls", "7000", "", "http/1.1"]);
        assert_eq!(elsewhere.stdout, "the site's\nanother\n");
        assert_says(&elsewhere, "127.0.0.1:7000 (1)");

        let rejected = run_with(&[], &["tls", "443", ""]);
        assert_eq!(rejected.stdout, "another\n");
        assert_says(&rejected, "pass --passthrough shop.test. With --no-capture");
        let fixed = run_with(&["--passthrough=shop.test"], &["tls", "443", ""]);
        assert_eq!(fixed.stdout, "the site's\n");
    });
}

#[test]
#[ignore = "needs python3, unshare and ip"]
fn a_tls_server_that_takes_one_connection_gets_the_scrapers() {
    in_namespace(|| {
        for (port, keeps_listening) in [("7000", false), ("7001", true)] {
            let listener = TcpListener::bind(format!("127.0.0.1:{port}")).unwrap();
            thread::spawn(move || {
                let (mut stream, _) = listener.accept().unwrap();
                let _listener = keeps_listening.then_some(listener);
                let mut tls = rustls::ServerConnection::new(SITE_CONFIG.clone()).unwrap();
                tls.complete_io(&mut stream).ok();
            });
            assert_eq!(run_with(&[], &["tls", port, ""]).stdout, "the site's\n");
        }
    });
}

#[test]
#[ignore = "needs python3, unshare and ip"]
fn the_data_port_of_an_ftp_server_is_not_probed() {
    in_namespace(|| {
        echo_at("127.0.0.1:21", "220 ready\n");
        let listener = TcpListener::bind("127.0.0.1:7000").unwrap();
        let serving = thread::spawn(move || {
            let mut tls = rustls::ServerConnection::new(SITE_CONFIG.clone()).unwrap();
            tls.complete_io(&mut listener.accept().unwrap().0).ok();
            listener
        });
        let [control, data] = [&["talk", "127.0.0.1:21:"][..], &["tls", "7000", ""]]
            .map(|scenario| format!("'{}'", direct(scenario).join("' '")));
        let finished = Setup::new("").crawl(&["sh", "-c", &format!("{control}; {data}")]);
        assert_eq!(finished.stdout, "220 ready\nthe site's\n");
        let listener = serving.join().unwrap();
        listener.set_nonblocking(true).unwrap();
        assert!(listener.accept().is_err());
    });
}

#[test]
#[ignore = "needs python3, unshare and ip"]
fn a_closed_web_port_refuses_as_it_does_direct_and_is_listed() {
    in_namespace(|| {
        add_address(PUBLIC);
        let finished = run_with(&[], &["talk", "11.0.0.1:443:", "11.0.0.1:443:"]);
        assert_eq!(finished.stdout, "ECONNREFUSED\n".repeat(2));
        assert_says(&finished, "11.0.0.1:443 (2)");
    });
}

#[test]
#[ignore = "needs python3, unshare and ip"]
fn an_open_web_port_is_tried_once_and_never_past_a_parent() {
    in_namespace(|| {
        add_address(PUBLIC);
        let site = TcpListener::bind((PUBLIC, 80)).unwrap();
        site.set_nonblocking(true).unwrap();
        for (parent, tries) in [("", 1), ("http://127.0.0.1:3128", 0)] {
            let setup =
                Setup::new("[[site]]\nhosts = ['shop.test']\nblock = true\nreason = 'Asked'");
            let mut command = setup.command(&["run", "--"]);
            let request = "11.0.0.1:80:GET / HTTP/1.1\r\nHost: shop.test\r\n\r\n";
            command.args(direct(&["talk", request, request, request]));
            let finished = finish(command.env("HTTP_PROXY", parent));
            assert_eq!(finished.stdout, "HTTP/1.1 403 Forbidden\n".repeat(3));
            let sent = site
                .incoming()
                .map_while(Result::ok)
                .map(std::io::read_to_string);
            assert_eq!(
                sent.map(Result::unwrap).collect::<Vec<_>>(),
                vec![""; tries]
            );
        }
    });
}
