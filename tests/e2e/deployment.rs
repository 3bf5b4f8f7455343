//! The compose stack and the systemd unit, as far as they can be tried without Docker or systemd.

use std::fs;
use std::path::Path;

use serde_json::Value;

use crate::support::*;

const BINARY: &str = env!("CARGO_BIN_EXE_courtesy");

#[test]
#[ignore = "needs docker-compose"]
fn compose_accepts_the_stack_given_a_contact_and_publishes_only_on_loopback() {
    let compose = program("docker-compose", &["version"]);
    let config = |contact| {
        let file = repository_file("docker-compose.yml");
        finish(
            bare(&compose)
                .args(["-f", &file, "--profile", "*", "config", "--format", "json"])
                .env("COURTESY_CONTACT", contact),
        )
    };
    assert!(
        config("")
            .assert_exit(1)
            .stderr
            .contains("COURTESY_CONTACT")
    );
    let stack: Value =
        serde_json::from_str(&config("bot@acme.test").assert_exit(0).stdout).unwrap();
    let all = |key: &str| -> Vec<Value> {
        stack["services"]
            .as_object()
            .unwrap()
            .values()
            .filter_map(|service| service[key].as_array())
            .flatten()
            .cloned()
            .collect()
    };
    assert!(
        all("ports").len() >= 4
            && all("ports")
                .iter()
                .all(|port| port["host_ip"] == "127.0.0.1")
    );
    for mount in all("volumes")
        .iter()
        .filter(|volume| volume["type"] == "bind")
    {
        assert!(
            Path::new(mount["source"].as_str().unwrap()).exists(),
            "{mount}"
        );
    }
}

#[test]
fn the_stacks_scripts_and_settings_start_the_binary_with_a_token_that_is_shown_once() {
    let setup = Setup::new("");
    for name in
        ["courtesy.toml", "first-start.sh", "serve.sh"].map(|name| format!("config/docker/{name}"))
    {
        setup.write(&name, fs::read(repository_file(&name)).unwrap());
    }
    let script = |name: &str| {
        let path = format!(
            "{}:{}",
            Path::new(BINARY).parent().unwrap().display(),
            std::env::var("PATH").unwrap()
        );
        let mut command = bare("sh");
        command
            .arg(setup.path(&format!("config/docker/{name}")))
            .env("PATH", path);
        command
            .env("COURTESY_CONFIG", setup.path("config/docker/courtesy.toml"))
            .env("COURTESY_STATE_DIR", setup.path("state"));
        command.env(
            "GATEWAY_USER",
            rustix::process::getuid().as_raw().to_string(),
        );
        command.env(
            "GATEWAY_GROUP",
            rustix::process::getgid().as_raw().to_string(),
        );
        command.env("COURTESY_CONTACT", "bot@acme.test");
        command
    };
    let [first, second] = [(); 2].map(|()| finish(&mut script("first-start.sh")));
    let token = first
        .assert_exit(0)
        .stdout
        .split_once("only this once: ")
        .unwrap()
        .1
        .trim();
    assert!(!second.assert_exit(0).stdout.contains("token"));

    let mut serve = script("serve.sh");
    serve.envs([
        ("COURTESY_LISTEN", "127.0.0.1:0"),
        ("COURTESY_ADMIN_LISTEN", "127.0.0.1:0"),
    ]);
    let proxy = setup.serve_with(serve);
    assert_eq!(
        proxy.admin_get("/ca.pem").text(),
        proxy.setup.read("certs/ca.pem")
    );
    assert_eq!(proxy.admin_get("/api/v1/hosts").status, 401);
    assert_eq!(
        proxy
            .admin_request(
                "GET",
                "/api/v1/hosts",
                &format!("Authorization: Bearer {token}\r\n"),
                ""
            )
            .status,
        200
    );
}

#[test]
#[ignore = "needs systemd-analyze"]
fn systemd_accepts_the_unit() {
    let analyze = program("systemd-analyze", &["--version"]);
    let setup = Setup::new("");
    let unit = fs::read_to_string(repository_file("config/courtesy.service")).unwrap();
    setup.write(
        "courtesy.service",
        unit.replace("/usr/local/bin/courtesy", BINARY)
            .replace("/bin/kill", BINARY),
    );
    let verdict = finish(
        bare(analyze)
            .arg("verify")
            .arg(setup.path("courtesy.service")),
    );
    assert!(
        !verdict.assert_exit(0).stderr.contains("courtesy.service"),
        "{verdict:?}"
    );
}
