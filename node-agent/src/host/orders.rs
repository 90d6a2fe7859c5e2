//! The file through which a user on any host steers a service that has a range of instances.
//!
//! It lies beside the state file and holds one line. It is written in place: an NFS client checks a
//! file at each opening, but may show a replaced one for a minute.

use crate::host::record::{self, PRIVATE};
use slurm_vllm_control::record::Record;
use slurm_vllm_plan::values::{self, Range};
use std::fs::{File, OpenOptions};
use std::io::{self, Read, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

const STOP: &str = "stop";
const MAX_BYTES: u64 = 64;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Order {
    Scale(Range),
    Stop,
}

pub struct Orders(PathBuf);

impl Orders {
    pub fn of(record: &Record, folder: &Path) -> Self {
        Self(record::path(record, folder).with_extension("orders"))
    }

    /// A log folder may be a group's, and a range spends its owner's GPU time.
    fn open(&self, options: &mut OpenOptions) -> io::Result<File> {
        let file = options
            .mode(PRIVATE)
            .custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK)
            .open(&self.0)?;
        let facts = file.metadata()?;
        match facts.is_file() && facts.uid() == nix::unistd::getuid().as_raw() {
            true => Ok(file),
            false => Err(io::Error::other(format!("{} is not a file of yours", self.0.display()))),
        }
    }

    pub fn read(&self) -> Option<Order> {
        let mut text = String::new();
        self.open(OpenOptions::new().read(true))
            .ok()?
            .take(MAX_BYTES)
            .read_to_string(&mut text)
            .ok()?;
        // Without its end, the line is still being written.
        match text.strip_suffix('\n')? {
            STOP => Some(Order::Stop),
            range => values::range(range).ok().map(Order::Scale),
        }
    }

    /// Tells an order from the same one given again.
    pub fn written(&self) -> Option<SystemTime> {
        self.open(OpenOptions::new().read(true)).ok()?.metadata().ok()?.modified().ok()
    }

    pub fn write(&self, order: Option<Order>) -> io::Result<()> {
        let line = match order {
            Some(Order::Scale(range)) => format!("{range}\n"),
            Some(Order::Stop) => format!("{STOP}\n"),
            None => String::new(),
        };
        std::fs::create_dir_all(self.0.parent().unwrap_or(&self.0))?;
        let mut file = self.open(OpenOptions::new().write(true).create(true))?;
        file.set_len(0).and_then(|()| file.write_all(line.as_bytes()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_whole_line_in_a_plain_file_is_an_order() {
        let folder = tempfile::tempdir().unwrap();
        let orders =
            Orders::of(&Record { name: "chat.v2".into(), ..Record::default() }, folder.path());
        for order in [Some(Order::Scale(Range { min: 1, max: 16 })), Some(Order::Stop), None] {
            orders.write(order).unwrap();
            assert_eq!(orders.read(), order);
        }
        std::fs::write(&orders.0, "1-1").unwrap();
        assert_eq!(orders.read(), None);

        let other = folder.path().join("other");
        std::fs::write(&other, "1-9\n").unwrap();
        std::fs::remove_file(&orders.0).unwrap();
        std::os::unix::fs::symlink(&other, &orders.0).unwrap();
        assert!(orders.read().is_none() && orders.write(None).is_err());
    }
}
