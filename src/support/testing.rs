//! What the unit tests of several modules share.

use proptest::test_runner::{Config, RngSeed};

/// A proptest configuration that generates the same cases on every run, unless `PROPTEST_RNG_SEED`
/// or `PROPTEST_CASES` asks for others.
pub fn seeded(cases: u32) -> Config {
    let mut config = Config {
        failure_persistence: None,
        ..Config::default()
    };
    if config.rng_seed == RngSeed::Random {
        config.rng_seed = RngSeed::Fixed(9309);
    }
    if std::env::var_os("PROPTEST_CASES").is_none() {
        config.cases = cases;
    }
    config
}

/// Builds a header map from lines of `Name: value`.
pub fn headers(lines: &str) -> http::HeaderMap {
    let pairs = lines.lines().filter_map(|line| line.split_once(": "));
    pairs
        .map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap()))
        .collect()
}
