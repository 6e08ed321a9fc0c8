//! Whether rhumb can run here, and how much of the cluster could be seen.
//!
//! This is one section of [`crate::report`]: the versions, the container runtime and kube-proxy's mode.

use std::collections::BTreeSet;

use rhumb_destination_core::{Name, Problem, overlap};
use serde_json::Value;

use crate::{
    context::Context,
    finding::{
        Finding,
        Level::{Fail, Ok, Warn},
    },
    inventory::Inventory,
    json::{Release, release, text},
    provider::is_virtual,
};

const OLDEST_KUBERNETES: Release = Release { major: 1, minor: 29 };
/// The first release whose nftables tables can be removed when their owner exits.
const OLDEST_LINUX: Release = Release { major: 5, minor: 13 };

/// What a check lacks without each kind: its name in RBAC, its own, and the loss.
const LOSSES: [(&str, &str, &str); 6] = [
    ("pods", "Pod", "no pod's address, sidecar or enrolment is checked"),
    ("nodes", "Node", "no kernel is checked"),
    ("namespaces", "Namespace", "their labels and annotations are not checked"),
    ("endpointslices", "EndpointSlice", "every Service is taken to have endpoints"),
    ("networkpolicies", "", "their ipBlocks are not checked"),
    ("daemonsets", "DaemonSet", "agents and masquerade are not checked"),
];

pub(crate) fn findings(context: &Context<'_>) -> Vec<Finding> {
    let mut found = Vec::from_iter(summary(context));
    found.extend(unsupported(context).into_iter().flatten());
    found.extend(ranges(context));
    found.extend(unseen(context.inventory).into_iter().flatten());
    found
}

impl Inventory {
    /// The API server's release or, in a dump, that of the newest kubelet.
    pub(crate) fn kubernetes(&self) -> Option<Release> {
        let kubelets =
            self.all("Node").filter_map(|(_, node)| release(info(node, "kubeletVersion")));
        self.version.as_deref().and_then(release).or(kubelets.max())
    }

    /// The nodes that can have an agent, less those that its `nodeSelector` leaves out.
    pub(crate) fn agent_nodes(&self) -> impl Iterator<Item = (&Name, &Value)> {
        self.linux_nodes().filter(|(_, node)| self.agent_selects(node))
    }

    /// The nodes that can have an agent.
    pub(crate) fn linux_nodes(&self) -> impl Iterator<Item = (&Name, &Value)> {
        self.all("Node").filter(|(_, node)| {
            matches!(info(node, "operatingSystem"), "" | "linux") && !is_virtual(node)
        })
    }
}

fn info<'a>(node: &'a Value, field: &str) -> &'a str {
    text(&node["status"]["nodeInfo"], &format!("/{field}"))
}

/// What is known and supported.
fn summary(Context { inventory, mode, .. }: &Context<'_>) -> Option<Finding> {
    let kernels: BTreeSet<_> = inventory
        .linux_nodes()
        .filter_map(|(_, node)| release(info(node, "kernelVersion")))
        .collect();
    let kernels: Vec<_> = kernels.range(OLDEST_LINUX..).map(Release::to_string).collect();
    let kubernetes = inventory.kubernetes().filter(|release| *release >= OLDEST_KUBERNETES);
    let parts = [
        kubernetes.map(|release| format!("Kubernetes {release}")),
        mode.map(|mode| mode.to_string()),
        (!kernels.is_empty()).then(|| format!("Linux {}", kernels.join(" and "))),
    ];
    let parts: Vec<_> = parts.into_iter().flatten().collect();
    (!parts.is_empty()).then(|| Finding::new(Ok, "platform", parts.join(", ")))
}

fn unsupported(Context { inventory, mode, .. }: &Context<'_>) -> [Option<Finding>; 6] {
    let nodes = |field: &'static str, is_bad: fn(&str) -> bool| {
        let all = inventory.agent_nodes().map(move |(name, node)| (name, info(node, field)));
        all.filter(move |(_, value)| is_bad(value)).map(|(name, value)| format!("{name}: {value}"))
    };
    let is_old = |kernel: &str| release(kernel).is_some_and(|release| release < OLDEST_LINUX);
    let is_other = |runtime: &str| !runtime.is_empty() && !runtime.starts_with("containerd");
    let windows =
        inventory.all("Node").filter(|(_, node)| info(node, "operatingSystem") == "windows");
    [
        inventory.kubernetes().filter(|release| *release < OLDEST_KUBERNETES).map(|release| {
            Finding::new(Fail, "kubernetes", format!("Kubernetes {release} is not supported"))
                .fix("upgrade to 1.29 or later")
        }),
        mode.is_none().then(|| {
            Finding::new(
                Warn,
                "kube-proxy",
                "kube-proxy's mode is not known; taking it to be iptables",
            )
            .fix("pass --kube-proxy-mode; on a node, `curl localhost:10249/proxyMode` shows it")
        }),
        Finding::new(Fail, "kernel", "the agent needs Linux 5.13 or later, which these nodes lack")
            .about(nodes("kernelVersion", is_old))
            .fix("upgrade them, or keep the agent off them with agent.nodeSelector")
            .if_any(),
        Finding::new(Warn, "runtime", "rhumb is tested only with containerd")
            .about(nodes("containerRuntimeVersion", is_other))
            .if_any(),
        Finding::new(Warn, "windows", "pods on Windows nodes stay outside the mesh")
            .about(windows.map(|(name, _)| name))
            .if_any(),
        Finding::new(
            Warn,
            "virtual-nodes",
            "pods on these nodes stay outside the mesh, since they run no DaemonSet",
        )
        .about(inventory.all("Node").filter(|(_, node)| is_virtual(node)).map(|(name, _)| name))
        .if_any(),
    ]
}

fn ranges(Context { inventory, config, .. }: &Context<'_>) -> Vec<Finding> {
    let ranges = &config.service_ranges;
    let listed = ranges.iter().map(ToString::to_string).collect::<Vec<_>>().join(",");
    if ranges.is_empty() {
        let message = "the Service range is not known, so only today's Services are checked";
        let refusal =
            inventory.probe_refusal.iter().map(|why| format!("a dry run was tried: {why}"));
        return vec![
            Finding::new(Warn, "service-range", message)
                .about(refusal)
                .fix("--service-cidr, such as 10.0.0.0/16"),
        ];
    }
    // A value that lacks the range is a failure of the installation.
    let needs_value =
        !inventory.served.contains_key("ServiceCIDR") && inventory.chart_service_cidrs().is_empty();
    let source = match (inventory.has_service_cidrs(), inventory.probed.is_empty()) {
        (true, _) => "from ServiceCIDR objects",
        (false, true) => "as given",
        (false, false) if needs_value => "from a dry run; the chart needs it as serviceCIDRs",
        (false, false) => "from a dry run",
    };
    let mut found =
        vec![Finding::new(Ok, "service-range", format!("Service range {listed}, {source}"))];
    let addresses =
        inventory.snapshot.services().flat_map(|s| s.cluster_ips.iter().map(move |ip| (s, ip)));
    let outside = addresses.filter(|(_, ip)| !ranges.iter().any(|range| range.contains(*ip)));
    found.extend(
        Finding::new(
            Fail,
            "service-range",
            "these Services are outside that range, so it is not all of it",
        )
        .about(outside.map(|(service, ip)| format!("{} at {ip}", service.name)))
        .fix(range_fix(inventory))
        .if_any(),
    );
    let pods = config.pod_ranges(&inventory.snapshot).into_iter();
    found.extend(
        Finding::new(
            Warn,
            "pod-range",
            "these pod ranges overlap the Service range; where a pod and a Service have the \
            same address, calls go to the pod",
        )
        .about(pods.filter(|pods| ranges.iter().any(|range| overlap(*range, *pods))))
        .if_any(),
    );
    let problems = config.problems.iter().filter(|problem| **problem != Problem::RangeUnknown);
    found.extend(problems.map(|problem| Finding::new(Fail, "policy", problem.to_string())));
    found
}

/// How to bring a Service's address into the known ranges. ServiceCIDR objects override any that is given.
pub(crate) fn range_fix(inventory: &Inventory) -> &'static str {
    match inventory.has_service_cidrs() {
        true => "create a ServiceCIDR that has the address, or create the Service again",
        false => "give every range, with --service-cidr and the chart's serviceCIDRs",
    }
}

fn unseen(inventory: &Inventory) -> [Option<Finding>; 2] {
    let (fix, gaps): (_, Vec<_>) = if inventory.is_live() {
        let mut missed: Vec<_> =
            inventory.missed.iter().filter(|(what, _)| *what != "services").collect();
        // The list may be cut, so what matters goes first.
        missed.sort_by_key(|(what, _)| LOSSES.iter().all(|(known, ..)| known != what));
        let gaps = missed.into_iter().map(|(what, why)| {
            match LOSSES.iter().find(|(known, ..)| known == what) {
                Some((.., loss)) => format!("{what} ({why}): {loss}"),
                None => format!("{what} ({why})"),
            }
        });
        ("ask for the right to list them in all namespaces, or for a dump", gaps.collect())
    } else {
        let lacking = LOSSES
            .iter()
            .filter(|(_, kind, _)| !kind.is_empty() && !inventory.served.contains_key(*kind));
        let gaps = lacking.map(|(plural, _, loss)| format!("{plural}: {loss}"));
        ("add them to the dump, as `rhumb check --help` shows", gaps.collect())
    };
    // A dump does not show which kinds were asked for.
    let unless = if inventory.is_live() { "" } else { ", unless the cluster has none" };
    let why = inventory.missed.get("services").map_or("there are none", String::as_str);
    let blind = format!("no Service could be read ({why}), so no collision can be found");
    [
        (!inventory.has_all("Service", "services"))
            .then(|| Finding::new(Fail, "unread", blind).fix(fix)),
        Finding::new(Warn, "unread", "some of the cluster could not be read")
            .about(gaps)
            .fix(format!("{fix}{unless}"))
            .if_any(),
    ]
}
