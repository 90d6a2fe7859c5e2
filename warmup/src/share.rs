//! Copies files to the nodes that want them, while their storage serves them once.
//!
//! The files are cut into pieces, dealt round the readers: all nodes if the files are on shared
//! storage, and else the one that has them. Each reader streams its own pieces to the others.
//! What a peer fails to deliver, a reader takes from storage instead.

mod checksum;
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

pub use checksum::checksums;
use pieces::Pieces;

const STREAMS: usize = 8;
/// A good value for [`Job::patience`].
pub const PATIENCE: Duration = Duration::from_secs(30);

#[derive(Clone)]
pub struct File {
    /// Where the readers find it.
    pub origin: PathBuf,
    /// The name of its copy, relative to the job's folder.
    pub name: PathBuf,
    pub size: u64,
    /// Whether this node makes a copy.
    pub is_wanted: bool,
}

/// The same on every node, but for `own_index`, the folder and which files are wanted.
#[derive(Clone)]
pub struct Job {
    pub files: Vec<File>,
    /// Where the copies go. It must hold none of these files; the caller removes it.
    pub folder: PathBuf,
    /// This node's place among the readers, if it is one. No other node opens an origin, since it
    /// may have another file at that path.
    pub own_index: Option<usize>,
    pub reader_count: usize,
    /// How many nodes may fetch at once.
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
    listener: Option<TcpListener>,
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
    /// Reserves room for the copies. A reader then reads and serves in the background.
    pub fn start(job: Job, listener: Option<TcpListener>) -> io::Result<Self> {
        if job.own_index.unwrap_or(0) >= job.reader_count {
            return Err(io::Error::other("this node is not among those that read the files"));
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
        let seeder = Self { node: node.clone(), listener };
        if let Some(listener) = &seeder.listener {
            listener.set_nonblocking(false)?;
            let (server, listener) = (node.clone(), listener.try_clone()?);
            thread::Builder::new().spawn(move || wire::serve(&server, &listener))?;
        }
        thread::Builder::new().spawn(move || {
            if node.read_from_storage(&node.wanted_of(node.job.own_index)).is_err() {
                node.raise(&node.own_share_failed);
            }
        })?;
        Ok(seeder)
    }

    /// Completes the copies. `peers` has every reader's address in order, this node's too. After
    /// an error the folder is of no use.
    pub fn fetch(&self, peers: &[SocketAddr]) -> io::Result<Report> {
        let node = &*self.node;
        let (mut report, mut missing) = (Report::default(), Vec::new());
        thread::scope(|scope| {
            let others =
                (0..node.job.reader_count).filter(|peer| Some(*peer) != node.job.own_index);
            let download = |peer: usize| {
                let share = node.wanted_of(Some(peer));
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
                    missing.extend(&node.wanted_of(Some(peer))[received..]);
                    report.fell_back.push((peer, why.to_string()));
                }
            }
        });
        if let (None, Some((_, why))) = (node.job.own_index, report.fell_back.first()) {
            return Err(io::Error::other(why.clone()));
        }
        let own = node.wanted_of(node.job.own_index);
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
        if let Some(listener) = &self.listener {
            let _ = rustix::net::shutdown(listener, rustix::net::Shutdown::Both);
        }
    }
}

impl Drop for Seeder {
    fn drop(&mut self) {
        self.cancel();
    }
}

impl Node {
    fn share_of(&self, reader: Option<usize>) -> impl Iterator<Item = usize> {
        (reader.unwrap_or(usize::MAX)..self.pieces.len()).step_by(self.job.reader_count)
    }

    fn is_wanted(&self, piece: usize) -> bool {
        self.job.files[self.pieces.file(piece)].is_wanted
    }

    fn wanted_of(&self, reader: Option<usize>) -> Vec<usize> {
        self.share_of(reader).filter(|piece| self.is_wanted(*piece)).collect()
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
                let source = self.pieces.open_origin(piece)?;
                let checksum = self.pieces.write(piece, source)?;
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
            let threads: Vec<_> = (1..STREAMS.min(pieces.len())).filter_map(spawn).collect();
            threads.into_iter().fold(stream(), |result, thread| {
                result.and(
                    thread.join().unwrap_or_else(|_| Err(io::Error::other("a reader panicked"))),
                )
            })
        })
    }
}
