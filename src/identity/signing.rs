//! Web Bot Auth: HTTP message signatures (RFC 9421) by which a site can verify who we are.

use std::fmt::Write;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use http::header::{self, HeaderMap, HeaderName};

use super::key::SigningKey;
use crate::config::SignatureForm;
use crate::rules::target::{Origin, Scheme, Target};
use crate::support::secret::Sha256;

/// The request headers that carry a signature.
pub const HEADERS: [&str; 3] = ["signature-agent", "signature-input", "signature"];
/// Where verifiers look for the key directory, on the origin of `agent`.
pub const DIRECTORY_PATH: &str = "/.well-known/http-message-signatures-directory";
/// The name of our signature in those headers, which can hold several.
const LABEL: &str = "sig1";
/// How long a signature is valid. It is short, since until it expires the signature can be replayed
/// to the same site.
const LIFETIME: Duration = Duration::from_mins(5);

/// How far `created` is set in the past. A verifier whose clock is behind ours would otherwise
/// reject the signature as coming from the future.
const CLOCK_SKEW: Duration = Duration::from_secs(5);

/// Signs requests with one key.
#[derive(Debug)]
pub struct Signer {
    pub key: SigningKey,
    /// Where the key directory is published: an https URL, with nothing in it that a quoted string
    /// would have to escape.
    pub agent: String,
    pub form: SignatureForm,
}

impl Signer {
    /// Signs a request, replacing any signature that it had. `now` is the time since the Unix
    /// epoch.
    pub fn sign(&self, headers: &mut HeaderMap, scheme: Scheme, now: Duration) {
        let host = headers
            .get(header::HOST)
            .and_then(|host| host.to_str().ok())
            .unwrap_or_default();
        // `@authority` is in lower case, without the default port (RFC 9421, section 2.2.3).
        let authority = host
            .trim_end_matches(&format!(":{}", scheme.default_port()))
            .to_ascii_lowercase();
        let mut nonce = [0; 64];
        if aws_lc_rs::rand::fill(&mut nonce).is_err() {
            fastrand::fill(&mut nonce);
        }
        let parameters = parameters(
            &self.key,
            now.saturating_sub(CLOCK_SKEW),
            LIFETIME,
            Some(&BASE64_STANDARD.encode(nonce)),
            "web-bot-auth",
        );
        let values = self.headers(LABEL, &authority, &parameters);
        for (name, value) in HEADERS.into_iter().zip(values) {
            if let Ok(value) = value.try_into() {
                headers.insert(HeaderName::from_static(name), value);
            }
        }
    }

    /// A warning for the operator if `agent` has a path that verifiers won't use.
    pub fn warning(&self) -> Option<String> {
        let Target { origin, path } = Target::parse(&self.agent).ok()?;
        (!["/", DIRECTORY_PATH].contains(&path.as_str())).then(|| {
            format!(
                "verifiers ignore the path in identity.signing.agent: they look for your key at \
                 {origin}{DIRECTORY_PATH}. Publish it there, and write agent = \"{origin}\""
            )
        })
    }

    /// The values of [`HEADERS`].
    fn headers(&self, label: &str, authority: &str, parameters: &str) -> [String; 3] {
        let quoted = format!("\"{}\"", self.agent);
        let (component, agent) = match self.form {
            SignatureForm::String => (r#""signature-agent""#.to_owned(), quoted.clone()),
            SignatureForm::Dictionary => (
                format!(r#""signature-agent";key="{label}""#),
                format!("{label}={quoted}"),
            ),
        };
        let [input, signature] = sign(
            &self.key,
            label,
            [(r#""@authority""#, authority), (&component, &quoted)],
            parameters,
        );
        [agent, input, signature]
    }
}

/// The response headers that bind a key's `directory` to the `origin` that publishes it.
pub fn directory_headers(
    key: &SigningKey,
    directory: &str,
    origin: &Origin,
    now: Duration,
    lifetime: Duration,
) -> [(&'static str, String); 4] {
    let digest = format!(
        "sha-256=:{}:",
        BASE64_STANDARD.encode(Sha256::of(directory))
    );
    let components = [
        (r#""@authority";req"#, &*origin.authority()),
        (r#""content-digest""#, &digest),
    ];
    let parameters = parameters(
        key,
        now,
        lifetime,
        None,
        "http-message-signatures-directory",
    );
    let [input, signature] = sign(key, "binding0", components, &parameters);
    [
        (
            "Content-Type",
            "application/http-message-signatures-directory+json".into(),
        ),
        ("Content-Digest", digest),
        ("Signature-Input", input),
        ("Signature", signature),
    ]
}

/// The signature parameters, as they follow the list of components in `Signature-Input`.
fn parameters(
    key: &SigningKey,
    now: Duration,
    lifetime: Duration,
    nonce: Option<&str>,
    tag: &str,
) -> String {
    let id = &key.id;
    let created = now.as_secs();
    let expires = (now + lifetime).as_secs();
    let nonce = nonce
        .map(|nonce| format!(r#";nonce="{nonce}""#))
        .unwrap_or_default();
    format!(r#";created={created};keyid="{id}";alg="ed25519";expires={expires}{nonce};tag="{tag}""#)
}

/// Signs `components`, which are names and values, and returns the values of `Signature-Input` and
/// `Signature` (RFC 9421, sections 2.5 and 4).
fn sign(
    key: &SigningKey,
    label: &str,
    components: [(&str, &str); 2],
    parameters: &str,
) -> [String; 2] {
    let input = format!(
        "({}){parameters}",
        components.map(|(name, _)| name).join(" ")
    );
    let mut base = String::new();
    for (name, value) in components {
        writeln!(base, "{name}: {value}").ok();
    }
    write!(base, r#""@signature-params": {input}"#).ok();
    [
        format!("{label}={input}"),
        format!("{label}=:{}:", key.sign(&base)),
    ]
}

/// The key is the published one of RFC 9421, appendix B.1.4. The signatures are the test vectors
/// of the Web Bot Auth drafts, from <https://github.com/cloudflare/web-bot-auth> (Apache-2.0).
#[cfg(test)]
mod tests {
    use aws_lc_rs::signature::Ed25519KeyPair;
    use base64::prelude::BASE64_URL_SAFE_NO_PAD;

    use super::*;
    use crate::rules::target::Target;

    const CREATED: Duration = Duration::from_hours(482_136);
    const A_CENTURY: Duration = Duration::from_hours(876_000);

    fn signer(form: SignatureForm) -> Signer {
        let seed = BASE64_URL_SAFE_NO_PAD
            .decode("n4Ni-HpISpVObnQMW0wOhCKROaIKqKtW_2ZYb2p9KcU")
            .unwrap();
        Signer {
            key: SigningKey::new(Ed25519KeyPair::from_seed_unchecked(&seed).unwrap()),
            agent: "https://signature-agent.test".into(),
            form,
        }
    }

    #[test]
    fn the_string_form_matches_its_vector() {
        let signer = signer(SignatureForm::String);
        let nonce = "e8N7S2MFd/qrd6T2R3tdfAuuANngKI7LFtKYI/vowzk4lAZYadIX6wW25MwG7DCT9RUKAJ0qVkU0mEeLElW1qg==";
        let parameters = parameters(
            &signer.key,
            CREATED,
            Duration::from_hours(1),
            Some(nonce),
            "web-bot-auth",
        );
        let [agent, _, signature] = signer.headers("sig2", "example.com", &parameters);
        assert_eq!(agent, r#""https://signature-agent.test""#);
        assert_eq!(
            signature,
            "sig2=:jdq0SqOwHdyHr9+r5jw3iYZH6aNGKijYp/EstF4RQTQdi5N5YYKrD+mCT1HA1nZDsi6nJKuHxUi/5Syp3rLWBA==:"
        );
    }

    #[test]
    fn the_dictionary_form_matches_its_vector() {
        let signer = signer(SignatureForm::Dictionary);
        let nonce = "n9p433xm+NJ3ph3upfBIGmsuwHw387YV7Q/F+6BSpGCVjYCqQw6rznNA8PVVLySrAWsv0hQtFioQb6E1YsauiA==";
        let parameters = parameters(&signer.key, CREATED, A_CENTURY, Some(nonce), "web-bot-auth");
        let [agent, _, signature] = signer.headers("sig2", "example.com", &parameters);
        assert_eq!(agent, r#"sig2="https://signature-agent.test""#);
        assert_eq!(
            signature,
            "sig2=:CGokAoY/FrPpyuzTe1Fb2kLTAH9Idw6qSFd1+D77r1firsMRCxeuLu5e6O+ek3zQgDMAzjiXtLVfqE00xnABCQ==:"
        );
    }

    #[test]
    fn the_directory_matches_its_vector() {
        let Signer { key, agent, .. } = signer(SignatureForm::String);
        let [.., (_, signature)] = directory_headers(
            &key,
            &key.directory(),
            &Target::parse(&agent).unwrap().origin,
            CREATED,
            A_CENTURY,
        );
        assert_eq!(
            signature,
            "binding0=:yiHq0TXrbpzbmlttAQMpYoAufitFJUWuNsakB7QQMoN0EHbo5o51bZRVR8az/ptTWCwllix9clrKXfGKwdPzBg==:"
        );
    }
}
