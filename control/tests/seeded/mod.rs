//! Settings that make a property test repeat exactly.

use proptest::test_runner::{Config, RngSeed};

pub fn config(cases: u32) -> Config {
    Config {
        cases,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        max_global_rejects: cases * 20,
        ..Config::default()
    }
}
