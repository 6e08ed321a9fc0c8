//! One enrolled pod, as the workers know it.
//!
//! A socket stays in the network namespace where it was made. So the agent needs no process in the pod:
//! it steps into the pod's namespace to make each socket, and the server sees the pod's own address.

use std::{
    io,
    net::IpAddr,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Instant,
};

use arc_swap::{ArcSwap, ArcSwapOption};
use rhumb_capture::{Netns, UPSTREAM_MARK};
use rhumb_destination_core::Name;
use rhumb_policy::Identity;

use crate::{
    identity::{peers::Peers, store::TlsState},
    long_lived::LongLived,
    net::app_socket::AppSockets,
    pod_calls::PodCalls,
    pod_records::{PodRecord, PodRecords},
    quota::{Limit, Need, Permit, PodQuota, Resource},
};

/// A pod's network namespace, and the netlink sockets for its rules, its socket options, its flow log, its flow
/// counts and its DNS answers.
const STANDING_DESCRIPTORS: u32 = 7;

/// A pod, shared by the control loop and every worker.
pub struct Workload {
    /// Its namespace and name.
    pub name: Name,
    /// Its network namespace.
    pub netns: Netns,
    /// Its certificate.
    pub tls: Arc<TlsState>,
    /// The addresses of its interfaces.
    pub addresses: ArcSwap<Vec<IpAddr>>,
    /// Whether it has the nftables table that delivering an mTLS connection to it needs.
    pub has_delivery_table: AtomicBool,
    /// When it was last given an alias in a DNS answer.
    pub last_alias_at: ArcSwapOption<Instant>,
    /// The connections that it has made and that would outlast a drain.
    pub long_lived: LongLived,
    /// What the workers have carried for it.
    pub calls: Arc<PodCalls>,
    pub(crate) quota: Arc<PodQuota>,
    _standing: Permit,
    _record: Arc<PodRecord>,
    pub(crate) sockets: AppSockets,
    peers: Arc<Peers>,
    /// Whether it calls with mTLS the pods that accept it.
    mtls_enabled: AtomicBool,
}

impl Workload {
    /// A pod that has no addresses yet, and calls in plaintext.
    pub fn new(
        name: Name,
        netns: Netns,
        host_netns: &Netns,
        records: &PodRecords,
        peers: Arc<Peers>,
    ) -> io::Result<Self> {
        let sockets = netns.run_in(host_netns, AppSockets::open).map_err(io::Error::other)??;
        let record = records.of(&name, netns.id());
        Ok(Self {
            name,
            netns,
            sockets,
            tls: record.tls.clone(),
            addresses: ArcSwap::default(),
            has_delivery_table: AtomicBool::new(false),
            last_alias_at: ArcSwapOption::empty(),
            long_lived: LongLived::default(),
            calls: Arc::default(),
            quota: record.quota.clone(),
            _standing: record.quota.count(Resource::StandingDescriptors, STANDING_DESCRIPTORS),
            _record: record,
            peers,
            mtls_enabled: AtomicBool::new(false),
        })
    }

    /// Sets whether the pod's new connections use mTLS, to the pods that accept it.
    pub fn set_mtls_enabled(&self, is_enabled: bool) {
        self.mtls_enabled.store(is_enabled, Relaxed);
    }

    /// Whether they do.
    pub fn has_mtls(&self) -> bool {
        self.mtls_enabled.load(Relaxed)
    }

    /// Who must answer when this pod calls `address`. None if the call is plaintext.
    pub(crate) fn expected_peer(&self, address: IpAddr) -> Option<Identity> {
        if !self.has_mtls() {
            return None;
        }
        // What a pod sends to itself never leaves it, and never meets its inbound rules.
        self.peers.at(address).filter(|_| !self.addresses.load().contains(&address))
    }

    /// Makes a socket inside the pod, marked so that the pod's rules do not redirect it to the agent.
    ///
    /// The calling thread stays in the pod's namespace afterwards, so this is only for workers.
    pub(crate) fn socket(
        &self,
        make: impl FnOnce() -> io::Result<socket2::Socket>,
    ) -> io::Result<socket2::Socket> {
        self.marked_socket(UPSTREAM_MARK, make)
    }

    pub(crate) fn marked_socket(
        &self,
        mark: u32,
        make: impl FnOnce() -> io::Result<socket2::Socket>,
    ) -> io::Result<socket2::Socket> {
        if !self.quota.check(self.quota.has_room(Need::Upstream), Limit::Descriptors) {
            return Err(io::Error::other(
                "the pod has used up its share of the agent's descriptors",
            ));
        }
        self.netns.enter_sticky()?;
        let socket = make()?;
        socket.set_mark(mark)?;
        Ok(socket)
    }
}
