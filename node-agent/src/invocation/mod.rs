//! A call of vLLM as data: its words, its model and its installation.

pub mod call;
pub mod container;
pub mod flag_check;
pub mod handoff;
pub mod model;
pub mod software;
