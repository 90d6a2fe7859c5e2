//! Podman, and `podman-hpc`, which adds a site's switches to it.

use super::{Carried, Environment, Grammar, HOOK_INSIDE, Hook, Image, Opt, Runtime, Start, has};
use crate::names::is_secret;

pub struct Podman;

const GRAMMAR: Grammar = Grammar {
    name: "Podman",
    programs: "podman podman-hpc",
    verbs: &[&["run"], &["container", "run"]],
    with_value: "a=attach add-host annotation arch authfile blkio-weight blkio-weight-device \
        c=cpu-shares cap-add cap-drop cgroup-conf cgroup-parent cgroupns cgroups chrootdirs cidfile \
        conmon-pidfile cpu-period cpu-quota cpu-rt-period cpu-rt-runtime cpus cpuset-cpus \
        cpuset-mems detach-keys device device-cgroup-rule device-read-bps device-read-iops \
        device-write-bps device-write-iops dns dns-option dns-search e=env entrypoint env-file \
        env-merge expose gidmap gpus group-add h=hostname health-cmd health-interval \
        health-on-failure health-retries health-start-period health-timeout hostuser image-volume \
        init-path ip ip6 ipc l=label label-file log-driver log-opt m=memory mac-address \
        memory-reservation memory-swap memory-swappiness mount name net network network-alias \
        oom-score-adj os p=publish passwd-entry personality pid pidfile pids-limit platform pod \
        pod-id-file preserve-fds pull requires restart runtime sdnotify seccomp-policy secret \
        security-opt shm-size stop-signal stop-timeout subgidname subuidname sysctl systemd timeout \
        tmpfs tz u=user uidmap ulimit umask unsetenv userns uts v=volume variant volumes-from \
        w=workdir",
    switches: "d=detach disable-content-trust env-host help http-proxy i=interactive init \
        no-healthcheck no-hosts noout oom-kill-disable P=publish-all passwd privileged q=quiet \
        r=remote read-only read-only-tmpfs replace rm rmi rootfs sig-proxy syslog t=tty tls-verify \
        unsetenv-all version \
        cfs cuda-mpi cvmfs gpu home jupyter mpi nccl nccl-cu11 nccl-cu12 openmpi-pmi2 openmpi-pmix \
        scratch",
    image: Image::AfterOptions,
    binds: "volume",
    bind_variables: "",
    bind_separator: '\0',
};

/// They name the first container, or give it a life, a network or a command of its own.
const NOT_FOR_COPIES: &str = "attach cidfile conmon-pidfile detach dns dns-option dns-search \
    entrypoint env-file expose health-cmd health-interval health-on-failure health-retries \
    health-start-period health-timeout hostname interactive ip ip6 mac-address name net network \
    network-alias pidfile pod pod-id-file preserve-fds publish publish-all replace requires restart \
    rm rmi sdnotify tty workdir";
/// How `--device` names a GPU.
const GPU_KINDS: &str = "nvidia.com/gpu amd.com/gpu intel.com/gpu";

fn gpu_device(device: &str) -> Option<(&str, &str)> {
    device.split_once('=').filter(|(kind, _)| has(GPU_KINDS, kind))
}

impl Runtime for Podman {
    fn grammar(&self) -> &'static Grammar {
        &GRAMMAR
    }

    /// An `--env` would replace the image's value, and `--env-merge` is too new. So the library is
    /// preloaded through a file, and the path is set only where its present value is known.
    fn carry_in(&self, start: &Start, hook: &Hook, host: &Environment) -> Carried {
        let (folder, mut files) = (&hook.folder, Vec::new());
        let mut options = vec![format!("--volume={folder}:{HOOK_INSIDE}:ro")];
        options.extend(hook.variables(HOOK_INSIDE).map(|(name, it)| format!("--env={name}={it}")));
        if hook.has_library {
            files.push(("ld.so.preload".into(), format!("{HOOK_INSIDE}/catch.so\n")));
            options.push(format!("--volume={folder}/ld.so.preload:/etc/ld.so.preload:ro"));
        }
        let name = "PYTHONPATH";
        let value = |option: &str| match option.split_once('=') {
            Some((given, value)) => (given == name).then(|| value.to_owned()),
            None => host.get(name).filter(|_| option == name).cloned(),
        };
        let is_hidden = start.has("env-file env-host env-merge unsetenv unsetenv-all");
        let of_image = hook.image_env.as_ref().filter(|_| !is_hidden);
        let own = start.values("env").filter_map(value).last();
        if let Some(own) = own.or(of_image.map(|it| it.get(name).cloned().unwrap_or_default())) {
            let path = format!("{HOOK_INSIDE}:{own}");
            options.push(format!("--env={name}={}", path.trim_end_matches(':')));
        }
        Carried { options, files, ..Carried::default() }
    }

    fn show_image_env(&self, start: &Start) -> Option<Vec<String>> {
        let words = ["image", "inspect", "--format={{range .Config.Env}}{{println .}}{{end}}"];
        Some([&start.program[..], &words.map(String::from), &[start.image.clone()?]].concat())
    }

    fn copy(&self, start: &Start, folders: &[String], command: &[String]) -> Vec<String> {
        let mut start = start.clone();
        // Other variables stay, as a site's hooks may read them.
        start.options.retain(|it| {
            let variable = it.value.as_deref().and_then(|value| value.split('=').next());
            it.name != "env" || !variable.is_some_and(is_secret)
        });
        for Opt { name, value } in &mut start.options {
            match (name.as_str(), value.as_deref().and_then(gpu_device)) {
                ("gpus", _) => *value = Some("all".into()),
                ("device", Some((kind, _))) => *value = Some(format!("{kind}=all")),
                _ => {}
            }
        }
        let mut words = [&start.program[..], &["run".into()]].concat();
        words.extend(start.options_without(NOT_FOR_COPIES));
        words.dedup();
        words.extend(["--rm", "--network=host", "--no-healthcheck"].map(String::from));
        words.extend(folders.iter().map(|folder| format!("--volume={folder}:{folder}")));
        words.extend(command.first().map(|program| format!("--entrypoint={program}")));
        words.extend(start.image.iter().chain(command.iter().skip(1)).cloned());
        words
    }

    fn gpus(&self, start: &Start) -> Option<Vec<String>> {
        let devices = start.values("device").filter_map(gpu_device).map(|(_, gpu)| gpu);
        let lists =
            start.values("gpus").filter_map(|it| it.trim_matches('"').strip_prefix("device="));
        let gpus =
            Vec::from_iter(devices.chain(lists.flat_map(|it| it.split(','))).map(String::from));
        (!gpus.is_empty() && !gpus.contains(&"all".into())).then_some(gpus)
    }

    /// `--publish` is `[ADDRESS:]HOST_PORTS:PORTS[/tcp]`, where ports are one or a range.
    fn published(&self, start: &Start, port: u16) -> Option<(Option<String>, u16)> {
        let range = |ports: &str| {
            let (first, last) = ports.split_once('-').unwrap_or((ports, ports));
            Some(first.parse::<u16>().ok()?..=last.parse().ok()?)
        };
        start.values("publish").flat_map(|list| list.split(',')).find_map(|entry| {
            let mut parts = entry.trim_end_matches("/tcp").rsplitn(3, ':');
            let (inside, outside) = (range(parts.next()?)?, range(parts.next()?)?);
            let offset = inside.contains(&port).then(|| port - inside.start())?;
            let address = parts.next().map(|address| address.trim_matches(['[', ']']).into());
            Some((address, outside.start().checked_add(offset)?))
        })
    }

    fn network_fix(&self) -> &'static str {
        "add --network host, or publish the server's port with -p PORT:PORT"
    }
}
