//! The connections that default capture opens itself, to see whether a port is open or speaks HTTP.

use std::net::{SocketAddr, TcpListener, TcpStream};
use std::{fs, thread};

use socket2::{Domain, Socket, Type};

use super::by_default::{PUBLIC, assert_says, echo_at, run_with};
use super::*;

const BLOCKED: &str = "[[site]]\nhosts = ['shop.test']\nblock = true\nreason = 'Asked'";
const REQUEST: &str = "11.0.0.1:80:GET / HTTP/1.1\r\nHost: shop.test\r\n\r\n";

fn shell_line(scenario: &[&str]) -> String {
    format!("'{}'", direct(scenario).join("' '"))
}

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
        let [control, data] =
            [&["talk", "127.0.0.1:21:"][..], &["tls", "7000", ""]].map(shell_line);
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
            let setup = Setup::new(BLOCKED);
            let mut command = setup.command(&["run", "--"]);
            command.args(direct(&["talk", REQUEST, REQUEST, REQUEST]));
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

/// A web port that drops each SYN, as a firewall does, because its queue is full.
fn silent_port_at(ip: &str) -> impl Sized + use<> {
    let address = SocketAddr::new(ip.parse().unwrap(), 80);
    let listener = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
    listener.bind(&address.into()).unwrap();
    listener.listen(0).unwrap();
    (listener, TcpStream::connect(address).unwrap())
}

#[test]
#[ignore = "needs python3, unshare and ip"]
fn a_silent_web_port_times_out_as_it_does_direct_and_is_listed() {
    in_namespace(|| {
        add_address(PUBLIC);
        let _port = silent_port_at(PUBLIC);
        let finished = run_with(&[], &["check_ports", "11.0.0.1:80", "11.0.0.1:80"]);
        assert_eq!(finished.stdout, "TimeoutError\n".repeat(2));
        assert_says(&finished, "11.0.0.1:80 (2)");

        // The kernel would go on with our own dial for two minutes.
        let check = shell_line(&["check_ports", "11.0.0.1:80"]);
        let has_ended = "while ss -Htn state syn-sent | grep -q .; do sleep 0.2; done";
        let script = format!("{check}; timeout 30 sh -c '{has_ended}'");
        Setup::new("").crawl(&["sh", "-c", &script]).assert_exit(0);
    });
}

#[test]
#[ignore = "needs python3, curl, unshare and ip"]
fn a_client_that_falls_back_to_its_hosts_next_address_has_lost_nothing() {
    in_namespace(|| {
        let [refusing, silent] = ["11.0.0.2", "11.0.0.3"];
        [PUBLIC, refusing, silent].into_iter().for_each(add_address);
        let (site, _port) = (site_at("11.0.0.1:80"), silent_port_at(silent));
        let hosts = [(refusing, "a"), (PUBLIC, "a"), (silent, "b"), (PUBLIC, "b")];
        let hosts = hosts.map(|(ip, name)| format!("{ip} {name}.test\n"));
        fs::write("/etc/hosts", hosts.concat()).unwrap();

        let curl = "curl -sS --noproxy '*' --resolve a.test:80:11.0.0.2,11.0.0.1 a.test/a";
        let gives_up = "curl -sS --noproxy '*' --resolve b.test:80:11.0.0.3,11.0.0.1 b.test/b \
                        --connect-timeout 6";
        let run = |script: &str| Setup::new("").run(&["run", "--fail-on-loss", "sh", "-c", script]);
        let finished = run(&format!("{curl}; {gives_up}"));
        assert_says(finished.assert_exit(0), "no connection went around");
        assert_eq!(site.paths(), ["/robots.txt", "/a", "/robots.txt", "/b"]);

        let finished = run(&format!("curl -s --noproxy '*' {refusing}; {curl}"));
        assert_says(finished.assert_exit(3), "applied: 11.0.0.2:80 (1)\n");
    });
}

#[test]
#[ignore = "needs python3, unshare and ip"]
fn a_job_that_waits_for_a_web_port_sees_it_open_and_close() {
    in_namespace(|| {
        add_address(PUBLIC);
        let setup = Setup::new(BLOCKED);
        let is_open = shell_line(&["wait_for_port", PUBLIC, "open"]);
        // After a request, the port is taken for open.
        let is_closed = [&["talk", REQUEST][..], &["wait_for_port", PUBLIC, "closed"]];
        let is_closed = is_closed.map(shell_line).join("; ");
        let run = |script| setup.run(&["run", "--fail-on-loss", "sh", "-c", script]);
        let await_file = |name| eventually(name, || setup.path(name).exists());
        thread::scope(|scope| {
            let opening = scope.spawn(|| run(&is_open));
            await_file("not-open");
            let listener = TcpListener::bind((PUBLIC, 80)).unwrap();
            // Nothing shows that the refused connections were not meant for pages.
            assert_eq!(opening.join().unwrap().assert_exit(3).stdout, "open\n");

            let closing = scope.spawn(|| run(&is_closed));
            await_file("not-closed");
            drop(listener);
            let stdout = closing.join().unwrap().stdout;
            assert_eq!(stdout, "HTTP/1.1 403 Forbidden\nclosed\n");
        });
    });
}
