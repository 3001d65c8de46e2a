//! Whether a host's devices are fit to use.

use std::fs::OpenOptions;
use std::io::ErrorKind;

use crate::{Device, Finding, Host, Level, Port};

/// How a device's name or its card's driver starts, and the provider that it needs.
const PROVIDERS: [(&str, &str); 9] = [
    ("mlx5", "mlx5"),
    ("mlx4", "mlx4"),
    ("bnxt", "bnxt_re"),
    ("irdma", "irdma"),
    ("ice", "irdma"),
    ("i40e", "irdma"),
    ("erdma", "erdma"),
    ("rxe", "rxe"),
    ("siw", "siw"),
];

const INSTALL: &str = "sudo apt-get install ibverbs-providers   # Red Hat: dnf install libibverbs";

/// What the kernel sets aside for headers when it derives RoCE's MTU from the interface's.
const ROCE_HEADERS: u32 = 96;

/// Checks the providers, the devices, their files and their ports.
///
/// Trouble with a port is only a warning if another is fit, since cards often have one unplugged.
pub fn check_devices(host: &Host) -> Vec<Finding> {
    let devices = host.devices();
    if devices.is_empty() {
        let mut findings = vec![check_providers(host, &[])];
        let interface = host.main_interface().unwrap_or("IFACE".into());
        findings.push(
            Finding::ok("device", "there is no RDMA device").fail(format!(
                "With a card, load its driver: sudo modprobe mlx5_ib   # or bnxt_re, irdma\n\
             With none, use Soft-RoCE: sudo modprobe -a rdma_rxe rdma_ucm && \
             sudo rdma link add rxe0 type rxe netdev {interface}\n\
             In a container, use the host's network or an SR-IOV function"
            )),
        );
        return findings;
    }
    // A container sees all the host's devices, and has the files of only those that it has been given.
    let is_given = |it: &&Device| {
        (it.node.as_ref()).is_some_and(|node| host.path("dev/infiniband").join(node).exists())
    };
    let (given, others): (Vec<_>, Vec<_>) = devices.iter().partition(is_given);
    let usable = if given.is_empty() { &others } else { &given };
    let mut findings = vec![
        check_providers(host, usable),
        check_node(host, Some("rdma_cm"), "rdma_ucm"),
    ];
    for device in others.iter().filter(|_| !given.is_empty()) {
        findings.push(Finding::ok(
            "device",
            format!(
                "{} has no file in /dev/infiniband, so it is not for use here",
                device.name
            ),
        ));
    }
    let mut ports = Vec::new();
    for device in usable {
        findings.push(check_node(host, device.node.as_deref(), "ib_uverbs"));
        ports.extend(device.ports.iter().map(|port| check_port(device, port)));
    }
    let is_fit = |port: &Vec<Finding>| port.iter().all(|found| found.level < Level::Failure);
    let has_fit_port = ports.iter().any(is_fit);
    for mut finding in ports.into_iter().flatten() {
        if has_fit_port {
            finding.level = finding.level.min(Level::Warning);
        }
        findings.push(finding);
    }
    findings
}

fn check_providers(host: &Host, devices: &[&Device]) -> Finding {
    let installed = host.providers();
    if installed.is_empty() {
        return Finding::ok("providers", "libibverbs has no provider library").fail(INSTALL);
    }
    for device in devices {
        let names = [Some(&device.name), device.driver.as_ref()];
        let is_meant = |start: &str| names.iter().flatten().any(|name| name.starts_with(start));
        if let Some((_, needed)) = PROVIDERS.iter().find(|(start, _)| is_meant(start))
            && !installed.iter().any(|name| name == needed)
        {
            let message = format!("{} needs the provider {needed}", device.name);
            return Finding::ok("providers", message).fail(INSTALL);
        }
    }
    Finding::ok("providers", installed.join(" "))
}

fn check_node(host: &Host, name: Option<&str>, module: &str) -> Finding {
    let load = format!("sudo modprobe {module}   # in a container: --device /dev/infiniband");
    let Some(name) = name else {
        return Finding::ok("node", "a device has no file for user programs").fail(load);
    };
    let path = host.path("dev/infiniband").join(name);
    let shown = format!("/dev/infiniband/{name}");
    let Err(error) = OpenOptions::new().read(true).write(true).open(path) else {
        return Finding::ok("node", format!("{shown} opens"));
    };
    Finding::ok("node", format!("cannot open {shown}: {error}")).fail(match error.kind() {
        ErrorKind::PermissionDenied => {
            format!("sudo chmod a+rw {shown}   # rdma-core's udev rules do so at each boot")
        }
        _ => load,
    })
}

fn check_port(device: &Device, port: &Port) -> Vec<Finding> {
    let name = format!("{}/{}", device.name, port.number);
    if [Some(&device.name), device.driver.as_ref()]
        .iter()
        .flatten()
        .any(|it| it.starts_with("efa"))
    {
        let message = format!("{name} is an Amazon EFA, which has no reliable connections");
        return vec![
            Finding::ok("port", message).fail("Valkey's protocol needs them, so use tcp:// here"),
        ];
    }
    let interface = port.interface.as_deref().unwrap_or("IFACE");
    let state = format!(
        "{name} is {}: {}, {}",
        port.state, port.link_layer, port.rate
    );
    let state = Finding::ok("port", state);
    let mut findings = match port.state.as_str() {
        "ACTIVE" => vec![state],
        "INIT" | "ARMED" => {
            return vec![state.fail("Start a subnet manager: sudo systemctl start opensm")];
        }
        _ => {
            let cure = format!("Check the cable, and: sudo ip link set {interface} up");
            return vec![state.fail(cure)];
        }
    };

    if let Some(mtu) = port.mtu {
        let text = format!("{interface} has an MTU of {mtu}");
        let payload = 1 << mtu.saturating_sub(ROCE_HEADERS).clamp(256, 4096).ilog2();
        let roce = Finding::ok("mtu", format!("{text}, so RoCE's is {payload}"));
        findings.push(match payload {
            _ if port.link_layer != "Ethernet" || device.is_iwarp => Finding::ok("mtu", text),
            4096 => roce,
            _ => roce.warn(format!(
                "Large values go faster in larger packets. If every switch and peer allows it: \
                 sudo ip link set {interface} mtu 4200"
            )),
        });
    }

    let gids = (port.gids.iter())
        .map(|gid| format!("{}={} ({})", gid.index, gid.value.to_canonical(), gid.kind));
    let addresses = port.addresses.iter().map(ToString::to_string);
    let assign = match port.interface {
        None if port.link_layer == "InfiniBand" => "sudo modprobe ib_ipoib && ",
        _ => "",
    };
    let assign = format!("{assign}sudo ip address add ADDRESS/PREFIX dev {interface}");
    let listed = |check, items: Vec<String>| match items.is_empty() {
        true => Finding::ok(check, format!("{name} has none")).fail(&assign),
        false => Finding::ok(check, format!("{name} has {}", items.join(", "))),
    };
    if !device.is_iwarp {
        findings.push(listed("gids", gids.collect()));
    } else if !device.name.starts_with("erdma") {
        let message =
            format!("{name} is iWARP, and few such devices can write with immediate data");
        findings.push(
            Finding::ok("transport", message)
                .warn("If `rdmux doctor URL` fails, use its RoCE mode or tcp://"),
        );
    }
    findings.push(listed("addresses", addresses.collect()));
    findings
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    const PORT: &str = "sys/class/infiniband/mlx5_0/ports/1";

    /// The findings that are not `Ok`, for a sound host with these files changed or removed.
    fn trouble(changes: &[(&str, Option<&str>)]) -> Vec<Finding> {
        let sound = [
            ("etc/libibverbs.d/mlx5.driver", "driver mlx5"),
            ("etc/libibverbs.d/rxe.driver", "driver rxe"),
            ("dev/infiniband/rdma_cm", ""),
            ("dev/infiniband/uverbs0", ""),
            ("sys/class/infiniband_verbs/uverbs0/ibdev", "mlx5_0\n"),
            ("sys/class/net/card0/mtu", "9000\n"),
            ("proc/net/route", "Iface\tDestination\nlan7\t00000000\n"),
            ("PORT/state", "4: ACTIVE\n"),
            ("PORT/link_layer", "Ethernet\n"),
            ("PORT/gids/0", "fe80:0000:0000:0000:0202:c9ff:fe00:0001\n"),
            ("PORT/gids/1", "0000:0000:0000:0000:0000:ffff:c000:0201\n"),
            ("PORT/gids/2", "0000:0000:0000:0000:0000:0000:0000:0000\n"),
            ("PORT/gid_attrs/types/0", "RoCE v2\n"),
            ("PORT/gid_attrs/types/1", "RoCE v2\n"),
            ("PORT/gid_attrs/ndevs/0", "card0\n"),
        ];
        let root = tempfile::tempdir().unwrap();
        let sound = sound.iter().map(|&(name, text)| (name, Some(text)));
        for (name, text) in sound.chain(changes.iter().copied()) {
            let path = root.path().join(name.replace("PORT", PORT));
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            match text {
                Some(text) => fs::write(path, text).unwrap(),
                None if path.is_dir() => fs::remove_dir_all(path).unwrap(),
                None => fs::remove_file(path).unwrap(),
            }
        }
        let mut findings = check_devices(&Host::at(root.path()));
        findings.retain(|finding| finding.level != Level::Ok);
        findings
    }

    #[test]
    fn devices_that_a_container_has_not_been_given_are_no_trouble() {
        let others = [
            (
                "sys/class/infiniband/mlx5_1/ports/1/state",
                Some("4: ACTIVE"),
            ),
            ("sys/class/infiniband_verbs/uverbs1/ibdev", Some("mlx5_1")),
            (
                "sys/class/infiniband/bnxt_re0/ports/1/state",
                Some("1: DOWN"),
            ),
        ];
        assert_eq!(trouble(&others), []);
    }

    /// The loopback interface stands in for the partition's, since its address is real.
    #[test]
    fn an_address_on_an_infiniband_partition_counts() {
        let infiniband = [
            ("PORT/link_layer", Some("InfiniBand")),
            ("PORT/gid_attrs", None),
            ("PORT/../../device/net/ib0/dev_port", Some("0")),
            ("sys/class/net/ib0/mtu", Some("2044")),
        ];
        assert_eq!(trouble(&infiniband)[0].level, Level::Failure);
        for partition in [
            ("PORT/../../device/net/lo/dev_port", Some("0")),
            ("sys/class/net/lo/parent", Some("ib0")),
        ] {
            assert_eq!(trouble(&[&infiniband[..], &[partition]].concat()), []);
        }
    }

    #[test]
    fn an_efa_is_not_told_to_get_an_address() {
        let findings = trouble(&[
            (
                "sys/class/infiniband/efa_0/ports/1/state",
                Some("4: ACTIVE"),
            ),
            ("sys/class/infiniband_verbs/uverbs1/ibdev", Some("efa_0")),
            ("dev/infiniband/uverbs1", Some("")),
        ]);
        let cures: Vec<_> = findings
            .iter()
            .filter_map(|it| it.cure.as_deref())
            .collect();
        assert!(
            cures.iter().any(|it| it.contains("tcp://")) && !cures.concat().contains("ip address")
        );
    }

    #[test]
    fn each_fault_is_found_alone_with_its_cure() {
        use Level::*;
        assert_eq!(trouble(&[]), []);
        for (file, text, level, cure) in [
            ("etc/libibverbs.d", None, Failure, "ibverbs-providers"),
            ("etc/libibverbs.d/mlx5.driver", None, Failure, "providers"),
            ("sys/class/infiniband", None, Failure, "rxe netdev lan7"),
            ("dev/infiniband/rdma_cm", None, Failure, "rdma_ucm"),
            ("dev/infiniband/uverbs0", None, Failure, "--device"),
            ("PORT/state", Some("1: DOWN"), Failure, "set card0 up"),
            ("PORT/state", Some("2: INIT"), Failure, "opensm"),
            (
                "PORT/../../node_type",
                Some("4: RNIC"),
                Warning,
                "RoCE mode",
            ),
            ("PORT/gids/1", None, Failure, "address add"),
            ("sys/class/net/card0/mtu", Some("1500"), Warning, "mtu 4200"),
            ("PORT/../2/state", Some("1: DOWN"), Warning, "cable"),
        ] {
            let found = trouble(&[(file, text)]);
            assert_eq!(found.len(), 1, "{file}: {found:?}");
            assert_eq!(found[0].level, level, "{file}");
            assert!(found[0].cure.as_ref().unwrap().contains(cure), "{found:?}");
        }
    }
}
