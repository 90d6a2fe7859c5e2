//! How a share travels.
//!
//! The server sends a random challenge, and the client its keyed hash and a byte for each file,
//! which says whether it wants it. The server then sends those pieces of its share, each followed
//! by a keyed hash of its number and of the checksum that it had when it came from storage. The
//! token never travels; the files are not encrypted.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::os::unix::ffi::OsStrExt;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread;
use std::time::Instant;

use blake3::{Hash, Hasher, keyed_hash};

use super::{File, Job, Node};

/// Connections allowed beyond one for each node.
const SPARE_CONNECTIONS: usize = 16;

pub fn key(job: &Job) -> [u8; 32] {
    let mut hasher = Hasher::new_derive_key("slurm-vllm share 1");
    hasher.update(&job.token).update(&(job.reader_count as u64).to_le_bytes());
    for File { name, size, .. } in &job.files {
        hasher.update(name.as_os_str().as_bytes()).update(&[0]).update(&size.to_le_bytes());
    }
    hasher.finalize().into()
}

/// Returns when the listener is shut down or fails.
pub fn serve(node: &Node, listener: &TcpListener) {
    let open = &AtomicUsize::new(0);
    thread::scope(|scope| {
        for stream in listener.incoming().map_while(Result::ok) {
            let connection = move || {
                // The client notices, and reads from storage.
                let _ = send(node, &stream);
                open.fetch_sub(1, Relaxed);
            };
            if open.fetch_add(1, Relaxed) >= node.job.node_count + SPARE_CONNECTIONS
                || thread::Builder::new().spawn_scoped(scope, connection).is_err()
            {
                open.fetch_sub(1, Relaxed);
            }
        }
    });
}

fn send(node: &Node, mut stream: &TcpStream) -> io::Result<()> {
    stream.set_write_timeout(Some(node.job.patience))?;
    stream.set_nodelay(true)?;
    let mut challenge = [0; 32];
    rustix::rand::getrandom(&mut challenge, rustix::rand::GetRandomFlags::empty())?;
    stream.write_all(&challenge)?;
    let (mut request, mut wanted) = (Timed::new(node, stream), vec![0; node.job.files.len()]);
    let proof = request.hash()?;
    request.read_exact(&mut wanted)?;
    // Hashes compare in constant time.
    if proof != keyed_hash(&node.key, &challenge) {
        return Ok(());
    }
    let (share, mut bytes) = (node.share_of(node.job.own_index), Vec::new());
    for piece in share.filter(|piece| wanted[node.pieces.file(*piece)] != 0) {
        node.check_wanted()?;
        let checksum = if node.is_wanted(piece) {
            let Some(checksum) = node.wait_for(piece) else { break };
            io::copy(&mut node.pieces.open_copy(piece)?, &mut stream)?;
            checksum
        } else {
            bytes.resize(node.pieces.size(piece) as usize, 0);
            node.pieces.open_origin(piece)?.read_exact(&mut bytes)?;
            stream.write_all(&bytes)?;
            blake3::hash(&bytes)
        };
        stream.write_all(seal(node, piece, checksum).as_bytes())?;
    }
    Ok(())
}

/// Counts in `received` the pieces of `share` that are in place and verified.
pub fn receive(
    node: &Node,
    peer: &SocketAddr,
    share: &[usize],
    received: &mut usize,
) -> io::Result<()> {
    if share.is_empty() {
        return Ok(());
    }
    let mut stream = TcpStream::connect_timeout(peer, node.job.patience)?;
    let challenge = Timed::new(node, &stream).hash()?;
    let mut request = keyed_hash(&node.key, challenge.as_bytes()).as_bytes().to_vec();
    request.extend(node.job.files.iter().map(|file| u8::from(file.is_wanted)));
    stream.write_all(&request)?;
    for &piece in share {
        node.check_wanted()?;
        let mut source = Timed::new(node, &stream);
        let checksum = node.pieces.write(piece, &mut source)?;
        if source.hash()? != seal(node, piece, checksum) {
            return Err(io::Error::other("the peer sent bad data"));
        }
        node.bytes.fetch_add(node.pieces.size(piece), Relaxed);
        *received += 1;
    }
    Ok(())
}

/// Its input is longer than a challenge, so no answer to one can pass for a seal.
fn seal(node: &Node, piece: usize, checksum: Hash) -> Hash {
    keyed_hash(&node.key, &[&(piece as u64).to_le_bytes()[..], checksum.as_bytes()].concat())
}

/// Reads under one deadline, which a trickle does not extend.
struct Timed<'a> {
    stream: &'a TcpStream,
    deadline: Instant,
}

impl<'a> Timed<'a> {
    fn new(node: &Node, stream: &'a TcpStream) -> Self {
        Self { stream, deadline: Instant::now() + node.job.patience }
    }

    fn hash(&mut self) -> io::Result<Hash> {
        let mut bytes = [0; 32];
        self.read_exact(&mut bytes)?;
        Ok(bytes.into())
    }
}

impl Read for Timed<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let stalled = || io::Error::new(io::ErrorKind::TimedOut, "the peer stalled");
        let left = self.deadline.checked_duration_since(Instant::now()).ok_or_else(stalled)?;
        self.stream.set_read_timeout(Some(left))?;
        match self.stream.read(buffer) {
            Ok(0) => Err(io::Error::other("the peer closed the connection")),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => Err(stalled()),
            result => result,
        }
    }
}
