//! What a service runs.

use super::{Origin, Request};
use crate::options::Options;
use crate::values::Range;
use crate::vllm::command::Verb;

#[derive(Debug, Clone, PartialEq)]
pub enum Workload {
    Server(Box<Request>),
    /// A Ray cluster on every node, for the script's own programs.
    Ray(Box<RayCluster>),
}

#[derive(Debug, Clone, PartialEq)]
pub struct RayCluster {
    /// What stands before Ray's command, such as `uv run`.
    pub runner: Vec<String>,
    pub options: Options,
}

impl Workload {
    pub fn server(&self) -> Option<&Request> {
        match self {
            Self::Server(request) => Some(request),
            Self::Ray(_) => None,
        }
    }

    pub fn options(&self) -> &Options {
        match self {
            Self::Server(request) => &request.options,
            Self::Ray(cluster) => &cluster.options,
        }
    }

    pub fn runner(&self) -> &[String] {
        match self {
            Self::Server(request) => &request.server.runner,
            Self::Ray(cluster) => &cluster.runner,
        }
    }

    /// A Ray cluster has none.
    pub fn verb(&self) -> Option<Verb> {
        self.server().map(|request| request.server.verb)
    }

    /// `None` for a service that has no extra jobs.
    pub fn range(&self) -> Option<Range> {
        self.options().range()
    }

    pub fn is_offline(&self) -> bool {
        self.verb().is_some_and(Verb::is_offline)
    }

    pub fn is_managed(&self) -> bool {
        self.server().is_some_and(|request| request.origin == Origin::Managed)
    }
}
