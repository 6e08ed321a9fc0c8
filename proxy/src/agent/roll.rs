//! Which pods should be enrolled, and where their network namespaces are.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    net::IpAddr,
    os::unix::fs::MetadataExt,
    path::PathBuf,
};

use rhumb_capture::{
    Netns,
    cni::{CniAddRequest, HoldList},
};
use rhumb_destination::{Membership, Name, Pod, Settings, Snapshot};

pub(super) struct Roll {
    /// The pods named on the command line.
    pub(super) named: BTreeMap<Name, PathBuf>,
    /// The flags in force, which can take every pod out.
    pub(super) settings: Settings,
    /// Where the runtime mounts pods' namespaces, if labels count.
    folder: Option<PathBuf>,
    /// rhumb's own namespace. Holding the destination service would leave nobody to release it.
    own_namespace: Option<String>,
    /// The addresses of each namespace in the folder, by its path and inode.
    addresses: BTreeMap<(PathBuf, u64), Vec<IpAddr>>,
}

/// The pods that should be enrolled or observed.
#[derive(Default)]
pub(super) struct Wanted {
    pub(super) found: BTreeMap<Name, PathBuf>,
    /// Those that have an address, by which no namespace can be found for sure.
    pub(super) lost: Vec<Name>,
    /// Those of either that are only to be observed.
    pub(super) observed: BTreeSet<Name>,
}

impl Roll {
    pub(super) fn new(
        named: BTreeMap<Name, PathBuf>,
        folder: Option<PathBuf>,
        own_namespace: Option<String>,
    ) -> Self {
        Self {
            named,
            settings: Settings::default(),
            folder,
            own_namespace,
            addresses: BTreeMap::new(),
        }
    }

    /// What labels make of the pod.
    pub(super) fn membership(&self, snapshot: &Snapshot, pod: &Pod) -> Membership {
        let counts =
            self.folder.is_some() && self.own_namespace.as_deref() != Some(pod.name.namespace());
        if counts { snapshot.membership(&self.settings, pod) } else { Membership::Out }
    }

    /// Whether labels put the pod in the mesh.
    pub(super) fn selects(&self, snapshot: &Snapshot, pod: &Pod) -> bool {
        self.membership(snapshot, pod) == Membership::Enrolled
    }

    /// `arrivals` are the CNI plugin's records, which outrank addresses.
    pub(super) fn wanted<'a>(
        &mut self,
        snapshot: &Snapshot,
        local: impl Iterator<Item = &'a Pod>,
        mut arrivals: Vec<CniAddRequest>,
        host_netns: &Netns,
    ) -> Wanted {
        for CniAddRequest { netns, .. } in &mut arrivals {
            // The runtime's path to the folder need not be the agent's.
            let mounted =
                self.folder.as_ref().zip(netns.file_name()).map(|(folder, name)| folder.join(name));
            *netns = mounted.filter(|path| path.exists()).unwrap_or(netns.clone());
        }
        if self.settings.disabled {
            return Wanted::default();
        }
        let is_observed = |pod: &Name| {
            let pod = snapshot.pod(pod);
            pod.is_some_and(|pod| snapshot.membership(&self.settings, pod) == Membership::Observe)
        };
        let observed = self.named.keys().filter(|pod| is_observed(pod)).cloned().collect();
        let mut wanted = Wanted { found: self.named.clone(), lost: Vec::new(), observed };
        let mut scanned = false;
        for pod in local.filter(|pod| !pod.finished && !pod.host_network) {
            match self.membership(snapshot, pod) {
                _ if self.named.contains_key(&pod.name) => continue,
                Membership::Out => continue,
                Membership::Observe => drop(wanted.observed.insert(pod.name.clone())),
                Membership::Enrolled => {}
            }
            if let Some(arrival) =
                arrivals.iter().rfind(|arrival| is_of(arrival, pod) && arrival.netns.exists())
            {
                wanted.found.insert(pod.name.clone(), arrival.netns.clone());
                continue;
            }
            let Some(&address) = pod.addresses.first() else { continue };
            if !std::mem::replace(&mut scanned, true) {
                self.scan(host_netns);
            }
            // The API goes on showing an address that a pod has lost, and another may have it now.
            let mut claims = snapshot.pods_in(address..=address);
            let is_own = claims.all(|(_, other)| {
                other.name == pod.name || (other.terminating && !pod.terminating)
            });
            let is_free = |path: &PathBuf| arrivals.iter().all(|arrival| arrival.netns != *path);
            match self
                .addresses
                .iter()
                .find(|((path, _), has)| is_own && has.contains(&address) && is_free(path))
            {
                Some(((path, _), _)) => drop(wanted.found.insert(pod.name.clone(), path.clone())),
                None if pod.terminating => {}
                None => wanted.lost.push(pod.name.clone()),
            }
        }
        wanted
    }

    /// Whom the plugin should hold when no agent can say.
    pub(super) fn hold_list<'a>(
        &self,
        snapshot: &Snapshot,
        local: impl Iterator<Item = &'a Pod>,
    ) -> HoldList {
        let labelled = snapshot
            .namespaces()
            .filter(|namespace| namespace.membership(&self.settings) == Membership::Enrolled);
        let mut hold_list = HoldList {
            namespaces: labelled.map(|namespace| namespace.name.to_string()).collect(),
            ..HoldList::default()
        };
        // The agent finds the destination service by name, so it must never hold the cluster DNS.
        let is_holdable = |namespace: &str| {
            namespace != "kube-system" && Some(namespace) != self.own_namespace.as_deref()
        };
        hold_list.namespaces.retain(|namespace| is_holdable(namespace));
        for pod in local.filter(|pod| is_holdable(pod.name.namespace())) {
            let held = self.selects(snapshot, pod);
            if held != hold_list.namespaces.contains(pod.name.namespace()) {
                hold_list.pods.insert(pod.name.to_string(), held);
            }
        }
        hold_list
    }

    /// Forgets the namespaces' addresses, so that they are read again.
    pub(super) fn forget(&mut self) {
        self.addresses.clear();
    }

    fn scan(&mut self, host_netns: &Netns) {
        let mut known = std::mem::take(&mut self.addresses);
        for entry in
            self.folder.iter().filter_map(|folder| fs::read_dir(folder).ok()).flatten().flatten()
        {
            let Ok(key) = fs::metadata(entry.path()).map(|target| (entry.path(), target.ino()))
            else {
                continue;
            };
            let read = || Netns::open(&key.0).and_then(|netns| netns.addresses(host_netns)).ok();
            if let Some(addresses) =
                known.remove(&key).filter(|addresses| !addresses.is_empty()).or_else(read)
            {
                self.addresses.insert(key, addresses);
            }
        }
    }
}

/// Whether this is the pod that arrived, and not an earlier one of the same name.
pub(super) fn is_of(arrival: &CniAddRequest, pod: &Pod) -> bool {
    arrival.pod == pod.name.as_str()
        && arrival.uid.as_deref().is_none_or(|uid| pod.uid == uid.into())
}
