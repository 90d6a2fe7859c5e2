//! Copies a model to every node's scratch folder while shared storage serves it once.
//!
//! The model is cut into pieces, dealt round the nodes. Each node reads its own from storage and
//! streams them to the others. What a peer fails to deliver is read from storage instead.

mod pieces;
mod wire;

use std::io;
use std::net::{SocketAddr, TcpListener};
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::thread;
use std::time::Duration;

use blake3::Hash;

use pieces::Pieces;

const STREAMS: usize = 8;
/// A good value for [`Job::patience`].
pub const PATIENCE: Duration = Duration::from_secs(30);

/// The same on every node, but for `own_index` and the two folders.
#[derive(Clone)]
pub struct Job {
    /// The model's folder on shared storage.
    pub model: PathBuf,
    /// Every file to copy, relative to `model`, and its size.
    pub files: Vec<(PathBuf, u64)>,
    /// Where the copy goes. It must hold none of these files; the caller removes it.
    pub folder: PathBuf,
    pub own_index: usize,
    pub node_count: usize,
    pub token: [u8; 32],
    /// How long a peer may take to connect, or over one piece of 4 MiB.
    pub patience: Duration,
}

#[derive(Debug, Default)]
pub struct Report {
    /// The peers whose share came in part or whole from storage, and why.
    pub fell_back: Vec<(usize, String)>,
}

/// Reads and serves this node's share. Keep it until every node has fetched; dropping it stops it.
pub struct Seeder {
    node: Arc<Node>,
    listener: TcpListener,
}

struct Node {
    job: Job,
    pieces: Pieces,
    /// Derived from the token and the list of files, so peers that differ in either do not mix.
    key: [u8; 32],
    /// The checksum of each piece that has come from storage.
    checksums: Mutex<Vec<Option<Hash>>>,
    changed: Condvar,
    own_share_failed: AtomicBool,
    dropped: AtomicBool,
    bytes: AtomicU64,
}

impl Seeder {
    /// Reserves room for the copy, then reads and serves in the background.
    pub fn start(job: Job, listener: TcpListener) -> io::Result<Self> {
        if job.own_index >= job.node_count {
            return Err(io::Error::other("this node is not among those that share the model"));
        }
        let pieces = Pieces::reserve(&job)?;
        let node = Arc::new(Node {
            key: wire::key(&job),
            checksums: Mutex::new(vec![None; pieces.len()]),
            changed: Condvar::new(),
            own_share_failed: AtomicBool::new(false),
            dropped: AtomicBool::new(false),
            bytes: AtomicU64::new(0),
            pieces,
            job,
        });
        listener.set_nonblocking(false)?;
        let seeder = Self { node: node.clone(), listener: listener.try_clone()? };
        let server = node.clone();
        thread::Builder::new().spawn(move || wire::serve(&server, &listener))?;
        thread::Builder::new().spawn(move || {
            if node.read_from_storage(&node.share_of(node.job.own_index)).is_err() {
                node.raise(&node.own_share_failed);
            }
        })?;
        Ok(seeder)
    }

    /// Completes the copy. `peers` has every node's address in order, this node's too. After an
    /// error the folder is of no use, and vLLM should read from shared storage.
    pub fn fetch(&self, peers: &[SocketAddr]) -> io::Result<Report> {
        let node = &*self.node;
        let (mut report, mut missing) = (Report::default(), Vec::new());
        thread::scope(|scope| {
            let others = (0..node.job.node_count).filter(|peer| *peer != node.job.own_index);
            let download = |peer: usize| {
                let share = node.share_of(peer);
                let mut received = 0;
                let address = peers.get(peer).ok_or_else(|| io::Error::other("no address"));
                let result = address.and_then(|at| wire::receive(node, at, &share, &mut received));
                (received, result)
            };
            let threads: Vec<_> = others
                .map(|peer| {
                    (peer, thread::Builder::new().spawn_scoped(scope, move || download(peer)))
                })
                .collect();
            for (peer, thread) in threads {
                let ended = thread.ok().and_then(|thread| thread.join().ok());
                if let (received, Err(why)) =
                    ended.unwrap_or((0, Err(io::Error::other("no thread"))))
                {
                    missing.extend(&node.share_of(peer)[received..]);
                    report.fell_back.push((peer, why.to_string()));
                }
            }
        });
        let own = node.share_of(node.job.own_index);
        missing.extend(own.into_iter().filter(|piece| node.wait_for(*piece).is_none()));
        node.read_from_storage(&missing)?;
        Ok(report)
    }

    /// Bytes of the copy that are in place.
    pub fn bytes_copied(&self) -> u64 {
        self.node.bytes.load(Relaxed)
    }

    /// Stops serving, and makes a `fetch` on another thread fail within the job's patience.
    pub fn cancel(&self) {
        self.node.raise(&self.node.dropped);
        let _ = rustix::net::shutdown(&self.listener, rustix::net::Shutdown::Both);
    }
}

impl Drop for Seeder {
    fn drop(&mut self) {
        self.cancel();
    }
}

impl Node {
    fn share_of(&self, index: usize) -> Vec<usize> {
        (index..self.pieces.len()).step_by(self.job.node_count).collect()
    }

    fn check_wanted(&self) -> io::Result<()> {
        if self.dropped.load(Relaxed) { Err(io::Error::other("cancelled")) } else { Ok(()) }
    }

    fn raise(&self, flag: &AtomicBool) {
        // Under the lock, so that no waiter misses it.
        let _held = self.checksums.lock();
        flag.store(true, Relaxed);
        self.changed.notify_all();
    }

    /// The checksum of one of this node's own pieces, or `None` if it will not come.
    fn wait_for(&self, piece: usize) -> Option<Hash> {
        let is_coming = |checksums: &mut Vec<Option<Hash>>| {
            checksums[piece].is_none()
                && !self.own_share_failed.load(Relaxed)
                && !self.dropped.load(Relaxed)
        };
        self.changed.wait_while(self.checksums.lock().ok()?, is_coming).ok()?[piece]
    }

    fn read_from_storage(&self, pieces: &[usize]) -> io::Result<()> {
        let queue = Mutex::new(pieces.iter().copied());
        let next = || queue.lock().unwrap_or_else(PoisonError::into_inner).next();
        let stream = || {
            while let Some(piece) = next() {
                self.check_wanted()?;
                let source = self.pieces.open(&self.job.model, piece)?;
                let checksum = self.pieces.write(&self.job.folder, piece, source)?;
                self.bytes.fetch_add(self.pieces.size(piece), Relaxed);
                self.checksums.lock().unwrap_or_else(PoisonError::into_inner)[piece] =
                    Some(checksum);
                self.changed.notify_all();
            }
            io::Result::Ok(())
        };
        // One failure spoils the copy, so the other streams need not go on.
        let stream = || stream().inspect_err(|_| while next().is_some() {});
        thread::scope(|scope| {
            let spawn = |_| thread::Builder::new().spawn_scoped(scope, stream).ok();
            let threads: Vec<_> = (1..STREAMS).filter_map(spawn).collect();
            threads.into_iter().fold(stream(), |result, thread| {
                result.and(
                    thread.join().unwrap_or_else(|_| Err(io::Error::other("a reader panicked"))),
                )
            })
        })
    }
}
