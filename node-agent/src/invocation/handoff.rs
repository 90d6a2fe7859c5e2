//! How `slurm-vllm sbatch` and `srun` get this program started on a node, and what they tell it.
//!
//! Slurm starts bash, which finds the program or says why it cannot. `sh` would not do: Debian's
//! drops exported functions such as `module`. With `-p`, bash reads no start-up file.

use crate::host::os::env::Environment;
use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use slurm_vllm_plan::{names, text};
use std::path::PathBuf;

/// Raise this when [`Handoff`] changes: a job can wait while the package is upgraded.
const FORMAT: u32 = 1;
/// In a job file, the line that holds the handoff. The user's script follows it.
const MARK: &str = "\n#slurm-vllm ";
/// What bash changes on the way, and what srun does when it is given the step's name.
const DISTURBED: [&str; 3] = ["SHELLOPTS", "BASHOPTS", "SLURM_JOB_NAME"];

#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Handoff {
    format: u32,
    /// The options on the command itself, and those of the job around it.
    pub typed: String,
    pub inherited: String,
    pub is_pty: bool,
    /// Our own variables, which `--export-file` or a site's wrapper may drop.
    ours: Environment,
    undisturbed: Environment,
}

impl Handoff {
    /// `environment` is the one that the Slurm command gets.
    pub fn new(typed: String, inherited: String, environment: &Environment) -> Self {
        let part = |is_wanted: &dyn Fn(&str) -> bool| {
            let wanted = environment.iter().filter(|(name, _)| is_wanted(name));
            wanted.map(|(name, value)| (name.clone(), value.clone())).collect()
        };
        let ours = part(&|name| name.starts_with("SLURM_VLLM_"));
        let undisturbed = part(&|name| DISTURBED.contains(&name));
        Self { format: FORMAT, typed, inherited, is_pty: false, ours, undisturbed }
    }

    pub fn encode(&self) -> String {
        serde_json::to_string(self).expect("it holds only text and numbers")
    }

    pub fn decode(text: &str) -> Result<Self> {
        const OTHER: &str = "slurm-vllm was replaced by another release after this job was submitted; submit it again";
        let handoff: Self = serde_json::from_str(text).ok().context(OTHER)?;
        ensure!(handoff.format == FORMAT, OTHER);
        Ok(handoff)
    }

    /// Makes a task's environment what it would have been with the plugin.
    pub fn restore(&self, environment: &mut Environment) {
        environment.retain(|name, _| name != names::HANDOFF && name != names::START);
        for (name, value) in &self.ours {
            environment.entry(name.clone()).or_insert(value.clone());
        }
        for (name, value) in &self.undisturbed {
            environment.entry(name.clone()).and_modify(|now| now.clone_from(value));
        }
        environment.insert(names::FRONT_END.into(), "1".into());
    }
}

/// Shell code that becomes the first of `programs` that is there, with `arguments`.
fn start(programs: &[PathBuf], arguments: &str) -> String {
    let paths = Vec::from_iter(programs.iter().map(text::from_os));
    let missing = format!(
        "slurm-vllm: error: this node has no {}: it was removed, or is on storage that the node lacks; install slurm-vllm where the nodes can see it, and submit again",
        paths.join(" and no ")
    );
    let (name, paths) = (names::PROGRAM, shell_words::join(&paths));
    format!(
        "for {name} in {paths}; do [ -x \"${name}\" ] && exec -a slurm-job \"${name}\" {arguments}; done\n\
         printf '%s\\n' {} >&2; exit 127",
        shell_words::quote(&missing)
    )
}

/// The value of [`names::START`].
pub fn task_start(programs: &[PathBuf]) -> String {
    start(programs, "task \"$@\"")
}

/// The words before a task's own command. `pkill -f vllm` must not match srun's command line.
pub fn task_words() -> Vec<String> {
    let code = format!("eval \"${}\"", names::START);
    ["/bin/bash", "--norc", "-pc", &code, "task"].map(String::from).into()
}

/// What sbatch is given in place of `script`. `header` has the lines that sbatch must read.
pub fn job_file(header: &str, programs: &[PathBuf], handoff: &Handoff, script: &str) -> String {
    let below_first_line = header.split_once('\n').map_or("", |(_, rest)| rest);
    let start = start(programs, "batch \"$0\" \"$@\"");
    format!("#!/bin/bash -p\n{below_first_line}\n{start}{MARK}{}\n{script}", handoff.encode())
}

/// The handoff and the user's script.
pub fn read_job_file(file: &str) -> Result<(Handoff, &str)> {
    // The header is the user's text too, so the mark counts only after our own code.
    let parts =
        file.split_once(&format!("; exit 127{MARK}")).and_then(|(_, rest)| rest.split_once('\n'));
    let (handoff, script) = parts.context("this is not a script that `slurm-vllm sbatch` made")?;
    Ok((Handoff::decode(handoff)?, script))
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    #[test]
    fn a_job_that_this_release_submits_stays_readable() {
        let file = "exit; exit 127\n#slurm-vllm {\"format\":1,\"typed\":\"tp=2\",\"inherited\":\"\",\
                    \"is_pty\":false,\"ours\":{},\"undisturbed\":{}}\n#!/bin/sh\n";
        let handoff = Handoff::new("tp=2".into(), String::new(), &Environment::new());
        assert_eq!(read_job_file(file).unwrap(), (handoff, "#!/bin/sh\n"));
        let later = read_job_file(&file.replace(":1,", ":2,")).unwrap_err();
        assert!(later.to_string().ends_with("submit it again"));
    }

    proptest! {
        #![proptest_config(crate::host::seeded())]
        #[test]
        fn any_script_comes_back_whole(
            header in "(#slurm-vllm x\n|#SBATCH -N2\n|\n){0,4}",
            body in "(?s).{0,40}",
            odd in "(?s).{0,12}",
        ) {
            let (header, programs) = (format!("#!/bin/zsh\n{header}"), [PathBuf::from(&odd)]);
            let script = format!("{header}{body}");
            let handoff = Handoff::new(odd, String::new(), &Environment::new());
            let file = job_file(&header, &programs, &handoff, &script);
            prop_assert_eq!(read_job_file(&file).unwrap(), (handoff, &*script));
        }
    }
}
