//! Runs a test in a network namespace that has only loopback, for programs that call home or that
//! resolve names themselves.

use std::{env, fs, thread};

use super::tls;

/// Set inside the namespace.
const INSIDE: &str = "E2E_IN_NAMESPACE";
const SET_UP: &str = r#"ip link set lo up && mount --bind "$0" /etc/hosts && exec "$@""#;

/// Starts the calling test again under `unshare`, and runs `test` there. The test sites' names are
/// in its /etc/hosts, and low ports are free. Call it first, from the test's own thread.
#[track_caller]
pub fn in_namespace(test: impl FnOnce()) {
    if env::var_os(INSIDE).is_some() {
        return test();
    }
    let hosts = tempfile::NamedTempFile::new().unwrap();
    let names = tls::NAMES.iter().map(String::as_str).chain(["localhost"]);
    let lines: String = names.flat_map(|name| ["127.0.0.1 ", name, "\n"]).collect();
    fs::write(&hosts, lines).unwrap();
    let output = std::process::Command::new("unshare")
        .args(["-rnm", "sh", "-c", SET_UP])
        .args([hosts.path(), &env::current_exe().unwrap()])
        .args([
            "--exact",
            "--include-ignored",
            thread::current().name().unwrap(),
        ])
        .env(INSIDE, "1")
        .output()
        .expect("this test needs unshare and ip");
    let report = String::from_utf8_lossy(&output.stdout) + String::from_utf8_lossy(&output.stderr);
    assert!(report.contains("test result: ok. 1 passed"), "{report}");
}
