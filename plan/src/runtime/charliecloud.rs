//! Charliecloud's `ch-run`.

use super::{Carried, Environment, Grammar, Hook, Image, Runtime, Start};

pub struct Charliecloud;

const GRAMMAR: Grammar = Grammar {
    name: "Charliecloud",
    programs: "ch-run",
    verbs: &[],
    with_value: "b=bind c=cd cdi-dirs d=device feature g=gid join-ct join-pid join-tag m=mount \
        s=storage u=uid unset-env warnings",
    switches: "?=help cdi ch-ssh color env-no-expand home j=join no-home no-passwd q=quiet seccomp \
        set-env set-env0 t=private-tmp unsafe usage v=verbose V=version w=write W=write-fake",
    image: Image::AmongOptions,
    binds: "bind",
    bind_variables: "",
    bind_separator: '\0',
};

/// A read-only image can be given no mount point. This one is in every container, as part of the
/// host's `/sys`, and other runtimes hide it too.
const SPARE_MOUNT_POINT: &str = "/sys/firmware";
const NOT_FOR_COPIES: &str = "cd join join-ct join-pid join-tag set-env set-env0 unset-env";

impl Runtime for Charliecloud {
    fn grammar(&self) -> &'static Grammar {
        &GRAMMAR
    }

    fn carry_in(&self, start: &Start, hook: &Hook, host: &Environment) -> Carried {
        // These share the mounts of a container that another task may have started.
        if start.has("join join-ct join-pid join-tag") {
            return Carried::default();
        }
        let folder = hook.folder.as_str();
        let inside = if self.can_show(start, folder, host) { folder } else { SPARE_MOUNT_POINT };
        let mut options = vec![format!("--bind={folder}:{inside}")];
        let set = |(name, value): (&str, String)| format!("--set-env={name}={value}");
        options.extend(hook.variables(inside).map(set));
        // `ch-run` expands an entry that names a variable, and drops it if that is not set.
        let paths = hook.entries(inside).into_iter().filter(|_| !start.has("env-no-expand"));
        options.extend(paths.map(|(name, entry)| set((name, format!("{entry}:${name}")))));
        Carried { options, ..Carried::default() }
    }

    fn copy(&self, start: &Start, folders: &[String], command: &[String]) -> Vec<String> {
        let mut words = [start.program.clone(), start.options_without(NOT_FOR_COPIES)].concat();
        words.extend(folders.iter().map(|folder| format!("--bind={folder}")));
        words.extend(start.image.iter().chain(&["--".into()]).chain(command).cloned());
        words
    }

    /// A container has the host's `/dev`, and `$TMPDIR` as its `/tmp`.
    fn can_show(&self, start: &Start, folder: &str, host: &Environment) -> bool {
        let is_tmp = |path: &str| path.trim_end_matches('/') == "/tmp";
        let binds = start.binds(host);
        let by_bind = binds.iter().rfind(|(_, target)| is_tmp(target)).map(|(source, _)| source);
        let by_default = host.get("TMPDIR").filter(|_| !start.has("private-tmp"));
        let has_our_tmp = by_bind.or(by_default).is_none_or(|source| is_tmp(source));
        folder.starts_with("/dev/") || (folder.starts_with("/tmp/") && has_our_tmp)
    }
}
