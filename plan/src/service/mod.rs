//! From a workload and a pool of nodes to the processes that make a service.
//!
//! [`Planner::arrange`] decides the layout and puts each group on nodes. [`Planner::plan`] then
//! writes one group's launches, once that group's own nodes are ready.

mod arrange;
mod builder;
mod checks;
mod container;
mod engine;
mod environment;
pub mod gpus;
mod node;
mod offer;
mod offline;
pub mod paths;
mod plan;
mod ray;
mod request;
mod setting;
mod workload;

pub use arrange::{Arrangement, ModelFit, Planner, Preview};
pub use builder::Ports;
pub use checks::shares_a_network;
pub use container::{Container, ContainerCopy, copy_program};
pub use engine::PLACEMENT;
pub use environment::python_path;
pub use node::{Device, Host, Node, NodeReport, Pool};
pub use offer::Territory;
pub use offline::{BATCH_FILES, WORKER_PROGRAM};
pub use plan::{Cache, Group, Launch, Listener, Part, Plan, Role};
pub use ray::token_path;
pub use request::{Endpoint, Origin, Request};
pub use setting::{Setting, Software, Vendor};
pub use workload::{RayCluster, Workload};
