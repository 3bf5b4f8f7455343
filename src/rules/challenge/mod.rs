//! Recognises a block page: a challenge or a refusal that a firewall sends in place of the page
//! that was asked for. `vendors.toml` has the marks.

mod mark;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use http::{HeaderMap, HeaderName, HeaderValue, StatusCode};
use memchr::memmem;
use serde::Deserialize;

use self::mark::{HeaderMark, PageMark};
use crate::support::http::page_start::{self, PageStart};

/// The text of the built-in list.
pub const BUILT_IN: &str = include_str!("vendors.toml");

/// Response header: something that the client should know about the site's response.
pub const NOTICE: HeaderName = HeaderName::from_static("courtesy-notice");
/// The notice of a block page.
pub const BLOCK_PAGE: &str = "block_page";

/// How many bytes of a page are read, as sent and again once decoded. The vendors' marks come early.
const START_SIZE: usize = 32 << 10;
/// The same on a site with marks of its own, which may come after all its menus and styles.
const LONG_START_SIZE: usize = 128 << 10;

/// Stands for the vendor where one of a site's own marks is found.
const OWN_MARK: &str = "the site's own";

/// Whether Courtesy has marked a response as a block page.
pub fn has_notice(headers: &HeaderMap) -> bool {
    headers.get(NOTICE).is_some_and(|value| value == BLOCK_PAGE)
}

pub fn add_notice(headers: &mut HeaderMap) {
    headers.insert(NOTICE, HeaderValue::from_static(BLOCK_PAGE));
}

/// Whether the body of a response with this head may be a block page, and so is worth reading.
pub fn may_be_in_body(status: StatusCode, headers: &HeaderMap) -> bool {
    !matches!(status.as_u16(), ..200 | 204..=206 | 300..400) && page_start::is_html(headers)
}

/// The built-in list, as its file writes it.
#[derive(Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct VendorMarks {
    header: Vec<HeaderMark>,
    page: Vec<PageMark>,
}

/// All that marks a block page on one site.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct BlockPageMarks {
    pub vendors: Arc<VendorMarks>,
    /// The texts of the `block_page` setting.
    pub own: Vec<String>,
}

impl BlockPageMarks {
    /// The vendor that says in `headers` that the response is its block page.
    pub fn in_headers(&self, headers: &HeaderMap) -> Option<&str> {
        headers.iter().find_map(|(name, value)| {
            let name = name.as_str();
            let mark = self.vendors.header.iter().find(|it| it.is(name, value))?;
            Some(&*mark.vendor)
        })
    }

    /// How many bytes of a page to read.
    pub fn start_size(&self) -> usize {
        if self.own.is_empty() {
            START_SIZE
        } else {
            LONG_START_SIZE
        }
    }

    /// False if a search of its source rules `page` out, as it does nearly every ordinary page.
    pub fn may_be_in(&self, status: StatusCode, page: &PageStart<'_>) -> bool {
        !self.own.is_empty() || self.candidates(status, page).next().is_some()
    }

    /// The vendor whose block page starts like `page`.
    pub fn in_page(&self, status: StatusCode, page: &PageStart<'_>) -> Option<&str> {
        if !self.may_be_in(status, page) {
            return None;
        }
        let tags = page.tags();
        if let Some(mark) = self.candidates(status, page).find(|it| it.is_in(&tags)) {
            return Some(&mark.vendor);
        }
        // The operator may have copied a text from the page's source, or from a browser's window.
        let shown = single_spaced(tags.iter().flat_map(|tag| &tag.text));
        let is_found = |text: &String| {
            page.contains(text) || memmem::find(&shown, &single_spaced(text.as_bytes())).is_some()
        };
        self.own.iter().any(is_found).then_some(OWN_MARK)
    }

    fn candidates(
        &self,
        status: StatusCode,
        page: &PageStart<'_>,
    ) -> impl Iterator<Item = &PageMark> {
        let marks = self.vendors.page.iter();
        marks.filter(move |mark| mark.may_be_in(status, page))
    }
}

/// `text` with one space for each run of white space.
fn single_spaced<'a>(text: impl IntoIterator<Item = &'a u8>) -> Vec<u8> {
    let as_space = |byte: &u8| {
        if byte.is_ascii_whitespace() {
            b' '
        } else {
            *byte
        }
    };
    let mut text: Vec<_> = text.into_iter().map(as_space).collect();
    text.dedup_by(|next, previous| [*next, *previous] == *b"  ");
    text
}
