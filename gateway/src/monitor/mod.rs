//! Finding out whether a server makes tokens.

pub mod health;
pub mod probe;
pub mod prometheus;
mod stall;

/// The query on each `GET` of [`probe`] and [`health`], by which a server's access log tells them
/// from the user's. vLLM ignores it.
pub const WATCH_MARK: &str = "?slurm-vllm-watch";

/// The requests that a gateway has sent to one replica.
///
/// Monitoring calls (`/health`, `/ping`, `/metrics`) and state changes are not counted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Load {
    pub in_flight: u64,
    /// All that were sent to the replica, across its restarts.
    pub requests: u64,
    /// Grows with each piece of an answer that took its engine.
    pub progress: u64,
}
