//! A call of vLLM as data: its words, its model and its installation.

pub mod call;
pub mod model;
pub mod software;
