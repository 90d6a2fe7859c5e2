//! The names by which the parts of a service are told apart.

use serde::{Deserialize, Serialize};
use std::fmt;

/// A node as one job holds it. Two jobs of a service may have the same host.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct NodeId {
    pub job: u32,
    /// Its place among that job's nodes, in the order in which the service fills them.
    pub index: u32,
}

/// A group of a service. Replicas are numbered from 0, and any other layout has only group 0.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct GroupId(pub u32);

impl GroupId {
    pub const FIRST: Self = Self(0);

    pub fn index(self) -> usize {
        self.0 as usize
    }
}

impl fmt::Display for GroupId {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(f)
    }
}
