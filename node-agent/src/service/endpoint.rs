//! Where clients reach the service, and how the supervisor reaches each group's server.

use super::copies::Copies;
use super::versions::Originals;
use super::{Service, watch};
use crate::channel::tunnel;
use crate::host::lease::{self, Lease, Owner};
use crate::host::named;
use crate::host::os::{self, env, processes, sockets};
use crate::invocation::call::Call;
use anyhow::{Context, Result};
use nix::unistd::Pid;
use slurm_vllm_control::ending::Address;
use slurm_vllm_control::service::State;
use slurm_vllm_gateway::probe::Target;
use slurm_vllm_gateway::{
    ClientCerts, Config, Gateway, Keys, Limits, Listen, SocketFile, Tls, Upstream,
};
use slurm_vllm_plan::ids::GroupId;
use slurm_vllm_plan::network::{self, host_in_url};
use slurm_vllm_plan::options::Options;
use slurm_vllm_plan::service::{Endpoint, Listener, Origin, Request};
use slurm_vllm_plan::text;
use slurm_vllm_plan::vllm::flags::DEFAULT_PORT;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;
use tokio::task::spawn_blocking;
use tokio::time::timeout;

/// A holder that takes longer to answer is stopping.
const HOLDER_TIME: Duration = Duration::from_secs(1);

pub struct Front {
    pub gateway: Option<Gateway>,
    /// Offline work has none.
    pub url: Option<String>,
    pub port: Option<u16>,
    _lease: Option<Lease>,
}

impl Front {
    const ABSENT: Self = Self { gateway: None, url: None, port: None, _lease: None };
}

/// Takes what it needs from `state` at once, so that the opening can be a task of its own.
pub fn open(
    service: Arc<Service>,
    state: &State,
    copies: Copies,
) -> impl Future<Output = Result<Front>> + use<> {
    let own = service.script_node.and_then(|id| state.pool().get(&id)).map(|node| node.address());
    let other = state.pool().values().next().map(|node| node.address());
    let has_gateway = state.arrangement().is_some_and(|arrangement| arrangement.has_gateway);
    let ray_address = match state.server(GroupId::FIRST).map(|server| server.listener) {
        Some(Listener::Ray(address)) => address.clone(),
        _ => String::new(),
    };
    async move {
        let Some(request) = service.workload.server() else {
            return Ok(Front { url: Some(ray_address), ..Front::ABSENT });
        };
        let own_address = match own {
            Some(address) => address,
            None => {
                let iface =
                    request.options.iface.as_ref().filter(|_| service.script_node.is_some());
                let in_use = other.and_then(os::net::address_towards);
                network::choose("this host", &os::net::interfaces(), iface, in_use)?.address
            }
        };
        listen(&service, request, own_address, has_gateway, copies).await
    }
}

async fn listen(
    service: &Service,
    request: &Request,
    own_address: IpAddr,
    behind_gateway: bool,
    copies: Copies,
) -> Result<Front> {
    let (flags, is_managed) = (&request.flags, request.origin == Origin::Managed);
    let (mut endpoint, mut lease) = (request.endpoint.clone(), None);
    if let (Endpoint::Tcp { host, port }, true) = (&mut endpoint, behind_gateway) {
        if is_managed && own_address.is_ipv6() {
            host.get_or_insert("::".into());
        }
        if is_managed && request.options.port.is_none() && !flags.has("port") {
            let (free, held) = free_port(service, host.as_deref()).await?;
            (*port, lease) = (free, Some(held));
        } else {
            *port = request.options.port.unwrap_or(*port);
            lease = Some(service.owner.take_endpoint(host.as_deref(), *port).await?);
        }
    }
    let tls = tls(service)?;
    let published = service.published.as_ref();
    let port = if let Endpoint::Tcp { port, .. } = endpoint { Some(port) } else { None };
    let port = published.map(|it| it.port).or(port);
    let (listen, url) = match endpoint {
        Endpoint::Absent => return Ok(Front::ABSENT),
        Endpoint::Unix(path) => {
            let path = service.call.host_path(&path);
            (Listen::Unix(path.clone()), format!("unix:{}", path.display()))
        }
        Endpoint::Tcp { host, port } => {
            let (own_host, own_port) = published.map_or((&host, port), |it| (&it.host, it.port));
            let bound = os::net::listening_address(own_host.as_deref(), own_port)?.ip();
            let shown = match bound {
                IpAddr::V4(any) if any.is_unspecified() && own_address.is_ipv6() => {
                    Ipv4Addr::LOCALHOST.into()
                }
                any if any.is_unspecified() => own_address,
                address => address,
            };
            let scheme = if tls.is_some() { "https" } else { "http" };
            (Listen::Tcp { host, port }, format!("{scheme}://{}:{own_port}/v1", host_in_url(shown)))
        }
    };
    if !behind_gateway {
        return Ok(Front { gateway: None, url: Some(url), port, _lease: None });
    }
    for flag in ["ssl-ciphers", "enable-ssl-refresh"].into_iter().filter(|flag| flags.has(flag)) {
        service.console.say(&format!("warning: the gateway does not implement --{flag}"));
    }
    let keys = match (&service.managed_key, service.call.keys()) {
        (Some(key), _) => Keys::EveryRoute(key.clone()),
        (None, keys) if keys.is_empty() => Keys::Open,
        (None, keys) => Keys::LikeVllm(keys),
    };
    let mut limits = Limits { failing_time: watch::stall_limit(service) / 10, ..Limits::default() };
    limits.outage_time = request.options.wake_timeout.unwrap_or(limits.outage_time);
    let files = Arc::new(Originals { call: service.call.clone(), copies });
    let gateway = Gateway::bind_with(Config { listen, tls, keys, limits }, files).await?;
    if let Some(range) = request.options.range() {
        let names = flags.values("served-model-name").map(<[String]>::to_vec);
        let names = names.unwrap_or_else(|| Vec::from_iter(flags.model().map(String::from)));
        gateway.start_on_demand(&names, servers_key(service));
        if range.min == 0 {
            gateway.listen()?;
        }
    }
    Ok(Front { gateway: Some(gateway), url: Some(url), port, _lease: lease })
}

/// A named service gets the port that it last had, if that is free.
async fn free_port(service: &Service, host: Option<&str>) -> Result<(u16, Lease)> {
    let name = service.is_named.then(|| service.name.clone());
    let own = name.clone();
    if let Some(port) = spawn_blocking(move || named::port(&own?)).await?
        && let Ok(lease) = service.owner.take_endpoint(host, port).await
    {
        return Ok((port, lease));
    }
    let (port, lease) = service.owner.take_ports(service.site.ports(), 1)?.remove(0);
    // A later job does without it as well as it would with a port that is taken.
    let _ = spawn_blocking(move || name.map(|name| named::keep_port(&name, port))).await;
    Ok((port, lease))
}

fn servers_key(service: &Service) -> Option<String> {
    service.managed_key.clone().or(service.call.keys().into_iter().next())
}

fn tls(service: &Service) -> Result<Option<Tls>> {
    let flags = &service.call.flags;
    let path = |name| flags.value(name).map(|path| service.call.host_path(path));
    let client_certs = match flags.number::<u8>("ssl-cert-reqs")? {
        None | Some(0) => ClientCerts::None,
        Some(1) => ClientCerts::Optional,
        Some(_) => ClientCerts::Required,
    };
    Ok(path("ssl-certfile").map(|cert_file| Tls {
        cert_file,
        key_file: path("ssl-keyfile"),
        ca_file: path("ssl-ca-certs"),
        client_certs,
    }))
}

/// How to reach a group's API server; `None` for Ray alone, and for offline work.
pub fn target(service: &Service, state: &State, group: GroupId) -> Result<Option<Target>> {
    let request = service.workload.server().filter(|request| request.endpoint != Endpoint::Absent);
    let Some((request, server)) = request.zip(state.server(group)) else {
        return Ok(None);
    };
    let is_here = Some(server.group.head()) == service.script_node;
    let upstream = match (server.listener, &request.endpoint) {
        (Listener::Endpoint, Endpoint::Unix(path)) => {
            Upstream::Unix(SocketFile::new(service.call.host_path(path)))
        }
        (Listener::Endpoint, Endpoint::Tcp { host, port }) => {
            let address = match os::net::listening_address(host.as_deref(), *port)?.ip() {
                IpAddr::V4(any) if any.is_unspecified() => Ipv4Addr::LOCALHOST.into(),
                any if any.is_unspecified() => Ipv6Addr::LOCALHOST.into(),
                address => address,
            };
            let connect =
                if service.call.flags.has("ssl-certfile") { Upstream::Tls } else { Upstream::Tcp };
            connect(SocketAddr::new(address, *port))
        }
        (Listener::Unix(path), _) if is_here => Upstream::Unix(SocketFile::new(env::path(path))),
        (Listener::Loopback(port), _) if is_here => {
            Upstream::Tcp((Ipv4Addr::LOCALHOST, *port).into())
        }
        _ => {
            let agent = server.tunnel.context("the agent of its server has opened no tunnel")?;
            Upstream::Connector(tunnel::connector(&service.keys, agent, group))
        }
    };
    Ok(Some(Target { upstream, key: servers_key(service) }))
}

/// Where the script's clients will connect.
pub fn address(call: &Call, options: &Options) -> Address {
    let published = call.published().filter(|_| !options.starts_first()).map(|(_, port)| port);
    let port = call.flags.number("port").ok().map(|port| published.or(options.port).or(port));
    match (call.flags.value("uds"), port) {
        _ if options.ray || call.server.verb.is_offline() => Address::Unknown,
        (Some(path), _) => Address::Socket(text::from_os(call.host_path(path))),
        (_, Some(Some(port))) => Address::Port(port),
        (_, Some(None)) if options.model.is_none() => Address::Port(DEFAULT_PORT),
        _ => Address::Unknown,
    }
}

/// Fails if a server that the script would take for this one has its port, or is about to listen
/// on it. `own` is this service, once it has started. Until then, what the job itself runs on the
/// port does not count: the script may have told that to stop a moment ago.
pub async fn check_port(host: Option<&str>, port: u16, own: Option<&Owner>) -> Result<()> {
    let job = env::get("SLURM_JOB_ID");
    let is_this_jobs =
        |pid: Option<Pid>| pid.is_some_and(|pid| processes::variable(pid, "SLURM_JOB_ID") == job);
    let Ok(holder) = timeout(HOLDER_TIME, lease::lasting_holder(&lease::port_name(port))).await
    else {
        return Ok(());
    };
    let is_taken = match &holder {
        Some(holder) => {
            own.map_or_else(|| !is_this_jobs(holder.pid.map(Pid::from_raw)), |own| !own.is(holder))
        }
        None => {
            let bound = os::net::listening_address(host, port).and_then(os::net::check_free);
            bound.is_err_and(|error| error.kind() == std::io::ErrorKind::AddrInUse)
                && !is_this_jobs(sockets::listening_on(port))
        }
    };
    if is_taken { Err(lease::port_is_taken(port, holder.as_ref())) } else { Ok(()) }
}
