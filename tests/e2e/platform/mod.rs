//! Other kernels, data planes and clouds. The ignored tests need a kernel that `make test-kernels` boots.

mod aks;
mod cilium;
mod ipvs;
mod kernel;
mod tunnel;

use std::{net::IpAddr, process::Command, time::Duration};

use rhumb_sandbox::{Agent, Host, Overlap};
use serde_json::Value;

use crate::{
    pki::Issuer,
    support::{metric, run},
};

const WEB_NAME: &str = "web.default.svc.cluster.local";

/// Enrols the client and the pods of `web`, with mTLS.
fn enrol_all(network: &Overlap, rhumb: Command, flags: &[&str]) -> Agent {
    let issuer = Issuer::new(&network.cluster, &format!("issuer{}", fastrand::u64(..))).flag();
    let pods: Vec<_> =
        [&network.client].into_iter().chain(network.web.iter().map(|(pod, _)| pod)).collect();
    Agent::start(rhumb, &network.cluster, &pods, &[&["--workers=1", &issuer], flags].concat())
        .unwrap()
}

/// Checks that the agent balances `web` by latency and calls it with mTLS. `fetch` gets a path 100 times on one
/// connection.
#[track_caller]
fn assert_balanced_with_mtls(network: &Overlap, agent: &Agent, fetch: impl Fn() -> String) {
    let count = |series| metric(agent, &network.cluster, series);
    let before = count("rhumb_requests_total");
    network.web[0].1.behave(Duration::from_secs(1), 200);
    let answers = fetch();
    network.web[0].1.behave(Duration::ZERO, 200);
    let from = |name: &str| answers.lines().filter(|line| line.starts_with(name)).count();
    assert_eq!((from("web-"), count("rhumb_requests_total") - before), (100, 100), "{answers}");
    assert!(from("web-0") <= 8 && (1..5).all(|n| from(&format!("web-{n}")) > 0), "{answers}");
    assert!(count("side=\"server\",resumed") >= 4);
}

fn fetch_hundred(pod: &Host, address: IpAddr) -> String {
    run(
        pod,
        "curl",
        &["-sS", &format!("http://{}/[1-100]", std::net::SocketAddr::new(address, 80))],
    )
}

fn shell(host: &Host, script: &str) -> String {
    run(host, "sh", &["-ec", script])
}

fn status_page(network: &Overlap, agent: &Agent) -> Value {
    serde_json::from_str(&agent.get(&network.cluster, "/status").unwrap().1).unwrap()
}

pub fn status_of(network: &Overlap, agent: &Agent, pod: &str) -> String {
    let page = status_page(network, agent);
    let listed = page["pods"].as_array().unwrap().iter().find(|listed| listed["name"] == pod);
    listed.map_or("", |listed| listed["status"].as_str().unwrap()).into()
}
