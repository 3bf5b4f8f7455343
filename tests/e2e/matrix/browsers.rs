//! Browsers, under their drivers.

use std::fmt::Write;
use std::os::unix::fs::PermissionsExt;

use super::*;

#[test]
#[ignore = "needs chromium and python3 with playwright"]
fn playwright_loads_a_page_with_40_assets_by_the_documented_recipe() {
    let python = python("playwright");
    let chromium = program("chromium", &["--version"]);
    let mut page = String::from("<!doctype html><body data-loaded=0><img src=/logo.png>");
    for asset in 0..40 {
        write!(page, "<script src=/{asset}.js></script>").unwrap();
    }
    let site = Site::with_rules("", move |hit| match hit.path() {
        "/" => Reply::new(200, page.clone()).header("Content-Type", "text/html"),
        _ => Reply::new(200, "document.body.dataset.loaded++")
            .header("Content-Type", "text/javascript"),
    });
    let setup = Setup::new(&format!("pace.delay = '100ms'\n{NO_PUBLIC_HOSTS}"));
    setup.write(
        "browser",
        format!("#!/bin/sh\nexec {chromium} '{OFFLINE_CHROMIUM}' \"$@\"\n"),
    );
    std::fs::set_permissions(setup.path("browser"), PermissionsExt::from_mode(0o755)).unwrap();
    let mut command = setup.command(&[
        "run",
        "--",
        &python,
        &repository_file("docs/recipes/browse.py"),
        &site.url("/"),
    ]);
    let finished = finish(command.env("CHROMIUM", setup.path("browser")));

    assert!(
        finished
            .assert_exit(0)
            .stdout
            .contains(r#"data-loaded="40""#),
        "{finished:#?}"
    );
    assert_spaced(&site.pages(), ms(100));
    assert!(!site.paths().contains(&"/logo.png".into()));
    let is_honest =
        |hit: &Hit| hit.header("user-agent") == Some(AGENT) && hit.header("sec-ch-ua").is_none();
    assert!(site.hits().iter().all(is_honest));
}

/// A browser calls home by itself. This keeps the proxy from looking anything up on its behalf.
const NO_PUBLIC_HOSTS: &str =
    "[[site]]\nhosts = ['*.com', '*.net', '*.org', '*.goog', '*.google', '*.dev']\nblock = true";
