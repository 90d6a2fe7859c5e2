//! Reads what Slurm prints, and its ways to write hosts and GPUs.

pub mod gres;
pub mod hostlist;
pub mod records;

pub const HETEROGENEOUS: &str =
    "the --vllm options do not work in a heterogeneous job; submit the service as a job of its own";

pub const CONTAINER: &str = "a server inside a pyxis or OCI container cannot be taken over, as Slurm's \
    commands do not exist there; run the image with Apptainer (`apptainer exec --nv IMAGE vllm serve …`), \
    or start the ranks yourself from the DP_* variables";

/// The number in `SLURM_STEP_ID`, unless that stands for a batch script or salloc's shell.
pub fn step_number(id: &str) -> Option<u32> {
    const FIRST_SPECIAL: u32 = 0xffff_fff0;
    id.parse().ok().filter(|step| *step < FIRST_SPECIAL)
}

/// Whether pyxis will run a Slurm command's tasks in a container.
pub fn uses_container(words: &[String], variable: impl Fn(&str) -> Option<String>) -> bool {
    let by_option = |option: &str| {
        let carrier = format!("_SLURM_SPANK_OPTION_pyxis_container_{option}");
        let own_variable = format!("PYXIS_CONTAINER_{}", option.to_uppercase());
        words.iter().any(|word| word.split('=').next() == Some(&format!("--container-{option}")))
            || [format!("SLURM_SPANK_{carrier}"), carrier, own_variable]
                .iter()
                .any(|name| variable(name).is_some())
    };
    by_option("image") || by_option("name")
}
