//! The dashboard in a real browser.

use crate::support::*;

#[test]
#[ignore = "needs chromium and python3 with playwright"]
fn an_operator_follows_a_crawl_and_markup_stays_text() {
    in_namespace(follow_a_crawl);
}

fn follow_a_crawl() {
    let python = python("playwright");
    let chromium = program("chromium", &["--version"]);
    let site = Site::with_rules(
        "Crawl-delay: 0.05\nDisallow: /cart\nDisallow: /<img/src=x/onerror=alert(1)>\n# </li><script>alert(2)</script>\n\nUser-agent: other\nDisallow: /",
        |hit| match hit.path() {
            "/closed" => Reply::status(429).header("Retry-After", "600"),
            _ => Reply::ok(),
        },
    );
    let proxy = Courtesy::start(&format!(
        "server.admin_token_sha256 = '{}'{}",
        sha256("secret"),
        client_entry("<b>a</b>", "")
    ));
    let arguments = [
        repository_file("tests/clients/operator_at_dashboard.py"),
        proxy.admin.to_string(),
        proxy.address.to_string(),
        site.port.to_string(),
    ];
    finish(
        bare(python)
            .args(arguments)
            .args([&chromium, OFFLINE_CHROMIUM])
            .env("HOME", proxy.setup.path("")),
    )
    .assert_exit(0);
    assert_eq!(
        site.pages().iter().map(Hit::path).collect::<Vec<_>>(),
        ["/", "/", "/closed", "/after-resume"]
    );
}
