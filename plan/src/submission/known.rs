//! The options of sbatch, srun and salloc, from Slurm 22.05 to 26.05, and those of pyxis.

use super::Client;
use crate::runtime::pyxis;

/// Those whose value may be the next word.
const WITH_VALUE: &str = "accel-bind account acctg-freq array autocomplete batch bb bbf \
    bcast-exclude begin chdir cluster cluster-constraint clusters comment constraint container \
    container-id container-type context core-spec cores-per-socket cpu-bind cpu-freq \
    cpu_bind cpus-per-gpu cpus-per-task deadline delay-boot dependency distribution epilog error \
    exclude export export-file extra extra-node-info gid gpu-bind gpu-freq gpus gpus-per-node \
    gpus-per-socket gpus-per-task gres gres-flags het-group hint ignore-signals input job-name \
    jobid kill-on-invalid-dep licenses mail-type mail-user mcs-label mem mem-bind mem-per-cpu \
    mem-per-gpu mem-update mincpus mpi msg-timeout network nodefile nodelist nodes ntasks \
    ntasks-per-core ntasks-per-gpu ntasks-per-node ntasks-per-socket ntasks-per-tres open-mode \
    output pack-group partition power prefer priority profile prolog qos relative reservation \
    resources segment signal slurmd-debug sockets-per-node switches task-epilog task-prolog \
    tasks-per-node thread-spec threads threads-per-core time time-min tmp treewidth tres-bind \
    tres-per-task uid wait-all-nodes wckey wrap";

/// Those whose value, if they take one, is in the same word.
const SWITCHES: &str = "async bcast bell compress consolidate-segments contiguous debugger-test \
    disable-status exact exclusive external external-launcher get-user-env help hold ignore-pbs \
    immediate interactive kill-command kill-on-bad-exit label multi-prog nice no-allocate no-bell \
    no-kill no-requeue no-shell oom-kill-step overcommit overlap oversubscribe parsable \
    preserve-env propagate pty quiet quit-on-interrupt reboot requeue resv-ports send-libs \
    spread-job spread-segments stepmgr test-only unbuffered usage use-min-nodes verbose version \
    wait wait-for-children whole x11";

const SHORT: &str = "A=account a=array B=extra-node-info b=begin C=constraint c=cpus-per-task \
    D=chdir d=dependency E=preserve-env e=error F=nodefile G=gpus H=hold h=help I=immediate \
    i=input J=job-name K=kill-on-bad-exit k=no-kill L=licenses l=label M=clusters m=distribution \
    N=nodes n=ntasks O=overcommit o=output p=partition Q=quiet q=qos r=relative S=core-spec \
    s=oversubscribe T=threads t=time u=unbuffered V=version v=verbose W=wait w=nodelist \
    X=disable-status x=exclude Z=no-allocate";

const SYNONYMS: [(&str, &str); 3] = [
    ("tasks-per-node", "ntasks-per-node"),
    ("ntasks-per-tres", "ntasks-per-gpu"),
    ("cluster", "clusters"),
];

/// The one of `names` that `typed` is, or alone abbreviates.
pub fn resolve<'a>(typed: &str, names: impl Iterator<Item = &'a str>) -> Option<&'a str> {
    let found: Vec<&str> = names.filter(|name| name.starts_with(typed)).collect();
    match found[..] {
        [only] => Some(only),
        _ => found.into_iter().find(|name| *name == typed),
    }
}

pub fn long(typed: &str) -> Option<&'static str> {
    let all = WITH_VALUE.split(' ').chain(SWITCHES.split(' ')).chain(pyxis::options());
    let name = resolve(typed, all)?;
    Some(SYNONYMS.iter().find(|(other, _)| *other == name).map_or(name, |(_, usual)| usual))
}

pub fn short(letter: char) -> Option<&'static str> {
    SHORT.split(' ').find_map(|entry| entry.strip_prefix(letter)?.strip_prefix('='))
}

pub fn takes_next_word(client: Client, name: &str) -> bool {
    let mut switches = SWITCHES.split(' ').chain(pyxis::SWITCHES.split(' '));
    !switches.any(|switch| switch == name) || (name, client) == ("wait", Client::Srun)
}

/// Whether what follows the letter in its word is a value, though the next word never is.
pub fn has_optional_value(letter: char) -> bool {
    "IKk".contains(letter)
}
