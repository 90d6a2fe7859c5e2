//! The checks of one host.

use super::Checklist;
use super::plugstack::{self, Line};
use crate::host::os::{self, env, private_dir};
use crate::host::site::Site;
use crate::host::slurm;
use slurm_vllm_plan::network;
use slurm_vllm_plan::options::{Options, TABLE};
use slurm_vllm_plan::text;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

const VERSION: &str = env!("CARGO_PKG_VERSION");

/// What these checks have found, which the checks of the nodes need.
#[derive(Default)]
pub struct Installation {
    pub agent: Option<PathBuf>,
    pub site: Site,
    pub settings_file: Option<PathBuf>,
}

pub fn check(checklist: &mut Checklist) -> Installation {
    let line = slurm_release(checklist).and_then(|release| plugin(checklist, &release));
    let agent = line.as_ref().and_then(|line| agent(checklist, line));
    let settings_file = line.and_then(|line| line.value("config")).or_else(Site::path);
    let site = settings(checklist, settings_file.as_deref());
    Installation { agent, site, settings_file }
}

/// What a program prints on standard output and on standard error, whatever its status.
fn output_of(program: &Path, flag: &str) -> std::io::Result<(String, String)> {
    let output = Command::new(program).arg(flag).stdin(Stdio::null()).output()?;
    Ok((text::from_bytes(output.stdout.trim_ascii()), text::from_bytes(output.stderr.trim_ascii())))
}

/// `slurm-wlm 22.05.8` → `22.05`.
fn release_in(version: &str) -> Option<String> {
    let mut numbers = version.split_whitespace().last()?.split('.');
    Some(format!("{}.{}", numbers.next()?, numbers.next()?))
}

fn slurm_release(checklist: &mut Checklist) -> Option<String> {
    // scontrol loads no plugin, so it answers whatever is wrong with ours.
    let version = slurm::program("srun")
        .and_then(|_| slurm::query("scontrol", &["--version"]))
        .and_then(slurm::Query::answer);
    let version = match version {
        Ok(version) => version,
        Err(error) => {
            checklist.fail("slurm", format!("{error:#}"), "install and configure Slurm's commands");
            return None;
        }
    };
    let release = release_in(&version).unwrap_or_default();
    let search = format!("{}:/usr/sbin:/usr/local/sbin", env::get("PATH").unwrap_or_default());
    let daemon = env::which("slurmd", Some(&search))
        .and_then(|slurmd| release_in(&output_of(&slurmd, "-V").ok()?.0));
    match daemon.filter(|daemon| *daemon != release) {
        Some(daemon) => checklist.fail(
            "slurm",
            format!("the commands are release {release}, but slurmd is {daemon}"),
            "install one release on this host: a plugin loads into only one",
        ),
        None => checklist.pass("slurm", version.trim()),
    }
    Some(release)
}

fn plugin(checklist: &mut Checklist, release: &str) -> Option<Line> {
    let (file, mut lines) = match plugstack::find() {
        Ok(found) => found,
        Err(error) => {
            checklist.fail("plugin", format!("{error:#}"), "set SLURM_CONF to slurm.conf's path");
            return None;
        }
    };
    if lines.is_empty() {
        let program = os::own_path().unwrap_or_default();
        let prefix = program.ancestors().nth(2).unwrap_or(Path::new("/usr"));
        let snippet = prefix.join("share/slurm-vllm/10-vllm.conf");
        let first = if snippet.exists() { "" } else { "install slurm-vllm-plugin, then " };
        checklist.fail(
            "plugin",
            "it is not activated, so the --vllm options need `slurm-vllm sbatch`",
            format!("{first}add `include {}` to {}", snippet.display(), file.display()),
        );
        return None;
    }
    let line = lines.remove(0);
    let (plugin, file) = (line.plugin.display(), line.file.display());
    if let Some(second) = lines.first() {
        let fix = format!("remove the line in {}", second.file.display());
        checklist.fail("plugin", format!("it is listed in {file}, and then again"), fix);
    }
    if line.required {
        checklist.warn(
            "plugin",
            "it is `required`, so the next Slurm upgrade will stop every job",
            format!("write `optional` in {file}"),
        );
    }
    let is_known = |word: &&String| word.starts_with("agent=") || word.starts_with("config=");
    if let Some(word) = line.words.iter().find(|word| !is_known(word)) {
        let found = format!("its line has {}", text::quoted(word));
        checklist.fail("plugin", found, format!("keep only agent= and config= in {file}"));
    }

    let (help, complaints) = output_of(&slurm::program("srun").ok()?, "--help").unwrap_or_default();
    let lacking = TABLE.iter().find(|spec| !help.contains(&format!("--vllm-{}", spec.name)));
    let install =
        format!("install the slurm-vllm-plugin {VERSION} that was built for Slurm {release}");
    if line.plugin.is_absolute() && !line.plugin.exists() {
        checklist.fail("plugin", format!("{plugin} is missing"), install);
    } else if !help.contains("--vllm-") {
        let reason = complaints.lines().find(|said| said.contains("spank_vllm"));
        let reason = reason.map_or(String::new(), |said| format!(" ({said})"));
        checklist.fail(
            "plugin",
            format!("Slurm {release} does not load {plugin}{reason}"),
            install,
        );
    } else if let Some(spec) = lacking {
        checklist.fail(
            "plugin",
            format!("{plugin} is older: it lacks --vllm-{}", spec.name),
            install,
        );
    } else {
        checklist.pass("plugin", format!("Slurm {release} loads {plugin}"));
    }
    if let Some(open) = open_to_users(&line.plugin) {
        checklist.fail(
            "plugin",
            format!("root loads it, and a user can change {}", open.display()),
            format!("give {} to root, and let nobody else write to it", open.display()),
        );
    }
    Some(line)
}

/// The first part of a file's real path that someone other than root could replace.
fn open_to_users(file: &Path) -> Option<PathBuf> {
    let is_open = |path: &&Path| {
        path.metadata().is_ok_and(|part| {
            let is_sticky_folder = part.is_dir() && part.mode() & 0o1000 != 0;
            let writers = if part.gid() == 0 { 0o002 } else { 0o022 };
            part.uid() != 0 || (part.mode() & writers != 0 && !is_sticky_folder)
        })
    };
    file.canonicalize().ok()?.ancestors().find(is_open).map(PathBuf::from)
}

fn agent(checklist: &mut Checklist, line: &Line) -> Option<PathBuf> {
    let fix = format!(
        "install slurm-vllm {VERSION} there, or give its absolute path as agent= in {}",
        line.file.display()
    );
    let Some(agent) = line.agent().filter(|agent| agent.is_absolute()) else {
        checklist.fail("agent", "the plugin's line leads to no slurm-vllm", fix);
        return None;
    };
    let path = agent.display();
    match output_of(&agent, "--version") {
        Ok((version, _)) if version == format!("slurm-vllm {VERSION}") => {
            checklist.pass("agent", format!("{path} is {VERSION}"));
        }
        Ok((version, complaint)) => {
            let said = text::quoted(if version.is_empty() { &complaint } else { &version });
            checklist.fail("agent", format!("{path} says {said}, and this is {VERSION}"), fix);
        }
        Err(error) => checklist.fail("agent", format!("cannot run {path}: {error}"), fix),
    }
    Some(agent)
}

fn settings(checklist: &mut Checklist, file: Option<&Path>) -> Site {
    let site = match file.map(|file| (file.display(), file.metadata(), Site::read(file))) {
        None => {
            checklist.pass("settings", "there is no file, so the defaults hold");
            Site::default()
        }
        Some((file, _, Err(error))) => {
            let fix = "correct the file; until then, jobs with --vllm options are refused";
            checklist.fail("settings", format!("{file}: {error:#}"), fix);
            return Site::default();
        }
        Some((file, Ok(metadata), Ok(site))) if metadata.mode() & 0o044 == 0 => {
            checklist.fail("settings", format!("users cannot read {file}"), "give it mode 644");
            site
        }
        Some((file, _, Ok(site))) => {
            checklist.pass("settings", format!("{file} is valid"));
            site
        }
    };
    if let Err(error) = private_dir::PrivateDir::open(&private_dir::fresh_name(site.tmp_dir())) {
        let fix = "give tmp_dir a local folder with mode 1777";
        checklist.fail("settings", format!("{error:#}"), fix);
    }
    // Only warnings, since a login host needs none of these.
    for (key, folder) in [("scratch_dir", &site.scratch_dir), ("cache_dir", &site.cache_dir)] {
        let is_usable = |folder: &&PathBuf| {
            folder.metadata().is_ok_and(|folder| folder.is_dir() && folder.mode() & 0o022 != 0)
        };
        if let Some(folder) = folder.as_ref().filter(|folder| !is_usable(folder)) {
            let found = format!("{key} {} is no folder that users can write to", folder.display());
            checklist.warn("settings", found, "make it on the compute nodes, with mode 1777");
        }
    }
    let mut options = Options::default();
    site.complete(&mut options);
    if network::choose("", &os::net::interfaces(), options.iface.as_ref(), None).is_err() {
        let fix = "on a compute node, correct iface or bring that interface up";
        checklist.warn("settings", "no interface of this host matches iface", fix);
    }
    site
}
