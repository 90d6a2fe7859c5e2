//! Puts a copy of this program where a job's nodes can see it, and where no upgrade removes it.
//!
//! A job's working directory is the one place that its nodes must have. So the copy goes to the
//! top of the user's own folders around that: the home folder, or one such as `/scratch/USER`.

use crate::host::os::{self, env, place, private_dir};
use anyhow::{Result, ensure};
use nix::sys::statfs::{TMPFS_MAGIC, statfs};
use slurm_vllm_plan::slurm::records::Partition;
use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

const BELOW_TOP: &str = ".cache/slurm-vllm/programs";
/// A copy that no job has been submitted with for this long is removed.
const KEPT_FOR: Duration = Duration::from_secs(60 * 24 * 3600);

/// The paths to try on a node, best first.
pub fn for_nodes(working_directory: &Path) -> Result<Vec<PathBuf>> {
    let installed = os::own_path()?;
    let home = env::get("HOME").map(|home| env::path(&home)).filter(|home| home.is_absolute());
    let mut tops = Vec::from_iter(own_top(working_directory).into_iter().chain(home));
    tops.retain(|top| !is_only_here(top) && !private_dir::is_noexec(top));
    tops.sort_by_key(|top| !is_on_network(top));
    let copy = tops.iter().find_map(|top| {
        let copied = copy_into(&top.join(BELOW_TOP));
        copied.inspect_err(|error| tracing::debug!("no copy in {}: {error:#}", top.display())).ok()
    });
    ensure!(
        copy.is_some() || !is_only_here(&installed) || is_in_system_image(&installed),
        "{} is only on this host, and neither the job's folder nor your home folder can take a copy for the nodes; install slurm-vllm on storage that they share",
        installed.display()
    );
    let mut all = Vec::from_iter(copy.into_iter().chain([installed]));
    all.dedup();
    Ok(all)
}

/// A login host and its nodes can differ, as with Grace CPUs.
pub fn check_architecture(partitions: &[Partition]) -> Result<()> {
    let own = std::env::consts::ARCH;
    let nodes = partitions.iter().flat_map(|partition| &partition.nodes);
    let known = Vec::from_iter(nodes.filter_map(|node| node.architecture.as_deref()));
    if let Some(other) = known.first().filter(|_| !known.iter().any(|it| it.starts_with(own))) {
        anyhow::bail!(
            "the nodes are {other}, and this slurm-vllm is for {own}; install the {other} wheel and submit from such a host, for example inside `srun --pty bash`"
        );
    }
    Ok(())
}

/// The highest folder around `folder`, on its file system, that only this user can write to.
fn own_top(folder: &Path) -> Option<PathBuf> {
    // Nearly every folder is root's.
    let user = Some(nix::unistd::getuid()).filter(|user| !user.is_root())?;
    let folder = folder.canonicalize().ok()?;
    let device = folder.metadata().ok()?.dev();
    let with_facts = folder.ancestors().map_while(|it| Some((it, it.metadata().ok()?)));
    let own = with_facts
        .take_while(|(_, facts)| facts.dev() == device)
        .filter(|(_, facts)| facts.uid() == user.as_raw() && facts.mode() & 0o022 == 0);
    own.last().map(|(top, _)| top.into())
}

fn is_on_network(path: &Path) -> bool {
    place::places(&[path]).into_iter().flatten().any(|place| place.on_network.is_some())
}

/// Any other disk may be one that this host exports.
fn is_only_here(path: &Path) -> bool {
    let is_temporary = path.canonicalize().is_ok_and(|path| path.starts_with("/tmp"))
        || statfs(path).is_ok_and(|mount| mount.filesystem_type() == TMPFS_MAGIC);
    is_temporary && !is_on_network(path)
}

/// Hosts with no disk hold their system in memory, and all boot the same one.
fn is_in_system_image(path: &Path) -> bool {
    let device = |path: &Path| path.metadata().ok().map(|facts| facts.dev());
    !path.starts_with("/tmp") && device(path) == device(Path::new("/"))
}

fn copy_into(programs: &Path) -> Result<PathBuf> {
    const OWN: &str = "/proc/self/exe";
    programs.parent().into_iter().try_for_each(std::fs::create_dir_all)?;
    private_dir::make(programs)?;
    let own = std::fs::metadata(OWN)?;
    let folder =
        programs.join(format!("{}-{}-{}", env!("CARGO_PKG_VERSION"), own.len(), own.mtime()));
    let copy = folder.join("slurm-vllm");
    let is_whole = || copy.metadata().is_ok_and(|file| file.len() == own.len());
    if !is_whole() {
        std::fs::create_dir_all(&folder)?;
        let mut draft = tempfile::Builder::new().make_in(&folder, |path| {
            os::open_with_mode(File::options().write(true).create_new(true), path, 0o700)
        })?;
        std::io::copy(&mut File::open(OWN)?, draft.as_file_mut())?;
        // A job that the copy submits then finds the same copy.
        draft.as_file().set_modified(own.modified()?)?;
        // The tasks of an array all come here at once, and one may already run its copy. So this
        // one is closed, as it cannot be run before, and replaces only one that is cut short.
        match draft.into_temp_path().persist_noclobber(&copy) {
            Err(refused) if !is_whole() => refused.path.persist(&copy)?,
            _ => {}
        }
        std::fs::write(programs.join(".gitignore"), "*\n")?;
        ensure!(is_whole(), "the copy is cut short");
        remove_unused(programs);
    }
    private_dir::touch(&folder, 0);
    Ok(copy)
}

fn remove_unused(programs: &Path) {
    for entry in std::fs::read_dir(programs).into_iter().flatten().flatten() {
        let age =
            entry.metadata().and_then(|it| it.modified()).ok().and_then(|at| at.elapsed().ok());
        if age > Some(KEPT_FOR) && entry.path().join("slurm-vllm").is_file() {
            let _ = std::fs::remove_dir_all(entry.path());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use slurm_vllm_plan::slurm::records::NodeRecord;

    #[test]
    fn a_job_is_refused_only_if_no_node_can_run_this_program() {
        let check = |architectures: &[&str]| {
            let node = |field| {
                NodeRecord::parse(&format!("NodeName=n {field} CPUTot=1 RealMemory=1 State=IDLE"))
            };
            let nodes = architectures.iter().filter_map(node).collect();
            check_architecture(&[Partition { nodes, ..Partition::default() }]).is_ok()
        };
        let own = format!("Arch={}", std::env::consts::ARCH);
        assert!(check(&[&own]) && check(&["Arch=s390x", &own]) && check(&[""]));
        assert!(!check(&["Arch=s390x", ""]));
    }

    #[test]
    fn racing_jobs_get_one_copy_and_only_one_that_is_cut_short_is_replaced() {
        let top = tempfile::tempdir().unwrap();
        let copy = || copy_into(&top.path().join(BELOW_TOP)).unwrap();
        let facts = || copy().metadata().map(|it| (it.ino(), it.len())).unwrap();
        let [first, second] = std::thread::scope(|scope| {
            [scope.spawn(facts), scope.spawn(facts)].map(|thread| thread.join().unwrap())
        });
        assert_eq!(first, second);
        assert_eq!(std::fs::read_dir(copy().parent().unwrap()).unwrap().count(), 1);
        std::fs::write(copy(), "cut").unwrap();
        assert_eq!(facts().1, first.1);
    }

    #[test]
    fn a_new_copy_clears_out_only_copies_that_are_long_unused() {
        let top = tempfile::tempdir().unwrap();
        let programs = top.path().join(BELOW_TOP);
        std::fs::create_dir_all(programs.parent().unwrap()).unwrap();
        private_dir::make(&programs).unwrap();
        for (name, file, age) in
            [("old", "slurm-vllm", 61), ("used", "slurm-vllm", 59), ("other", "x", 61)]
        {
            os::replace_file(&programs.join(name).join(file), b"", None).unwrap();
            let then = std::time::SystemTime::now() - Duration::from_secs(age * 24 * 3600);
            File::open(programs.join(name)).unwrap().set_modified(then).unwrap();
        }
        let copy = copy_into(&programs).unwrap();
        assert_eq!(copy_into(&programs).unwrap(), copy);
        assert_eq!(
            ["old", "used", "other"].map(|name| programs.join(name).exists()),
            [false, true, true]
        );
    }
}
