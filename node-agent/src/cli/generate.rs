//! `slurm-vllm generate`: man pages and shell completions, laid out as below `/usr/share`.

use super::arguments::{CommandLine, Generate};
use crate::host::os::env;
use anyhow::{Context, Result};
use clap::{Command, CommandFactory};
use clap_complete::Shell;
use clap_mangen::Man;
use clap_mangen::roff::{Roff, bold, italic, roman};
use slurm_vllm_plan::options::TABLE;
use std::path::Path;

const SOURCE: &str = concat!("slurm-vllm ", env!("CARGO_PKG_VERSION"));
const COMPLETIONS: [(Shell, &str); 3] = [
    (Shell::Bash, "bash-completion/completions/slurm-vllm"),
    (Shell::Zsh, "zsh/site-functions/_slurm-vllm"),
    (Shell::Fish, "fish/vendor_completions.d/slurm-vllm.fish"),
];

pub fn run(arguments: &Generate) -> Result<i32> {
    let folder = env::path(&arguments.into);
    for (shell, path) in COMPLETIONS {
        let mut script = Vec::new();
        clap_complete::generate(
            shell,
            &mut public(&CommandLine::command()),
            "slurm-vllm",
            &mut script,
        );
        // For bash, clap_complete spells a name with a hyphen in two ways that then never match.
        let script = String::from_utf8(script)?.replace("slurm__subcmd__vllm", "slurm__vllm");
        write(&folder.join(path), script.as_bytes())?;
    }
    let mut command = public(&CommandLine::command()).version(env!("CARGO_PKG_VERSION"));
    command.build();
    for command in command.get_subcommands().chain([&command]) {
        let (man, mut page) = (Man::new(command.clone()).source(SOURCE), Vec::new());
        man.render(&mut page)?;
        page.extend(b".SH \"SEE ALSO\"\n.BR slurm\\-vllm\\-options (7),\n.BR sbatch (1)\n");
        write(&folder.join("man/man1").join(man.get_filename()), &page)?;
    }
    write(&folder.join("man/man7/slurm-vllm-options.7"), options_page().as_bytes())?;
    Ok(0)
}

/// A command without its hidden parts, which completions would offer.
fn public(command: &Command) -> Command {
    Command::new(command.get_name().to_owned())
        .about(command.get_about().cloned().unwrap_or_default())
        .disable_help_subcommand(true)
        .args(command.get_arguments().filter(|argument| !argument.is_hide_set()))
        .subcommands(command.get_subcommands().filter(|inner| !inner.is_hide_set()).map(public))
}

fn write(path: &Path, bytes: &[u8]) -> Result<()> {
    std::fs::create_dir_all(path.parent().unwrap_or(path))
        .and_then(|()| std::fs::write(path, bytes))
        .with_context(|| format!("cannot write {}", path.display()))
}

fn options_page() -> String {
    let mut page = Roff::new();
    page.control("TH", ["slurm-vllm-options", "7", " ", SOURCE]);
    page.control("SH", ["NAME"]);
    page.text([roman("slurm-vllm-options - the --vllm-* options of sbatch, salloc and srun")]);
    page.control("SH", ["SYNOPSIS"]).text([bold("sbatch --vllm-tp=2 --vllm-instances=8 job.sh")]);
    page.control("SH", ["DESCRIPTION"]).text([roman(
        "With these options, the vllm serve of an unchanged job script becomes one service on \
         several nodes, behind the port that it always used. The job is sized to fit. They may \
         also stand on #SBATCH lines, and a job with none of them is untouched.",
    )]);
    page.control("SH", ["OPTIONS"]);
    for spec in TABLE {
        let mut words = vec![bold(format!("--vllm-{}", spec.name))];
        words.extend(spec.value.into_iter().flat_map(|value| [roman("="), italic(value)]));
        page.control("TP", []).text(words).text([roman(spec.help)]);
    }
    page.control("SH", ["SEE ALSO"]).text([roman("slurm-vllm(1), sbatch(1)")]);
    page.render()
}
