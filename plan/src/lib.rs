//! Everything slurm-vllm decides, as pure functions over plain data.
#![forbid(unsafe_code)]

pub mod handoff;
pub mod ids;
pub mod layout;
pub mod names;
pub mod network;
pub mod options;
pub mod placement;
pub mod runtime;
pub mod script_shape;
pub mod service;
pub mod shape;
pub mod sizing;
pub mod slurm;
pub mod submission;
pub mod tasks;
pub mod text;
pub mod values;
pub mod vllm;

/// Why a request cannot be met, in words that name the cause and the fix.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct Refusal {
    pub kind: RefusalKind,
    pub message: String,
}

/// What a caller may act on. The message is only for people.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum RefusalKind {
    /// More free GPUs would have let the instances fit.
    NoRoom,
    Other,
}

impl Refusal {
    pub fn new(message: impl Into<String>) -> Self {
        Self { kind: RefusalKind::Other, message: message.into() }
    }
}

pub type Result<T> = std::result::Result<T, Refusal>;

macro_rules! refuse {
    ($($message:tt)*) => {
        return Err($crate::Refusal::new(format!($($message)*)))
    };
}
pub(crate) use refuse;
