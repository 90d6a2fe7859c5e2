//! One HTTP endpoint in front of several vLLM servers, and the checks that tell whether a server
//! makes tokens ([`probe`], [`health`]). `docs/gateway.md` describes the behaviour.
//!
//! Each module imports only from the rows below its own:
//!
//! | Module | Holds |
//! |---|---|
//! | `gateway` | the handle through which the supervisor steers the endpoint |
//! | `connections` | accepting clients, and closing |
//! | `proxy` | one request: its key, its attempts, and the answer's way back |
//! | `state` | sending state changes to all replicas, and bringing one up to date |
//! | `fleet` | the replicas, and the queue of requests |
//! | `journal`, `monitor` | the record of state changes; probes and the stall watch |
//! | `upstream` | connections to one server |
//! | `answer`, `routing` | the gateway's own answers; the choice of a replica |
//! | `request`, `transport` | a request that can be sent again; sockets and TLS |
//! | `config`, `error`, `sync` | settings, errors and locks |
#![forbid(unsafe_code)]

mod answer;
mod config;
mod connections;
mod error;
mod fleet;
mod gateway;
mod journal;
mod monitor;
mod proxy;
mod request;
mod routing;
#[cfg(test)]
mod seeded;
mod state;
mod sync;
mod transport;
mod upstream;

pub use config::{ClientCerts, Config, Keys, Limits, Listen, Tls};
pub use error::Error;
pub use fleet::replica::{Notice, Server};
pub use gateway::Gateway;
pub use journal::files::{Files, Version};
pub use monitor::{Load, WATCH_MARK, health, probe};
pub use transport::socket_file::SocketFile;
pub use upstream::{Connector, Upstream};
