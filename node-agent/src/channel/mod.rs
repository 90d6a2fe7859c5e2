//! The connections between a service's processes.
//!
//! All that crosses the network is TLS, with keys from the service's secret: each agent's session
//! with the supervisor, the gateway's tunnels to the servers, and the copying of files. Messages
//! are lines of JSON.

pub mod agents;
mod dial;
pub mod files;
mod greeting;
pub mod lifeline;
pub(crate) mod notes;
mod secret;
mod session;
#[cfg(test)]
mod testing;
#[cfg(test)]
mod tests;
mod tls;
pub mod tunnel;
pub mod uplink;

pub use secret::Secret;
pub use tls::Keys;

use crate::host::os::env;
use serde::Serialize;
use serde::de::DeserializeOwned;
use std::io;
use std::net::{IpAddr, SocketAddr};
use tokio::io::{AsyncBufRead, AsyncBufReadExt, AsyncReadExt};

/// Holds an environment, or the list of a copy's files.
const MAX_MESSAGE: u64 = 64 << 20;
/// Stands for the parser's error, which would quote a message that may hold a secret.
const UNREADABLE: &str =
    "a message could not be read; is the same slurm-vllm installed on every node?";

/// The variables in which an agent gets the secret, and the supervisor's addresses with commas
/// between them. Their form is the same in every release, so that an agent of another release can
/// connect and be told so.
pub const SECRET: &str = "SLURM_VLLM_SECRET";
pub const SUPERVISOR: &str = "SLURM_VLLM_SUPERVISOR";

/// Where this agent's supervisor listens, with the address from which Slurm saw `srun` come first.
pub fn supervisor_addresses() -> Vec<SocketAddr> {
    let list = env::get(SUPERVISOR).unwrap_or_default();
    let mut addresses: Vec<SocketAddr> = list.split(',').filter_map(|it| it.parse().ok()).collect();
    let seen: Option<IpAddr> = env::get("SLURM_LAUNCH_NODE_IPADDR").and_then(|it| it.parse().ok());
    addresses.sort_by_key(|address| Some(address.ip()) != seen || address.ip().is_loopback());
    addresses
}

pub fn encode(message: &impl Serialize) -> Vec<u8> {
    let mut line = serde_json::to_vec(message).expect("messages are plain data");
    line.push(b'\n');
    line
}

/// The next message, or `None` when the other side has closed. Not safe to cancel.
pub async fn receive<T: DeserializeOwned>(
    reader: &mut (impl AsyncBufRead + Unpin),
) -> io::Result<Option<T>> {
    let mut line = Vec::new();
    if reader.take(MAX_MESSAGE).read_until(b'\n', &mut line).await? == 0 {
        return Ok(None);
    }
    serde_json::from_slice(&line).map_err(|_| io::Error::other(UNREADABLE))
}
