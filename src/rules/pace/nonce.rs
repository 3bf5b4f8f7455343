//! Recognises requests whose credentials have a nonce, and which a site therefore accepts only once.

use http::header::AUTHORIZATION;
use http::request::Parts;

use crate::support::http::header_list::{has_media_type, members};

/// Headers whose every value has a nonce: those of RFC 9449, and of WS-Security.
const HEADERS: [&str; 2] = ["dpop", "x-wsse"];
/// The nonce of OAuth 1, which may be in `Authorization`, the query or a form (RFC 5849, section 3.5).
const OAUTH_PARAMETER: &str = "oauth_nonce";
/// The words of `Authorization` that show a nonce. Hawk and MAC have a parameter called `nonce`.
const AUTHORIZATION_WORDS: [&str; 3] = ["digest", "nonce", OAUTH_PARAMETER];

pub fn has_nonce(head: &Parts, body: &[u8]) -> bool {
    let headers = &head.headers;
    let is_mark = |word: &str| (AUTHORIZATION_WORDS.iter()).any(|it| it.eq_ignore_ascii_case(word));
    let is_form = || has_media_type(headers, "application/x-www-form-urlencoded");
    headers.keys().any(|name| HEADERS.contains(&name.as_str()))
        || members(headers, &AUTHORIZATION).any(|member| member.split([' ', '=']).any(is_mark))
        || (head.uri.query()).is_some_and(|query| has_oauth_nonce(query.as_bytes()))
        || (!body.is_empty() && is_form() && has_oauth_nonce(body))
}

fn has_oauth_nonce(form: &[u8]) -> bool {
    // Its name has an underscore, which may be percent-encoded.
    memchr::memchr2(b'_', b'%', form).is_some()
        && url::form_urlencoded::parse(form).any(|(name, _)| name == OAUTH_PARAMETER)
}

#[cfg(test)]
mod tests {
    use http::Request;

    use super::*;

    #[test]
    fn a_nonce_is_found_wherever_its_scheme_puts_it() {
        const FORM: &str = "content-type: Application/X-WWW-Form-Urlencoded; charset=utf-8";
        for (uri, header, body, expected) in [
            ("/", r#"authorization: OAuth oauth_nonce="1""#, "", true),
            (
                "/",
                r#"authorization: OAuth a="",oauth_nonce="1""#,
                "",
                true,
            ),
            ("/", r#"authorization: DIGEST username="a""#, "", true),
            ("/", r#"authorization: Hawk id="a", nonce="1""#, "", true),
            ("/", "dpop: proof", "", true),
            ("/?a=1&oauth_nonce=1", "a: b", "", true),
            ("/", FORM, "a=1&oauth_nonce=1", true),
            ("/", "authorization: OAuth lasting-token", "", false),
            ("/", "authorization: Bearer anonce=", "", false),
            ("/?q=oauth_nonce", FORM, "q=oauth_nonce", false),
            ("/", "content-type: text/plain", "oauth_nonce=1", false),
        ] {
            let (name, value) = header.split_once(": ").unwrap();
            let request = Request::put(uri).header(name, value).body(()).unwrap();
            let found = has_nonce(&request.into_parts().0, body.as_bytes());
            assert_eq!(found, expected, "{uri} {header} {body}");
        }
    }
}
