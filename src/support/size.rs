//! Sizes in the settings.

use bytesize::ByteSize;

/// Reads `5GiB`, `1.5 GB`, `500m` or a number of bytes.
pub fn parse(text: &str) -> Result<u64, String> {
    let mut spelled = text.trim().to_ascii_lowercase();
    // A prefix without a B is binary, as in nginx and Docker. bytesize would take it for decimal.
    if spelled.ends_with(['k', 'm', 'g', 't', 'p', 'e']) {
        spelled.push_str("ib");
    }
    let bytes = spelled.parse().ok().map(|ByteSize(bytes)| bytes);
    // SQLite's integers are signed.
    bytes
        .filter(|bytes| bytes.cast_signed() > 0)
        .ok_or_else(|| {
            format!(r#"{text:?} is not a size above zero; write it like "500MiB" or "5GiB""#)
        })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_prefix_is_binary_unless_a_plain_b_follows_it() {
        for (text, bytes) in [
            ("512", 512),
            ("512 B", 512),
            ("1.5 kib", 1536),
            ("2MB", 2_000_000),
            (" 2 mb ", 2_000_000),
            ("500m", 500 << 20),
            ("5 G", 5 << 30),
            (".5T", 1 << 39),
        ] {
            assert_eq!(parse(text), Ok(bytes), "{text}");
        }
    }

    #[test]
    fn what_is_no_size_above_zero_is_refused() {
        for text in ["", "0", "-1", "1.2.3", "5 parsecs", "99999999999TiB"] {
            assert!(parse(text).is_err(), "{text}");
        }
    }
}
