//! The first line in each direction on an agent's connection.
//!
//! Every release keeps the fields of [`Release`], and [`Reply::Dismissed`], so that two releases can
//! tell that they differ.

use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
pub struct Release {
    pub protocol: u32,
    pub node: String,
    /// Two jobs of a service may have the same node.
    pub job: Option<u32>,
}

#[derive(Serialize, Deserialize)]
pub struct Hello {
    #[serde(flatten)]
    pub release: Release,
    /// Random, and the same on all connections of one agent process.
    pub agent: u64,
    /// Counts that process's attempts, since one that it gave up may arrive after a later one.
    pub attempt: u64,
    pub needs_setup: bool,
}

#[derive(Serialize, Deserialize)]
pub enum Reply<Setup> {
    /// With the setup if the agent asked for it. The session's frames follow.
    Welcome(Option<Setup>),
    Dismissed,
}
