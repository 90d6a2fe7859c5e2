//! A folder that only its user can enter, removed when the last process that holds it lets go.

use anyhow::{Context, Result, ensure};
use nix::fcntl::AT_FDCWD;
use nix::sys::stat::{UtimensatFlags, utimensat};
use nix::sys::statvfs::{FsFlags, statvfs};
use nix::sys::time::TimeSpec;
use std::fs::{DirBuilder, File};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

/// A new name inside `parent`. It is short, for Unix sockets, and has no "vllm" for `pkill -f`.
pub fn fresh_name(parent: &Path) -> PathBuf {
    parent.join(format!("slurm-{}", super::hex(&super::random::<6>())))
}

/// Whether code cannot be loaded from there, or the folder is missing.
pub fn is_noexec(folder: &Path) -> bool {
    !statvfs(folder).is_ok_and(|mount| !mount.flags().contains(FsFlags::ST_NOEXEC))
}

/// The node-local folders for small files, best first.
pub fn parents(tmp_dir: &Path) -> [&Path; 3] {
    let mut parents = [tmp_dir, Path::new("/var/tmp"), Path::new("/dev/shm")];
    parents.sort_by_key(|parent| is_noexec(parent));
    parents
}

/// A new folder with what `write` puts there. A site may mount /tmp `noexec`, or it may be full,
/// so there are other places to try.
pub fn fill(tmp_dir: &Path, write: impl Fn(&Path) -> std::io::Result<()>) -> Result<PrivateDir> {
    let attempt = |parent: &Path| {
        let folder = PrivateDir::open(&fresh_name(parent))?;
        write(folder.path())?;
        anyhow::Ok(folder)
    };
    let [best, others @ ..] = parents(tmp_dir);
    let folder = attempt(best)
        .or_else(|error| others.iter().find_map(|parent| attempt(parent).ok()).ok_or(error));
    folder.context("this node has no room for temporary files")
}

/// Far more often than any cleaner's age limit.
const TOUCH_EVERY: Duration = Duration::from_secs(600);

pub fn touch(path: &Path, depth: usize) {
    let now = TimeSpec::UTIME_NOW;
    let _ = utimensat(AT_FDCWD, path, &now, &now, UtimensatFlags::NoFollowSymlink);
    let entries = std::fs::read_dir(path).into_iter().flatten().flatten();
    entries.take_while(|_| depth > 0).for_each(|entry| touch(&entry.path(), depth - 1));
}

const MARK: &str = ".held-on-";

fn own_mark() -> String {
    format!("{MARK}{}", super::host_name())
}

/// Removes this user's folders in `parent` that killed processes have left on this node. One that
/// another node has marked too is kept, since a lock may not reach across shared storage.
pub fn sweep(parent: &Path) {
    for entry in std::fs::read_dir(parent).into_iter().flatten().flatten() {
        let is_ours = |folder: std::fs::Metadata| {
            folder.is_dir() && folder.uid() == nix::unistd::getuid().as_raw()
        };
        if !entry.file_name().to_string_lossy().starts_with("slurm-")
            || !entry.metadata().is_ok_and(is_ours)
        {
            continue;
        }
        let names = std::fs::read_dir(entry.path()).into_iter().flatten().flatten();
        let marks = names
            .map(|name| name.file_name().to_string_lossy().into_owned())
            .filter(|name| name.starts_with(MARK));
        if marks.eq([own_mark()])
            && let Ok(folder) = File::open(entry.path())
            && folder.try_lock().is_ok()
        {
            remove(&entry.path());
        }
    }
}

/// The marks go last, so that a sweep can finish the work of a process that is killed halfway.
pub fn remove(folder: &Path) {
    for entry in std::fs::read_dir(folder).into_iter().flatten().flatten() {
        if !entry.file_name().to_string_lossy().starts_with(MARK) {
            let path = entry.path();
            let _ = std::fs::remove_file(&path).or_else(|_| std::fs::remove_dir_all(&path));
        }
    }
    let _ = std::fs::remove_dir_all(folder);
}

/// Makes a folder that only this user can enter, or checks that the one there is such.
pub fn make(path: &Path) -> Result<()> {
    let made = DirBuilder::new().mode(0o700).create(path);
    let metadata = path.symlink_metadata().or_else(|error| made.and(Err(error)));
    let metadata = metadata.with_context(|| format!("cannot create {}", path.display()))?;
    ensure!(
        metadata.is_dir()
            && metadata.uid() == nix::unistd::getuid().as_raw()
            && metadata.mode() & 0o077 == 0,
        "{} exists and is not a private folder of this user",
        path.display()
    );
    Ok(())
}

pub struct PrivateDir {
    path: PathBuf,
    lock: File,
    touched: Instant,
}

impl PrivateDir {
    /// Agents on nodes that share the parent folder open the same one.
    pub fn open(path: &Path) -> Result<Self> {
        make(path)?;
        let lock = File::open(path)?;
        let _ = lock.lock_shared();
        Ok(Self { path: path.into(), lock, touched: Instant::now() })
    }

    /// Opens an empty, marked folder for this process alone. `None` if the name is another's.
    pub fn take(path: &Path) -> Result<Option<Self>> {
        path.parent().into_iter().for_each(sweep);
        match DirBuilder::new().mode(0o700).create(path) {
            Ok(()) => Ok(Some(Self::open(path)?.marked())),
            Err(error) if error.kind() == std::io::ErrorKind::AlreadyExists => Ok(None),
            Err(error) => Err(error).with_context(|| format!("cannot create {}", path.display())),
        }
    }

    /// As [`Self::take`], but shares the folder with those who give the same `sign`.
    pub fn take_together(path: &Path, sign: &str) -> Result<Option<Self>> {
        let (taken, sign) = (Self::take(path)?, path.join(format!(".of-{sign}")));
        match taken {
            Some(folder) => Ok(std::fs::create_dir(sign).map(|()| Some(folder))?),
            None if sign.exists() => Ok(Self::open(path).ok().filter(|_| sign.exists())),
            None => Ok(None),
        }
    }

    /// For a holder that Slurm may kill outright: lets a later [`sweep`] on this node tell that
    /// the folder, once nobody has it locked, has been abandoned.
    pub fn marked(self) -> Self {
        let _ = std::fs::create_dir(self.path.join(own_mark()));
        self
    }

    /// Keeps a marked folder from a cleaner that goes by age, and makes it again after any other.
    pub fn renew(&mut self) -> Result<()> {
        let inode =
            |folder: std::io::Result<std::fs::Metadata>| folder.ok().map(|folder| folder.ino());
        if inode(self.lock.metadata()) != inode(self.path.symlink_metadata()) {
            make(&self.path)?;
            self.lock = File::open(&self.path)?;
            let _ = self.lock.lock_shared();
        }
        let _ = std::fs::create_dir(self.path.join(own_mark()));
        self.due_for_touch().inspect(|path| touch(path, 2));
        Ok(())
    }

    /// The folder, once in a while.
    pub fn due_for_touch(&mut self) -> Option<PathBuf> {
        (self.touched.elapsed() > TOUCH_EVERY).then(|| {
            self.touched = Instant::now();
            self.path.clone()
        })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }
}

impl Drop for PrivateDir {
    fn drop(&mut self) {
        let _ = self.lock.unlock();
        if !matches!(self.lock.try_lock(), Err(std::fs::TryLockError::WouldBlock)) {
            remove(&self.path);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sweep_takes_only_what_an_agent_of_this_node_has_abandoned() {
        let parent = tempfile::tempdir().unwrap();
        let folder = |name: &str, marks: &[&str]| {
            let path = parent.path().join(name);
            std::fs::create_dir(&path).unwrap();
            marks.iter().for_each(|mark| std::fs::create_dir(path.join(mark)).unwrap());
            path
        };
        let abandoned = folder("slurm-1", &[&own_mark()]);
        let kept = [
            folder("slurm-2", &[]),
            folder("slurm-3", &[&own_mark(), ".held-on-other"]),
            folder("data", &[&own_mark()]),
        ];
        let held = PrivateDir::open(&fresh_name(parent.path())).unwrap().marked();
        sweep(parent.path());
        assert!(!abandoned.exists());
        assert!(held.path().exists() && kept.iter().all(|path| path.exists()));
    }

    #[test]
    fn a_folder_keeps_its_mark_until_all_else_is_gone() {
        use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify};
        let parent = tempfile::tempdir().unwrap();
        let folder = PrivateDir::open(&fresh_name(parent.path())).unwrap().marked();
        (0..50).for_each(|name| std::fs::write(folder.path().join(name.to_string()), "").unwrap());
        let deletions = Inotify::init(InitFlags::IN_NONBLOCK).unwrap();
        deletions.add_watch(folder.path(), AddWatchFlags::IN_DELETE).unwrap();
        drop(folder);
        let events = std::iter::from_fn(|| deletions.read_events().ok()).flatten();
        assert_eq!(events.filter_map(|event| event.name).last().unwrap(), *own_mark());
    }

    #[test]
    fn those_with_one_sign_share_a_folder_until_the_last_lets_go() {
        let parent = tempfile::tempdir().unwrap();
        let path = parent.path().join("slurm-1");
        let take = |sign| PrivateDir::take_together(&path, sign).unwrap();
        let (first, second) = (take("a").unwrap(), take("a").unwrap());
        assert!(take("b").is_none());
        drop(first);
        assert!(path.exists());
        drop(second);
        assert!(!path.exists());
    }

    #[test]
    fn a_folder_is_taken_by_one_at_a_time_and_never_from_a_stranger() {
        let parent = tempfile::tempdir().unwrap();
        let path = parent.path().join("slurm-1");
        let first = PrivateDir::take(&path).unwrap();
        assert!(first.is_some() && PrivateDir::take(&path).unwrap().is_none());
        drop(first);
        std::fs::create_dir(&path).unwrap();
        assert!(PrivateDir::take(&path).unwrap().is_none() && path.exists());
        std::fs::create_dir(path.join(own_mark())).unwrap();
        assert!(PrivateDir::take(&path).unwrap().is_some());
    }
}
