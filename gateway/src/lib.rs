//! One HTTP endpoint in front of several vLLM servers, and the checks that tell whether a server
//! makes tokens ([`probe`], [`health`]). `docs/gateway.md` describes the behaviour.
#![forbid(unsafe_code)]

mod admission;
mod answer;
mod auth;
mod config;
mod connection;
mod error;
mod files;
mod fleet;
mod forward;
mod gateway;
pub mod health;
mod journal;
mod link;
mod listener;
mod metrics;
mod missed;
mod poison;
mod prefix;
pub mod probe;
mod relay;
mod replica;
mod request;
mod room;
mod routing;
mod scan;
mod service;
mod socket_file;
mod stall;
mod state_change;
mod stored;
mod tls;
mod transfer;
mod upload;
mod upstream;

pub use config::{ClientCerts, Config, Keys, Limits, Listen, Tls};
pub use error::Error;
pub use files::{Files, Version};
pub use gateway::Gateway;
pub use replica::{Load, Notice, Server};
pub use socket_file::SocketFile;
pub use upstream::{Connector, Upstream};

/// The query on each `GET` of [`probe`] and [`health`], by which a server's access log tells them
/// from the user's. vLLM ignores it.
pub const WATCH_MARK: &str = "?slurm-vllm-watch";

/// Our critical sections leave their data whole, so one request's panic need not end the others.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}

#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    proptest::test_runner::Config {
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        ..Default::default()
    }
}
