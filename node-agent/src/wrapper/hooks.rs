//! Puts the two hooks that catch a server into a node-local folder, and onto their search paths.

use crate::os::env::{self, Environment};
use crate::os::private_dir::{self, PrivateDir};
use crate::site::Site;
use anyhow::{Context, Result};
use nix::sys::statvfs::{FsFlags, statvfs};
use slurm_vllm_plan::{names, text};
use std::path::Path;

const SITECUSTOMIZE: &str =
    concat!(include_str!("../../python/catch_server.py"), include_str!("../../python/make_way.py"));
const PRELOAD: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/catch.so"));

pub struct Hooks(PrivateDir);

impl Hooks {
    pub fn install(site: &Site, environment: &mut Environment) -> Result<Self> {
        // The loader cannot map a library from a `noexec` mount, and would say so in every process.
        let can_map = |parent: &Path| {
            statvfs(parent).is_ok_and(|mount| !mount.flags().contains(FsFlags::ST_NOEXEC))
        };
        let mut parents = [site.tmp_dir(), Path::new("/var/tmp"), Path::new("/dev/shm")];
        parents.sort_by_key(|parent| !can_map(parent));
        let write = |parent: &Path| {
            let folder = PrivateDir::open(&private_dir::fresh_name(parent))?;
            std::fs::write(folder.path().join("sitecustomize.py"), SITECUSTOMIZE)?;
            std::fs::write(folder.path().join("catch.so"), PRELOAD)?;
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
        if can_map(folder.path()) {
            prepend("LD_PRELOAD", format!("{path}/catch.so"));
        }
        environment.insert(names::HOOKS.into(), path);
        environment.insert(names::PROGRAM.into(), text::from_os(crate::os::own_path()?));
        let outside_ray = environment
            .get("RAY_ADDRESS")
            .filter(|_| !environment.contains_key(names::TABLE))
            .cloned();
        environment.extend(outside_ray.map(|address| (names::OUTSIDE_RAY.into(), address)));
        Ok(Self(folder))
    }

    /// For hooks that last only as long as this process.
    pub fn marked(self) -> Self {
        Self(self.0.marked())
    }

    pub fn path(&self) -> &Path {
        self.0.path()
    }
}
