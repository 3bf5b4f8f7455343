//! Plain `run`, which captures what it can, and must harm no job.

use std::fs::{self, Permissions};
use std::io::{Read, Write};
use std::net::TcpListener;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::process::Stdio;
use std::thread;

use super::*;

/// The address guard takes this for a public address. A test puts it on its own loopback.
pub const PUBLIC: &str = "11.0.0.1";

/// `courtesy run FLAGS` with a scenario of direct.py, which must succeed.
#[track_caller]
pub fn run_with(flags: &[&str], scenario: &[&str]) -> Finished {
    let setup = Setup::new("");
    let mut command = setup.command(&[&["run"], flags, &["--"]].concat());
    let finished = finish(command.args(direct(scenario)));
    finished.assert_exit(0);
    finished
}

#[track_caller]
pub fn assert_says(finished: &Finished, words: &str) {
    assert!(finished.stderr.contains(words), "{words:?} {finished:#?}");
}

/// A server that sends `greeting`, and then whatever it receives.
pub fn echo_at(address: &str, greeting: &'static str) {
    let listener = TcpListener::bind(address).unwrap();
    thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            thread::spawn(move || {
                stream.write_all(greeting.as_bytes()).ok();
                std::io::copy(&mut &stream, &mut &stream).ok();
            });
        }
    });
}

#[test]
#[ignore = "needs python3, unshare and ip"]
fn http_to_a_public_address_is_captured_on_any_port_and_a_private_one_is_a_service() {
    in_namespace(|| {
        add_address(PUBLIC);
        add_address(PRIVATE);
        let addresses = [
            "11.0.0.1:80",
            "11.0.0.1:9000",
            "127.0.0.1:9000",
            "11.0.0.1:53",
            "10.0.0.1:80",
        ];
        let [sites @ .., service] = addresses.map(site_at);
        let urls = [
            "http://11.0.0.1/private",
            "http://11.0.0.1:9000/private",
            "https://shop.test:9000/private",
            "http://11.0.0.1:53/private",
            "http://10.0.0.1/private",
        ];
        let finished = run_with(&[], &[&["fetch"], &urls[..]].concat());
        assert_eq!(
            statuses(&finished.stdout),
            ["403", "403", "403", "403", "200"]
        );
        for site in &sites {
            assert_saw_only_us(site, &["/robots.txt"]);
        }
        assert_eq!(service.paths(), ["/private"]);
        assert_says(&finished, "not crawled: 10.0.0.1 (1)\n");
        assert_says(&finished, "no connection went around");
    });
}

#[test]
#[ignore = "needs python3, unshare and ip"]
fn other_protocols_and_requests_to_a_proxy_go_as_direct_and_are_listed() {
    in_namespace(|| {
        add_address(PUBLIC);
        let cases = [
            ("25", "220 ready\n", "", "220 ready"),
            ("80", "220 ready\n", "", "220 ready"),
            ("2525", "220 ready\n", "", "220 ready"),
            ("443", "", "SSH-2.0-x\r\n", "SSH-2.0-x"),
            ("7000", "", "*1\r\n$4\r\nPING\r\n", "*1"),
            (
                "8080",
                "",
                "CONNECT a.test:443 HTTP/1.1\r\n\r\n",
                "CONNECT a.test:443 HTTP/1.1",
            ),
            (
                "3128",
                "",
                "GET http://a.test/ HTTP/1.1\r\n\r\n",
                "GET http://a.test/ HTTP/1.1",
            ),
        ];
        let conversations = cases.map(|(port, greeting, words, _)| {
            echo_at(&format!("{PUBLIC}:{port}"), greeting);
            format!("{PUBLIC}:{port}:{words}")
        });
        let conversations = conversations.each_ref().map(String::as_str);
        let closed = "11.0.0.1:7001:";
        let finished = run_with(&[], &[&["talk", closed], &conversations[..]].concat());
        let answers = cases.map(|(.., answer)| answer).join("\n");
        assert_eq!(finished.stdout, format!("ECONNREFUSED\n{answers}\n"));
        assert_says(&finished, "7 connections went around");
        for (port, ..) in cases {
            assert_says(&finished, &format!("{PUBLIC}:{port} (1)"));
        }
        assert_eq!(
            run_with(&[], &["peer", PUBLIC, "25"]).stdout,
            "11.0.0.1 25\n"
        );
    });
}

#[test]
#[ignore = "needs python3, unshare and ip"]
fn a_private_proxy_is_listed_as_going_around_and_a_name_server_is_not_listed() {
    in_namespace(|| {
        add_address(PUBLIC);
        add_address(PRIVATE);
        for address in [
            "10.0.0.1:8080",
            "10.0.0.1:8888",
            "10.0.0.1:9050",
            "11.0.0.1:53",
        ] {
            echo_at(address, "");
        }
        let to_proxy = "10.0.0.1:8080:CONNECT a.test:443 HTTP/1.1\n";
        let to_service = "10.0.0.1:8888:GET /a HTTP/1.1\n";
        let others = [
            "10.0.0.1:9050:\x05\x01\n",
            "11.0.0.1:53:query\n",
            "10.0.0.1:8081:",
        ];
        let conversations = [
            &["talk", to_proxy, to_proxy, to_service, to_service],
            &others[..],
        ];
        let finished = run_with(&[], &conversations.concat());
        let answers = "CONNECT a.test:443 HTTP/1.1\n".repeat(2) + &"GET /a HTTP/1.1\n".repeat(2);
        assert_eq!(finished.stdout, answers + "\x05\x01\nquery\nECONNREFUSED\n");
        assert_says(&finished, "3 connections went around");
        assert_says(&finished, "10.0.0.1:8080 (2), 10.0.0.1:9050 (1)");
        assert_says(&finished, "not crawled: 10.0.0.1 (2)\n");
    });
}

#[test]
#[ignore = "needs python3, unshare and ip"]
fn a_server_that_only_reads_gets_all_that_it_is_sent() {
    in_namespace(|| {
        for (ip, port) in [(PUBLIC, "7000"), (PRIVATE, "8080")] {
            add_address(ip);
            let sink = TcpListener::bind(format!("{ip}:{port}")).unwrap();
            let receiving = thread::spawn(move || {
                let (stream, _) = sink.accept().unwrap();
                stream.shutdown(std::net::Shutdown::Write).unwrap();
                std::io::read_to_string(stream).unwrap()
            });
            run_with(&[], &["send_after_end", ip, port]);
            assert_eq!(receiving.join().unwrap(), "PING");
        }
    });
}

#[test]
#[ignore = "needs python3, unshare and ip"]
fn udp_and_the_jobs_own_server_are_left_alone() {
    in_namespace(|| {
        assert!(
            run_with(&[], &["datagrams", "443"])
                .stdout
                .ends_with("arrived 4\n")
        );
        add_address(PUBLIC);
        for address in ["127.0.0.1", PUBLIC] {
            let finished = run_with(&[], &["own_server", address]);
            assert_eq!(finished.stdout, "204\n");
            assert_says(&finished, &format!("not crawled: {address} (1)\n"));
        }
    });
}

#[test]
#[ignore = "needs python3, unshare and ip"]
fn what_a_job_sends_just_before_its_exit_is_delivered() {
    in_namespace(|| {
        add_address(PUBLIC);
        let listener = TcpListener::bind((PUBLIC, 7000)).unwrap();
        let setup = Setup::new("");
        let mut command = setup.command(&["run", "--"]);
        let mut run = Process::spawn(command.args(direct(&["send_and_exit", PUBLIC, "7000"])));
        eventually("the scraper's end", || setup.path("sent").exists());
        // The server is slow to read.
        thread::sleep(ms(1000));
        let (mut stream, _) = listener.accept().unwrap();
        let received = std::io::copy(&mut stream, &mut std::io::sink()).unwrap();
        assert_eq!(run.exit_code(), Some(0));
        assert_eq!(received.to_string(), setup.read("sent"));
    });
}

#[test]
#[ignore = "needs python3, unshare and ip"]
fn an_address_without_a_route_fails_as_it_does_direct_and_is_not_listed() {
    in_namespace(|| {
        add_address(PUBLIC);
        finish(bare("ip").args(["route", "del", "local", PUBLIC, "table", "local"])).assert_exit(0);
        let finished = run_with(&[], &["talk", "11.0.0.1:443:", "11.0.0.1:5432:"]);
        assert_eq!(finished.stdout, "ENETUNREACH\n".repeat(2));
        assert_says(&finished, "no connection went around");
    });
}

#[test]
#[cfg(target_arch = "x86_64")]
#[ignore = "needs python3, unshare and ip"]
fn a_timer_signal_costs_no_connection() {
    in_namespace(|| {
        let _site = site_at("127.0.0.1:80");
        let finished = run_with(&[], &["under_a_timer", "127.0.0.1", "80"]);
        assert_eq!(finished.stdout, "600\n");
        assert_eq!(run_with(&[], &["under_a_restarted_timer"]).stdout, "True\n");
    });
}

#[test]
#[ignore = "needs python3, unshare and ip"]
fn it_captures_where_a_socket_cannot_be_borrowed_as_in_docker() {
    in_namespace(|| {
        let sites = ["127.0.0.1:80", "[::1]:80"].map(site_at);
        let docker = direct(&["as_in_docker"]);
        let run = |flags, scenario| wrapped(&Setup::new(""), &docker, flags, &direct(scenario));
        let finished = run(&[], &["every_kind_of_socket"]);
        assert_eq!(
            finished.assert_exit(0).stdout,
            "403 403 403 403\n".repeat(3)
        );
        for site in &sites {
            assert_saw_only_us(site, &["/robots.txt"]);
        }

        let finished = run(&[], &["polled_before_connecting"]);
        assert_eq!(finished.assert_exit(0).stdout, "200\n");
        assert_says(&finished, "127.0.0.1:80 (1)");
        let finished = run(&["--capture"], &["datagrams", "443"]);
        assert!(finished.stdout.ends_with("arrived 0\n"), "{finished:#?}");
    });
}

#[test]
#[ignore = "needs python3, unshare and ip"]
fn without_capture_what_goes_around_is_still_reported() {
    in_namespace(|| {
        let _site = site_at("127.0.0.1:80");
        let finished = run_with(&["--no-capture"], &["stay_connected", "127.0.0.1", "80"]);
        assert_says(&finished, "127.0.0.1:80 (2)");
        assert_says(&finished, "127.0.0.1:443 (1)");
    });
}

#[test]
#[ignore = "needs python3, ssh-agent, unshare and ip"]
fn a_process_that_hides_its_memory_works_and_is_named() {
    in_namespace(|| {
        let _site = site_at("127.0.0.1:80");
        let finished = wrapped(&Setup::new(""), &UNPRIVILEGED, &[], &direct(&["hidden"]));
        assert_eq!(finished.assert_exit(0).stdout, "sendmsg ok\n200\n");
        assert_says(&finished, "from capture, so it connects as it likes");

        let agent = ["ssh-agent", "ssh-add", "-l"];
        let finished = wrapped(&Setup::new(""), &UNPRIVILEGED, &[], &agent);
        assert_eq!(finished.stdout, "The agent has no identities.\n");
        assert!(!finished.stderr.contains("setuid"), "{finished:#?}");
    });
}

#[test]
#[ignore = "needs gdb, python3, unshare and ip"]
fn a_program_under_a_debugger_is_captured() {
    in_namespace(|| {
        let _site = site_at("127.0.0.1:80");
        let gdb = program("gdb", &["--version"]);
        let setup = Setup::new("");
        let mut command = setup.command(&["run", "--", &gdb, "-nx", "-batch", "--readnever"]);
        command.args(["-ex", "run", "--args", "env"]);
        let finished = finish(command.args(direct(&["fetch", "http://shop.test/private"])));
        assert_eq!(statuses(&finished.assert_exit(0).stdout), ["403"]);
    });
}

#[test]
#[cfg(target_arch = "x86_64")]
#[ignore = "needs cc, and a kernel that runs 32-bit programs"]
fn a_32_bit_program_runs() {
    let setup = Setup::new("");
    let exit_with_7 = ".globl _start\n_start: mov $1, %eax\nmov $7, %ebx\nint $0x80\n";
    setup.write("old.s", exit_with_7);
    let mut build = bare(program("cc", &["--version"]));
    build.args(["-m32", "-nostdlib", "-static", "-o", "old", "old.s"]);
    finish(build.current_dir(setup.path(""))).assert_exit(0);
    for flags in [&[][..], &["--capture"]] {
        (setup.run(&[&["run"], flags, &["--", "./old"]].concat())).assert_exit(7);
    }
}

#[test]
#[ignore = "needs unshare and ip"]
fn a_setuid_program_keeps_its_privileges_if_it_is_foreseen_and_is_named_if_not() {
    in_namespace(|| {
        let setup = Setup::new("");
        let show = "#!/bin/sh\ngrep NoNewPrivs /proc/self/status\n";
        for (name, text, mode) in [
            ("privileged", show, 0o4755),
            ("plain", show, 0o755),
            ("snap", show, 0o755),
            ("job", "#!/bin/sh\n./privileged\n", 0o755),
        ] {
            setup.write(name, text);
            fs::set_permissions(setup.path(name), Permissions::from_mode(mode)).unwrap();
        }
        // These keep the machine's own browsers out of the test.
        let hide = r"for it in /snap /opt /usr/lib/chromium; do
            [ ! -d $it ] || mount -t tmpfs none $it; done";
        finish(bare("sh").args(["-c", hide])).assert_exit(0);
        let run = |wrapper: &[&str], command: &[&str], gives_up_setuid: u8| {
            let finished = wrapped(&setup, wrapper, &[], command);
            let expected = format!("NoNewPrivs:\t{gives_up_setuid}\n");
            assert_eq!(finished.assert_exit(0).stdout, expected);
            finished
        };
        let foreseen = run(&UNPRIVILEGED, &["sh", "-c", "true && ./privileged"], 0);
        assert_says(&foreseen, "the job may start ./privileged");
        let unforeseen = run(&UNPRIVILEGED, &["./job"], 1);
        assert_says(&unforeseen, "privileged needs setuid");
        assert_says(&unforeseen, "--no-capture");
        assert!(!run(&["env"], &["./job"], 0).stderr.contains("setuid"));

        symlink("snap", setup.path("firefox")).unwrap();
        let path = format!("PATH={}:/usr/bin:/bin", setup.path("").display());
        let with_a_snap = run(
            &[&UNPRIVILEGED[..], &["env", &path]].concat(),
            &["./plain"],
            0,
        );
        assert_says(&with_a_snap, "firefox, which needs setuid");
    });
}

#[test]
#[ignore = "needs curl, python3, unshare and ip"]
fn a_process_that_outlives_the_command_goes_on_politely_after_run_has_exited() {
    in_namespace(|| {
        let curl = r#"for n in $(seq 600); do [ -e go ] || sleep 0.1; done
            curl -sw '\nstatus %{http_code}\n' "$@""#;
        let with_curl = Vec::from(["sh", "-c", curl, "sh"].map(String::from));
        for (flags, worker) in [
            (&[][..], direct(&["when_told"])),
            (&["--no-capture"], with_curl),
        ] {
            let site = site_at("127.0.0.1:0");
            let setup = Setup::new("");
            let detach = r#"setsid "$@" > worker 2>&1 & exit 7"#;
            let mut command =
                setup.command(&[&["run"], flags, &["--", "sh", "-c", detach, "sh"]].concat());
            command
                .args(worker)
                .args([site.url("/a"), site.url("/private")]);
            let mut run = command.stderr(Stdio::piped()).spawn().unwrap();
            let mut log = String::new();
            run.stderr.take().unwrap().read_to_string(&mut log).unwrap();
            assert_eq!(run.wait().unwrap().code(), Some(7));
            assert!(site.hits().is_empty());

            setup.write("go", "");
            let (_, rest) = log.split_once("running. Process ").unwrap();
            let status = format!("/proc/{}/status", rest.split(' ').next().unwrap());
            eventually("the proxy's end", || {
                !fs::read_to_string(&status).is_ok_and(|it| !it.contains("zombie"))
            });
            assert_eq!(statuses(&setup.read("worker")), ["200", "403"]);
            assert_saw_only_us(&site, &["/robots.txt", "/a"]);
        }
    });
}

#[test]
#[ignore = "needs python3, unshare and ip"]
fn a_host_in_no_proxy_is_reached_as_before_by_its_name_or_its_address() {
    in_namespace(|| {
        add_address(PUBLIC);
        let service = site_at("11.0.0.1:80");
        for list in [PUBLIC, "api.corp"] {
            let setup = Setup::new("");
            let mut command = setup.command(&["run", "--"]);
            let request = "11.0.0.1:80:GET /private HTTP/1.1\r\nHost: api.corp\r\n\r\n";
            let finished = finish(
                command
                    .env("NO_PROXY", list)
                    .args(direct(&["talk", request])),
            );
            assert!(finished.stdout.starts_with("HTTP/1.1 200"), "{finished:#?}");
            assert_says(&finished, &format!("not crawled: {list} (1)\n"));
        }
        assert_eq!(service.paths(), ["/private"; 2]);
    });
}

#[test]
#[ignore = "needs curl, unshare and ip"]
fn selenium_manager_downloads_directly() {
    in_namespace(|| {
        let site = site_at("127.0.0.1:80");
        let script = r#"cp "$(command -v "$0")" selenium-manager &&
            ./selenium-manager -s --noproxy '*' http://shop.test/private"#;
        let finished =
            Setup::new("").crawl(&["sh", "-c", script, &program("curl", &["--version"])]);
        assert_eq!(finished.assert_exit(0).stdout, "page");
        assert_eq!(site.paths(), ["/private"]);
    });
}

#[test]
#[ignore = "needs python3, unshare and ip"]
fn a_process_with_a_timer_can_still_be_stopped_and_can_still_give_up_on_a_connect() {
    in_namespace(|| {
        let finished = run_with(&[], &["stopped_and_interrupted"]);
        assert_eq!(finished.stdout, "stopped True\nconnect ETIMEDOUT\n");
    });
}

#[test]
#[ignore = "needs python3, unshare and ip"]
fn past_the_limit_connections_go_as_before_and_are_listed() {
    in_namespace(|| {
        add_address(PUBLIC);
        echo_at("11.0.0.1:7000", "");
        let (limited, job) = (
            ["prlimit", "--nofile=128"],
            direct(&["hold_many", PUBLIC, "7000"]),
        );
        let finished = wrapped(&Setup::new(""), &limited, &[], &job);
        assert_eq!(finished.assert_exit(0).stdout, "40\n");
        assert_says(&finished, "40 connections went around");
    });
}

#[test]
#[ignore = "needs python3, unshare and ip"]
fn a_relayed_connection_keeps_the_address_that_it_was_bound_to() {
    in_namespace(|| {
        add_address(PUBLIC);
        add_address(PRIVATE);
        let server = TcpListener::bind((PUBLIC, 7000)).unwrap();
        thread::spawn(move || {
            let (mut stream, peer) = server.accept().unwrap();
            stream.write_all(peer.ip().to_string().as_bytes()).unwrap();
        });
        let finished = run_with(&[], &["from_address", PRIVATE, PUBLIC, "7000"]);
        assert_eq!(finished.stdout.trim(), PRIVATE);
    });
}
