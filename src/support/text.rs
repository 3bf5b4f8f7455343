//! Text as people really save it, and as it is safe to show.

use std::borrow::Cow;

use bytes::Bytes;

/// How a file that starts with a UTF-16 byte order mark spells its code units.
pub fn utf16_order(file: &[u8]) -> Option<fn([u8; 2]) -> u16> {
    match file {
        [0xFF, 0xFE, ..] => Some(u16::from_le_bytes),
        [0xFE, 0xFF, ..] => Some(u16::from_be_bytes),
        _ => None,
    }
}

/// Drops a byte order mark, a partial one too, and turns UTF-16 into UTF-8.
pub fn decode(file: &Bytes) -> Bytes {
    if let Some(unit) = utf16_order(file) {
        let (pairs, _) = file.as_chunks::<2>();
        let units: Vec<u16> = pairs.iter().skip(1).map(|pair| unit(*pair)).collect();
        return String::from_utf16_lossy(&units).into();
    }
    let mark = file.iter().zip(b"\xEF\xBB\xBF");
    file.slice(mark.take_while(|(found, wanted)| found == wanted).count()..)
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
            b"\xEF\xBBab",
            b"\xEFab",
            b"\xFF\xFEa\0b\0",
            b"\xFE\xFF\0a\0b",
        ] {
            assert_eq!(decode(&Bytes::from_static(file)), "ab", "{file:?}");
        }
    }

    #[test]
    fn control_characters_are_shown_not_obeyed() {
        assert_eq!(printable("é\u{1b}[2J\n\u{202e}"), r"é\u{1b}[2J\n\u{202e}");
    }
}
