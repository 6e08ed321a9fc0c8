//! What rhumb must reach and aims for, and whether a run did.

use Figure::{Absolute, Added, Against};

use crate::results::{
    Case, DIRECT, DNAT, ENROLLED_VXLAN, HAPROXY, HAPROXY_MTLS,
    Metric::{self, Cpu, KibEach, MachineCpu, Mean, Mib, P50, P90, P99, Rate, Share},
    RELEASE, RHUMB, RHUMB_WITH_FEW_RULES, Spread, VXLAN,
};

pub struct Target {
    pub label: &'static str,
    pub case: &'static str,
    figure: Figure,
    pub must: f64,
    pub aim: f64,
}

#[derive(Clone, Copy)]
enum Figure {
    Against(&'static str, Metric),
    /// What rhumb adds to the direct path's figure, over what this contender adds.
    Added(&'static str, Metric),
    Absolute(Metric, &'static str),
}

const fn target(
    label: &'static str,
    case: &'static str,
    figure: Figure,
    must: f64,
    aim: f64,
) -> Target {
    Target { label, case, figure, must, aim }
}

const CPU: Figure = Against(HAPROXY, Cpu);
const MTLS_CPU: Figure = Against(HAPROXY_MTLS, Cpu);
const ADDED_P99: Figure = Added(HAPROXY, P99);

/// The rows that docs/performance.md leads with.
#[rustfmt::skip]
pub const HEADLINES: [Target; 12] = [
    target("Kernel path: round trip against kube-proxy's DNAT", "kernel", Against(DNAT, P50), 1.1, 1.03),
    target("Kernel path: agent's CPU a request against HAProxy's", "kernel", CPU, 0.05, 0.01),
    target("Kernel path: connections to one backend of five that is 50 ms slower", "backend-slow-kernel", Absolute(Share, "%"), 2.0, 0.5),
    target("Proxied TCP: CPU a request against HAProxy", "tcp", CPU, 0.95, 0.85),
    target("HTTP/1.1: the same", "http1", CPU, 0.92, 0.85),
    target("HTTP/2: the same", "http2", CPU, 0.92, 0.85),
    target("mTLS, TCP: both agents' CPU against one plain HAProxy hop", "tcp-mtls", CPU, 1.9, 1.7),
    target("mTLS, HTTP/1.1: the same", "http1-mtls", CPU, 1.9, 1.7),
    target("New mTLS connections: CPU against two HAProxy hops with mutual TLS", "connect-mtls", MTLS_CPU, 0.9, 0.7),
    target("mTLS bulk: the same", "bulk-mtls", MTLS_CPU, 0.9, 0.7),
    target("External, inside the Service range: round trip against direct", "external", Against(DIRECT, P50), 1.1, 1.05),
    target("What capture adds to a lookup, against release 0.1.0", "lookups", Added(RELEASE, Mean), 0.5, 0.33),
];

#[rustfmt::skip]
pub const OTHERS: [Target; 27] = [
    target("Kernel path, from a pod with an exclusion: round trip against kube-proxy's DNAT", "kernel-overlap", Against(DNAT, P50), 1.1, 1.03),
    target("Kernel path, a connection for each request: agent's CPU against HAProxy's", "kernel-connect", CPU, 0.05, 0.01),
    target("Kernel path: the whole machine's CPU against kube-proxy's DNAT", "kernel-32-clients", Against(DNAT, MachineCpu), 1.1, 1.03),
    // An idle agent still checks its tables, so "no CPU" is a hundredth of what any proxy takes.
    target("External: agent's CPU against HAProxy's", "external", CPU, 0.01, 0.01),
    target("Through an egress gateway: round trip against a VXLAN tunnel made by hand", "egress", Against(VXLAN, P50), 1.1, 1.0),
    target("The same, when that tunnel's pod is enrolled too", "egress", Against(ENROLLED_VXLAN, P50), 1.1, 1.0),
    target("Through an egress gateway: both agents' CPU against HAProxy's", "egress", CPU, 0.01, 0.01),
    target("The same: bulk rate against a VXLAN tunnel made by hand", "egress-bulk", Against(VXLAN, Rate), 0.9, 1.0),
    target("HTTP/1.1 to ten endpoints: CPU a request against HAProxy", "http1-10-endpoints", CPU, 1.0, 0.9),
    target("HTTP/1.1 by 20 rules, with a header filter and a timeout: the same", "http1-routes", CPU, 1.0, 0.9),
    target("HTTP/2 by 20 rules: the same", "http2-routes", CPU, 1.0, 0.9),
    target("HTTP/1.1 by 1,000 rules: CPU a request against 20 rules", "http1-1000-rules", Against(RHUMB_WITH_FEW_RULES, Cpu), 1.1, 1.02),
    target("mTLS, TCP: CPU a request against two HAProxy hops with mutual TLS", "tcp-mtls", MTLS_CPU, 1.0, 0.9),
    target("mTLS, HTTP/1.1: the same", "http1-mtls", MTLS_CPU, 1.0, 0.9),
    target("mTLS, HTTP/2: the same", "http2-mtls", MTLS_CPU, 1.0, 0.9),
    target("TCP: added p99 against HAProxy's, at a fixed rate", "tcp-fixed-rate", ADDED_P99, 1.1, 0.9),
    target("HTTP/1.1: the same", "http1-fixed-rate", ADDED_P99, 1.1, 0.9),
    target("HTTP/2: the same", "http2-fixed-rate", ADDED_P99, 1.1, 0.9),
    target("Bulk TCP: rate against HAProxy with splice", "bulk", Against(HAPROXY, Rate), 0.95, 1.1),
    target("New connections a second: the same", "connect", Against(HAPROXY, Rate), 0.95, 1.1),
    target("Memory for an idle TCP connection", "idle-tcp", Absolute(KibEach, " KiB"), 3.0, 2.0),
    target("Memory for an idle HTTP/1.1 connection", "idle-http1", Absolute(KibEach, " KiB"), 12.0, 2.0),
    target("Resident memory, idle, 1 pod", "resident-1", Absolute(Mib, " MiB"), 14.0, 10.0),
    target("Resident memory, idle, 100 pods", "resident-100", Absolute(Mib, " MiB"), 30.0, 20.0),
    target("Requests to one backend of five that is 50 ms slower", "backend-slow", Absolute(Share, "%"), 0.5, 0.1),
    target("Requests to one that answers 503 at once", "backend-503", Absolute(Share, "%"), 0.1, 0.01),
    target("Beside another pod's failing route: p90 against DNAT", "backend-busy", Against(DNAT, P90), 1.5, 1.0),
];

impl Target {
    pub fn measured(&self, case: &Case, contender: &str) -> Option<Spread> {
        match self.figure {
            Against(base, metric) => case.ratio(contender, base, metric),
            Added(base, metric) => {
                Spread::of_ratios(case.added(contender, metric), case.added(base, metric))
            }
            Absolute(metric, _) => case.absolute(contender, metric),
        }
    }

    pub fn unit(&self) -> &'static str {
        if let Absolute(_, unit) = self.figure { unit } else { "x" }
    }

    pub fn wants_more(&self) -> bool {
        matches!(self.figure, Against(_, Rate))
    }

    pub fn verdict(&self, case: &Case) -> &'static str {
        let Some(Spread { median, .. }) = self.measured(case, RHUMB) else { return "no figure" };
        let reaches = |bound| if self.wants_more() { median >= bound } else { median <= bound };
        match (reaches(self.must) && case.errors(RHUMB) == 0, reaches(self.aim)) {
            (false, _) => "**missed**",
            (true, false) => "met",
            (true, true) => "met, and the aim",
        }
    }
}
