//! Apptainer, and Singularity, which takes the same commands.

use super::{Carried, Environment, Grammar, HOOK_INSIDE, Hook, Image, Runtime, Start};

pub struct Apptainer;

const GRAMMAR: Grammar = Grammar {
    name: "Apptainer",
    programs: "apptainer singularity",
    verbs: &[&["exec"], &["run"], &["shell"], &["instance", "start"], &["instance", "run"]],
    with_value: "add-caps app apply-cgroups authfile B=bind blkio-weight blkio-weight-device \
        cdi-dirs config cpu-shares cpus cpuset-cpus cpuset-mems cwd device dmtcp-launch \
        dmtcp-restart dns docker-host drop-caps env env-file fusemount H=home hostname memory \
        memory-reservation memory-swap mount netns-path network network-args no-mount o=overlay \
        pem-path pid-file pids-limit pwd runscript-timeout S=scratch security s=shell W=workdir",
    switches: "allow-setuid boot c=contain C=containall compat d=debug disable-cache docker-login \
        e=cleanenv f=fakeroot h=help i=ipc keep-privs n=net no-compat no-eval no-home no-https \
        no-init no-oci no-pid no-privs no-umask nocolor nv nvccli oci oom-kill-disable p=pid \
        passphrase q=quiet rocm sharens silent u=userns unsquash uts v=verbose version w=writable \
        writable-tmpfs",
    image: Image::AfterOptions,
    binds: "bind",
    bind_variables: "APPTAINER_BIND APPTAINER_BINDPATH SINGULARITY_BIND SINGULARITY_BINDPATH",
    bind_separator: ',',
};

/// Apptainer runs the scripts in this folder before any command, in order. Ours comes after the
/// image's variables and the user's, and an instance keeps it for each `exec`.
const LAST_SCRIPT: &str = "/.singularity.d/env/99-zz-slurm.sh";
/// `exec` lacks these, or they are for the first container alone.
const NOT_FOR_COPIES: &str =
    "boot cwd dmtcp-launch dmtcp-restart env env-file pid-file pwd runscript-timeout sharens shell";

impl Runtime for Apptainer {
    fn grammar(&self) -> &'static Grammar {
        &GRAMMAR
    }

    fn carry_in(&self, start: &Start, hook: &Hook, _: &Environment) -> Carried {
        if start.image().is_some_and(|image| image.starts_with("instance://")) {
            return Carried::default();
        }
        // No mount point can be made in such an image, but it sees the host's `/tmp`.
        if start.has("writable") {
            let paths = hook.entries(&hook.folder).into_iter().take(1);
            let paths = paths.map(|(name, it)| (name, format!("{it}${{{name}:+:${name}}}")));
            let all = hook.variables(&hook.folder).into_iter().chain(paths);
            let options = all.map(|(name, value)| format!("--env={name}={value}")).collect();
            return Carried { options, ..Carried::default() };
        }
        let (folder, script) = (&hook.folder, format!("{}.sh", hook.container));
        Carried {
            options: vec![
                format!("--bind={folder}:{HOOK_INSIDE}:ro"),
                format!("--bind={folder}/{script}:{LAST_SCRIPT}:ro"),
            ],
            files: vec![(script, hook.exports(HOOK_INSIDE))],
            ..Carried::default()
        }
    }

    fn copy(&self, start: &Start, folders: &[String], command: &[String]) -> Vec<String> {
        let mut words = [&start.program[..], &["exec".into()]].concat();
        words.extend(start.options_without(NOT_FOR_COPIES));
        words.extend(folders.iter().map(|folder| format!("--bind={folder}")));
        words.extend(start.image.iter().chain(command).cloned());
        words
    }

    fn network_fix(&self) -> &'static str {
        "drop --net and --network"
    }
}
