//! What a script asked for before sizing. The rest of the job belongs to its server.

use crate::text::quoted;
use crate::{Refusal, refuse};
use std::fmt;
use std::str::FromStr;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ScriptShape {
    pub nodes: u32,
    pub tasks: u32,
    /// GPUs a node; 0 if it asked for none.
    pub gpus: u32,
    /// The GPUs of its first node that its text gives to programs other than a server.
    pub claimed: Vec<u32>,
}

impl ScriptShape {
    /// The variables from which `srun` takes its size, which the wrapper lowers to the script's.
    pub const LOWERED: [&str; 6] = [
        "SLURM_JOB_NUM_NODES",
        "SLURM_NNODES",
        "SLURM_NTASKS",
        "SLURM_NPROCS",
        "SLURM_TASKS_PER_NODE",
        "SLURM_GPUS",
    ];
}

impl fmt::Display for ScriptShape {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}:{}:{}", self.nodes, self.tasks, self.gpus)?;
        self.claimed.iter().try_for_each(|gpu| write!(f, ":{gpu}"))
    }
}

impl FromStr for ScriptShape {
    type Err = Refusal;

    fn from_str(text: &str) -> Result<Self, Refusal> {
        let numbers: Result<Vec<u32>, _> = text.split(':').map(str::parse).collect();
        match numbers.as_deref() {
            Ok(&[nodes, tasks, gpus, ref claimed @ ..]) if nodes > 0 && tasks > 0 => {
                Ok(Self { nodes, tasks, gpus, claimed: claimed.to_vec() })
            }
            _ => refuse!(
                "this release of slurm-vllm cannot read the size that was recorded when the job was submitted ({}); submit the job again",
                quoted(text)
            ),
        }
    }
}
