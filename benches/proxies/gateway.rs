//! A second node as the way out to the on-prem host: by an EgressPolicy, or by a tunnel that is made by hand.

use std::process::Command;

use rhumb_sandbox::{Cluster, Host, Result, twin};
use serde_json::json;

const SOURCE: [u8; 4] = [10, 224, 90, 33];

/// Adds the node. The on-prem host then answers only its source address, so a call that misses the gateway fails.
pub fn add(cluster: &Cluster) -> Result<Host> {
    let gateway = cluster.routed_node(2)?;
    cluster.add_node_address(&gateway, twin(SOURCE))?;
    cluster.run_kube_proxy(&gateway)?;
    shell(
        &cluster.onprem,
        "ip route add blackhole 10.224.80.0/21; ip route add blackhole 10.224.90.8/29",
    )?;
    Ok(gateway)
}

pub fn write_policy(cluster: &Cluster, gateway: &Host) -> Result<()> {
    let node = |Host { name, addresses, .. }: &Host| {
        let metadata = json!({"name": name, "labels": {"name": name}});
        json!({"kind": "Node", "metadata": metadata, "status": {"addresses": [{"address": addresses[0]}]}})
    };
    let way_out = json!({"nodeSelector": {"matchLabels": {"name": gateway.name}}, "sourceCIDRs": [twin(SOURCE)[0]]});
    let policy = json!({
        "apiVersion": "rhumb.dev/v1alpha1", "kind": "EgressPolicy", "metadata": {"name": "shop"},
        "spec": {"to": ["10.1.0.0/16"], "gateway": way_out},
    });
    cluster.write_manifest(
        "egress.json",
        &json!([node(&cluster.node), node(gateway), policy]).to_string(),
    )
}

/// A VXLAN link at each end, and one SNAT rule. Each end routes by a rule, since the node's other pods must stay out
/// of the tunnel, and so must the calls to this pod from the gateway's own.
pub fn make_tunnel(cluster: &Cluster, gateway: &Host, pod: &Host) -> Result<()> {
    let link = |near: &Host, far: &Host, number: u8| {
        format!(
            "ip link add vx up mtu 1450 type vxlan id 1 dstport 4789 local {} remote {}; ip address add 192.168.0.{number}/30 dev vx",
            near.addresses[0], far.addresses[0]
        )
    };
    let (pod, source) = (pod.addresses[0], twin(SOURCE)[0]);
    shell(
        &cluster.node,
        &format!(
            "{}; ip rule add from {pod} to 10.1.0.0/16 table 7; ip route add default via 192.168.0.2 table 7",
            link(&cluster.node, gateway, 1)
        ),
    )?;
    shell(gateway, &format!(
        "{}; ip rule add from 10.1.0.0/16 to {pod} table 7; ip route add default via 192.168.0.1 table 7
        nft 'table ip gateway {{ chain c {{ type nat hook postrouting priority 100; ip saddr {pod} snat to {source}; }}; }}'",
        link(gateway, &cluster.node, 2)
    ))
}

fn shell(host: &Host, script: &str) -> Result<()> {
    let output = host.output(Command::new("sh").args(["-ec", script]))?;
    if output.status.success() {
        Ok(())
    } else {
        Err(String::from_utf8_lossy(&output.stderr).into())
    }
}
