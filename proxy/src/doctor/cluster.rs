//! The nodes of a cluster, each of which has its own limit on locked memory.

use rdmux_client::{Config, Connection, Error, Resp3Frame};
use rdmux_diagnose::Finding;
use rdmux_transport::Address;

use super::valkey;
use crate::routes::{Layout, Viewpoint};
use crate::settings::Settings;

/// Checks the RDMA port of each node that is not among those that have been `checked`.
pub(super) fn check_nodes(
    seed: &Address,
    checked: &[&Address],
    settings: &Settings,
    config: impl Fn(&Address) -> Config,
) -> Vec<Finding> {
    if !settings.mapping.may_use_rdma() {
        return Vec::new();
    }
    let nodes = match nodes(config(seed), settings) {
        Ok(nodes) => nodes,
        Err(error) => {
            let message = format!(
                "the cluster's other nodes are not checked, since {seed} does not list them: {error}"
            );
            return vec![
                Finding::ok("cluster", message)
                    .warn("Give a node of a cluster, and a login that may run CLUSTER NODES"),
            ];
        }
    };
    let unchecked = nodes
        .iter()
        .filter(|it| it.is_rdma() && !checked.contains(it));
    unchecked
        .flat_map(|node| check_node(config(node)))
        .collect()
}

fn nodes(config: Config, settings: &Settings) -> Result<Vec<Address>, Error> {
    let from = Viewpoint {
        is_down: false,
        mapping: &settings.mapping,
        own_host: config
            .address
            .host_port()
            .map_or("127.0.0.1", |it| &it.host),
        prefers_names: false,
        commands: &Default::default(),
    };
    let nodes = Connection::open(&config)?.call(["CLUSTER", "NODES"])?;
    let layout =
        Layout::parse(nodes.as_str().unwrap_or_default(), &from, None).map_err(Error::Server)?;
    Ok(layout
        .nodes()
        .map(|(_, node)| node.upstream.address.clone())
        .collect())
}

fn check_node(config: Config) -> Vec<Finding> {
    let info = match Connection::open(&config) {
        Ok(mut connection) => connection.call(["INFO", "server"]).ok(),
        Err(error) => {
            let finding = Finding::ok("cluster", format!("{}: {error}", config.address));
            return vec![finding.fail(format!("See: rdmux doctor {}", config.address))];
        }
    };
    let info = info.as_ref().and_then(Resp3Frame::as_str);
    valkey::budget(&config.address).map_or(Vec::new(), |it| valkey::check(&it, info))
}
