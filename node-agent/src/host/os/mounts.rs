//! Where the paths of a process with mounts of its own lie on this host.

use nix::unistd::Pid;
use slurm_vllm_plan::text;
use std::path::{Path, PathBuf};

/// What a container has at `inside`, the host has at `outside`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Mount {
    pub inside: PathBuf,
    pub outside: PathBuf,
}

/// A line of `mountinfo`: a folder, `root`, of a device is mounted at `point`.
struct Line<'a> {
    device: &'a str,
    root: PathBuf,
    point: PathBuf,
}

fn lines(table: &str) -> Vec<Line<'_>> {
    let path = |field: &str| {
        let escapes = [("\\040", " "), ("\\011", "\t"), ("\\012", "\n"), ("\\134", "\\")];
        let plain =
            escapes.iter().fold(field.to_owned(), |text, (from, to)| text.replace(from, to));
        super::env::path(&plain)
    };
    let line = |line| {
        let mut fields = str::split(line, ' ').skip(2);
        Some(Line {
            device: fields.next()?,
            root: path(fields.next()?),
            point: path(fields.next()?),
        })
    };
    table.lines().filter_map(line).collect()
}

/// What the host lacks, and the image itself, is reached through `own`, the process's root.
fn compare(theirs: &str, ours: &str, own: &Path) -> Vec<Mount> {
    let ours = lines(ours);
    let mount = |theirs: Line| {
        let shows = |it: &&Line| it.device == theirs.device && theirs.root.starts_with(&it.root);
        let nearest = ours
            .iter()
            .filter(shows)
            .max_by_key(|it| (it.root.components().count(), theirs.point.starts_with(&it.point)));
        let outside = match nearest.filter(|_| theirs.point != Path::new("/")) {
            Some(it) => it.point.join(theirs.root.strip_prefix(&it.root).ok()?),
            None => own.join(theirs.point.strip_prefix("/").ok()?),
        };
        Some(Mount { inside: theirs.point, outside: outside.components().collect() })
    };
    lines(theirs).into_iter().filter_map(mount).collect()
}

pub fn of(pid: Pid) -> Vec<Mount> {
    let table = |pid| {
        text::from_bytes(&std::fs::read(format!("/proc/{pid}/mountinfo")).unwrap_or_default())
    };
    compare(&table(pid), &table(Pid::this()), Path::new(&format!("/proc/{pid}/root")))
}

/// Of several mounts at one place, the last is on top.
pub fn outside(mounts: &[Mount], path: &Path) -> Option<PathBuf> {
    let above = mounts.iter().filter(|mount| path.starts_with(&mount.inside));
    let mount = above.max_by_key(|mount| mount.inside.components().count())?;
    Some(mount.outside.join(path.strip_prefix(&mount.inside).ok()?).components().collect())
}

/// Whether a path that [`outside`] gave is in the image or in a layer of the container's own.
pub fn is_containers_own(path: &Path) -> bool {
    path.starts_with("/proc")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_leads_to_the_hosts_own_name_for_it_or_into_the_container() {
        let host = "1 0 8:1 / / rw\n2 1 8:1 /local/tmp /tmp rw\n3 1 0:50 / /my\\040data rw";
        let container = "9 8 8:1 /images/i / ro\n10 9 8:1 /local/tmp/own /mnt rw\n\
                         11 9 0:50 /models /m ro\n12 9 8:1 /local/tmp /tmp rw\n13 12 0:77 / /tmp rw";
        let mounts = compare(container, host, Path::new("/proc/7/root"));
        for (inside, expected) in [
            ("/mnt/t.jinja", "/tmp/own/t.jinja"),
            ("/m", "/my data/models"),
            ("/models/a", "/proc/7/root/models/a"),
            ("/tmp/s.yaml", "/proc/7/root/tmp/s.yaml"),
        ] {
            assert_eq!(outside(&mounts, Path::new(inside)).unwrap(), Path::new(expected));
        }
    }
}
