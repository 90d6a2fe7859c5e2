//! A read-only view of one flat folder, as slow as shared storage.

use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant, UNIX_EPOCH};
use std::{io, thread};

use fuser::*;

const TTL: Duration = Duration::from_secs(3600);
const FIRST_FILE: u64 = 2;

struct Read {
    asked: Instant,
    file: Arc<File>,
    offset: u64,
    size: u64,
    reply: ReplyData,
}

/// The server behind every mount. Each read waits out the delay, side by side with the others,
/// and then takes its turn on one link.
#[derive(Clone)]
pub struct Storage {
    files: Vec<(OsString, Arc<File>, u64)>,
    reads: mpsc::Sender<Read>,
    served: Arc<AtomicU64>,
}

impl Storage {
    pub fn new(folder: &Path, delay: Duration, bytes_per_second: f64) -> io::Result<Self> {
        let mut files = Vec::new();
        for entry in fs::read_dir(folder)? {
            let entry = entry?;
            files.push((
                entry.file_name(),
                File::open(entry.path())?.into(),
                entry.metadata()?.len(),
            ));
        }
        let (reads, queue) = mpsc::channel::<Read>();
        thread::spawn(move || {
            let (mut link_free, mut buffer) = (Instant::now(), Vec::new());
            for read in queue {
                let transfer = Duration::from_secs_f64(read.size as f64 / bytes_per_second);
                link_free = link_free.max(read.asked + delay) + transfer;
                buffer.resize(read.size as usize, 0);
                let result = read.file.read_exact_at(&mut buffer, read.offset);
                thread::sleep(link_free.saturating_duration_since(Instant::now()));
                match result {
                    Ok(()) => read.reply.data(&buffer),
                    Err(_) => read.reply.error(Errno::EIO),
                }
            }
        });
        Ok(Self { files, reads, served: Arc::default() })
    }

    /// Each mount has a page cache of its own, as a node does.
    pub fn mount(&self, at: &Path) -> io::Result<BackgroundSession> {
        fs::create_dir_all(at)?;
        let mut config = Config::default();
        config.mount_options.push(MountOption::RO);
        spawn_mount(self.clone(), at, &config)
    }

    pub fn bytes_served(&self) -> u64 {
        self.served.load(Relaxed)
    }

    fn file(&self, ino: INodeNo) -> Option<&(OsString, Arc<File>, u64)> {
        self.files.get(ino.0.checked_sub(FIRST_FILE)? as usize)
    }

    fn attributes(&self, ino: INodeNo) -> FileAttr {
        let size = self.file(ino).map(|file| file.2);
        FileAttr {
            ino,
            size: size.unwrap_or(0),
            blocks: 0,
            atime: UNIX_EPOCH,
            mtime: UNIX_EPOCH,
            ctime: UNIX_EPOCH,
            crtime: UNIX_EPOCH,
            kind: if size.is_some() { FileType::RegularFile } else { FileType::Directory },
            perm: 0o555,
            nlink: 1,
            uid: 0,
            gid: 0,
            rdev: 0,
            flags: 0,
            blksize: 4096,
        }
    }
}

impl Filesystem for Storage {
    fn init(&mut self, _: &Request, config: &mut KernelConfig) -> io::Result<()> {
        let _ = config.set_max_background(128);
        Ok(())
    }

    fn lookup(&self, _: &Request, _: INodeNo, name: &OsStr, reply: ReplyEntry) {
        match (FIRST_FILE..).zip(&self.files).find(|(_, file)| file.0 == name) {
            Some((ino, _)) => reply.entry(&TTL, &self.attributes(INodeNo(ino)), Generation(0)),
            None => reply.error(Errno::ENOENT),
        }
    }

    fn getattr(&self, _: &Request, ino: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        reply.attr(&TTL, &self.attributes(ino));
    }

    fn open(&self, _: &Request, _: INodeNo, _: OpenFlags, _: bool, reply: ReplyOpen) {
        reply.opened(FileHandle(0), FopenFlags::FOPEN_KEEP_CACHE);
    }

    fn read(
        &self,
        _: &Request,
        ino: INodeNo,
        _: FileHandle,
        offset: u64,
        size: u32,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyData,
    ) {
        let Some((_, file, length)) = self.file(ino) else { return reply.error(Errno::ENOENT) };
        let size = length.saturating_sub(offset).min(size.into());
        self.served.fetch_add(size, Relaxed);
        let _ = self.reads.send(Read {
            asked: Instant::now(),
            file: file.clone(),
            offset,
            size,
            reply,
        });
    }

    fn readdir(
        &self,
        _: &Request,
        _: INodeNo,
        _: FileHandle,
        offset: u64,
        mut reply: ReplyDirectory,
    ) {
        for (at, (name, ..)) in (0..).zip(&self.files).skip(offset as usize) {
            if reply.add(INodeNo(FIRST_FILE + at), at + 1, FileType::RegularFile, name) {
                break;
            }
        }
        reply.ok();
    }
}
