//! A server in a private network, whose port the runtime publishes on the host.
//!
//! The runtime holds that port and leads it into the script's container, while the service runs on
//! the host's network. So the service gets a loopback port, and the container's is led there.

use crate::host::lease::Owner;
use crate::host::os::net;
use crate::host::site::Site;
use crate::invocation::call::Call;
use anyhow::{Context, Result};
use socket2::Socket;
use std::net::{Ipv4Addr, SocketAddr};
use tokio::net::TcpStream;

pub struct Published {
    /// Where clients connect.
    pub host: Option<String>,
    pub port: u16,
    /// A socket of the container's network, bound to the port that the server was given.
    inside: Socket,
    service_port: u16,
}

impl Published {
    /// Moves the server of `call` to a port of the host, if it has a published one.
    pub fn of(call: &mut Call, owner: &Owner, site: &Site) -> Result<Option<Self>> {
        let socket =
            call.container.as_ref().and_then(|it| it.running.as_ref()?.private_network.as_ref());
        let Some((socket, (host, port))) = socket.zip(call.published()) else { return Ok(None) };
        let (inside, own) = (socket.try_clone()?, call.flags.port().unwrap_or_default());
        let address = net::listening_address(call.flags.value("host"), own)?.ip();
        let address = if address.is_ipv4() { address } else { Ipv4Addr::UNSPECIFIED.into() };
        inside.set_reuse_address(true)?;
        inside.bind(&SocketAddr::new(address, own).into()).with_context(|| {
            format!("cannot listen on port {own} in the container; correct --host or --port")
        })?;
        // Whoever listens there will take it, as any endpoint.
        let (service_port, lease) = owner.take_ports(site.ports(), 1)?.remove(0);
        tokio::runtime::Handle::current().block_on(lease.release());
        call.add_arguments(&["--host", "127.0.0.1", "--port", &service_port.to_string()]);
        Ok(Some(Self { host, port, inside, service_port }))
    }

    /// Until this is called, the container's port refuses connections, as vLLM's would.
    pub fn open(&self) -> Result<impl Future<Output = ()> + use<>> {
        let (listener, port) = (net::listen(self.inside.try_clone()?)?, self.service_port);
        Ok(async move {
            loop {
                let Ok((mut client, _)) = listener.accept().await else { continue };
                tokio::spawn(async move {
                    let mut service = TcpStream::connect((Ipv4Addr::LOCALHOST, port)).await?;
                    client.set_nodelay(true).and(service.set_nodelay(true))?;
                    tokio::io::copy_bidirectional(&mut client, &mut service).await
                });
            }
        })
    }
}
