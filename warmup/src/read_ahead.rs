//! Warms the page cache with a node's weights while Python is still importing.
//!
//! vLLM's own prefetch starts only when loading does, and finds in the cache whatever was read
//! here, so storage serves each page once. The exception is in [`Job::vllm_prefetches`].

mod memory;
mod stages;

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock};
use std::{fmt, thread};

const STREAMS: usize = 16;
/// What one stream reads in a row: enough for the kernel's own read-ahead to get going.
const CHUNK: u64 = 8 << 20;
/// One system call's worth. Lustre sends much larger reads past the page cache.
const BLOCK: u64 = 1 << 20;
/// The engines grow while this runs, so memory is measured again after this many bytes.
const MEMORY_CHECK_INTERVAL: u64 = 256 << 20;

#[derive(Clone, Debug)]
pub struct Job {
    /// Weight files and their sizes, in vLLM's order.
    pub files: Vec<(PathBuf, u64)>,
    /// The pipeline stages that this node runs, out of `pp`.
    pub stages: Range<u32>,
    pub pp: u32,
    /// The job's memory on this node, or 0 if unknown.
    pub memory_bytes: u64,
    /// vLLM prefetches whole files from NFS and Lustre whenever they fit the machine, whatever the
    /// job's limit: from 0.19, with no load strategy given. Where they exceed that limit, it
    /// would evict what was read ahead and fetch it again, so nothing is read.
    pub vllm_prefetches: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// All that this node needs was read.
    Complete,
    /// The start of it was read, and more would have pushed that out of memory.
    MemoryFull,
    /// See [`Job::vllm_prefetches`].
    LeftToVllm,
    Cancelled,
    Failed(String),
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Complete => f.write_str("read all that this node needs"),
            Self::MemoryFull => f.write_str("read as much as the job's memory holds"),
            Self::LeftToVllm => f.write_str("left the reading to vLLM's own prefetch"),
            Self::Cancelled => f.write_str("was cancelled"),
            Self::Failed(why) => write!(f, "gave up: {why}"),
        }
    }
}

#[derive(Debug, Default)]
struct Progress {
    bytes: AtomicU64,
    /// The first reason to stop early.
    stopped: OnceLock<Outcome>,
}

impl Progress {
    fn stop(&self, why: Outcome) {
        self.stopped.get_or_init(|| why);
    }

    fn is_stopped(&self) -> bool {
        self.stopped.get().is_some()
    }
}

/// A read-ahead in progress. Dropping it cancels without blocking.
#[derive(Debug)]
pub struct Handle {
    progress: Arc<Progress>,
    thread: Option<thread::JoinHandle<()>>,
}

impl Handle {
    pub fn bytes_read(&self) -> u64 {
        self.progress.bytes.load(Relaxed)
    }

    /// Whether [`wait`](Self::wait) would return at once.
    pub fn is_finished(&self) -> bool {
        self.thread.as_ref().is_none_or(thread::JoinHandle::is_finished)
    }

    pub fn wait(mut self) -> Outcome {
        if self.thread.take().is_some_and(|thread| thread.join().is_err()) {
            return Outcome::Failed("a reader panicked".into());
        }
        self.progress.stopped.get().cloned().unwrap_or(Outcome::Complete)
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        self.progress.stop(Outcome::Cancelled);
    }
}

/// Starts reading and returns at once.
pub fn start(job: Job) -> Handle {
    let progress = Arc::<Progress>::default();
    let shared = progress.clone();
    let thread = thread::Builder::new().name("read-ahead".into()).spawn(move || run(&job, &shared));
    let thread =
        thread.map_err(|error| progress.stop(Outcome::Failed(format!("no thread: {error}")))).ok();
    Handle { progress, thread }
}

fn run(job: &Job, progress: &Progress) {
    let memory = || memory::measure(Path::new("/"), job.memory_bytes);
    let total = job.files.iter().fold(0, |sum: u64, (_, size)| sum.saturating_add(*size));
    if job.vllm_prefetches
        && memory().is_overrun_by_prefetch(total)
        && job.files.first().is_some_and(|(path, _)| is_on_nfs_or_lustre(path))
    {
        return progress.stop(Outcome::LeftToVllm);
    }

    let partition = std::env::var("VLLM_PP_LAYER_PARTITION").ok();
    let mut chunks =
        stages::needed(job, partition.as_deref()).into_iter().flat_map(|(file, range)| {
            range
                .clone()
                .step_by(CHUNK as usize)
                .map(move |at| (file, at..range.end.min(at + CHUNK)))
        });
    let (mut handed_out, mut next_check, mut budget) = (0, 0, 0);
    let queue = Mutex::new(std::iter::from_fn(|| {
        let (file, range) = chunks.next()?;
        if handed_out >= next_check {
            (budget, next_check) = (memory().budget(), handed_out + MEMORY_CHECK_INTERVAL);
        }
        handed_out += range.end - range.start;
        Some((handed_out <= budget).then_some((file, range)))
    }));

    let full = AtomicBool::new(false);
    let stream = || {
        let mut reader = Reader::new();
        while !progress.is_stopped() && !full.load(Relaxed) {
            let Some(next) = queue.lock().ok().and_then(|mut queue| queue.next()) else { break };
            let Some((file, range)) = next else { return full.store(true, Relaxed) };
            let path = &job.files[file].0;
            if let Err(error) = reader.warm(path, range, progress) {
                progress.stop(Outcome::Failed(format!("{}: {error}", path.display())));
            }
        }
    };
    thread::scope(|scope| {
        for _ in 1..STREAMS {
            // Under a limit on threads, fewer streams do the same work.
            let _ = thread::Builder::new().spawn_scoped(scope, stream);
        }
        stream();
    });
    if full.into_inner() {
        progress.stop(Outcome::MemoryFull);
    }
}

fn is_on_nfs_or_lustre(path: &Path) -> bool {
    use nix::sys::statfs::{FsType, NFS_SUPER_MAGIC, statfs};
    const LUSTRE_SUPER_MAGIC: FsType = FsType(0x0BD0_0BD0);
    statfs(path)
        .is_ok_and(|fs| [NFS_SUPER_MAGIC, LUSTRE_SUPER_MAGIC].contains(&fs.filesystem_type()))
}

/// Pulls pages into the cache by sending them to `/dev/null`, which copies nothing: pages that
/// are already there cost almost no CPU.
struct Reader {
    null: Option<File>,
    /// Only for file systems without `sendfile`.
    buffer: Vec<u8>,
}

impl Reader {
    fn new() -> Self {
        Self { null: File::options().write(true).open("/dev/null").ok(), buffer: Vec::new() }
    }

    fn warm(&mut self, path: &Path, mut range: Range<u64>, progress: &Progress) -> io::Result<()> {
        let file = File::open(path)?;
        while !range.is_empty() && !progress.is_stopped() {
            match self.read(&file, range.start, BLOCK.min(range.end - range.start) as usize) {
                Ok(0) => return Err(io::ErrorKind::UnexpectedEof.into()),
                Ok(count) => {
                    range.start += count as u64;
                    progress.bytes.fetch_add(count as u64, Relaxed);
                }
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    fn read(&mut self, file: &File, at: u64, count: usize) -> io::Result<usize> {
        if let Some(null) = &self.null
            && let Ok(mut offset) = at.try_into()
            && let Ok(sent) = nix::sys::sendfile::sendfile(null, file, Some(&mut offset), count)
        {
            return Ok(sent);
        }
        self.buffer.resize(count.min(128 << 10), 0);
        file.read_at(&mut self.buffer, at)
    }
}
