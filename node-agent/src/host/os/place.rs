//! Where a file lies, so that two nodes can tell whether they see the same one.

use nix::sys::stat::{major, minor};
use slurm_vllm_control::files::{Place, Stamp};
use slurm_vllm_plan::text;
use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

/// Network file systems that give a file the same inode number on every node.
const NUMBERED: [&str; 13] = [
    "nfs", "nfs4", "lustre", "gpfs", "beegfs", "ceph", "wekafs", "panfs", "afs", "dvs", "ocfs2",
    "gfs2", "pvfs2",
];
/// Network file systems on which only a file's path is the same on every node.
/// A FUSE mount goes by its subtype or its source.
const UNNUMBERED: [&str; 16] = [
    "cifs",
    "smb3",
    "virtiofs",
    "9p",
    "glusterfs",
    "daos",
    "juicefs",
    "ceph-fuse",
    "quobyte",
    "mfs",
    "sshfs",
    "s3fs",
    "gcsfuse",
    "mountpoint-s3",
    "blobfuse2",
    "cvmfs2",
];

pub fn stamp_at(path: &Path) -> Option<Stamp> {
    path.metadata().ok().as_ref().map(stamp)
}

pub fn stamp(file: &Metadata) -> Stamp {
    Stamp {
        size: file.len(),
        device: file.dev(),
        inode: file.ino(),
        modified: (file.mtime(), file.mtime_nsec()),
        changed: (file.ctime(), file.ctime_nsec()),
    }
}

/// `None` for a path that leads nowhere.
pub fn places(paths: &[impl AsRef<Path>]) -> Vec<Option<Place>> {
    let read = |path| text::from_bytes(&std::fs::read(path).unwrap_or_default());
    // Looking at a path may mount its file system, so this comes before the list of mounts.
    let stamps = Vec::from_iter(paths.iter().map(|path| stamp_at(path.as_ref())));
    let mounts = read("/proc/self/mountinfo");
    let boot = Some(read("/proc/sys/kernel/random/boot_id")).filter(|boot| !boot.is_empty());
    let boot = boot.unwrap_or_else(super::host_name);
    let place = |path: &Path, stamp: Stamp| {
        let on_network =
            network_name(&mounts, stamp, || path.canonicalize().ok().map(text::from_os));
        Place { stamp, boot: boot.clone(), on_network }
    };
    paths.iter().zip(stamps).map(|(path, stamp)| Some(place(path.as_ref(), stamp?))).collect()
}

fn network_name(mounts: &str, file: Stamp, path: impl Fn() -> Option<String>) -> Option<String> {
    let device = format!("{}:{}", major(file.device), minor(file.device));
    let mount = mounts.lines().find(|line| line.split(' ').nth(2) == Some(&device))?;
    let mut fields = mount.split_once(" - ")?.1.split(' ');
    let (kind, source) = (fields.next()?, fields.next()?);
    let kind = if kind == "fuse" { source } else { kind.trim_start_matches("fuse.") };
    // The inode tells apart the folders that a server keeps for each node, at one path.
    let within = match (NUMBERED.contains(&kind), UNNUMBERED.contains(&kind)) {
        (true, _) => file.inode.to_string(),
        (_, true) => source.into(),
        _ => return None,
    };
    Some(format!("{within} {}", path()?))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn on(node: u64, kind_and_source: &str, inode: u64) -> Place {
        let stamp = Stamp { device: nix::sys::stat::makedev(0, 40), inode, ..Stamp::default() };
        let mounts =
            format!("1 0 8:1 / / rw - nfs a:/ rw\n2 1 0:40 / /m rw - {kind_and_source} rw");
        let on_network = network_name(&mounts, stamp, || Some("/m/model".into()));
        Place { stamp, boot: node.to_string(), on_network }
    }

    #[test]
    fn two_nodes_see_the_same_file_only_on_a_network_file_system() {
        for (mount, inodes, is_same) in [
            ("ext4 /dev/nvme0n1", [7, 7], false),
            ("fuse.mergerfs a:b", [7, 7], false),
            ("lustre 10.0.0.1@o2ib:/fs", [7, 7], true),
            ("nfs4 server:/nodes", [7, 8], false),
            ("fuse.gcsfuse bucket", [7, 8], true),
            ("fuse mountpoint-s3", [7, 8], true),
        ] {
            assert_eq!(
                on(1, mount, inodes[0]).is_same(&on(2, mount, inodes[1])),
                is_same,
                "{mount}"
            );
        }
        assert!(!on(1, "cifs //a/one", 7).is_same(&on(2, "cifs //a/two", 7)));
        assert!(on(1, "ext4 /dev/sda", 7).is_same(&on(1, "ext4 /dev/sda", 7)));
    }
}
