//! A service's policy, with a made-up world in place of nodes and processes.

mod extra;
mod failures;
mod nodes;
mod offline;
mod simulation;
mod world;
