//! Which ConfigMaps the check needs from a live cluster.
//!
//! That depends on the objects read so far: kube-proxy's DaemonSet names its own, for example.

use std::collections::BTreeSet;

use rhumb_destination_core::Name;

use crate::{data_plane, inventory::Inventory, linkerd, masquerade, scope::Scope};

impl Inventory {
    /// The ConfigMaps to ask for by name, since listing them all would read far too much.
    pub fn config_maps_wanted(&self, scope: Scope) -> BTreeSet<Name> {
        let beside = |name: &Name, map: &str| Name::new(name.namespace(), map);
        let mut wanted = BTreeSet::from_iter(data_plane::config_maps(self));
        wanted.extend(linkerd::control_plane(self).map(|name| beside(name, "linkerd-config")));
        wanted.extend(self.all("Deployment").map(|(name, _)| beside(name, "rhumb-destination")));
        wanted.extend(
            masquerade::AKS_CONFIG_MAPS
                .map(Name::from)
                .into_iter()
                .filter(|_| masquerade::has_aks_agent(self)),
        );
        wanted
            .extend((self.platform() == Some("eks")).then(|| "kube-system/amazon-vpc-cni".into()));
        wanted.retain(|_| scope == Scope::Everything);
        wanted
    }
}
