//! Text from files and from the network: how to decode it, and how to show it safely.

use std::borrow::Cow;

/// Decodes UTF-8, or UTF-16 if a byte order mark says so. The mark is dropped.
pub fn decode(bytes: &[u8]) -> Cow<'_, str> {
    encoding_rs::UTF_8.decode(bytes).0
}

/// Escapes what could move a terminal's cursor, reorder its text or forge a log line.
pub fn printable(text: &str) -> Cow<'_, str> {
    let is_unsafe =
        |c: char| c.is_control() || matches!(c, '\u{2028}'..='\u{202E}' | '\u{2066}'..='\u{2069}');
    if !text.contains(is_unsafe) {
        return text.into();
    }
    let mut safe = String::with_capacity(text.len());
    for c in text.chars() {
        if is_unsafe(c) {
            safe.extend(c.escape_default());
        } else {
            safe.push(c);
        }
    }
    safe.into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_byte_order_mark_is_dropped() {
        for file in [
            &b"ab"[..],
            b"\xEF\xBB\xBFab",
            b"\xFF\xFEa\0b\0",
            b"\xFE\xFF\0a\0b",
        ] {
            assert_eq!(decode(file), "ab", "{file:?}");
        }
    }

    #[test]
    fn control_characters_are_shown_not_obeyed() {
        assert_eq!(printable("é\u{1b}[2J\n\u{202e}"), r"é\u{1b}[2J\n\u{202e}");
    }
}
