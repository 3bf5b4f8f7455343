//! Fetching with curl and with requests.

use std::path::Path;

use serde_json::json;

use super::cases::Case;
use crate::support::*;

#[derive(Debug, Clone, Copy)]
pub enum Client {
    Curl,
    Requests,
}

#[derive(Debug, Clone, Copy)]
pub enum Route {
    Direct,
    Proxied,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Fetched {
    /// None if the client took nothing for a response.
    pub status: Option<u16>,
    /// As far as it came, read as Latin-1.
    pub body: String,
    pub is_whole: bool,
}

impl Fetched {
    /// Whether this is Courtesy's refusal of the site's answer, with all of `words` in it.
    pub fn is_refusal(&self, words: &[&str]) -> bool {
        self.status == Some(502)
            && self.body.contains("upstream_protocol")
            && words.iter().all(|words| self.body.contains(words))
    }
}

impl Client {
    /// Makes each case's request to its URL, and follows redirects.
    pub fn fetch<'a>(
        self,
        requests: impl Iterator<Item = (&'a Case, String)>,
        route: Route,
        courtesy: &Courtesy,
    ) -> Vec<Fetched> {
        let (proxy, ca) = match route {
            Route::Direct => (String::new(), courtesy.setup.path("sites.pem")),
            Route::Proxied => (format!("http://{}", courtesy.address), courtesy.ca_path()),
        };
        match self {
            Self::Curl => {
                let curl = program("curl", &["--version"]);
                let fetch = |(case, url): (_, String)| with_curl(&curl, case, &url, &proxy, &ca);
                requests.map(fetch).collect()
            }
            Self::Requests => with_requests(requests, &proxy, &ca),
        }
    }
}

/// Each request gets a process of its own, since curl gives up a list of URLs after some errors.
fn with_curl(curl: &str, case: &Case, url: &str, proxy: &str, ca: &Path) -> Fetched {
    let folder = tempfile::tempdir().unwrap();
    let mut curl = bare(curl);
    curl.current_dir(&folder)
        .args(["--silent", "--globoff", "--location", "--compressed"])
        .args(["--max-time", "60", "--proxy", proxy, "--cacert"])
        .arg(ca)
        .args(["--write-out", "%{response_code}", "--output", "body", url]);
    if case.method == "HEAD" {
        curl.args(["--head", "--no-include"]);
    } else if case.upload > 0 {
        std::fs::write(folder.path().join("upload"), vec![b'x'; case.upload]).unwrap();
        curl.args(["--data-binary", "@upload"]);
    }
    let run = finish(&mut curl);
    let body = std::fs::read(folder.path().join("body")).unwrap_or_default();
    Fetched {
        status: Some(run.stdout.parse().unwrap()).filter(|status| *status > 0),
        body: body.into_iter().map(char::from).collect(),
        is_whole: run.code == Some(0),
    }
}

fn with_requests<'a>(
    requests: impl Iterator<Item = (&'a Case, String)>,
    proxy: &str,
    ca: &Path,
) -> Vec<Fetched> {
    let describe = |(case, url): (&Case, String)| {
        json!({
            "method": case.method, "url": url, "upload": case.upload, "proxy": proxy, "ca": ca,
        })
    };
    let file = tempfile::NamedTempFile::new().unwrap();
    serde_json::to_writer(&file, &requests.map(describe).collect::<Vec<_>>()).unwrap();
    let script = repository_file("tests/clients/differential.py");
    let run = finish(bare(python("requests")).arg(script).arg(file.path()));
    let results: Vec<_> = serde_json::from_str(&run.assert_exit(0).stdout).unwrap();
    let read = |(status, body, is_whole)| Fetched {
        status,
        body,
        is_whole,
    };
    results.into_iter().map(read).collect()
}
