//! Splits a robots.txt file into directives, tolerating the mistakes that real files have.

use bytes::Bytes;
use encoding_rs::{Encoding, UTF_8, UTF_16BE, UTF_16LE};

use super::signal::SignalKey;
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
    Signal(SignalKey),
    Sitemap,
    Unknown,
}

/// The key of each directive, then common misspellings. They match the start of a line, in any
/// letter case.
const SPELLINGS: &[(&str, DirectiveKind)] = &[
    ("disallow", DirectiveKind::Disallow),
    ("allow", DirectiveKind::Allow),
    ("user-agent", DirectiveKind::UserAgent),
    ("sitemap", DirectiveKind::Sitemap),
    ("crawl-delay", DirectiveKind::CrawlDelay),
    ("request-rate", DirectiveKind::RequestRate),
    ("visit-time", DirectiveKind::VisitTime),
    (
        "content-signal",
        DirectiveKind::Signal(SignalKey::ContentSignal),
    ),
    (
        "content-usage",
        DirectiveKind::Signal(SignalKey::ContentUsage),
    ),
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

/// One `key: value` line, without its comment.
#[derive(Debug, Clone, Copy)]
pub struct Directive<'a> {
    /// The line number, counted from 1.
    pub line: u32,
    pub kind: DirectiveKind,
    pub value: &'a [u8],
}

/// Cuts a file to [`MAX_SIZE`], dropping a line that the limit would split.
pub fn clip(file: &Bytes) -> Bytes {
    if file.len() <= MAX_SIZE {
        return file.clone();
    }
    let [cr, lf]: [&[u8]; 2] = match Encoding::for_bom(file) {
        Some((encoding, _)) if encoding == UTF_16LE => [b"\r\0", b"\n\0"],
        Some((encoding, _)) if encoding == UTF_16BE => [b"\0\r", b"\0\n"],
        _ => [b"\r", b"\n"],
    };
    let width = lf.len();
    // The code unit just past the limit counts too: if it ends a line, that line is whole.
    let mut units = file.chunks_exact(width).take(MAX_SIZE / width + 1);
    let last_line_end = units.rposition(|unit| unit == cr || unit == lf);
    let end = last_line_end.map_or(0, |index| width * (index + 1));
    file.slice(..end.min(MAX_SIZE))
}

/// The text to parse: the file, cut to the size limit and without its byte order mark.
///
/// UTF-16 becomes UTF-8. Anything else keeps its bytes, because rules match paths byte for byte.
pub fn readable(file: &Bytes) -> Bytes {
    let file = clip(file);
    if Encoding::for_bom(&file).is_some_and(|(encoding, _)| encoding != UTF_8) {
        let whole_units = &file[..file.len() / 2 * 2];
        return text::decode(whole_units).into_owned().into();
    }
    // Some sites send only the first byte or two of UTF-8's mark.
    let mark = file.iter().zip(b"\xEF\xBB\xBF");
    let mark_length = mark.take_while(|(found, wanted)| found == wanted).count();
    file.slice(mark_length..)
}

/// Splits at each CR, LF or CRLF.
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
        let (kind, value) = split_directive(text).unwrap_or((DirectiveKind::Unknown, text));
        (!text.is_empty()).then_some(Directive { line, kind, value })
    })
}

/// Splits a line into its kind and its value. None if it is not a known directive.
fn split_directive(line: &[u8]) -> Option<(DirectiveKind, &[u8])> {
    let (kind, rest) = SPELLINGS.iter().find_map(|(spelling, kind)| {
        let (start, rest) = line.split_at_checked(spelling.len())?;
        let is_spelled = start.eq_ignore_ascii_case(spelling.as_bytes());
        is_spelled.then_some((*kind, rest))
    })?;
    // A line without a colon is accepted only if a single word follows the key, so that a sentence
    // that starts with "Allow" is not taken for a rule.
    let word = rest.trim_ascii_start();
    let is_separated = word.len() < rest.len() || word.starts_with(b"/");
    if is_separated && !word.starts_with(b":") && !word.iter().any(u8::is_ascii_whitespace) {
        return Some((kind, word));
    }
    let value = rest.splitn(2, |byte| *byte == b':').nth(1)?;
    Some((kind, value.trim_ascii()))
}
