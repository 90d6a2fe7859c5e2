//! The connections over which nodes copy files. The copying itself blocks, on threads of its own.

use super::Keys;
use super::tls::Purpose;
use rustls::{ConnectionCommon, SideData, StreamOwned};
use slurm_vllm_warmup::share::{self, Connection, Seeder};
use std::io::{self, BufReader, IoSlice, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::ops::DerefMut;
use std::sync::Arc;
use tokio::net::TcpListener;
use tokio::task::JoinSet;
use tokio_rustls::rustls;
use tracing::debug;

/// rustls reads 4 KiB at a time, which would cost a system call each.
const READ_BUFFER: usize = 128 << 10;

/// Offers a seeder's pieces to the other nodes. Dropping it stops the seeder and frees the port.
pub struct Server {
    seeder: Arc<Seeder>,
    _accepting: JoinSet<()>,
}

impl Drop for Server {
    fn drop(&mut self) {
        self.seeder.cancel();
    }
}

pub fn serve(listener: TcpListener, keys: &Keys, seeder: Arc<Seeder>) -> Server {
    let (mut accepting, source) = (JoinSet::new(), seeder.clone());
    accepting.spawn(keys.clone().listen(Purpose::Files, listener, |stream| async move {
        let (tcp, tls) = stream.into_inner();
        let tcp = tcp.into_std()?;
        tcp.set_nonblocking(false)?;
        source.serve(Encrypted::new(tls, tcp))
    }));
    Server { seeder, _accepting: accepting }
}

/// Completes the seeder's copies from `readers`. Blocks until then.
pub fn fetch(seeder: &Seeder, keys: &Keys, readers: &[SocketAddr]) -> io::Result<()> {
    let fallbacks = seeder.fetch(|reader| {
        let address = readers.get(reader).ok_or_else(|| io::Error::other("no address"))?;
        let tcp = TcpStream::connect_timeout(address, share::PATIENCE)?;
        tcp.set_nodelay(true)?;
        Ok(Encrypted::new(keys.client(Purpose::Files)?, tcp))
    })?;
    for share::Fallback { reader, why } in fallbacks {
        debug!(address = ?readers.get(reader), why, "read a peer's pieces from storage");
    }
    Ok(())
}

struct Encrypted<C>(StreamOwned<C, Buffered>);

impl<C: DerefMut<Target = ConnectionCommon<S>>, S: SideData> Encrypted<C> {
    fn new(tls: C, tcp: TcpStream) -> Self {
        Self(StreamOwned::new(tls, Buffered(BufReader::with_capacity(READ_BUFFER, tcp))))
    }
}

impl<C: DerefMut<Target = ConnectionCommon<S>>, S: SideData> Connection for Encrypted<C> {
    fn stream(&mut self) -> &mut (impl Read + Write) {
        &mut self.0
    }

    fn socket(&self) -> &TcpStream {
        self.0.sock.0.get_ref()
    }
}

/// A socket whose reads are buffered.
struct Buffered(BufReader<TcpStream>);

impl Read for Buffered {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer)
    }
}

impl Write for Buffered {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.get_mut().write(bytes)
    }

    fn write_vectored(&mut self, parts: &[IoSlice]) -> io::Result<usize> {
        self.0.get_mut().write_vectored(parts)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
