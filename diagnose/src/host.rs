//! A host's RDMA devices, as the kernel's files describe them.

use std::fs;
use std::net::{IpAddr, Ipv6Addr};
use std::path::{Path, PathBuf};

/// The files of a host.
#[derive(Clone, Debug)]
pub struct Host {
    root: PathBuf,
}

/// An RDMA device.
#[derive(Clone, Debug)]
pub struct Device {
    /// Such as `mlx5_0`.
    pub name: String,
    /// The kernel driver of the card beneath it, if there is a card.
    pub driver: Option<String>,
    /// Its file under `/dev/infiniband`.
    pub node: Option<String>,
    /// Whether it carries RDMA over TCP, and not over InfiniBand or RoCE.
    pub is_iwarp: bool,
    /// Its ports, in order.
    pub ports: Vec<Port>,
}

/// One of a device's ports.
#[derive(Clone, Debug)]
pub struct Port {
    /// It counts from 1.
    pub number: String,
    /// Such as `ACTIVE`, `INIT` or `DOWN`.
    pub state: String,
    /// `Ethernet` or `InfiniBand`.
    pub link_layer: String,
    /// Such as `100 Gb/sec (4X EDR)`.
    pub rate: String,
    /// The entries of its table that are in use.
    pub gids: Vec<Gid>,
    /// Its network interface: the Ethernet one, or IPoIB's.
    pub interface: Option<String>,
    /// That interface's MTU.
    pub mtu: Option<u32>,
    /// The addresses by which rdma_cm can reach it.
    pub addresses: Vec<IpAddr>,
}

/// An entry of a port's GID table.
#[derive(Clone, Debug)]
pub struct Gid {
    /// Its place in the table.
    pub index: String,
    /// On Ethernet it is an IP address.
    pub value: Ipv6Addr,
    /// Such as `RoCE v2`.
    pub kind: String,
}

impl Host {
    /// This host.
    pub fn local() -> Self {
        Self::at("/")
    }

    /// A host whose `/sys`, `/proc`, `/dev` and `/etc` are in this folder.
    pub fn at(root: impl Into<PathBuf>) -> Self {
        Self { root: root.into() }
    }

    /// Its devices, by name.
    pub fn devices(&self) -> Vec<Device> {
        let (class, nodes) = (
            self.device_folder(""),
            self.path("sys/class/infiniband_verbs"),
        );
        let device = |name: String| {
            let folder = class.join(&name);
            let driver = fs::read_link(folder.join("device/driver")).ok();
            let ports = list(&folder.join("ports")).into_iter();
            Device {
                driver: driver.and_then(|to| Some(to.file_name()?.to_str()?.into())),
                node: (list(&nodes).into_iter())
                    .find(|node| read(&nodes.join(node).join("ibdev")).as_ref() == Some(&name)),
                is_iwarp: read(&folder.join("node_type")).is_some_and(|it| it.ends_with("RNIC")),
                ports: ports.map(|number| self.port(&folder, number)).collect(),
                name,
            }
        };
        list(&class).into_iter().map(device).collect()
    }

    fn port(&self, device: &Path, number: String) -> Port {
        let folder = device.join("ports").join(&number);
        let text = |name: &str| read(&folder.join(name)).unwrap_or_default();
        let gid = |index: String| {
            let value: Ipv6Addr = text(&format!("gids/{index}")).parse().ok()?;
            let kind = text(&format!("gid_attrs/types/{index}"));
            // An unused entry is zero, or on InfiniBand the subnet's prefix alone.
            (value.segments()[4..] != [0; 4]).then_some(Gid { index, value, kind })
        };
        let gids: Vec<Gid> = (list(&folder.join("gids")).into_iter())
            .filter_map(gid)
            .collect();
        let link_layer = text("link_layer");
        let mut interfaces: Vec<_> = (gids.iter())
            .filter_map(|gid| read(&folder.join("gid_attrs/ndevs").join(&gid.index)))
            .chain(read(&device.join("parent")))
            .chain(card_interfaces(device, &number))
            .collect();
        // Each partition of an InfiniBand fabric has an interface of its own, such as `ib0.8001`.
        let all = self.path("sys/class/net");
        let is_partition = |name: &String| {
            read(&all.join(name).join("parent")).is_some_and(|it| interfaces.contains(&it))
        };
        let partitions: Vec<_> = list(&all).into_iter().filter(is_partition).collect();
        interfaces.extend(partitions);
        let has_address = |name: &&String| !addresses_of(name).is_empty();
        let interface = (interfaces.iter().find(has_address))
            .or(interfaces.first())
            .cloned();

        // On InfiniBand and iWARP, a GID is no IP address.
        let mut addresses: Vec<IpAddr> = (gids.iter())
            .filter(|gid| link_layer == "Ethernet" && gid.kind.contains("RoCE"))
            .map(|gid| gid.value.to_canonical())
            .filter(is_routable)
            .chain(interfaces.iter().flat_map(|name| addresses_of(name)))
            .collect();
        addresses.sort();
        addresses.dedup();
        let mtu = |name: &String| read(&self.path("sys/class/net").join(name).join("mtu"));
        Port {
            state: text("state").rsplit(' ').next().unwrap_or("").into(),
            rate: text("rate"),
            mtu: interface
                .as_ref()
                .and_then(mtu)
                .and_then(|n| n.parse().ok()),
            number,
            link_layer,
            gids,
            interface,
            addresses,
        }
    }

    /// The names of libibverbs's user-space drivers.
    pub(crate) fn providers(&self) -> Vec<String> {
        (["etc", "usr/etc", "usr/local/etc"].iter())
            .flat_map(|folder| list(&self.path(folder).join("libibverbs.d")))
            .filter_map(|file| Some(file.strip_suffix(".driver")?.into()))
            .collect()
    }

    /// The interface of the default route.
    pub(crate) fn main_interface(&self) -> Option<String> {
        read(&self.path("proc/net/route"))?
            .lines()
            .find_map(|line| {
                let mut fields = line.split_whitespace();
                let name = fields.next()?;
                (fields.next()? == "00000000").then(|| name.into())
            })
    }

    pub(crate) fn device_folder(&self, name: &str) -> PathBuf {
        self.path("sys/class/infiniband").join(name)
    }

    pub(crate) fn path(&self, relative: &str) -> PathBuf {
        self.root.join(relative)
    }
}

fn card_interfaces(device: &Path, port: &str) -> Vec<String> {
    let (folder, port) = (device.join("device/net"), port.parse::<u32>().ok());
    let port_of = |name: &String| {
        read(&folder.join(name).join("dev_port"))?
            .parse::<u32>()
            .ok()?
            .checked_add(1)
    };
    list(&folder)
        .into_iter()
        .filter(|name| port_of(name) == port)
        .collect()
}

fn is_routable(address: &IpAddr) -> bool {
    !matches!(address, IpAddr::V6(it) if it.is_unicast_link_local())
}

fn addresses_of(interface: &str) -> Vec<IpAddr> {
    let all = if_addrs::get_if_addrs().unwrap_or_default();
    let own = all.iter().filter(|entry| entry.name == interface);
    own.map(if_addrs::Interface::ip)
        .filter(is_routable)
        .collect()
}

pub(crate) fn read(path: &Path) -> Option<String> {
    Some(fs::read_to_string(path).ok()?.trim().into())
}

/// The names in a folder, with numbers in their order.
pub(crate) fn list(folder: &Path) -> Vec<String> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut names: Vec<String> = entries
        .filter_map(|entry| entry.file_name().into_string().ok())
        .collect();
    names.sort_by_key(|name| (name.parse::<u32>().ok(), name.clone()));
    names
}
