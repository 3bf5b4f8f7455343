//! Sizes as people write and read them.

use std::fmt;

use super::duration::split_while;

const PREFIXES: [&str; 5] = ["", "K", "M", "G", "T"];

/// Reads `5GiB`, `1.5 GB`, `500m` or a number of bytes. Without a `B`, a prefix is binary.
pub fn parse(text: &str) -> Result<u64, String> {
    let (number, unit) = split_while(text.trim(), |c| c.is_ascii_digit() || c == '.');
    let scale = PREFIXES.into_iter().zip(0..).find_map(|(prefix, power)| {
        match unit.trim().to_ascii_uppercase().strip_prefix(prefix)? {
            "" | "IB" => Some(1024u128.pow(power)),
            "B" => Some(1000u128.pow(power)),
            _ => None,
        }
    });
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let bytes = || {
        let digits: u128 = [whole, fraction].concat().parse().ok()?;
        let bytes =
            digits.checked_mul(scale?)? / 10u128.checked_pow(fraction.len().try_into().ok()?)?;
        i64::try_from(bytes).ok().filter(|bytes| *bytes > 0)
    };
    bytes().map(i64::cast_unsigned).ok_or_else(|| {
        format!(r#"{text:?} is not a size above zero; write it like "500MiB" or "5GiB""#)
    })
}

/// Shows a number of bytes, to a tenth of its unit.
pub struct Size(pub u64);

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let power = (self.0.max(1).ilog(1024) as usize).min(PREFIXES.len() - 1);
        let tenths = (u128::from(self.0) * 10) >> (10 * power);
        match power {
            0 => write!(f, "{} B", self.0),
            _ => write!(f, "{}.{} {}iB", tenths / 10, tenths % 10, PREFIXES[power]),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_read_and_shown() {
        for (text, bytes, shown) in [
            ("512", 512, "512 B"),
            ("1.5 kib", 1536, "1.5 KiB"),
            ("2MB", 2_000_000, "1.9 MiB"),
            ("5g", 5 << 30, "5.0 GiB"),
        ] {
            assert_eq!(
                (parse(text), Size(bytes).to_string()),
                (Ok(bytes), shown.to_owned())
            );
        }
        for text in ["", "0", "-1", "1.2.3", "5 parsecs", "99999999999TiB"] {
            assert!(parse(text).is_err(), "{text}");
        }
    }
}
