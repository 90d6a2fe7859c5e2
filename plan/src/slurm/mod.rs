//! Reads what Slurm prints, and its ways to write hosts and GPUs.

pub mod gres;
pub mod hostlist;
pub mod records;

pub const HETEROGENEOUS: &str =
    "the --vllm options do not work in a heterogeneous job; submit the service as a job of its own";

pub const OCI_CONTAINER: &str = "a server in Slurm's own --container cannot be taken over; run the \
    image with Apptainer, Podman or pyxis, or start the ranks yourself from the DP_* variables";

/// The number in `SLURM_STEP_ID`, unless that stands for a batch script or salloc's shell.
pub fn step_number(id: &str) -> Option<u32> {
    const FIRST_SPECIAL: u32 = 0xffff_fff0;
    id.parse().ok().filter(|step| *step < FIRST_SPECIAL)
}
