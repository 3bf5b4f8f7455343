//! What an entry is found by. Only hashes reach the disk, since URLs and headers hold secrets.

use http::header::{self, HeaderMap, HeaderValue};

use crate::rules::target::Target;
use crate::support::http::header_list;
use crate::support::secret::Sha256;

/// Authorization, and what APIs commonly use in its place.
const CREDENTIALS: [&str; 7] = [
    "authorization",
    "api-key",
    "apikey",
    "private-token",
    "x-access-token",
    "x-api-key",
    "x-auth-token",
];

pub type Hash = [u8; 32];

/// How these are made is part of the stored format.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct CacheKey {
    pub url: Hash,
    /// The client, the name that it crawls under, and its credentials.
    pub owner: Hash,
    pub cookies: Hash,
}

impl CacheKey {
    /// `client` is the name that the client authenticated as, and `agent` the one that it crawls under.
    pub fn new(client: Option<&str>, agent: &str, target: &Target, request: &HeaderMap) -> Self {
        let names = [client.unwrap_or_default(), agent].map(str::as_bytes);
        Self {
            url: hash([target.to_string().as_bytes()]),
            owner: hash(
                names.into_iter().chain(
                    CREDENTIALS
                        .into_iter()
                        .flat_map(|name| field(request, name)),
                ),
            ),
            cookies: hash(values(request, header::COOKIE.as_str())),
        }
    }
}

/// What a request says in the headers that a response varies on. Cookies are in the key already.
pub fn variant(response: &HeaderMap, request: &HeaderMap) -> Hash {
    let names = header_list::members(response, &header::VARY)
        .filter(|name| !name.eq_ignore_ascii_case("cookie"));
    hash(names.flat_map(|name| field(request, name)))
}

/// No value is a lone line end, so that marks where one header's values stop.
fn field<'a>(headers: &'a HeaderMap, name: &'a str) -> impl Iterator<Item = &'a [u8]> {
    values(headers, name).chain([&b"\n"[..]])
}

fn values<'a>(headers: &'a HeaderMap, name: &'a str) -> impl Iterator<Item = &'a [u8]> {
    headers.get_all(name).into_iter().map(HeaderValue::as_bytes)
}

fn hash<'a>(parts: impl IntoIterator<Item = &'a [u8]>) -> Hash {
    let framed: Vec<u8> = parts
        .into_iter()
        .flat_map(|part| part.iter().copied().chain([0]))
        .collect();
    Sha256::of(framed).into()
}
