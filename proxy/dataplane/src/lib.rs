//! The data plane: everything that a pod's connection or DNS lookup passes through.
//!
//! The agent's control loop, in `rhumb-proxy`, starts the [`Workers`] and gives them each pod as a
//! [`Workload`]. From then on it only publishes state for them to read: the [`ServiceTable`], the
//! [`Peers`] and the [`ClusterState`]. A worker writes no nftables, and never waits for the control loop.
//!
//! The modules, from the top down:
//!
//! | Module | Its job |
//! |---|---|
//! | `worker` | the threads, and what each runs for a pod |
//! | `outbound`, `inbound`, `dns` | a pod's own calls, the mTLS calls that it accepts, and its lookups |
//! | `kernel_path` | the shares, samples and counts of the plain TCP calls that the kernel balances |
//! | `handover` | passing open connections to the next agent, and taking them from the last |
//! | `telemetry` | metrics, taps, spans and observe mode |
//! | `http1`, `http2`, `detect` | the protocols on the wire |
//! | `balance`, `identity`, `workload`, `pod_records`, `pod_calls` | what is known of endpoints and pods |
//! | `net` | sockets, TLS and copying |
//! | `scheduler`, `quota` | each pod's share of the agent's time, descriptors and memory |
//!
//! This crate is internal to the `rhumb` command, and makes no promise of a stable Rust API.

mod balance;
mod clock;
mod cluster;
mod detect;
mod dns;
mod future;
mod handover;
mod http1;
mod http2;
mod identity;
mod inbound;
mod kernel_path;
mod local_notify;
mod long_lived;
mod net;
mod outbound;
mod pod_calls;
mod pod_records;
mod quota;
mod scheduler;
mod sync;
mod telemetry;
mod worker;
mod workload;

pub use balance::{
    activity::{Counters, Hung},
    endpoint::{EndpointId, EndpointSnapshot},
    service::PortOptions,
    table::ServiceTable,
};
pub use cluster::{ClusterState, PodPolicies};
pub use dns::{
    lookups::{DnsMetrics, DnsReporting},
    server::DnsHandle,
};
pub use handover::{key::HandoverKey, receiver::Handover};
pub use identity::{
    credentials::{Credentials, TrustBundle},
    peers::{PeerMap, Peers},
    store::TlsState,
};
pub use inbound::{
    config::{InboundConfig, InboundPhase},
    deliver::DeliveryTableRequest,
};
pub use kernel_path::{counts::KernelConnections, ports::KernelPorts, sampler::SamplerHandle};
pub use long_lived::LongLivedKind;
pub use outbound::connection::CONNECTION_LOG;
pub use pod_calls::PodCalls;
pub use pod_records::PodRecords;
pub use quota::NodeQuota;
pub use sync::{Publisher, Subscriber};
pub use telemetry::{
    metrics::{pods::PodCollector, services::ServiceCollector},
    requests::RequestWatchers,
    tap::{
        events::{Decision, Event, Finding, Lookup, json_line},
        findings::{FindingLog, FindingSender},
        flow_log::FlowLogHandle,
        observer::FlowObserver,
        taps::{TapFilter, Taps},
    },
    trace::{Span, Tracer},
};
pub use worker::{InboundHandle, OutboundHandle, WorkerContext, Workers};
pub use workload::Workload;

/// The pure parts that the fuzz targets and the micro-benchmarks run by themselves.
#[doc(hidden)]
pub mod testing {
    pub use crate::{
        balance::ewma::{PeakEwma, choose},
        detect::{DetectedProtocol, is_http2_settings},
        http1::{
            framing::Framing,
            head::{Head, has_request_come, request, response},
        },
    };

    /// Where a request ends on a port with routes. None if it is refused there.
    pub fn routed_framing(bytes: &[u8]) -> Option<Framing> {
        crate::http1::routed::read(bytes, |request| request.head.framing).ok()
    }
}
