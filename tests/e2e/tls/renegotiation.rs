//! A site that renegotiates TLS after it has read a request.

use std::fs::File;

use super::site::{authority, leaf, trusting};
use crate::support::*;

/// The site's process, a proxy with `settings`, and the site's origin.
fn start(settings: &str) -> (Process, Courtesy, String) {
    let root = authority("Root", None, &[]);
    let proxy = trusting(&root, settings);
    let folder = &proxy.setup;
    for (file, host) in [("first.pem", "shop.test"), ("second.pem", "other.test")] {
        let certified = leaf(host, &root, &[]);
        folder.write(file, certified.pem() + &certified.key().serialize_pem());
    }
    let site = Process::spawn(
        bare(python("OpenSSL"))
            .arg(repository_file("tests/e2e/tls/renegotiating_site.py"))
            .current_dir(folder.path(""))
            .stdout(File::create(folder.path("port")).unwrap()),
    );
    eventually("the site's port", || folder.read("port").ends_with('\n'));
    let origin = format!("https://shop.test:{}", folder.read("port").trim());
    (site, proxy, origin)
}

#[test]
#[ignore = "needs Python with pyOpenSSL, and curl"]
fn renegotiation_works_direct_and_its_refusal_names_legacy_tls() {
    let (_site, proxy, origin) = start("");
    let url = format!("{origin}/renegotiate");
    let mut curl = bare(program("curl", &["--version"]));
    curl.args(["-sS", "--connect-to", "::127.0.0.1:", &url, "--cacert"]);
    assert_eq!(
        finish(curl.arg(proxy.setup.path("sites.pem"))).stdout,
        "page"
    );

    // First on the connection that fetched robots.txt, then on a new one.
    for _ in 0..2 {
        let detail = proxy.get(&url).assert_refused(502, "upstream_tls");
        assert!(detail.contains("asks to renegotiate"), "{detail}");
        assert!(super::suggested_entry(&detail).contains("upstream.legacy_tls = true"));
    }
}

#[cfg(feature = "legacy-tls")]
mod with_legacy_tls {
    use super::*;

    const LEGACY: &str = "[[site]]\nhosts = ['shop.test']\nupstream.legacy_tls = true\n\
        reason = 'old'\ncache.enabled = true";

    #[test]
    #[ignore = "needs Python with pyOpenSSL"]
    fn a_site_may_renegotiate_but_not_change_its_certificate() {
        let (_site, proxy, origin) = start(LEGACY);
        let answer = proxy.get(&format!("{origin}/renegotiate"));
        assert_eq!(answer.assert_forwarded(200, 1).text(), "page");
        let answer = proxy.get(&format!("{origin}/swap"));
        let detail = answer.assert_refused(502, "upstream_protocol");
        assert!(detail.contains("certificate verify failed"), "{detail}");
    }

    #[test]
    #[ignore = "needs Python with pyOpenSSL"]
    fn a_body_that_ends_without_close_notify_is_delivered_but_not_stored() {
        let (_site, proxy, origin) = start(LEGACY);
        let is_from_cache = |path| {
            let answer = proxy.get(&format!("{origin}{path}"));
            assert_eq!(answer.text(), "page");
            answer.header("age").is_some()
        };
        assert!(!is_from_cache("/cut"));
        eventually("a page to be stored", || is_from_cache("/closed"));
        assert!(!is_from_cache("/cut"));
    }
}
