//! Puts the two hooks that catch a server into a node-local folder, and onto their search paths.

use crate::host::os::env::{self, Environment};
use crate::host::os::private_dir::{self, PrivateDir};
use crate::host::site::Site;
use anyhow::{Context, Result};
use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify};
use slurm_vllm_plan::{names, text};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

const SITECUSTOMIZE: &str =
    concat!(include_str!("../../python/catch_server.py"), include_str!("../../python/make_way.py"));
const PRELOAD: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/catch.so"));

const FILES: [(&str, &[u8]); 2] =
    [("sitecustomize.py", SITECUSTOMIZE.as_bytes()), ("catch.so", PRELOAD)];

pub struct Hooks {
    folder: PrivateDir,
    /// Says at once when a cleaner takes a file, as every program complains while one is missing.
    deletions: Option<Inotify>,
}

fn write_missing(folder: &Path) -> std::io::Result<()> {
    let missing = FILES
        .iter()
        .map(|(name, bytes)| (folder.join(name), bytes))
        .filter(|(path, _)| !path.exists());
    missing
        .into_iter()
        .try_for_each(|(path, bytes)| crate::host::os::replace_file(&path, bytes, Some(0o600)))
}

impl Hooks {
    pub fn install(site: &Site, environment: &mut Environment) -> Result<Self> {
        // A site may mount /tmp `noexec`, or it may be full, so there are other places to try.
        let parents = private_dir::parents(site.tmp_dir());
        let write = |parent: &Path| {
            let folder = PrivateDir::open(&private_dir::fresh_name(parent))?;
            write_missing(folder.path())?;
            anyhow::Ok(folder)
        };
        let folder = write(parents[0]).or_else(|error| {
            parents[1..].iter().find_map(|parent| write(parent).ok()).ok_or(error)
        });
        let folder = folder.context("this node has no room for temporary files")?;

        env::remove_hooks(environment);
        let path = text::from_os(folder.path());
        let mut prepend = |name: &str, entry: String| {
            let rest = environment.get(name).filter(|rest| !rest.is_empty());
            environment
                .insert(name.into(), rest.map_or(entry.clone(), |rest| format!("{entry}:{rest}")));
        };
        prepend("PYTHONPATH", path.clone());
        // The loader cannot map a library from a `noexec` mount, and would say so in every process.
        if !private_dir::is_noexec(folder.path()) {
            prepend("LD_PRELOAD", format!("{path}/catch.so"));
        }
        environment.insert(names::HOOKS.into(), path);
        environment.insert(names::PROGRAM.into(), text::from_os(crate::host::os::own_path()?));
        // Without a table, no wrapper came before, so the address is not the script's own.
        let outside_ray = env::get("RAY_ADDRESS").filter(|_| env::get(names::TABLE).is_none());
        environment.extend(outside_ray.map(|address| (names::OUTSIDE_RAY.into(), address)));
        Ok(Self { folder, deletions: None })
    }

    /// Guards the files against cleaners for as long as this process lives. It must then call
    /// [`Self::renew`] often.
    pub fn kept(self) -> Self {
        let deletions = Inotify::init(InitFlags::IN_CLOEXEC | InitFlags::IN_NONBLOCK).ok();
        let mut hooks = Self { folder: self.folder.marked(), deletions };
        hooks.renew();
        hooks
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
        is_ours && write_missing(self.path()).is_ok()
    }

    /// For a process that is about to be killed.
    pub fn remove(&mut self) {
        self.deletions = None;
        let _ = std::fs::remove_dir_all(self.path());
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
