//! What the plugin's parts hand to one another on the way from `srun` to its tasks.

use crate::text::quoted;
use crate::{Refusal, refuse};
use std::fmt;
use std::str::FromStr;

/// The status with which `slurm-vllm table` says that its standard output is a refusal, not a table.
pub const TABLE_REFUSED: i32 = 3;

/// Raise this when [`StepFacts`] changes: `srun` and the nodes may run different releases.
const STEP_FORMAT: &str = "1";

/// What `srun` tells the tasks of its step, in [`crate::names::STEP`].
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct StepFacts {
    /// With `--pty`, only the first task is the user's.
    pub is_pty: bool,
    /// Slurm runs the tasks in a container, where the wrapper does not exist.
    pub in_container: bool,
    /// Why the step must not run. The tasks say so, because an `srun` that ended at this point
    /// would leave its allocation behind.
    pub refusal: Option<String>,
}

impl fmt::Display for StepFacts {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{STEP_FORMAT}:{}:{}", self.is_pty, self.in_container)?;
        self.refusal.iter().try_for_each(|refusal| write!(f, ":{refusal}"))
    }
}

impl FromStr for StepFacts {
    type Err = Refusal;

    fn from_str(text: &str) -> Result<Self, Refusal> {
        let parse = || {
            let mut fields = text.splitn(4, ':');
            fields.next().filter(|format| *format == STEP_FORMAT)?;
            Some(Self {
                is_pty: fields.next()?.parse().ok()?,
                in_container: fields.next()?.parse().ok()?,
                refusal: fields.next().map(String::from),
            })
        };
        match parse() {
            Some(facts) => Ok(facts),
            None => refuse!(
                "this node cannot read what srun sent it ({}); ask an administrator to install the same release of slurm-vllm on all hosts",
                quoted(text)
            ),
        }
    }
}
