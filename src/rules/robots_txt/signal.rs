//! `Content-Signal: [/path] search=yes, ai-train=no`: what a site's content may be used for.

use std::cmp::Reverse;
use std::fmt;

use super::pattern::{MatchPath, Pattern};

/// One Content-Signal line. It displays as it was written.
#[derive(Debug)]
pub struct ContentSignal {
    pub line: u32,
    text: Box<str>,
    /// The path pattern that the line is limited to, with its length as written. None if the line
    /// applies to every path.
    scope: Option<(usize, Pattern)>,
}

impl ContentSignal {
    pub fn new(line: u32, value: &[u8]) -> Self {
        let text = String::from_utf8_lossy(value);
        let path = text
            .split_whitespace()
            .next()
            .filter(|word| word.starts_with(['/', '*']));
        Self {
            line,
            scope: path.map(|path| (path.len(), Pattern::new(path))),
            text: text.into(),
        }
    }

    /// Whether the line says no to `purpose`. None if it gives neither a yes nor a no for it, and
    /// true if it gives both.
    fn refuses(&self, purpose: &str) -> Option<bool> {
        let preferences = self.text.get(self.scope_length()..)?;
        let is_separator = |c: char| c.is_whitespace() || ",;=\"".contains(c);
        let words: Vec<&str> = preferences
            .split(is_separator)
            .filter(|word| !word.is_empty())
            .collect();
        let values = words
            .windows(2)
            .filter(|pair| pair[0].eq_ignore_ascii_case(purpose))
            .map(|pair| pair[1]);
        let refusals = values.filter_map(|value| {
            let is_no = value.eq_ignore_ascii_case("no");
            (is_no || value.eq_ignore_ascii_case("yes")).then_some(is_no)
        });
        refusals.max()
    }

    fn scope_length(&self) -> usize {
        self.scope.as_ref().map_or(0, |(length, _)| *length)
    }
}

impl fmt::Display for ContentSignal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Content-Signal: {}", self.text)
    }
}

/// The line that refuses `purpose` on `path`, if any. The line with the longest matching pattern
/// decides, and a "no" wins a tie.
pub fn refusal<'a>(
    signals: &'a [ContentSignal],
    path: &MatchPath<'_>,
    purpose: &str,
) -> Option<&'a ContentSignal> {
    let covers_path = |signal: &&ContentSignal| {
        signal
            .scope
            .as_ref()
            .is_none_or(|(_, pattern)| pattern.matches(path))
    };
    let answers = signals
        .iter()
        .filter(covers_path)
        .filter_map(|signal| Some((signal, signal.refuses(purpose)?)));
    let (signal, refuses) = answers
        .max_by_key(|(signal, refuses)| (signal.scope_length(), *refuses, Reverse(signal.line)))?;
    refuses.then_some(signal)
}

#[cfg(test)]
mod tests {
    use crate::rules::robots_txt::{MatchPath, RobotsRules};

    #[test]
    fn the_matching_groups_most_specific_line_decides() {
        for (file, path, line) in [
            (
                "User-agent: *\nContent-Signal: search=yes,ai-train=no",
                "/",
                Some(2),
            ),
            (
                "User-agent: *\ncontent-signals: AI-Train = No # comment",
                "/",
                Some(2),
            ),
            (
                "User-agent: *\nContent-Signal: search=no, ai-train=yes",
                "/",
                None,
            ),
            (
                "User-agent: *\nContent-Signal: not-ai-train=no, ai-train=maybe",
                "/",
                None,
            ),
            (
                "User-agent: *\nContent-Signal: ai-train=yes\nContent-Signal: ai-train=no",
                "/",
                Some(3),
            ),
            (
                "User-agent: *\nContent-Signal: ai-train=no\nContent-Signal: /blog ai-train=yes",
                "/blog/1",
                None,
            ),
            (
                "User-agent: *\nContent-Signal: ai-train=no\nContent-Signal: /blog ai-train=yes",
                "/shop",
                Some(2),
            ),
            (
                "User-agent: *\nContent-Signal: ai-train=no\nAllow: /\nUser-agent: bot\nAllow: /",
                "/",
                None,
            ),
            (
                "User-agent: other\nContent-Signal: ai-train=no\nUser-agent: *\nAllow: /",
                "/",
                None,
            ),
            ("Content-Signal: ai-train=no\nUser-agent: *", "/", None),
        ] {
            let rules = RobotsRules::parse(&file.into(), "bot");
            assert_eq!(
                rules
                    .refusing_signal(&MatchPath::new(path), "ai-train")
                    .map(|signal| signal.line),
                line,
                "{file}"
            );
        }
    }
}
