//! `upstream.certificate_sha256`, which accepts one certificate.

use aws_lc_rs::digest;
use rcgen::KeyPair;
use rustls::HandshakeKind::Resumed;
use rustls::version::{TLS12, TLS13};

use super::site::{Certified, TlsSite, authority, leaf, settings, trusting};
use super::suggested_entry;

fn pin(host: &str, certificate: &Certified) -> String {
    let hash = digest::digest(&digest::SHA256, certificate.der());
    let pairs: Vec<_> = (hash.as_ref().iter().map(|byte| format!("{byte:02X}"))).collect();
    format!(
        "[[site]]\nhosts = ['{host}']\nupstream.certificate_sha256 = '{}'\nreason = 'a test'",
        pairs.join(":")
    )
}

#[test]
fn a_pin_accepts_one_certificate_on_its_hosts_beside_the_valid_ones() {
    let root = authority("Root", None, &[]);
    let pinned = leaf("elsewhere.test", &root, &[]);
    let proxy = trusting(&root, &pin("shop.test", &pinned));
    let get = |host, certificate| {
        let site = TlsSite::showing(certificate);
        (proxy.get(&site.url(host, "/")).status, site.requests())
    };
    let twin = leaf("elsewhere.test", &root, &[]);
    let renewed = leaf("shop.test", &root, &[]);
    assert_eq!(get("shop.test", &pinned), (200, 2));
    assert_eq!(get("other.test", &pinned), (502, 0));
    assert_eq!(get("shop.test", &twin), (502, 0));
    assert_eq!(get("shop.test", &renewed), (200, 2));
}

#[test]
fn a_copy_of_a_pinned_certificate_is_of_no_use_without_its_key() {
    let root = authority("Root", None, &[]);
    // rustls can't read the second, so its key is found in another way.
    let mut params = rcgen::CertificateParams::default();
    let mut unknown = rcgen::CustomExtension::from_oid_content(&[1, 2, 3, 4], vec![5, 0]);
    unknown.set_criticality(true);
    params.custom_extensions.push(unknown);
    let unreadable = Certified::self_signed(params, KeyPair::generate().unwrap()).unwrap();
    for pinned in [leaf("elsewhere.test", &root, &[]), unreadable] {
        let proxy = trusting(&root, &pin("shop.test", &pinned));
        for version in [&TLS12, &TLS13] {
            let impostor = TlsSite::speaking(version, &pinned);
            impostor.show(pinned.der(), &KeyPair::generate().unwrap());
            let answer = proxy.get(&impostor.url("shop.test", "/"));
            assert!(
                answer
                    .assert_refused(502, "upstream_tls")
                    .contains("BadSignature")
            );
            assert_eq!(impostor.requests(), 0);

            let owner = TlsSite::speaking(version, &pinned);
            proxy
                .get(&owner.url("shop.test", "/"))
                .assert_forwarded(200, 1);
        }
    }
}

#[test]
fn neither_a_pooled_connection_nor_a_session_outlives_its_pin() {
    let root = authority("Root", None, &[]);
    let pinned = leaf("elsewhere.test", &root, &[]);
    for version in [&TLS12, &TLS13] {
        let site = TlsSite::speaking(version, &pinned);
        let proxy = trusting(&root, &pin("shop.test", &pinned));
        for path in ["/close", "/stays-open"] {
            proxy
                .get(&site.url("shop.test", path))
                .assert_forwarded(200, 1);
        }
        assert_eq!(site.handshakes()[1..], [Resumed]);

        proxy.reload(&settings(""));
        let answer = proxy.get(&site.url("shop.test", "/"));
        answer.assert_refused(502, "upstream_tls");
        assert_eq!(site.requests(), 3);
    }
}

#[test]
fn a_session_does_not_hide_that_the_site_has_a_new_certificate() {
    let root = authority("Root", None, &[]);
    let old = leaf("elsewhere.test", &root, &[]);
    let new = leaf("shop.test", &root, &[]);
    for version in [&TLS12, &TLS13] {
        let site = TlsSite::speaking(version, &old);
        let url = site.url("shop.test", "/close");
        let proxy = trusting(&root, "");
        let detail = proxy.get(&url).assert_refused(502, "upstream_tls");
        proxy.reload(&settings(&suggested_entry(&detail)));
        proxy.get(&url).assert_forwarded(200, 1);

        site.show(new.der(), new.key());
        proxy.reload(&settings(""));
        proxy.get(&url).assert_forwarded(200, 1);
    }
}
