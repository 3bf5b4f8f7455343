//! Rewrites HTTP/1 on its way into hyper, whose parsers refuse some of what other programs accept.
//!
//! hyper still parses every message, strictly. A message that needs no change is only looked at,
//! where it lies in hyper's buffer.

mod request;
mod response;
mod response_head;
mod spellings;

pub use self::request::{MAX_REQUEST_HEAD, MAX_REQUEST_HEADERS, RequestRules};
pub use self::response::ResponseRules;
pub use self::response_head::{MAX_HEAD_SIZE, MAX_HEADERS};
pub use self::spellings::Spellings;

/// The first line of `input` with its line feed, if that comes within `limit` bytes.
fn first_line(input: &[u8], limit: usize) -> Option<&[u8]> {
    let end = memchr::memchr(b'\n', &input[..input.len().min(limit)])?;
    Some(&input[..=end])
}

/// Whether a line has nothing but its ending.
fn is_blank(line: &[u8]) -> bool {
    line.iter().all(|byte| matches!(byte, b'\r' | b'\n'))
}

/// Whether a method or a header's name may have this byte (RFC 9110, section 5.6.2).
fn is_token_byte(byte: u8) -> bool {
    /// A lookup is several times quicker than the comparisons.
    static IS_TOKEN: [bool; 256] = {
        let (mut table, mut byte) = ([false; 256], 0_u8);
        while byte.is_ascii() {
            table[byte as usize] = matches!(
                byte,
                b'!' | b'#'..=b'\'' | b'*' | b'+' | b'-' | b'.' | b'0'..=b'9' | b'A'..=b'Z' | b'^'..=b'z' | b'|' | b'~'
            );
            byte += 1;
        }
        table
    };
    IS_TOKEN[usize::from(byte)]
}

/// Splits `bytes` after the longest prefix whose bytes all pass `test`.
fn split_while(bytes: &[u8], test: impl Fn(u8) -> bool) -> (&[u8], &[u8]) {
    bytes.split_at(bytes.iter().take_while(|byte| test(**byte)).count())
}

/// The number that `bytes` starts with, and what follows it. None if there is no number, or if it
/// is too large to be a length.
fn leading_number(bytes: &[u8], radix: u32) -> Option<(u64, &[u8])> {
    let (mut number, mut length) = (0_i64, 0);
    for digit in bytes.iter().map_while(|it| char::from(*it).to_digit(radix)) {
        number = number
            .checked_mul(radix.into())?
            .checked_add(digit.into())?;
        length += 1;
    }
    (length > 0).then(|| (number.unsigned_abs(), &bytes[length..]))
}

/// Takes as many of the `left` bytes of a body as `input` has, and returns how many that is.
fn take_data(left: &mut u64, input: &[u8]) -> usize {
    let length = usize::try_from(*left).map_or(input.len(), |left| left.min(input.len()));
    *left -= length as u64;
    length
}
