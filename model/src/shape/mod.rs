//! Which numbers of GPUs, and which kinds of parallelism, can serve a model.

pub mod advise;
pub mod check;
pub mod cut;
pub mod memory;
