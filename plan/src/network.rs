//! Which of a node's addresses the other nodes should use.

use crate::{Result, refuse};
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::net::IpAddr;

/// One address of an interface that is up.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Interface {
    pub name: String,
    pub address: IpAddr,
}

impl Interface {
    /// Whether another host could use this address.
    pub fn is_routable(&self) -> bool {
        match self.address {
            IpAddr::V4(address) => !address.is_loopback() && !address.is_link_local(),
            IpAddr::V6(address) => !address.is_loopback() && !address.is_unicast_link_local(),
        }
    }

    /// Whether its name is one that container and VPN software gives.
    fn is_virtual(&self) -> bool {
        let kinds = "docker virbr cni podman br- veth lxc lxd flannel cali cilium kube- tailscale";
        kinds.split(' ').any(|kind| self.name.starts_with(kind))
    }
}

/// The variables that keep `hosts`, a list with commas, away from a proxy; none if none is set.
pub fn bypass_proxy(environment: &BTreeMap<String, String>, hosts: &str) -> Vec<(String, String)> {
    let variable = |name: &str| {
        let spellings = [name.to_owned(), name.to_uppercase()];
        spellings.iter().filter_map(|name| environment.get(name)).find(|value| !value.is_empty())
    };
    let is_proxied = ["http_proxy", "https_proxy", "all_proxy", "grpc_proxy"]
        .into_iter()
        .any(|name| variable(name).is_some());
    let own = variable("no_proxy").map_or("localhost", String::as_str);
    if !is_proxied || own == "*" {
        return Vec::new();
    }
    ["no_proxy", "NO_PROXY"].map(|name| (name.into(), format!("{own},127.0.0.1,{hosts}"))).into()
}

/// The `iface` option.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Iface {
    Name(String),
    Network { address: IpAddr, prefix: u32 },
}

impl Iface {
    pub fn parse(text: &str) -> Result<Self> {
        if let Some((address, prefix)) = text.split_once('/') {
            match (address.trim().parse::<IpAddr>(), prefix.trim().parse::<u32>()) {
                (Ok(address), Ok(prefix)) if prefix <= bits(address).1 => {
                    return Ok(Self::Network { address, prefix });
                }
                _ => refuse!("give a network such as 10.1.0.0/16, or an interface such as ib0"),
            }
        }
        if text.parse::<IpAddr>().is_ok() {
            refuse!("that is one node's address; give its network, such as {text}/24");
        }
        let allowed = |c: char| c.is_ascii_alphanumeric() || "._-:".contains(c);
        if text.len() > 15 || !text.chars().all(allowed) {
            refuse!("give one interface such as ib0, or a network such as 10.1.0.0/16");
        }
        Ok(Self::Name(text.into()))
    }

    fn matches(&self, interface: &Interface) -> bool {
        match self {
            Self::Name(name) => name.eq_ignore_ascii_case(&interface.name),
            Self::Network { address, prefix } => {
                let ((ours, width), (theirs, their_width)) =
                    (bits(*address), bits(interface.address));
                width == their_width
                    && (ours ^ theirs).checked_shr(width - prefix).unwrap_or(0) == 0
            }
        }
    }
}

impl fmt::Display for Iface {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Name(name) => f.write_str(name),
            Self::Network { address, prefix } => write!(f, "{address}/{prefix}"),
        }
    }
}

fn bits(address: IpAddr) -> (u128, u32) {
    match address {
        IpAddr::V4(address) => (address.to_bits().into(), 32),
        IpAddr::V6(address) => (address.to_bits(), 128),
    }
}

/// The interface of `node` for rendezvous: the one `iface` names, else the one with the address
/// `in_use` between the nodes, else any that other hosts could reach, else loopback.
pub fn choose<'a>(
    node: &str,
    interfaces: &'a [Interface],
    iface: Option<&Iface>,
    in_use: Option<IpAddr>,
) -> Result<&'a Interface> {
    let best = interfaces
        .iter()
        .filter(|interface| iface.is_none_or(|iface| iface.matches(interface)))
        .min_by_key(|interface| {
            (
                !interface.is_routable(),
                Some(interface.address) != in_use,
                interface.is_virtual(),
                interface.address.is_ipv6(),
            )
        });
    let Some(best) = best else {
        let routable = interfaces.iter().filter(|interface| interface.is_routable());
        let list: Vec<_> = routable.map(|i| format!("{} ({})", i.name, i.address)).collect();
        refuse!(
            "{node} has no address on {}; set the iface option to one of: {}",
            iface.map_or("any interface".into(), Iface::to_string),
            list.join(", ")
        );
    };
    Ok(best)
}

/// An address as it stands in a URL or before a port.
pub fn host_in_url(address: IpAddr) -> String {
    match address {
        IpAddr::V4(address) => address.to_string(),
        IpAddr::V6(address) => format!("[{address}]"),
    }
}

/// Whether a value of `GLOO_SOCKET_IFNAME`, a list of exact names, can work on each of `nodes`.
pub fn suits_gloo(value: &str, nodes: &[&[Interface]]) -> bool {
    value.split(',').all(|name| on_each(nodes, |interface| interface.name == name))
}

/// The same for `NCCL_SOCKET_IFNAME`: prefixes, unless exact (`=`), and perhaps excluding (`^`).
pub fn suits_nccl(value: &str, nodes: &[&[Interface]]) -> bool {
    let list = value.trim_start_matches('^');
    let is_listed = |name: &str| match list.strip_prefix('=') {
        Some(names) => names.split(',').any(|exact| name == exact),
        None => list.split(',').any(|prefix| name.starts_with(prefix)),
    };
    on_each(nodes, |interface| is_listed(&interface.name) != value.starts_with('^'))
}

/// Whether each node has such an interface. Loopback counts only where there is one node.
fn on_each(nodes: &[&[Interface]], is_meant: impl Fn(&Interface) -> bool) -> bool {
    let counts = |interface: &&Interface| nodes.len() == 1 || interface.name != "lo";
    nodes.iter().all(|node| node.iter().filter(counts).any(&is_meant))
}

/// What NCCL takes by itself: every `ib*`, or else all but loopback and two kinds of bridge, in the
/// family of the first address.
fn nccl_takes<'a>(interfaces: &[&'a Interface], with_ib: bool) -> Vec<&'a Interface> {
    let is_ib = |interface: &Interface| interface.name.starts_with("ib");
    let has_ib = with_ib && interfaces.iter().any(|interface| is_ib(interface));
    let mut taken = interfaces.to_vec();
    taken.retain(|interface| {
        is_ib(interface) == has_ib && !starts_with_any(&interface.name, &["docker", "lo", "virbr"])
    });
    let family = taken.first().map(|first| first.address.is_ipv4());
    taken.retain(|interface| Some(interface.address.is_ipv4()) == family);
    taken
}

/// What the nodes of one group have in common, found once for all of them.
pub struct NcclView {
    is_one_node: bool,
    /// Addresses that several nodes have, so that they name none.
    repeated: BTreeSet<IpAddr>,
    all_have_ib: bool,
}

impl NcclView {
    pub fn of(nodes: &[&[Interface]]) -> Self {
        let mut seen = BTreeSet::new();
        let addresses =
            nodes.iter().flat_map(|node| BTreeSet::from_iter(node.iter().map(|it| it.address)));
        let repeated = addresses.filter(|address| !seen.insert(*address)).collect();
        let view = Self { is_one_node: nodes.len() < 2, repeated, all_have_ib: false };
        let is_ib = |it: &Interface| view.leads_out(it) && it.name.starts_with("ib");
        Self { all_have_ib: nodes.iter().all(|node| node.iter().any(is_ib)), ..view }
    }

    fn leads_out(&self, interface: &Interface) -> bool {
        interface.is_routable()
            && !interface.is_virtual()
            && !self.repeated.contains(&interface.address)
    }

    /// The interfaces to hold NCCL to on the node with `own`; `None` where its own choice can work.
    /// That cannot if it has an address that leads to no other node, as a management controller's or
    /// a container bridge's does, or if only some nodes have InfiniBand.
    pub fn correction<'a>(&self, own: &'a [Interface]) -> Option<Vec<&'a str>> {
        let leading_out = Vec::from_iter(own.iter().filter(|it| self.leads_out(it)));
        let sound = nccl_takes(&leading_out, self.all_have_ib);
        if self.is_one_node || sound == nccl_takes(&Vec::from_iter(own), true) {
            return None;
        }
        let mut names: Vec<&str> = sound.iter().map(|interface| interface.name.as_str()).collect();
        names.dedup();
        Some(names)
    }
}

/// `names` as a value of `NCCL_SOCKET_IFNAME`, to which a bare `eth1` means `eth10` too.
pub fn nccl_list(names: &[&str], interfaces: &[Interface]) -> String {
    let is_caught = |other: &Interface| {
        starts_with_any(&other.name, names) && !names.contains(&other.name.as_str())
    };
    format!("{}{}", if interfaces.iter().any(is_caught) { "=" } else { "" }, names.join(","))
}

fn starts_with_any(name: &str, prefixes: &[&str]) -> bool {
    prefixes.iter().any(|prefix| name.starts_with(prefix))
}
