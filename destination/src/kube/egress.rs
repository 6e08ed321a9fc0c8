//! Follows EgressPolicies, and writes their status: the addresses for the firewall team, and each gateway's health.
//!
//! Only a node knows its own addresses, and which gateways answer it. What agents report of that is kept in the
//! status too, so that every replica of the destination service sees it.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

use kube::api::{ApiResource, DynamicObject, Patch, PatchParams};
use rhumb_destination_core::{
    EGRESS_KIND, EgressPolicy, EgressSet, GatewayFinding, GatewayUpdate, Name, Snapshot,
};
use rhumb_policy::EgressSpec;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{
    api::{Api, Error, call},
    condition::Condition,
    events::unless_gone,
    resources,
    watch::{Event, name_of},
};

const MAX_FAULT_BYTES: usize = 512;

/// What rhumb has made of the policy.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Status {
    /// Accepted says whether the spec is in force. Ready says whether every call has a way out. Conflicted says
    /// whether another policy wins a range that this one has too.
    conditions: Vec<Condition>,
    /// The source addresses to allow in the company's firewalls.
    addresses: Vec<String>,
    /// The nodes that nodeSelector selects.
    gateways: Vec<GatewayStatus>,
    /// The last spec that was accepted. It stays in force while a later one is refused.
    in_force: Option<EgressSpec>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
struct GatewayStatus {
    node: String,
    addresses: Vec<String>,
    /// Healthy, Pending, Draining, Failed, Unreachable or NotReady.
    health: String,
    message: String,
}

/// A policy as it stands in the API.
pub(crate) struct EgressRecord {
    name: Name,
    object: Value,
    status: Status,
    wanted: Result<EgressSpec, String>,
}

/// Every policy, and every Node's labels.
#[derive(Default)]
pub(crate) struct EgressPolicies {
    pub(crate) set: EgressSet,
    records: BTreeMap<Name, EgressRecord>,
    /// The ties that each policy loses.
    ties: BTreeMap<String, Vec<String>>,
}

/// What one policy's status should become.
#[derive(Clone, PartialEq)]
pub(crate) struct EgressWrite {
    name: Name,
    status: Status,
    /// The nodes that have a report, and are gateways no more.
    former_gateways: Vec<String>,
}

pub(crate) fn resource() -> ApiResource {
    resources::own(EGRESS_KIND)
}

impl EgressRecord {
    pub(crate) fn read((): (), mut object: DynamicObject) -> Option<Self> {
        object.metadata.managed_fields = None;
        let name = name_of(&object);
        let object = serde_json::to_value(object).ok()?;
        let status = Status::deserialize(&object["status"]).unwrap_or_default();
        let wanted = EgressPolicy::read_spec(&object).map_err(|error| error.to_string());
        Some(Self { name, object, status, wanted })
    }

    fn status(&self, policy: Option<&EgressPolicy>, ties: &[String]) -> Status {
        let generation = self.object["metadata"]["generation"].as_i64().unwrap_or_default();
        let condition = |kind, holds, reason, message| {
            Condition::new(kind, holds, reason, message).after(&self.status.conditions, generation)
        };
        let accepted = match (&self.wanted, policy) {
            (Ok(_), _) => condition("Accepted", true, "InForce", String::new()),
            (Err(why), Some(_)) => condition(
                "Accepted",
                false,
                "Refused",
                format!("{why}; the last good spec stays in force"),
            ),
            (Err(why), None) => condition(
                "Accepted",
                false,
                "Refused",
                format!("{why}; until then it takes no call"),
            ),
        };
        let Some(policy) = policy else {
            return Status { conditions: vec![accepted], ..Status::default() };
        };
        let ready = match policy.why_refusing() {
            Some(why) => condition("Ready", false, "NoWayOut", why),
            None => condition("Ready", true, "Serving", String::new()),
        };
        let conflicted = match ties {
            [] => condition("Conflicted", false, "NoTies", String::new()),
            _ => condition("Conflicted", true, "SameRange", ties.join("\n")),
        };
        let texts = |addresses: &mut dyn Iterator<Item = &IpAddr>| {
            addresses.map(IpAddr::to_string).collect()
        };
        let gateways = policy.gateways.iter().map(|gateway| {
            let (health, message) = gateway.health();
            let addresses = texts(&mut gateway.sources.iter());
            GatewayStatus {
                node: gateway.node.to_string(),
                addresses,
                health: health.as_str().into(),
                message,
            }
        });
        Status {
            conditions: vec![accepted, ready, conflicted],
            addresses: texts(&mut policy.sources().iter()),
            gateways: gateways.collect(),
            in_force: Some(policy.spec.clone()),
        }
    }
}

impl EgressPolicies {
    pub(crate) fn apply(&mut self, event: Event<EgressRecord>) {
        match event {
            Event::Alive | Event::Failed(_) => {}
            Event::Put(record) => self.put(record),
            Event::Deleted(name) => _ = self.records.remove(&name),
            Event::Listed(records) => {
                self.records.clear();
                records.into_iter().for_each(|record| self.put(record));
            }
        }
        self.set.retain(|name| self.records.contains_key(&name.into()));
    }

    /// A policy that is edited into a bad form keeps its last good one. Dropping it would change its pods' address.
    fn put(&mut self, record: EgressRecord) {
        let last_good =
            || self.set.spec(record.name.as_str()).or(record.status.in_force.as_ref()).cloned();
        if let Some(spec) = record.wanted.clone().ok().or_else(last_good) {
            self.set.put(&record.object, spec);
        }
        self.records.insert(record.name.clone(), record);
    }

    /// Call it when the snapshot has changed.
    pub(crate) fn find_ties(&mut self, snapshot: &Snapshot) {
        self.ties.clear();
        for (loser, tie) in snapshot.egress_ties(snapshot.pods().map(|pod| &**pod)) {
            self.ties.entry(loser.into()).or_default().push(tie);
        }
    }

    /// The statuses that differ from what the API has.
    pub(crate) fn due(&self, snapshot: &Snapshot) -> Vec<EgressWrite> {
        let write = |record: &EgressRecord| {
            let policy = snapshot.egress_policy(record.name.as_str()).map(|policy| &**policy);
            let status = record
                .status(policy, self.ties.get(record.name.as_str()).map_or(&[], Vec::as_slice));
            let reported = record.object["status"]["reports"]
                .as_object()
                .into_iter()
                .flat_map(|all| all.keys());
            let former =
                reported.filter(|node| policy.is_none_or(|policy| policy.gateway(node).is_none()));
            let former_gateways = Vec::from_iter(former.cloned());
            (status != record.status || !former_gateways.is_empty()).then(|| EgressWrite {
                name: record.name.clone(),
                status,
                former_gateways,
            })
        };
        self.records.values().filter_map(write).collect()
    }
}

impl EgressWrite {
    pub(crate) async fn send(self, api: &Api) -> Result<(), Error> {
        api.apply_status(&resource(), &self.name, json!(self.status)).await?;
        let removals =
            BTreeMap::from_iter(self.former_gateways.iter().map(|node| (node, Value::Null)));
        if removals.is_empty() {
            Ok(())
        } else {
            api.patch_reports(self.name.as_str(), json!(removals)).await
        }
    }
}

impl Api {
    /// Records what the agent on `node` has found, if that is for it to say and is not known yet.
    pub(crate) async fn report_gateway(
        &self,
        snapshot: &Snapshot,
        node: &str,
        update: &GatewayUpdate,
    ) -> Result<(), Error> {
        let Some(patch) = report_patch(snapshot, node, update) else { return Ok(()) };
        self.patch_reports(&update.policy, json!({update.gateway.as_str(): patch})).await
    }

    async fn patch_reports(&self, policy: &str, reports: Value) -> Result<(), Error> {
        let policies = kube::Api::<DynamicObject>::all_with(self.0.clone(), &resource());
        let patch = Patch::Merge(json!({"status": {"reports": reports}}));
        unless_gone(call(policies.patch_status(policy, &PatchParams::default(), &patch)).await)
    }
}

fn report_patch(snapshot: &Snapshot, node: &str, update: &GatewayUpdate) -> Option<Value> {
    let policy = snapshot.egress_policy(&update.policy)?;
    let gateway = policy.gateway(&update.gateway)?;
    let witness = gateway.report.unreachable_from.as_deref();
    match &update.finding {
        GatewayFinding::Own { sources, fault } if gateway.node == node => {
            let fault =
                fault.as_deref().map(|text| &text[..text.floor_char_boundary(MAX_FAULT_BYTES)]);
            let sources = BTreeSet::from_iter(policy.sources_among(sources, &gateway.addresses));
            Some(json!({"sources": sources, "fault": fault}))
        }
        GatewayFinding::Answers(false) if witness.is_none() => {
            Some(json!({"unreachableFrom": node}))
        }
        GatewayFinding::Answers(true) if witness == Some(node) => {
            Some(json!({"unreachableFrom": null}))
        }
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use rhumb_destination_core::{Change, Kind, NodeFacts};

    use super::*;

    fn cluster(policies: &mut EgressPolicies, objects: &[Value]) -> Snapshot {
        let mut snapshot = Snapshot::default();
        for (name, address) in [("a", "10.224.90.11"), ("b", "10.224.90.12"), ("c", "10.224.90.13")]
        {
            let node = json!({"metadata": {"name": name, "labels": {"egress": name}}, "status": {"addresses": [{"address": address}]}});
            snapshot.apply(Change::Put(Kind::Node.decode(&node).unwrap()));
            policies.set.set_node(&name.into(), Some(NodeFacts::read(&node)));
        }
        for object in objects {
            policies.apply(Event::Put(
                EgressRecord::read((), serde_json::from_value(object.clone()).unwrap()).unwrap(),
            ));
        }
        for change in policies.set.changes(&snapshot) {
            snapshot.apply(change);
        }
        snapshot
    }

    fn shop(status: &Value) -> Value {
        let gateway = json!({"nodeSelector": {"matchLabels": {"egress": "a"}}, "sourceCIDRs": ["10.224.90.32/30"]});
        json!({"metadata": {"name": "shop"}, "spec": {"to": ["10.1.0.0/16"], "gateway": gateway}, "status": status})
    }

    #[test]
    fn a_node_reports_only_its_own_addresses_and_takes_back_only_its_own_word() {
        let snapshot = cluster(
            &mut EgressPolicies::default(),
            &[shop(&json!({"reports": {"a": {"unreachableFrom": "b"}}}))],
        );
        let patch = |node, finding| {
            report_patch(
                &snapshot,
                node,
                &GatewayUpdate { policy: "shop".into(), gateway: "a".into(), finding },
            )
        };
        let own = || GatewayFinding::Own {
            sources: vec![[10, 9, 9, 9].into(), [10, 224, 90, 33].into()],
            fault: None,
        };
        assert_eq!(patch("a", own()), Some(json!({"sources": ["10.224.90.33"], "fault": null})));
        assert_eq!(patch("b", own()), None);
        assert_eq!(
            patch("b", GatewayFinding::Answers(true)),
            Some(json!({"unreachableFrom": null}))
        );
        assert_eq!(patch("c", GatewayFinding::Answers(true)), None);
        assert_eq!(patch("c", GatewayFinding::Answers(false)), None);
    }

    #[test]
    fn only_the_loser_of_a_tie_is_conflicted() {
        let mut rival = shop(&Value::Null);
        rival["metadata"]["name"] = json!("till");
        let mut policies = EgressPolicies::default();
        let mut snapshot = cluster(&mut policies, &[shop(&Value::Null), rival]);
        let pod = json!({"metadata": {"name": "test", "namespace": "shop"}, "spec": {"nodeName": "b"}, "status": {"podIP": "10.244.0.2"}});
        snapshot.apply(Change::Put(Kind::Pod.decode(&pod).unwrap()));
        policies.find_ties(&snapshot);
        let writes = policies.due(&snapshot);
        let [winner, loser] = [0, 1].map(|index| &writes[index].status.conditions[2]);
        assert_eq!(
            [&winner.r#type, &winner.status, &loser.status],
            ["Conflicted", "False", "True"]
        );
        let tie = "EgressPolicy/shop and EgressPolicy/till both take 10.1.0.0/16";
        assert!(loser.message.starts_with(tie), "{loser:?}");
    }

    #[test]
    fn a_gateway_whose_node_has_gone_silent_is_not_ready() {
        let mut policies = EgressPolicies::default();
        let reported = json!({"reports": {"a": {"sources": ["10.224.90.33"]}}});
        let mut snapshot = cluster(&mut policies, &[shop(&reported)]);
        let node = json!({"metadata": {"labels": {"egress": "a"}}, "status": {"conditions": [{"type": "Ready", "status": "Unknown"}]}});
        policies.set.set_node(&"a".into(), Some(NodeFacts::read(&node)));
        for change in policies.set.changes(&snapshot) {
            snapshot.apply(change);
        }
        assert_eq!(policies.due(&snapshot)[0].status.gateways[0].health, "NotReady");
    }

    #[test]
    fn a_bad_edit_leaves_the_stored_spec_in_force_and_a_former_gateways_report_is_removed() {
        let good = shop(&Value::Null)["spec"].clone();
        let mut bad = shop(
            &json!({"inForce": good, "reports": {"a": {"sources": ["10.224.90.33"]}, "b": {}}}),
        );
        bad["spec"]["to"] = json!(["10.1.0.1/16"]);
        let mut policies = EgressPolicies::default();
        let snapshot = cluster(&mut policies, &[bad]);
        let [EgressWrite { status, former_gateways, .. }] = &policies.due(&snapshot)[..] else {
            panic!()
        };
        assert!(
            status.conditions[0].message.ends_with("the last good spec stays in force"),
            "{status:?}"
        );
        assert_eq!(
            (&status.addresses[..], &*status.gateways[0].health),
            (&["10.224.90.33".into()][..], "Healthy")
        );
        assert_eq!(former_gateways, &["b"]);
    }
}
