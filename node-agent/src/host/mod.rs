//! What this host offers: Slurm's commands, processes, the network, files and site settings.

pub mod briefing;
pub mod hooks;
pub mod lease;
pub mod log;
pub mod named;
pub mod orders;
pub mod os;
pub mod partitions;
pub mod record;
mod redactor;
pub mod requeue;
mod say;
pub mod site;
pub mod slurm;
pub mod sweeper;
pub mod table;
mod ticks;

pub use redactor::Redactor;
pub use say::{labelled, say};
pub use ticks::ticks;

#[cfg(test)]
pub fn seeded() -> proptest::test_runner::Config {
    proptest::test_runner::Config {
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        ..Default::default()
    }
}
