//! Makes a job fail or complain on a node that has not loaded the plugin. See [`names::TRIPWIRES`].

use crate::client::variable;
use crate::spank::{self, Client, Spank};
use slurm_vllm_plan::names::{self, EXPORT_TRIPWIRE};

/// In sbatch or srun, for a job that has our options.
pub fn set(client: Client) {
    // srun's own prolog and epilog get its environment, and must not be stopped.
    for (name, prefix) in &names::TRIPWIRES[usize::from(client != Client::Sbatch)..] {
        spank::set_variable(name, Some(&format!("{prefix}{}", variable(name).unwrap_or_default())));
    }
    let Some(list) = spank::slurm_option("export") else {
        return;
    };
    let has = |word: &str| list.split(',').any(|entry| entry.eq_ignore_ascii_case(word));
    // A list in place of NIL would make Slurm load the user's login environment.
    if !has("ALL") && !has("NIL") && !list.contains("LD_AUDIT") {
        let rest = if has("NONE") { String::new() } else { format!(",{list}") };
        spank::set_slurm_option("export", &format!("{EXPORT_TRIPWIRE}{rest}"));
    }
}

/// In a task: leaves the environment as the user asked for it.
pub fn remove(spank: &Spank) {
    let strip = |name: &str, prefix: &str, if_empty: Option<&str>| {
        let value = spank.variable(name);
        if let Some(rest) = value.as_deref().and_then(|value| value.strip_prefix(prefix)) {
            spank.set_variable(name, Some(rest).filter(|rest| !rest.is_empty()).or(if_empty));
        }
    };
    for (name, prefix) in names::TRIPWIRES.into_iter().chain(EXPORT_TRIPWIRE.split_once('=')) {
        strip(name, prefix, None);
    }
    strip("SLURM_EXPORT_ENV", &format!("{EXPORT_TRIPWIRE},"), None);
    strip("SLURM_EXPORT_ENV", EXPORT_TRIPWIRE, Some("NONE"));
}
