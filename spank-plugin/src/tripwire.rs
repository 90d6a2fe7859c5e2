//! Makes a job fail or complain on a node that has not loaded the plugin. See [`names::TRIPWIRES`].

use crate::export_file;
use crate::process::{environment, variable};
use crate::spank::{self, Spank};
use slurm_vllm_plan::names::{self, EXPORT_TRIPWIRE};
use slurm_vllm_plan::submission::Client;

/// In sbatch or srun, for a job that has our options.
pub fn set(client: Client) -> std::io::Result<()> {
    let list = spank::slurm_option("export").unwrap_or("ALL".into());
    let has = |word: &str| list.split(',').any(|entry| entry.eq_ignore_ascii_case(word));
    // To srun, and to sbatch before 23.02, NIL is a list with one variable's name.
    let is_nil =
        client == Client::Sbatch && list.eq_ignore_ascii_case("NIL") && spank::release() >= (23, 2);
    if is_nil {
        export_nothing_but_our_additions();
    } else if !has("ALL") && !list.contains("LD_AUDIT") {
        let rest = if has("NONE") { String::new() } else { format!(",{list}") };
        spank::set_slurm_option("export", &format!("{EXPORT_TRIPWIRE}{rest}"));
    }
    // srun's own prolog and epilog get its environment, and must not be stopped.
    for (name, prefix) in &names::TRIPWIRES[usize::from(client != Client::Sbatch)..] {
        spank::set_variable(name, Some(&format!("{prefix}{}", variable(name).unwrap_or_default())));
    }
    match spank::slurm_option("export-file") {
        Some(file) => export_file::extend(&file, is_nil || has("NONE")),
        None => Ok(()),
    }
}

/// Does by hand what `--export=NIL` does. A list in its place would load the login environment.
fn export_nothing_but_our_additions() {
    let is_kept =
        |name: &str| name.starts_with("SLURM") || name.starts_with("_SLURM_SPANK_OPTION_");
    for name in environment().keys().filter(|name| !is_kept(name)) {
        spank::set_variable(name, None);
    }
    if variable("SLURM_EXPORT_ENV").is_none() {
        spank::set_variable("SLURM_EXPORT_ENV", Some("NIL"));
    }
    spank::set_slurm_option("export", "ALL");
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
