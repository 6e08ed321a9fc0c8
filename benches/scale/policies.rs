//! What large OutboundPolicies add to a change that has nothing to do with them.

use std::{
    net::{IpAddr, Ipv4Addr},
    process::Command,
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use ipnet::IpNet;
use rhumb_destination::{Name, Namespace, Node, Object, OutboundPolicy};
use rhumb_fixtures::{objects::deployment, traffic};
use rhumb_policy::{Cidr, MtlsMode, OutboundSpec, Selector};
use rhumb_sandbox::Result;

use crate::{
    Plan,
    measure::{milliseconds, quantile, time_until},
    report::Row,
    rig::{PORT, Rig, cluster, service_address},
};

const CHANGES: u32 = 15;
const JOINS: u32 = 200;

type NthChange<'a> = &'a dyn Fn(u32) -> Vec<Object>;

pub fn unrelated_change(plan: &Plan) -> Result<Vec<Row>> {
    let (cluster, pods, []) = cluster(plan.size(110), [])?;
    let rig = Rig::new(cluster, MtlsMode::Off)?;
    rig.put([policy("large", 0..plan.size(5000), None)])?;
    let agent = rig.agent(Command::new(&plan.rhumb), &pods, &[])?;
    let namespace = |n: u32| Namespace {
        name: format!("team-{n}").as_str().into(),
        labels: [("rhumb.dev/mesh".into(), "enabled".into())].into(),
        ..Namespace::default()
    };
    let kinds: [(&str, NthChange); 4] = [
        ("A new Service, median ms", &deployment),
        ("A new Node, median ms", &|n| vec![node(n)]),
        ("A new Namespace in the mesh, median ms", &|n| {
            vec![Object::Namespace(Arc::new(namespace(n)))]
        }),
        ("A new policy for other pods, median ms", &|n| {
            vec![policy(&format!("p{n}"), n..n + 1, Some("other"))]
        }),
    ];
    let applied = || rig.metric(&agent, "rhumb_updates_total");
    let mut rows = Vec::new();
    for (what, change) in kinds {
        let mut times = Vec::new();
        for n in 0..CHANGES {
            let before = applied()?;
            times.push(time_until(|| rig.put(change(n)), || Ok(applied()? > before))?);
        }
        rows.push(Row::new(what, quantile(&mut times, 0.5)).at_most(20.0));
    }
    Ok(rows)
}

pub fn node_joins(plan: &Plan) -> Result<Vec<Row>> {
    let (cluster, pods, [server]) = cluster(1, ["app"])?;
    let _serving = server.run(|| traffic::http1_server(PORT));
    let rig = Rig::new(cluster, MtlsMode::Off)?;
    rig.put((0..plan.size(600)).map(|n| policy(&format!("p{n}"), n..n + 1, None)))?;
    let agent = rig.agent(Command::new(&plan.rhumb), &pods, &["--workers=1"])?;
    let mut client = pods[0].http(service_address(0))?;
    client.get("/")?;
    let mut longest_wait = |change: &dyn Fn(u32) -> Result<()>| {
        let mut longest = Duration::ZERO;
        for n in 0..JOINS {
            change(n)?;
            for _ in 0..10 {
                let start = Instant::now();
                client.get("/")?;
                longest = longest.max(start.elapsed());
                thread::sleep(Duration::from_millis(1));
            }
        }
        Result::Ok(milliseconds(longest))
    };
    let at_rest = longest_wait(&|_| Ok(()))?;
    let before = rig.metric(&agent, "rhumb_updates_total")?;
    let joining = longest_wait(&|n| rig.put([node(n)]))?;
    Ok(vec![
        Row::new("The longest call on an open connection, ms", joining).at_most(20.0),
        Row::new("The same with no change, ms", at_rest),
        Row::new(
            "Updates applied meanwhile, for 200 Nodes",
            rig.metric(&agent, "rhumb_updates_total")? - before,
        ),
    ])
}

/// The address that range number `n` excludes. They are inside the Service range, and no two touch.
fn excluded(n: u32) -> Cidr {
    IpNet::from(IpAddr::from(Ipv4Addr::from(0x0a00_4000 + 2 * n))).into()
}

/// It selects the pods whose label `app` has this value, or else all.
pub fn policy(name: &str, ranges: std::ops::Range<u32>, app: Option<&str>) -> Object {
    let match_labels = app.map(|app| ("app".into(), app.into())).into_iter().collect();
    let spec = OutboundSpec {
        exclude: ranges.map(|n| excluded(n).into()).collect(),
        pod_selector: Selector { match_labels, ..Selector::default() },
        ..OutboundSpec::default()
    };
    Object::Policy(Arc::new(OutboundPolicy { name: Name::from(name), spec }))
}

fn node(n: u32) -> Object {
    let addresses = vec![Ipv4Addr::from(0x0ae1_0000 + n).into()];
    Object::Node(Arc::new(Node {
        name: format!("aks-{n}").as_str().into(),
        addresses,
        ..Node::default()
    }))
}
