//! Splits a robots.txt file into directives, forgiving what site owners really write.

use bytes::Bytes;

use crate::support::text;

/// How much of a file is read. RFC 9309, section 2.5 asks for at least 500 KiB.
pub const MAX_SIZE: usize = 512 * 1024;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum DirectiveKind {
    UserAgent,
    Allow,
    Disallow,
    CrawlDelay,
    RequestRate,
    VisitTime,
    ContentSignal,
    Sitemap,
    Unknown,
}

const SPELLINGS: &[(&str, DirectiveKind)] = &[
    ("disallow", DirectiveKind::Disallow),
    ("allow", DirectiveKind::Allow),
    ("user-agent", DirectiveKind::UserAgent),
    ("sitemap", DirectiveKind::Sitemap),
    ("crawl-delay", DirectiveKind::CrawlDelay),
    ("request-rate", DirectiveKind::RequestRate),
    ("visit-time", DirectiveKind::VisitTime),
    ("content-signal", DirectiveKind::ContentSignal),
    ("useragent", DirectiveKind::UserAgent),
    ("user agent", DirectiveKind::UserAgent),
    ("dissallow", DirectiveKind::Disallow),
    ("dissalow", DirectiveKind::Disallow),
    ("disalow", DirectiveKind::Disallow),
    ("diasllow", DirectiveKind::Disallow),
    ("disallaw", DirectiveKind::Disallow),
    ("site-map", DirectiveKind::Sitemap),
    ("crawldelay", DirectiveKind::CrawlDelay),
    ("crawl delay", DirectiveKind::CrawlDelay),
];

#[derive(Debug, Clone, Copy)]
pub struct Directive<'a> {
    /// Counted from 1, as an editor does.
    pub line: u32,
    pub key: DirectiveKind,
    pub value: &'a [u8],
}

/// Cuts a file to [`MAX_SIZE`], dropping a line that the limit would split.
pub fn clip(file: &Bytes) -> Bytes {
    if file.len() <= MAX_SIZE {
        return file.clone();
    }
    // The unit just past the limit counts: if it is a line end, the line before it is whole.
    let is_line_end = |unit: u16| matches!(unit, 0x0A | 0x0D);
    let end = if let Some(unit) = text::utf16_order(file) {
        let pairs = file.as_chunks::<2>().0.iter().take(MAX_SIZE / 2 + 1);
        let last = pairs.map(|pair| unit(*pair)).rposition(is_line_end);
        last.map(|index| 2 * (index + 1))
    } else {
        let bytes = file.iter().take(MAX_SIZE + 1);
        let last = bytes.map(|byte| u16::from(*byte)).rposition(is_line_end);
        last.map(|index| index + 1)
    };
    file.slice(..end.unwrap_or(0).min(MAX_SIZE))
}

/// The part of a file that counts, as UTF-8 or whatever bytes stand in for it.
pub fn readable(file: &Bytes) -> Bytes {
    text::decode(&clip(file))
}

/// A line ends in CR, LF or both.
pub fn split_lines(source: &[u8]) -> impl Iterator<Item = &[u8]> {
    source
        .split(|byte| *byte == b'\n')
        .map(|line| line.strip_suffix(b"\r").unwrap_or(line))
        .flat_map(|line| line.split(|byte| *byte == b'\r'))
}

/// Every line that is more than white space and a comment.
pub fn directives(source: &[u8]) -> impl Iterator<Item = Directive<'_>> {
    split_lines(source).zip(1..).filter_map(|(text, line)| {
        let text = text.split(|byte| *byte == b'#').next()?.trim_ascii();
        let (key, value) = split(text).unwrap_or((DirectiveKind::Unknown, text));
        (!text.is_empty()).then_some(Directive { line, key, value })
    })
}

fn split(line: &[u8]) -> Option<(DirectiveKind, &[u8])> {
    let (key, rest) = SPELLINGS.iter().find_map(|(spelling, key)| {
        let (start, rest) = line.split_at_checked(spelling.len())?;
        let is_spelled = start.eq_ignore_ascii_case(spelling.as_bytes());
        is_spelled.then_some((*key, rest))
    })?;
    // Without its colon a line is believed only if one word follows, so that prose stays prose.
    let word = rest.trim_ascii_start();
    let stands_apart = word.len() < rest.len() || word.starts_with(b"/");
    if stands_apart && !word.starts_with(b":") && !word.iter().any(u8::is_ascii_whitespace) {
        return Some((key, word));
    }
    let value = rest.splitn(2, |byte| *byte == b':').nth(1)?;
    Some((key, value.trim_ascii()))
}
