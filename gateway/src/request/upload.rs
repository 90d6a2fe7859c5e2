//! Request bodies, kept for a retry: small ones in memory, the others in unnamed files.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use http_body_util::BodyExt;
use hyper::StatusCode;
use hyper::body::{Body, Frame, Incoming, SizeHint};
use tokio::task::{JoinHandle, spawn_blocking};

use crate::config::Limits;

/// A larger body always goes to a file.
const MEMORY_BODY_BYTES: usize = 1 << 20;
/// A body of this size fills enough of the connection's buffer to be kept there, without a copy.
const UNCOPIED_BYTES: usize = 16 << 10;
const READ_BYTES: u64 = 64 << 10;

#[derive(Debug, thiserror::Error)]
pub enum Refusal {
    #[error("the request's body is over the limit of {0} bytes")]
    TooLarge(u64),
    #[error("too many large requests are in progress; try again")]
    Full,
    #[error("the request's body stopped arriving")]
    TimedOut,
    #[error("the request's body is broken: {0}")]
    Broken(#[from] hyper::Error),
    #[error("cannot keep the request's body: {0}; point TMPDIR at a folder with room")]
    Storage(#[from] io::Error),
}

impl Refusal {
    pub fn status(&self) -> StatusCode {
        match self {
            Self::TooLarge(_) => StatusCode::PAYLOAD_TOO_LARGE,
            Self::Full | Self::Storage(_) => StatusCode::SERVICE_UNAVAILABLE,
            Self::TimedOut => StatusCode::REQUEST_TIMEOUT,
            Self::Broken(_) => StatusCode::BAD_REQUEST,
        }
    }
}

/// Bytes taken from a budget, and given back on drop.
struct Reservation {
    free: Arc<AtomicU64>,
    held: u64,
}

impl Reservation {
    fn of(free: &Arc<AtomicU64>) -> Reservation {
        Reservation { free: free.clone(), held: 0 }
    }

    fn grow_to(&mut self, bytes: u64) -> bool {
        let more = bytes.saturating_sub(self.held);
        let granted =
            self.free.fetch_update(Relaxed, Relaxed, |free| free.checked_sub(more)).is_ok();
        if granted {
            self.held += more;
        }
        granted
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.free.fetch_add(self.held, Relaxed);
    }
}

pub struct Uploads {
    free_memory: Arc<AtomicU64>,
    free_disk: Arc<AtomicU64>,
    body_bytes: u64,
    read_timeout: Duration,
}

impl Uploads {
    pub fn new(limits: &Limits) -> Uploads {
        Uploads {
            free_memory: Arc::new(limits.body_memory_bytes.into()),
            free_disk: Arc::new(limits.body_disk_bytes.into()),
            body_bytes: limits.body_bytes,
            read_timeout: limits.read_timeout,
        }
    }

    /// Reads a whole body, showing each piece to `inspect`.
    pub async fn receive(
        &self,
        body: &mut Incoming,
        mut inspect: impl FnMut(&[u8]),
    ) -> Result<Upload, Refusal> {
        let announced = body.size_hint().lower();
        if announced > self.body_bytes {
            return Err(Refusal::TooLarge(self.body_bytes));
        }
        let mut reservation = Reservation::of(&self.free_memory);
        let mut kept = Vec::new();
        while let Some(piece) = self.next_piece(body, kept.len() as u64).await? {
            inspect(&piece);
            let is_whole = kept.is_empty() && body.is_end_stream();
            if is_whole && piece.len() >= UNCOPIED_BYTES && reservation.grow_to(piece.len() as u64)
            {
                return Ok(Upload::Memory(Bytes::from_owner(Kept {
                    bytes: piece,
                    _reservation: reservation,
                })));
            }
            let needed = (kept.len() + piece.len()).max(announced as usize);
            let capacity = if announced > 0 { needed } else { needed.next_power_of_two() };
            if capacity > MEMORY_BODY_BYTES || !reservation.grow_to(capacity as u64) {
                let start = [kept.into(), piece];
                return Box::pin(self.spool(body, start, reservation, inspect)).await;
            }
            kept.reserve_exact(capacity - kept.len());
            kept.extend_from_slice(&piece);
        }
        Ok(Upload::Memory(Bytes::from_owner(Kept { bytes: kept, _reservation: reservation })))
    }

    /// Moves the body's start from memory to a file, and adds the rest.
    async fn spool(
        &self,
        body: &mut Incoming,
        start: [Bytes; 2],
        memory: Reservation,
        mut inspect: impl FnMut(&[u8]),
    ) -> Result<Upload, Refusal> {
        let mut spool = Spool::new(Reservation::of(&self.free_disk)).await?;
        for piece in start {
            spool.append(piece).await?;
        }
        drop(memory);
        while let Some(piece) = self.next_piece(body, spool.reservation.held).await? {
            inspect(&piece);
            spool.append(piece).await?;
        }
        Ok(Upload::File(Arc::new(spool)))
    }

    async fn next_piece(&self, body: &mut Incoming, so_far: u64) -> Result<Option<Bytes>, Refusal> {
        if body.is_end_stream() {
            return Ok(None);
        }
        let frame = tokio::time::timeout(self.read_timeout, body.frame()).await;
        let frame = frame.map_err(|_| Refusal::TimedOut)?.transpose()?;
        match frame.and_then(|frame| frame.into_data().ok()) {
            Some(piece) if so_far + piece.len() as u64 > self.body_bytes => {
                Err(Refusal::TooLarge(self.body_bytes))
            }
            piece => Ok(piece),
        }
    }
}

struct Kept<B> {
    bytes: B,
    _reservation: Reservation,
}

impl<B: AsRef<[u8]>> AsRef<[u8]> for Kept<B> {
    fn as_ref(&self) -> &[u8] {
        self.bytes.as_ref()
    }
}

pub struct Spool {
    file: Arc<File>,
    /// Exactly the file's length.
    reservation: Reservation,
}

impl Spool {
    async fn new(reservation: Reservation) -> io::Result<Spool> {
        let file = Arc::new(spawn_blocking(tempfile::tempfile).await??);
        Ok(Spool { file, reservation })
    }

    async fn append(&mut self, piece: Bytes) -> Result<(), Refusal> {
        let (file, offset) = (self.file.clone(), self.reservation.held);
        if !self.reservation.grow_to(offset + piece.len() as u64) {
            return Err(Refusal::Full);
        }
        let written = spawn_blocking(move || file.write_all_at(&piece, offset)).await;
        Ok(written.map_err(io::Error::from)??)
    }

    fn read(&self, offset: u64, most: u64) -> JoinHandle<io::Result<Bytes>> {
        let file = self.file.clone();
        let mut piece = vec![0; (self.reservation.held - offset).min(most) as usize];
        spawn_blocking(move || file.read_exact_at(&mut piece, offset).map(|()| piece.into()))
    }
}

#[derive(Clone)]
pub enum Upload {
    Memory(Bytes),
    File(Arc<Spool>),
}

impl Upload {
    pub fn len(&self) -> u64 {
        match self {
            Self::Memory(bytes) => bytes.len() as u64,
            Self::File(spool) => spool.reservation.held,
        }
    }

    /// A copy that counts against no budget; `None` if the body is large or unreadable.
    pub async fn small_copy(&self) -> Option<Bytes> {
        match self {
            Self::Memory(bytes) => Some(Bytes::copy_from_slice(bytes)),
            Self::File(_) if self.len() > MEMORY_BODY_BYTES as u64 => None,
            Self::File(spool) => spool.read(0, self.len()).await.ok()?.ok(),
        }
    }

    pub fn to_body(&self) -> UploadBody {
        UploadBody { upload: self.clone(), offset: 0, reading: None }
    }
}

/// One pass over an upload. A file is read in pieces of 64 KiB.
pub struct UploadBody {
    upload: Upload,
    offset: u64,
    reading: Option<JoinHandle<io::Result<Bytes>>>,
}

impl Body for UploadBody {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        if self.is_end_stream() {
            return Poll::Ready(None);
        }
        let UploadBody { upload, offset, reading } = self.get_mut();
        let piece = match upload {
            Upload::Memory(bytes) => bytes.clone(),
            Upload::File(spool) => {
                let task = reading.get_or_insert_with(|| spool.read(*offset, READ_BYTES));
                let read = ready!(Pin::new(task).poll(cx));
                *reading = None;
                read.map_err(io::Error::from)??
            }
        };
        *offset += piece.len() as u64;
        Poll::Ready(Some(Ok(Frame::data(piece))))
    }

    fn is_end_stream(&self) -> bool {
        self.offset == self.upload.len()
    }

    fn size_hint(&self) -> SizeHint {
        SizeHint::with_exact(self.upload.len() - self.offset)
    }
}
