//! What the plugin and `slurm-vllm sbatch`, `srun` and `salloc` both make of a Slurm command, from
//! its words to the start of each task.

pub mod command_line;
pub mod container;
pub mod directives;
pub mod in_force;
mod known;
pub mod step;
pub mod task;

/// A Slurm command that takes our options.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Client {
    Sbatch,
    Salloc,
    Srun,
}

impl Client {
    pub const ALL: [Self; 3] = [Self::Sbatch, Self::Salloc, Self::Srun];

    pub fn name(self) -> &'static str {
        match self {
            Self::Sbatch => "sbatch",
            Self::Salloc => "salloc",
            Self::Srun => "srun",
        }
    }
}

impl std::str::FromStr for Client {
    type Err = crate::Refusal;

    fn from_str(name: &str) -> crate::Result<Self> {
        let found = Self::ALL.into_iter().find(|client| client.name() == name);
        found.ok_or_else(|| crate::Refusal::new("give sbatch, salloc or srun"))
    }
}
