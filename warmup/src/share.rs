//! Copies files to the nodes that want them, while their storage serves them once.
//!
//! The files are cut into pieces, dealt round the readers: all nodes if the files are on shared
//! storage, and else the one that has them. Each reader streams its own pieces to the others.
//! What a peer fails to deliver, a reader takes from storage instead. The caller makes the
//! connections, and so decides who may fetch and how the bytes are protected.

mod checksum;
mod pieces;
mod wire;

use std::io::{self, Read, Write};
use std::net::TcpStream;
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
    /// How long a peer may take to answer, or over one piece of 4 MiB.
    pub patience: Duration,
}

/// A blocking connection to another node.
pub trait Connection {
    fn stream(&mut self) -> &mut (impl Read + Write);

    /// The socket below the stream, on which time-outs are set.
    fn socket(&self) -> &TcpStream;
}

impl Connection for TcpStream {
    fn stream(&mut self) -> &mut (impl Read + Write) {
        self
    }

    fn socket(&self) -> &TcpStream {
        self
    }
}

/// A reader whose pieces came in part or whole from storage instead.
#[derive(Debug, PartialEq)]
pub struct Fallback {
    pub reader: usize,
    pub why: String,
}

/// Reads and serves this node's pieces. Keep it until every node has fetched; dropping it stops it.
pub struct Seeder(Arc<State>);

struct State {
    job: Job,
    pieces: Pieces,
    /// Peers whose lists of files differ would number their pieces differently.
    list_hash: Hash,
    /// The checksum of each piece that has come from storage.
    checksums: Mutex<Vec<Option<Hash>>>,
    changed: Condvar,
    own_pieces_failed: AtomicBool,
    cancelled: AtomicBool,
    bytes: AtomicU64,
}

impl Seeder {
    /// Reserves room for the copies. A reader then reads its pieces in the background.
    pub fn start(job: Job) -> io::Result<Self> {
        if job.own_index.unwrap_or(0) >= job.reader_count {
            return Err(io::Error::other("this node is not among those that read the files"));
        }
        let pieces = Pieces::reserve(&job)?;
        let state = Arc::new(State {
            list_hash: wire::list_hash(&job),
            checksums: Mutex::new(vec![None; pieces.len()]),
            changed: Condvar::new(),
            own_pieces_failed: AtomicBool::new(false),
            cancelled: AtomicBool::new(false),
            bytes: AtomicU64::new(0),
            pieces,
            job,
        });
        let seeder = Self(state.clone());
        thread::Builder::new().spawn(move || {
            if state.read_from_storage(&state.wanted_of(state.job.own_index)).is_err() {
                state.raise(&state.own_pieces_failed);
            }
        })?;
        Ok(seeder)
    }

    /// Sends `peer` the pieces that it asks for, in the background. If that fails, the peer notices.
    pub fn serve(&self, peer: impl Connection + Send + 'static) -> io::Result<()> {
        let state = self.0.clone();
        thread::Builder::new().spawn(move || wire::send(&state, peer)).map(drop)
    }

    /// Completes the copies. `connect` opens a connection to the reader with a given index. After
    /// an error the folder is of no use.
    pub fn fetch<C: Connection>(
        &self,
        connect: impl Fn(usize) -> io::Result<C> + Sync,
    ) -> io::Result<Vec<Fallback>> {
        let state = &*self.0;
        let (mut fallbacks, mut missing) = (Vec::new(), Vec::new());
        let download = &|reader: usize| {
            let (pieces, mut received) = (state.wanted_of(Some(reader)), 0);
            if pieces.is_empty() {
                return Ok(());
            }
            connect(reader)
                .and_then(|peer| wire::receive(state, peer, &pieces, &mut received))
                .map_err(|error| (received, error.to_string()))
        };
        thread::scope(|scope| {
            let spawn = |reader| {
                (reader, thread::Builder::new().spawn_scoped(scope, move || download(reader)))
            };
            let others =
                (0..state.job.reader_count).filter(|reader| Some(*reader) != state.job.own_index);
            for (reader, thread) in Vec::from_iter(others.map(spawn)) {
                let ended = thread.ok().and_then(|thread| thread.join().ok());
                if let Err((received, why)) = ended.unwrap_or(Err((0, "no thread".into()))) {
                    missing.extend(&state.wanted_of(Some(reader))[received..]);
                    fallbacks.push(Fallback { reader, why });
                }
            }
        });
        if let (None, Some(fallback)) = (state.job.own_index, fallbacks.first()) {
            return Err(io::Error::other(fallback.why.clone()));
        }
        let own = state.wanted_of(state.job.own_index);
        missing.extend(own.into_iter().filter(|piece| state.wait_for(*piece).is_none()));
        state.read_from_storage(&missing)?;
        Ok(fallbacks)
    }

    /// Bytes of the copy that are in place.
    pub fn bytes_copied(&self) -> u64 {
        self.0.bytes.load(Relaxed)
    }

    /// Stops serving, and makes a `fetch` on another thread fail within the job's patience.
    pub fn cancel(&self) {
        self.0.raise(&self.0.cancelled);
    }
}

impl Drop for Seeder {
    fn drop(&mut self) {
        self.cancel();
    }
}

impl State {
    fn pieces_of(&self, reader: Option<usize>) -> impl Iterator<Item = usize> {
        (reader.unwrap_or(usize::MAX)..self.pieces.len()).step_by(self.job.reader_count)
    }

    fn is_wanted(&self, piece: usize) -> bool {
        self.job.files[self.pieces.file(piece)].is_wanted
    }

    fn wanted_of(&self, reader: Option<usize>) -> Vec<usize> {
        self.pieces_of(reader).filter(|piece| self.is_wanted(*piece)).collect()
    }

    fn check_not_cancelled(&self) -> io::Result<()> {
        if self.cancelled.load(Relaxed) { Err(io::Error::other("cancelled")) } else { Ok(()) }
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
                && !self.own_pieces_failed.load(Relaxed)
                && !self.cancelled.load(Relaxed)
        };
        self.changed.wait_while(self.checksums.lock().ok()?, is_coming).ok()?[piece]
    }

    fn read_from_storage(&self, pieces: &[usize]) -> io::Result<()> {
        let queue = Mutex::new(pieces.iter().copied());
        let next = || queue.lock().unwrap_or_else(PoisonError::into_inner).next();
        let stream = || {
            while let Some(piece) = next() {
                self.check_not_cancelled()?;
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
