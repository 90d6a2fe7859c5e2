//! How pieces travel, over a connection that the caller has authenticated.
//!
//! The client sends a hash of the job's list of files, and a byte for each file that says whether
//! it wants that file. The server then sends those of its own pieces, each followed by the checksum
//! that it had when it came from storage.

use std::io::{self, BufWriter, ErrorKind, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use blake3::{Hash, Hasher};

use super::pieces::BUFFER;
use super::{Connection, File, Job, State};

pub fn list_hash(job: &Job) -> Hash {
    let mut hasher = Hasher::new();
    hasher.update(&(job.reader_count as u64).to_le_bytes());
    for File { name, size, .. } in &job.files {
        hasher.update(name.as_os_str().as_bytes()).update(&[0]).update(&size.to_le_bytes());
    }
    hasher.finalize()
}

pub fn send(state: &State, mut peer: impl Connection) -> io::Result<()> {
    peer.socket().set_write_timeout(Some(state.job.patience))?;
    let (mut request, mut wanted) = (Timed::new(state, &mut peer), vec![0; state.job.files.len()]);
    let list_hash = request.hash()?;
    request.read_exact(&mut wanted)?;
    if list_hash != state.list_hash {
        return Ok(());
    }
    let mut stream = BufWriter::with_capacity(BUFFER, peer.stream());
    let (own, mut bytes) = (state.pieces_of(state.job.own_index), Vec::new());
    for piece in own.filter(|piece| wanted[state.pieces.file(*piece)] != 0) {
        state.check_not_cancelled()?;
        let checksum = if state.is_wanted(piece) {
            let Some(checksum) = state.wait_for(piece) else { break };
            io::copy(&mut state.pieces.open_copy(piece)?, &mut stream)?;
            checksum
        } else {
            bytes.resize(state.pieces.size(piece) as usize, 0);
            state.pieces.open_origin(piece)?.read_exact(&mut bytes)?;
            stream.write_all(&bytes)?;
            blake3::hash(&bytes)
        };
        stream.write_all(checksum.as_bytes())?;
        stream.flush()?;
    }
    Ok(())
}

/// Counts in `received` those of `pieces` that are in place and verified.
pub fn receive(
    state: &State,
    mut peer: impl Connection,
    pieces: &[usize],
    received: &mut usize,
) -> io::Result<()> {
    // The first write may include a handshake, which reads too.
    peer.socket().set_read_timeout(Some(state.job.patience))?;
    peer.socket().set_write_timeout(Some(state.job.patience))?;
    let mut request = state.list_hash.as_bytes().to_vec();
    request.extend(state.job.files.iter().map(|file| u8::from(file.is_wanted)));
    let stream = peer.stream();
    stream.write_all(&request).and_then(|()| stream.flush()).map_err(explain)?;
    for &piece in pieces {
        state.check_not_cancelled()?;
        let mut source = Timed::new(state, &mut peer);
        let checksum = state.pieces.write(piece, &mut source)?;
        if source.hash()? != checksum {
            return Err(io::Error::other("the peer sent bad data"));
        }
        state.bytes.fetch_add(state.pieces.size(piece), Relaxed);
        *received += 1;
    }
    Ok(())
}

fn explain(error: io::Error) -> io::Error {
    match error.kind() {
        ErrorKind::WouldBlock => io::Error::new(ErrorKind::TimedOut, "the peer stalled"),
        ErrorKind::UnexpectedEof => io::Error::other("the peer closed the connection"),
        _ => error,
    }
}

/// Reads under one deadline, which a trickle does not extend.
struct Timed<'a, C> {
    peer: &'a mut C,
    deadline: Instant,
}

impl<'a, C: Connection> Timed<'a, C> {
    fn new(state: &State, peer: &'a mut C) -> Self {
        Self { peer, deadline: Instant::now() + state.job.patience }
    }

    fn hash(&mut self) -> io::Result<Hash> {
        let mut bytes = [0; 32];
        self.read_exact(&mut bytes)?;
        Ok(bytes.into())
    }
}

impl<C: Connection> Read for Timed<'_, C> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let left = self.deadline.checked_duration_since(Instant::now());
        let left = left.ok_or_else(|| explain(ErrorKind::WouldBlock.into()))?;
        self.peer.socket().set_read_timeout(Some(left))?;
        match self.peer.stream().read(buffer) {
            Ok(0) => Err(explain(ErrorKind::UnexpectedEof.into())),
            result => result.map_err(explain),
        }
    }
}
