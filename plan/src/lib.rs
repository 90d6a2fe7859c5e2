//! Everything slurm-vllm decides, as pure functions over plain data.
#![forbid(unsafe_code)]

pub mod names;
pub mod network;
pub mod options;
pub mod placement;
pub mod script_shape;
pub mod service;
pub mod sizing;
pub mod slurm;
pub mod tasks;
pub mod text;
pub mod values;
pub mod vllm;

/// Why a request cannot be met, in words that name the cause and the fix.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Refusal(pub String);

pub type Result<T> = std::result::Result<T, Refusal>;

macro_rules! refuse {
    ($($message:tt)*) => {
        return Err($crate::Refusal(format!($($message)*)))
    };
}
pub(crate) use refuse;
