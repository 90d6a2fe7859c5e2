//! Puts the two hooks that catch a server into a node-local folder, and onto their search paths.
//! Where no plugin acts, links beside them lead the script's Slurm commands to this program.

use crate::host::os::cleaner;
use crate::host::os::env::{self, Environment};
use crate::host::os::private_dir::{self, PrivateDir};
use crate::host::site::Site;
use anyhow::Result;
use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify};
use slurm_vllm_plan::{names, text};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

const SITECUSTOMIZE: &str =
    concat!(include_str!("../../python/catch_server.py"), include_str!("../../python/make_way.py"));
const PRELOAD: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/catch.so"));

macro_rules! offline_package {
    ($($name:literal),*) => {
        &[$((
            concat!("slurm_vllm_offline/", $name, ".py"),
            include_str!(concat!("../../python/slurm_vllm_offline/", $name, ".py")),
        )),*]
    };
}

/// The Python package for offline work, which scripts and workers share.
pub const OFFLINE_PACKAGE: &[(&str, &str)] = offline_package![
    "__init__",
    "adapters",
    "arguments",
    "batch_rows",
    "batch_worker",
    "engine",
    "frames",
    "gauges",
    "link",
    "llm",
    "llm_worker",
    "patches",
    "session",
    "worker"
];

pub fn files() -> impl Iterator<Item = (&'static str, &'static [u8])> {
    let package = OFFLINE_PACKAGE.iter().map(|(name, text)| (*name, text.as_bytes()));
    package.chain([("sitecustomize.py", SITECUSTOMIZE.as_bytes()), ("catch.so", PRELOAD)])
}

/// `salloc` has no link: a site's wrapper for it runs with the hooks, and would be sent in a circle.
/// The library catches it, as it does a command that is called by its path.
const LINKS: [&str; 3] = ["slurm-vllm", "sbatch", "srun"];
/// The commands that show a job's script; see `cli/script_path.rs`.
pub const SHOWING_LINKS: [&str; 2] = ["scontrol", "squeue"];
/// The runtime that is set-uid, and so ignores the library. It has a link only where it exists.
pub const RUNTIME_LINK: &str = "shifter";
/// In the folder, where the wrapper listens.
pub const WRAPPER_SOCKET: &str = "wrapper";

pub struct Hooks {
    folder: PrivateDir,
    links: Links,
    /// Says at once when a cleaner takes a file, as every program complains while one is missing.
    deletions: Option<Inotify>,
}

struct Links {
    names: Vec<&'static str>,
    program: PathBuf,
}

fn write_missing(folder: &Path, links: &Links) -> std::io::Result<()> {
    for link in links.names.iter().map(|name| folder.join("bin").join(name)) {
        if !link.is_symlink() {
            std::fs::create_dir_all(folder.join("bin"))?;
            std::os::unix::fs::symlink(&links.program, link)?;
        }
    }
    let missing =
        files().map(|(name, bytes)| (folder.join(name), bytes)).filter(|(path, _)| !path.exists());
    missing
        .into_iter()
        .try_for_each(|(path, bytes)| crate::host::os::replace_file(&path, bytes, Some(0o600)))
}

impl Hooks {
    /// `program` is the path of `slurm-vllm` that they lead to.
    pub fn install(program: PathBuf, site: &Site, environment: &mut Environment) -> Result<Self> {
        let wanted = [(names::FRONT_END, &LINKS[..]), (names::SCRIPT_PREFIX, &SHOWING_LINKS[..])];
        let wanted = wanted.into_iter().filter(|(mark, _)| environment.contains_key(*mark));
        let search = environment.get("PATH").map(String::as_str);
        let runtime = env::which(RUNTIME_LINK, search).map(|_| RUNTIME_LINK);
        let names = wanted.flat_map(|(_, names)| names).copied().chain(runtime).collect();
        let links = Links { names, program };
        // With no PATH, a shell has a default, which one entry of ours would replace.
        let uses_links = !links.names.is_empty() && environment.contains_key("PATH");
        let folder = private_dir::fill(site.tmp_dir(), |folder| write_missing(folder, &links))?;

        env::remove_hooks(environment);
        let path = text::from_os(folder.path());
        env::prepend(environment, "PYTHONPATH", path.clone());
        if uses_links {
            env::prepend(environment, "PATH", format!("{path}/bin"));
        }
        // The loader cannot map a library from a `noexec` mount, and would say so in every process.
        if !private_dir::is_noexec(folder.path()) {
            env::prepend(environment, "LD_PRELOAD", format!("{path}/catch.so"));
        }
        environment.insert(names::HOOKS.into(), path);
        environment.insert(names::PROGRAM.into(), text::from_os(&links.program));
        // Without a table, no wrapper came before, so the address is not the script's own.
        let outside_ray = env::get("RAY_ADDRESS").filter(|_| env::get(names::TABLE).is_none());
        environment.extend(outside_ray.map(|address| (names::OUTSIDE_RAY.into(), address)));
        Ok(Self { folder, links, deletions: None })
    }

    /// Guards the files against cleaners for as long as this process lives. It must then call
    /// [`Self::renew`] often.
    pub fn kept(self) -> Self {
        let deletions = Inotify::init(InitFlags::IN_CLOEXEC | InitFlags::IN_NONBLOCK).ok();
        let mut hooks = Self { folder: self.folder.marked(), deletions, ..self };
        hooks.renew();
        hooks
    }

    /// For a process that is about to become another program.
    pub fn leave_to_successor(self) -> Result<()> {
        cleaner::remove_at_exit(self.folder)
    }

    pub fn deletions(&self) -> Option<BorrowedFd<'_>> {
        self.deletions.as_ref().map(AsFd::as_fd)
    }

    /// Makes again what a cleaner has taken. False if the folder cannot be had.
    pub fn renew(&mut self) -> bool {
        let is_ours = self.folder.renew().is_ok();
        if let Some(deletions) = &self.deletions {
            while deletions.read_events().is_ok() {}
            let _ = deletions
                .add_watch(self.path(), AddWatchFlags::IN_DELETE | AddWatchFlags::IN_DELETE_SELF);
        }
        is_ours && write_missing(self.path(), &self.links).is_ok()
    }

    /// For a process that is about to be killed.
    pub fn remove(&mut self) {
        self.deletions = None;
        private_dir::remove(self.path());
    }

    pub fn is_taken(&self) -> bool {
        self.path()
            .symlink_metadata()
            .is_ok_and(|folder| folder.uid() != nix::unistd::getuid().as_raw())
    }

    pub fn path(&self) -> &Path {
        self.folder.path()
    }
}
