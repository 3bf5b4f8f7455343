//! How a client spells its header names, so that the site gets them the same way.
//!
//! hyper can keep spellings too, but its record points into its read buffer, and so would keep that
//! buffer alive for as long as a request is held.

use std::sync::Arc;

use super::MAX_REQUEST_HEADERS;

/// A longer name is sent in Title-Case, however it came.
const MAX_NAME: usize = 100;

/// The header names that a client has written other than in Title-Case, such as `accept` or `X-API-Key`.
/// It keeps a connection's last [`MAX_REQUEST_HEADERS`], and travels with a request as an extension.
#[derive(Debug, Clone, Default)]
pub struct Spellings(Arc<Vec<Box<[u8]>>>);

impl Spellings {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Notes the name in a header's line, and returns whether that has changed anything.
    pub(super) fn note(&mut self, line: &[u8]) -> bool {
        let is_title_case = starts_in_title_case(line);
        if is_title_case && self.is_empty() {
            return false;
        }
        let name = name_in(line);
        let is_odd = name.len() <= MAX_NAME && !is_title_case;
        let known = self.position_of(name);
        if known.map_or(!is_odd, |position| *self.0[position] == *name) {
            return false;
        }
        let names = Arc::make_mut(&mut self.0);
        if let Some(outdated) = known.or((names.len() == MAX_REQUEST_HEADERS).then_some(0)) {
            names.remove(outdated);
        }
        if is_odd {
            names.push(name.into());
        }
        true
    }

    /// A copy of the request head at the start of `bytes`, with its names in these spellings.
    pub fn applied_to(&self, bytes: &[u8]) -> Vec<u8> {
        let length = memchr::memmem::find(bytes, b"\r\n\r\n").map_or(0, |end| end + 4);
        let mut head = bytes[..length].to_vec();
        for line in head.split_mut(|byte| *byte == b'\n').skip(1) {
            if let Some(position) = self.position_of(name_in(line)) {
                let name = &self.0[position];
                line[..name.len()].copy_from_slice(name);
            }
        }
        head
    }

    fn position_of(&self, name: &[u8]) -> Option<usize> {
        self.0.iter().position(|it| it.eq_ignore_ascii_case(name))
    }
}

fn name_in(line: &[u8]) -> &[u8] {
    super::split_while(line, |byte| byte != b':').0
}

/// Whether the name in a header's line has capitals at its start and after hyphens, and nowhere else.
fn starts_in_title_case(line: &[u8]) -> bool {
    let mut starts_word = true;
    line.iter().take_while(|byte| **byte != b':').all(|byte| {
        if std::mem::replace(&mut starts_word, *byte == b'-') {
            !byte.is_ascii_lowercase()
        } else {
            !byte.is_ascii_uppercase()
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn noted(names: impl IntoIterator<Item = impl AsRef<str>>) -> Spellings {
        let mut spellings = Spellings::default();
        for name in names {
            spellings.note(format!("{}: aB\r\n", name.as_ref()).as_bytes());
        }
        spellings
    }

    #[test]
    fn only_names_get_their_latest_spelling() {
        let spellings = noted(["accept", "x-api-key", "X-API-Key", "host", "Host", "get /"]);
        let sent = "Get /: H\r\nHost: a\r\nAccept: Accept\r\nX-Api-Key: 1\r\n\r\nAccept: b\r\n\r\n";
        assert_eq!(
            spellings.applied_to(sent.as_bytes()),
            b"Get /: H\r\nHost: a\r\naccept: Accept\r\nX-API-Key: 1\r\n\r\n"
        );
    }

    #[test]
    fn it_keeps_the_last_200_names_of_up_to_100_bytes_that_are_not_in_title_case() {
        assert!(noted(["Accept-Encoding", "X-2fa_key", &"a".repeat(101)]).is_empty());
        assert!(!noted(["a".repeat(100)]).is_empty());
        let spellings = noted((0..=200).map(|number| format!("x{number}")));
        let kept =
            (0..=200).filter(|it| spellings.position_of(format!("X{it}").as_bytes()).is_some());
        assert!(kept.eq(1..=200));
    }
}
