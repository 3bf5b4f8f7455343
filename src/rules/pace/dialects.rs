//! What single services say in ways of their own. Each entry names the document that it rests on.

use http::HeaderMap;

/// A header's name and value.
type HeaderMark = (&'static str, &'static str);

/// These mark a success whose `Retry-After` means that the request was not carried out, so that it
/// is retried. Some frameworks put that header on every answer, so it counts on no unmarked success.
pub const RETRIED_SUCCESSES: &[HeaderMark] = &[
    // https://www.mediawiki.org/wiki/Manual:Maxlag_parameter
    ("mediawiki-api-error", "maxlag"),
];

/// These mark a GraphQL result that may report a limit, by `Retry-After` or among its errors.
pub const GRAPHQL_RESULTS: &[HeaderMark] = &[
    // https://docs.github.com/en/graphql/overview/rate-limits-and-query-limits-for-the-graphql-api
    ("x-ratelimit-resource", "graphql"),
];

/// The headers that say how much of its quota a request has used.
pub const COST_HEADERS: &[&str] = &[
    // https://developers.openalex.org/api-reference/authentication
    "x-ratelimit-credits-used",
];
/// Our name for the bucket of the requests that cost nothing.
pub const FREE: &str = "(free)";
/// Our name for the bucket of those that cost something.
pub const PAID: &str = "(paid)";

/// Which paths draw on which bucket, by a service's documents. With it, even the first request for
/// a route waits for no other bucket.
pub struct DocumentedRoutes {
    /// The list applies to a host that has named one of these buckets.
    pub buckets: &'static [&'static str],
    /// Patterns in which `*` stands for any text, each with its bucket. The first match counts.
    pub paths: &'static [(&'static str, &'static str)],
}

pub const DOCUMENTED_ROUTES: &[DocumentedRoutes] = &[
    // https://huggingface.co/docs/hub/rate-limits
    DocumentedRoutes {
        buckets: &["api", "pages", "resolvers"],
        paths: &[
            ("/api/resolve-cache/*", "resolvers"),
            ("/api/*", "api"),
            ("*/resolve/*", "resolvers"),
        ],
    },
    // https://developers.openalex.org/api-reference/authentication
    DocumentedRoutes {
        buckets: &[FREE, PAID],
        paths: &[
            ("/*/random", PAID),
            ("/works/*.pdf", PAID),
            ("/works/*.grobid-xml", PAID),
            ("/authors/*", FREE),
            ("/awards/*", FREE),
            ("/funders/*", FREE),
            ("/institutions/*", FREE),
            ("/keywords/*", FREE),
            ("/publishers/*", FREE),
            ("/sources/*", FREE),
            ("/topics/*", FREE),
            ("/works/*", FREE),
        ],
    },
];

pub fn is_marked(headers: &HeaderMap, marks: &[HeaderMark]) -> bool {
    (headers.iter()).any(|(name, value)| {
        marks
            .iter()
            .any(|it| name.as_str() == it.0 && value == it.1)
    })
}
