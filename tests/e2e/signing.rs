//! Web Bot Auth, checked by Cloudflare's verifier.

use std::collections::HashSet;
use std::fs;
use std::os::unix::fs::PermissionsExt;

use base64::prelude::{BASE64_STANDARD, Engine};
use web_bot_auth::WebBotAuthVerifier;
use web_bot_auth::components::{CoveredComponent, DerivedComponent, HTTPFieldParameters};
use web_bot_auth::keyring::KeyRing;
use web_bot_auth::message_signatures::{MessageVerifier, SignedMessage};

use crate::support::*;

const AGENT_URL: &str = "identity.signing.agent = 'https://acme.test'";

pub struct Signed<'a> {
    pub message: &'a Message,
    pub authority: &'a str,
}

impl SignedMessage for Signed<'_> {
    fn lookup_component(&self, component: &CoveredComponent) -> Vec<String> {
        let value = match component {
            CoveredComponent::Derived(DerivedComponent::Authority { .. }) => Some(self.authority),
            CoveredComponent::Derived(_) => None,
            CoveredComponent::HTTP(field) => {
                self.message
                    .header(&field.name)
                    .and_then(|value| match &field.parameters.0[..] {
                        [HTTPFieldParameters::Key(key)] => value.strip_prefix(&format!("{key}=")),
                        _ => Some(value),
                    })
            }
        };
        value.into_iter().map(String::from).collect()
    }
}

pub fn keyring(directory: &str) -> KeyRing {
    let mut keyring = KeyRing::default();
    assert!(matches!(
        keyring.import_jwks(serde_json::from_str(directory).unwrap())[..],
        [None]
    ));
    keyring
}

#[test]
fn every_attempt_has_a_signature_of_its_own_in_place_of_the_clients() {
    each(
        &[
            ("string", r#""https://acme.test""#),
            ("dictionary", r#"sig1="https://acme.test""#),
        ],
        |(form, agent)| {
            let site = Site::with_rules("", |hit| {
                Reply::status(if hit.repeat == 0 { 500 } else { 200 })
            });
            let setup = Setup::new(&format!("{AGENT_URL}\nidentity.signing.form = '{form}'"));
            let keys = keyring(&setup.run(&["keygen"]).assert_exit(0).stdout);
            let forged = "Signature: a=:YQ==:\r\nSignature: b=:Yg==:\r\nSignature-Input: a=()\r\nSignature-Agent: \"https://other.test\"\r\n";
            setup
                .serve()
                .get_with(&site.url_at("https://SHOP.test", "/"), forged)
                .assert_forwarded(200, 2);

            let hits = site.hits();
            assert_eq!(
                hits.iter()
                    .map(|hit| hit.header("signature").unwrap())
                    .collect::<HashSet<_>>()
                    .len(),
                3
            );
            for message in &hits {
                let holds_at = |authority| {
                    WebBotAuthVerifier::parse(&Signed { message, authority })
                        .unwrap()
                        .verify(&keys, None)
                        .is_ok()
                };
                let own = format!("shop.test:{}", site.port);
                assert!(holds_at(&own) && !holds_at("other.test"), "{message:?}");
                assert_eq!(message.header("signature-agent"), Some(*agent));
            }
        },
    );
}

#[test]
fn keygen_keeps_its_key_private_and_signs_the_directory() {
    let setup = Setup::new(AGENT_URL);
    setup
        .run(&["serve"])
        .assert_complains(2, &["identity.signing", "signing.key", "courtesy keygen"]);
    let [first, second] = [(); 2].map(|()| setup.run(&["keygen"]));
    assert_eq!(first.assert_exit(0).stdout, second.stdout);
    assert_eq!(
        fs::metadata(setup.path("state/certs/signing.key"))
            .unwrap()
            .permissions()
            .mode()
            & 0o777,
        0o600
    );

    let headers = first.stderr.lines().skip(1).map(|line| {
        line.split_once(": ")
            .map(|(name, value)| (name.into(), value.into()))
            .unwrap()
    });
    let message = &Message {
        headers: headers.collect(),
        ..Message::default()
    };
    let digest = aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, first.stdout.as_bytes());
    assert_eq!(
        message.header("content-digest"),
        Some(&*format!("sha-256=:{}:", BASE64_STANDARD.encode(digest)))
    );
    let verifier = MessageVerifier::parse(
        &Signed {
            message,
            authority: "acme.test",
        },
        |_| true,
    )
    .unwrap();
    verifier.verify(&keyring(&first.stdout), None).unwrap();

    setup.write("state/certs/signing.key", "damaged");
    setup
        .run(&["keygen"])
        .assert_complains(1, &["signing.key", "restore it"]);
    assert_eq!(setup.read("state/certs/signing.key"), "damaged");
}

#[test]
fn a_signature_is_dated_a_little_before_it_is_sent() {
    let site = Site::plain();
    let setup = Setup::new(AGENT_URL);
    setup.run(&["keygen"]).assert_exit(0);
    let now = || std::time::UNIX_EPOCH.elapsed().unwrap().as_secs();
    let before = now();
    setup.serve().get(&site.url("/")).assert_forwarded(200, 1);
    let input = site.pages()[0]
        .header("signature-input")
        .unwrap()
        .to_owned();
    let created = input
        .split(';')
        .find_map(|part| part.strip_prefix("created="));
    assert!(
        (before - 5..=now() - 5).contains(&created.unwrap().parse().unwrap()),
        "{input}"
    );
}

#[test]
fn an_agent_with_a_path_that_verifiers_ignore_draws_a_warning() {
    for (path, is_ignored) in [
        ("/bots/ours", true),
        ("/", false),
        ("/.well-known/http-message-signatures-directory", false),
    ] {
        let setup = Setup::new(&format!(
            "identity.signing.agent = 'https://acme.test{path}'"
        ));
        setup.run(&["keygen"]).assert_exit(0);
        let checked = setup.run(&["config", "check"]);
        assert_eq!(
            checked.assert_exit(0).stderr.contains("verifiers ignore"),
            is_ignored,
            "{path}"
        );
    }
}
