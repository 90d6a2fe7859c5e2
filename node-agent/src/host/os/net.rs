//! This host's addresses and listening sockets.

use nix::net::if_::InterfaceFlags;
use slurm_vllm_plan::network::Interface;
use socket2::{Domain, Socket, Type};
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs, UdpSocket};
use std::time::Duration;

pub fn interfaces() -> Vec<Interface> {
    let entries = nix::ifaddrs::getifaddrs().into_iter().flatten();
    let usable = entries
        .filter(|entry| entry.flags.contains(InterfaceFlags::IFF_UP | InterfaceFlags::IFF_RUNNING));
    usable
        .filter_map(|entry| {
            let address = entry.address?;
            let v4 = address.as_sockaddr_in().map(|address| IpAddr::from(address.ip()));
            let address = v4.or(address.as_sockaddr_in6().map(|address| address.ip().into()))?;
            Some(Interface { name: entry.interface_name, address })
        })
        .collect()
}

/// The addresses of `host` that mean the same on every machine, IPv4 first.
pub fn resolve(host: &str) -> Vec<IpAddr> {
    let addresses = (host, 0).to_socket_addrs().into_iter().flatten().map(|address| address.ip());
    let mut addresses: Vec<IpAddr> = addresses.filter(|address| !address.is_loopback()).collect();
    addresses.sort_by_key(IpAddr::is_ipv6);
    addresses
}

/// The address from which this host would reach `peer`. No packet is sent.
pub fn address_towards(peer: IpAddr) -> Option<IpAddr> {
    let any = if peer.is_ipv4() {
        IpAddr::from(Ipv4Addr::UNSPECIFIED)
    } else {
        Ipv6Addr::UNSPECIFIED.into()
    };
    let socket = UdpSocket::bind((any, 0)).ok()?;
    socket.connect((peer, 9)).ok()?;
    Some(socket.local_addr().ok()?.ip())
}

/// A socket for every address of both families, and the address to bind it to.
fn socket_for_all(port: u16) -> io::Result<(Socket, SocketAddr)> {
    Ok(match Socket::new(Domain::IPV6, Type::STREAM, None) {
        Ok(socket) if socket.set_only_v6(false).is_ok() => {
            (socket, (Ipv6Addr::UNSPECIFIED, port).into())
        }
        _ => (Socket::new(Domain::IPV4, Type::STREAM, None)?, (Ipv4Addr::UNSPECIFIED, port).into()),
    })
}

pub fn bind_everywhere(port: u16) -> io::Result<Socket> {
    let (socket, address) = socket_for_all(port)?;
    socket.bind(&address.into())?;
    Ok(socket)
}

/// Binds a port that nothing has, and leaves it open to one who binds it with `SO_REUSEADDR`. A child
/// that another thread is starting may hold this socket for a moment after it is dropped.
pub fn probe(port: u16) -> io::Result<Socket> {
    let socket = bind_everywhere(port)?;
    socket.set_reuse_address(true).map(|()| socket)
}

pub fn bind_reusing(port: u16) -> io::Result<Socket> {
    let (socket, address) = socket_for_all(port)?;
    socket.set_reuse_address(true)?;
    socket.bind(&address.into()).map(|()| socket)
}

/// A listener, and a connection that fills its queue. Any further client then waits, neither
/// accepted nor refused.
pub fn listen_deaf(port: u16) -> io::Result<[Socket; 2]> {
    let listener = bind_reusing(port)?;
    let filler = Socket::new(Domain::IPV4, Type::STREAM, None)?;
    listener.listen(0)?;
    filler.connect_timeout(
        &SocketAddr::from((Ipv4Addr::LOCALHOST, port)).into(),
        Duration::from_millis(10),
    )?;
    Ok([listener, filler])
}

/// The ports that the kernel gives to outgoing connections.
pub fn ephemeral_ports() -> std::ops::RangeInclusive<u16> {
    let text =
        std::fs::read_to_string("/proc/sys/net/ipv4/ip_local_port_range").unwrap_or_default();
    let mut bounds = text.split_whitespace().filter_map(|bound| bound.parse().ok());
    bounds.next().unwrap_or(32_768)..=bounds.next().unwrap_or(60_999)
}

pub fn listen(socket: Socket) -> io::Result<tokio::net::TcpListener> {
    socket.listen(4096)?;
    socket.set_nonblocking(true)?;
    tokio::net::TcpListener::from_std(socket.into())
}

/// The address that vLLM listens on for `--host`.
pub fn listening_address(host: Option<&str>, port: u16) -> io::Result<SocketAddr> {
    let host = host.unwrap_or("0.0.0.0").trim_matches(['[', ']']);
    let addresses = (host, port).to_socket_addrs()?;
    addresses.min_by_key(SocketAddr::is_ipv6).ok_or_else(|| io::Error::other("it has no address"))
}

/// Fails as vLLM's own `bind` would, had it not asked to share the port.
pub fn check_free(address: SocketAddr) -> io::Result<()> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    socket.set_reuse_address(true)?;
    socket.bind(&address.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_probe_that_lingers_keeps_no_listener_from_its_port() {
        let lingering = probe(0).unwrap();
        let port = lingering.local_addr().unwrap().as_socket().unwrap().port();
        bind_reusing(port).unwrap().listen(1).unwrap();
        assert!(probe(port).is_err());
    }
}
