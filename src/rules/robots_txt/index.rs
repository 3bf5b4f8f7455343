//! Finds the longest rule that matches a path, without trying every rule.
//!
//! A *prefix rule* has no `*` or final `$`, and is found by binary search. The other rules are
//! *globs*, which are tried in order of precedence.

use std::cmp::Reverse;
use std::ops::Range;

use super::pattern::{self, MatchPath};

/// An Allow or Disallow line, before it is compiled.
#[derive(Debug, Clone, Copy)]
pub struct RuleLine<'a> {
    pub allow: bool,
    pub pattern: &'a [u8],
    /// The line number.
    pub number: u32,
}

#[derive(Debug)]
struct CompiledRule {
    /// Where the normal form of the pattern is in the arena.
    normal: Range<u32>,
    /// Where the pattern as its author wrote it is in the arena. Usually it is the same range.
    written: Range<u32>,
    line: u32,
    /// For a prefix rule: the index of the longest other prefix rule that is a prefix of this one.
    parent: Option<u32>,
    allow: bool,
    /// Whether the pattern ends in `$`.
    anchored: bool,
}

impl CompiledRule {
    /// Of two matching rules, the one with the greater precedence decides. The longest pattern
    /// wins, then Allow (RFC 9309, section 2.2.2), then the earliest line, which is the one to
    /// cite.
    fn precedence(&self) -> (usize, bool, Reverse<u32>) {
        let length = self.normal.len() + usize::from(self.anchored);
        (length, self.allow, Reverse(self.line))
    }
}

/// With fewer globs than this, trying each is quicker than building the path's [`BigramFilter`].
const MIN_GLOBS_TO_FILTER: usize = 4;

/// A 128-bit Bloom filter of the pairs of adjacent bytes in a text. It rules out most globs
/// cheaply, since a pattern can match only a path that has all of its pairs.
#[derive(Debug, Clone, Copy, Default)]
struct BigramFilter([u64; 2]);

impl BigramFilter {
    fn of(text: &[u8]) -> Self {
        let mut bits = [0; 2];
        for pair in text.windows(2).filter(|pair| !pattern::has_wildcard(pair)) {
            let bigram = u32::from(u16::from_le_bytes([pair[0], pair[1]]));
            // Fibonacci hashing: the top 7 bits of the product pick one of the 128 bits.
            let hash = bigram.wrapping_mul(0x9E37_79B1) >> 25;
            bits[(hash / 64) as usize] |= 1 << (hash % 64);
        }
        Self(bits)
    }

    /// Whether every bit of `self` is also set in `other`.
    fn is_within(self, other: Self) -> bool {
        (self.0[0] & !other.0[0]) | (self.0[1] & !other.0[1]) == 0
    }
}

#[derive(Debug, Default)]
pub struct RuleIndex {
    /// The bytes of all the patterns, in one allocation.
    arena: Box<[u8]>,
    /// Rules without `*` or `$`, sorted by pattern.
    prefixes: Box<[CompiledRule]>,
    /// Rules with `*` or `$`, highest precedence first.
    globs: Box<[CompiledRule]>,
    /// The filter of each glob, at the same index. Empty below [`MIN_GLOBS_TO_FILTER`] globs.
    filters: Box<[BigramFilter]>,
}

impl RuleIndex {
    pub fn new(lines: &[RuleLine<'_>]) -> Self {
        let mut arena = Vec::new();
        let rules: Vec<CompiledRule> = lines.iter().map(|line| compile(line, &mut arena)).collect();
        let normal = |rule: &CompiledRule| slice(&arena, &rule.normal);
        let (mut globs, mut prefixes): (Vec<_>, Vec<_>) = rules
            .into_iter()
            .partition(|rule| rule.anchored || pattern::has_wildcard(normal(rule)));

        globs.sort_unstable_by_key(|rule| Reverse(rule.precedence()));
        prefixes.sort_unstable_by_key(|rule| (normal(rule), Reverse(rule.precedence())));
        prefixes.dedup_by_key(|rule| normal(rule));
        // In sorted order a pattern follows its prefixes, so a stack of those gives its parent.
        let mut ancestors: Vec<(u32, &[u8])> = Vec::new();
        for (position, rule) in (0..).zip(&mut prefixes) {
            let own = normal(rule);
            while ancestors
                .pop_if(|(_, other)| !own.starts_with(other))
                .is_some()
            {}
            rule.parent = ancestors.last().map(|(parent, _)| *parent);
            ancestors.push((position, own));
        }

        let filtered = globs.iter().filter(|_| globs.len() >= MIN_GLOBS_TO_FILTER);
        Self {
            filters: filtered
                .map(|glob| BigramFilter::of(normal(glob)))
                .collect(),
            arena: arena.into(),
            prefixes: prefixes.into(),
            globs: globs.into(),
        }
    }

    /// The matching rule with the highest precedence.
    pub fn strongest_match(&self, path: &MatchPath<'_>) -> Option<RuleLine<'_>> {
        let path = path.as_bytes();
        let prefix = self.longest_prefix(path);
        let to_beat = prefix.map(CompiledRule::precedence);
        let path_filter = BigramFilter::of(if self.filters.is_empty() { b"" } else { path });
        let may_match = |index| {
            self.filters
                .get(index)
                .is_none_or(|filter: &BigramFilter| filter.is_within(path_filter))
        };
        let candidates = (0..self.globs.len())
            .filter(|index| may_match(*index))
            .map(|index| &self.globs[index]);
        let glob = candidates
            .take_while(|glob| Some(glob.precedence()) > to_beat)
            .find(|glob| pattern::matches(slice(&self.arena, &glob.normal), glob.anchored, path));
        glob.or(prefix).map(|rule| RuleLine {
            allow: rule.allow,
            pattern: slice(&self.arena, &rule.written),
            number: rule.line,
        })
    }

    /// The longest prefix rule that matches `path`.
    ///
    /// Every pattern that is a prefix of the path is also a prefix of the last pattern that sorts
    /// at or before the path. So the search finds that pattern, and then follows its parents.
    fn longest_prefix(&self, path: &[u8]) -> Option<&CompiledRule> {
        let normal = |rule: &CompiledRule| slice(&self.arena, &rule.normal);
        let after = self.prefixes.partition_point(|rule| normal(rule) <= path);
        let mut rule = self.prefixes.get(after.checked_sub(1)?)?;
        let common_length = normal(rule)
            .iter()
            .zip(path)
            .take_while(|(ours, theirs)| ours == theirs)
            .count();
        while rule.normal.len() > common_length {
            rule = self.prefixes.get(rule.parent? as usize)?;
        }
        Some(rule)
    }
}

/// Compiles one rule, appending its pattern to `arena`.
fn compile(line: &RuleLine<'_>, arena: &mut Vec<u8>) -> CompiledRule {
    // The size limit on files keeps the arena far below 4 GiB.
    let end = |arena: &[u8]| u32::try_from(arena.len()).unwrap_or(u32::MAX);
    let start = end(arena);
    let anchored = pattern::compile(line.pattern, arena);
    let normal = start..end(arena);
    let written = if slice(arena, &normal) == line.pattern {
        normal.clone()
    } else {
        arena.extend(line.pattern);
        normal.end..end(arena)
    };
    CompiledRule {
        normal,
        written,
        line: line.number,
        parent: None,
        allow: line.allow,
        anchored,
    }
}

fn slice<'a>(arena: &'a [u8], range: &Range<u32>) -> &'a [u8] {
    &arena[range.start as usize..range.end as usize]
}
