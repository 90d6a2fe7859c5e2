//! The endpoint's socket: bound at once, listening only when there is something to serve.

use std::io;
use std::net::ToSocketAddrs;
use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::UnixDatagram;
use std::path::{Path, PathBuf};

use socket2::{Domain, SockAddr, Socket, Type};
use tokio::net::{TcpListener, UnixListener};

use crate::config::Listen;
use crate::error::Error;
use crate::transport::Io;

/// The kernel lowers this to `somaxconn`.
const BACKLOG: i32 = 65_535;

pub struct Bound {
    socket: Socket,
    address: String,
    file: Option<RemovedOnDrop>,
}

pub enum Listener {
    Tcp(TcpListener),
    Unix { listener: UnixListener, _file: RemovedOnDrop },
}

pub struct RemovedOnDrop(PathBuf);

impl Drop for RemovedOnDrop {
    fn drop(&mut self) {
        let _ = std::fs::remove_file(&self.0);
    }
}

impl Bound {
    pub fn new(listen: &Listen) -> Result<Bound, Error> {
        let (address, bound) = match listen {
            Listen::Tcp { host, port } => {
                let host = host.as_deref().filter(|host| !host.is_empty()).unwrap_or("0.0.0.0");
                (format!("{host} port {port}"), bind_tcp(host, *port).map(|socket| (socket, None)))
            }
            Listen::Unix(path) => (
                path.display().to_string(),
                bind_unix(path).map(|socket| (socket, Some(RemovedOnDrop(path.clone())))),
            ),
        };
        match bound {
            Ok((socket, file)) => Ok(Bound { socket, address, file }),
            Err(cause) => Err(Error::Listen { address, cause }),
        }
    }

    pub fn port(&self) -> Option<u16> {
        Some(self.socket.local_addr().ok()?.as_socket()?.port())
    }

    pub fn listen(self) -> Result<Listener, Error> {
        let Bound { socket, address, file } = self;
        let listen = || {
            // Connections inherit this, so that ours are not in the next job's way.
            socket.set_reuse_address(true)?;
            socket.listen(BACKLOG)?;
            socket.set_nonblocking(true)?;
            Ok(match file {
                None => Listener::Tcp(TcpListener::from_std(socket.into())?),
                Some(_file) => {
                    Listener::Unix { listener: UnixListener::from_std(socket.into())?, _file }
                }
            })
        };
        listen().map_err(|cause| Error::Listen { address, cause })
    }
}

fn bind_tcp(host: &str, port: u16) -> io::Result<Socket> {
    // Like vLLM, take a name to mean its IPv4 address.
    let addresses = (host, port).to_socket_addrs()?;
    let address =
        addresses.min_by_key(|address| address.is_ipv6()).ok_or(io::ErrorKind::AddrNotAvailable)?;
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    // SO_REUSEADDR would let others bind the port for as long as we do not listen, so it is
    // used only to get past an earlier job's closed connections.
    if socket.bind(&address.into()).is_err() {
        socket.set_reuse_address(true)?;
        socket.bind(&address.into())?;
    }
    Ok(socket)
}

fn bind_unix(path: &Path) -> io::Result<Socket> {
    if is_abandoned_socket(path) {
        std::fs::remove_file(path)?;
    }
    let socket = Socket::new(Domain::UNIX, Type::STREAM, None)?;
    socket.bind(&SockAddr::unix(path)?)?;
    Ok(socket)
}

/// A live stream socket, listening or not, turns a datagram socket away with another error.
fn is_abandoned_socket(path: &Path) -> bool {
    path.symlink_metadata().is_ok_and(|found| found.file_type().is_socket())
        && UnixDatagram::unbound()
            .and_then(|socket| socket.connect(path))
            .is_err_and(|error| error.kind() == io::ErrorKind::ConnectionRefused)
}

impl Listener {
    pub async fn accept(&self) -> io::Result<Box<dyn Io>> {
        Ok(match self {
            Self::Tcp(listener) => {
                let (stream, _) = listener.accept().await?;
                stream.set_nodelay(true)?;
                Box::new(stream)
            }
            Self::Unix { listener, .. } => Box::new(listener.accept().await?.0),
        })
    }
}
