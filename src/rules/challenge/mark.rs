//! The two kinds of entry in `vendors.toml`.

use std::collections::BTreeMap;

use http::{HeaderValue, StatusCode};
use serde::Deserialize;

use crate::support::http::page_start::{PageStart, Tag};
use crate::support::text::matches_glob;

/// A header by which a firewall says that it has sent a block page.
#[derive(Debug, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct HeaderMark {
    pub vendor: String,
    /// In lower case.
    name: String,
    /// Without them, any value will do.
    values: Option<Vec<String>>,
    /// The document that shows the mark.
    source: String,
    /// The date on which the entry was checked against that.
    checked: String,
}

impl HeaderMark {
    pub fn is(&self, name: &str, value: &HeaderValue) -> bool {
        let is_value = |known: &String| value.as_bytes().eq_ignore_ascii_case(known.as_bytes());
        name == self.name && (self.values.as_ref()).is_none_or(|it| it.iter().any(is_value))
    }
}

/// The tags that only a vendor's block page has all of.
#[derive(Debug, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct PageMark {
    pub vendor: String,
    tags: Vec<TagPattern>,
    /// Whether the mark counts only with a status from 400 up.
    #[serde(default)]
    errors_only: bool,
    source: String,
    checked: String,
}

impl PageMark {
    /// Whether the page's source has every fixed text of the first tag.
    pub fn may_be_in(&self, status: StatusCode, page: &PageStart<'_>) -> bool {
        let has_texts = |tag: &TagPattern| tag.fixed_texts().all(|text| page.contains(text));
        (status.as_u16() >= 400 || !self.errors_only) && self.tags.first().is_some_and(has_texts)
    }

    pub fn is_in(&self, tags: &[Tag]) -> bool {
        let is_found = |pattern: &TagPattern| tags.iter().any(|tag| pattern.matches(tag));
        self.tags.iter().all(is_found)
    }
}

/// In `text` and in the values of `attributes`, a `*` stands for any text.
#[derive(Debug, PartialEq, Eq, Deserialize)]
struct TagPattern {
    tag: String,
    /// What follows the tag, without the white space around it.
    text: Option<String>,
    #[serde(flatten)]
    attributes: BTreeMap<String, String>,
}

impl TagPattern {
    fn fixed_texts(&self) -> impl Iterator<Item = &str> {
        let globs = self.text.iter().chain(self.attributes.values());
        globs.flat_map(|glob| glob.split('*'))
    }

    fn matches(&self, tag: &Tag) -> bool {
        let has_attribute = |(name, glob): (&String, &String)| {
            (tag.attribute(name)).is_some_and(|value| matches_glob(glob, value))
        };
        tag.name == self.tag.as_bytes()
            && self.attributes.iter().all(has_attribute)
            && (self.text.as_ref()).is_none_or(|glob| matches_glob(glob, tag.text.trim_ascii()))
    }
}
