//! The operator's log.

use crate::support::*;

#[test]
fn the_debug_log_follows_each_request_by_its_id_and_leaves_out_secrets() {
    let site = Site::with_rules("Disallow: /private", |hit| match hit.repeat {
        0 => Reply::status(429).header("Retry-After", "0"),
        _ => Reply::ok(),
    });
    let setup = Setup::new("");
    let mut command = setup.command(&["serve"]);
    command.env("COURTESY_LOG", "debug");
    let proxy = setup.serve_with(command);
    proxy
        .get_with(&site.url("/page?key=hunter2"), "Cookie: id=hunter2\r\n")
        .assert_forwarded(200, 2);
    proxy
        .get(&site.url("/private"))
        .assert_refused(403, "robots_disallowed");
    proxy.log_lines("/page forwarded");
    proxy.log_lines("/private robots_disallowed");

    let log = proxy.log();
    let assert_steps = |id: u32, steps: &[&str]| {
        let span = format!("request{{id={id}}}");
        let mut lines = log.lines().filter(|line| line.contains(&span));
        for step in steps {
            assert!(
                lines.any(|line| line.contains(step)),
                "{step:?} is missing or out of order for {span} in\n{log}"
            );
        }
    };
    assert_steps(
        1,
        &[
            "arrived for https://shop.test",
            "sent by the client anonymous",
            "waiting for robots.txt",
            "robots.txt allows it",
            "waiting for a turn on shop.test",
            "sending it to the site",
            "the site answered 429",
            "queued again",
            "the site answered 200",
            "/page forwarded",
        ],
    );
    assert_steps(2, &["/private", "refused with 403", "robots_disallowed"]);
    assert!(!log.contains("hunter2"), "{log}");
}
