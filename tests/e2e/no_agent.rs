//! The destination service answers the lookups of pods that have no agent.

use std::process::Stdio;

use rhumb_sandbox::{Agent, Host, Overlap, Process, Service, Transport::Tcp};

use crate::{
    names::{DOMAIN, EXCLUSION, FOO, company, short},
    support::{eventually, rhumb, run},
};

const RELAY: ([u8; 4], u16) = ([10, 0, 0, 53], 8053);
const KEPT_PORT: &str = "-b 10.224.81.2#5300";

struct Network {
    overlap: Overlap,
    replica: Host,
    _nameserver: Process,
}

impl Network {
    fn new() -> Self {
        let (mut overlap, _nameserver) = company();
        let replica = overlap.cluster.pod("system/destination").unwrap();
        overlap.cluster.services.push(Service::new("destination", RELAY, [&replica]));
        overlap.cluster.publish().unwrap();
        Self { overlap, replica, _nameserver }
    }

    fn destination(&self, policy: &[&str]) -> Process {
        let mut command = rhumb();
        command.args(["destination", "--listen=0.0.0.0:8443", "--service=default/destination"]);
        command.args(["--dns=[::]:8053=10.1.0.2", "--locality-domain=zones.test"]).args(policy);
        command.arg("--manifests").arg(self.overlap.cluster.manifests());
        self.replica.spawn(command.stderr(Stdio::null())).unwrap()
    }

    fn agent(&self, flags: &[&str]) -> Agent {
        let Overlap { cluster, client, .. } = &self.overlap;
        let url = format!("http://{}:8443", self.replica.addresses[0]);
        let agent =
            Agent::start(rhumb(), cluster, &[client], &[&["--destination", &url], flags].concat())
                .unwrap();
        eventually("the service knows that the pod is enrolled", || {
            !self.asks_relay(client).is_empty()
        });
        agent
    }

    fn asks_relay(&self, pod: &Host) -> String {
        let answer = short(pod, "+time=1 -p 8053 @10.0.0.53 far.onprem");
        if answer.contains("10.1.0.2") { answer } else { String::new() }
    }

    /// Who answers at the address that a name has, over each transport. Empty where the lookup fails.
    fn reached(&self, name: &str) -> [String; 3] {
        let client = &self.overlap.client;
        ["+notcp", "+tcp", KEPT_PORT].map(|way| {
            let address =
                short(client, &format!("+time=2 {way} {name}")).parse::<std::net::IpAddr>();
            address.map(|address| client.ask(Tcp, (address, 80)).to_string()).unwrap_or_default()
        })
    }
}

#[test]
fn both_owners_are_reached_by_name_until_the_destination_service_has_gone_too() {
    for policy in [DOMAIN, EXCLUSION] {
        let network = Network::new();
        let client = &network.overlap.client;
        // Conntrack knows this port from before enrolment, as going straight to the nameserver.
        run(
            client,
            "nft",
            &[
                "table inet t { chain c { type filter hook output priority 0; ct state new accept; }; }",
            ],
        );
        assert_eq!(short(client, &format!("{KEPT_PORT} bar.onprem")), "10.0.121.215");
        let destination = network.destination(&policy);
        let agent = network.agent(&[]);
        let questions = [
            FOO,
            "bar.onprem",
            "-x 241.0.121.215",
            "+ignore many.onprem",
            "many.onprem",
            "none.onprem",
        ];
        let answers = || questions.map(|question| short(client, question).split(' ').count());
        let (with_agent, addresses) =
            (answers(), [FOO, "bar.onprem"].map(|name| short(client, name)));
        drop(agent);
        assert_eq!(network.reached("bar.onprem"), ["on-prem"; 3]);
        assert_eq!(network.reached(FOO), ["foo"; 3]);
        assert_eq!(
            (answers(), [FOO, "bar.onprem"].map(|name| short(client, name))),
            (with_agent, addresses)
        );
        // The service cannot tell what another nameserver would say.
        assert!(!short(client, "+time=1 @10.0.121.216 bar.onprem").contains("121.215"));
        drop(destination);
        assert_eq!(network.reached("bar.onprem"), [""; 3]);

        // The port is not tied to the service once rhumb has gone.
        let Overlap { cluster, .. } = &network.overlap;
        let pod = format!("--pod=shop/test={}", client.path().display());
        let folders = ["--cni-bin-dir=/nowhere", "--cni-conf-dir=/nowhere"];
        run(client, "nft", &["table ip t { chain c { type nat hook output priority 0; }; }"]);
        assert!(
            cluster
                .node
                .output(rhumb().args(["cleanup", &pod]).args(folders))
                .unwrap()
                .status
                .success()
        );
        assert_eq!(short(client, &format!("{KEPT_PORT} bar.onprem")), "10.0.121.215");
    }
}

#[test]
fn a_pod_that_is_not_enrolled_and_a_node_get_no_answer() {
    let network = Network::new();
    let (_destination, _agent) = (network.destination(&DOMAIN), network.agent(&[]));
    for way in ["+notcp", "+tcp"] {
        let ask =
            |host, address| short(host, &format!("+time=1 {way} -p 8053 @{address} bar.onprem"));
        let replica = network.replica.addresses[0];
        assert_eq!(ask(&network.overlap.client, replica), "241.0.121.215");
        for stranger in [&network.overlap.web[0].0, &network.overlap.cluster.node] {
            assert!(!ask(stranger, replica).contains("121.215"), "{}", stranger.name);
        }
    }
}

#[test]
fn refuse_and_forward_do_not_use_the_destination_service() {
    let network = Network::new();
    let _destination = network.destination(&DOMAIN);
    for (when_down, reached) in [("refuse", ""), ("forward", "foo")] {
        drop(network.agent(&["--dns-when-down", when_down]));
        assert_eq!(network.reached("bar.onprem"), [reached; 3]);
    }
}

#[test]
fn an_exclusion_that_is_removed_while_a_pod_has_no_agent_sends_no_call_to_the_wrong_host() {
    let network = Network::new();
    let Overlap { cluster, client, .. } = &network.overlap;
    let exclude = |cidr| {
        let spec = format!("spec: {{exclude: [{{cidr: {cidr}}}]}}");
        let policy = format!(
            "{{apiVersion: rhumb.dev/v1alpha1, kind: OutboundPolicy, metadata: {{name: p}}, {spec}}}"
        );
        cluster.write_manifest("policy.yaml", &policy).unwrap();
    };
    exclude("10.0.121.0/24");
    let _destination = network.destination(&[]);
    drop(network.agent(&[]));
    assert_eq!(network.reached(FOO), ["foo"; 3]);
    exclude("10.0.122.0/24");
    eventually("the service has the change", || short(client, FOO) != "242.0.121.215");
    assert_eq!(network.reached(FOO), [""; 3]);
    // The next agent brings the pod's rules up to date, and says so.
    drop(network.agent(&[]));
    assert_eq!(network.reached(FOO), ["foo"; 3]);
}

/// Its first request for a certificate goes unanswered, so the rest of the pod's rules wait for that.
#[test]
fn an_agent_that_takes_lookups_early_first_ends_the_exclusions_that_have_gone() {
    let network = Network::new();
    let Overlap { cluster, client, .. } = &network.overlap;
    let destination = network.destination(&[DOMAIN, EXCLUSION].concat());
    drop((network.agent(&[]), destination));
    let _destination = network.destination(&DOMAIN);
    // The service signs only for a pod that it knows, and waits for one that it does not.
    let mut command = rhumb();
    let url = format!("--destination=http://{}:8443", network.replica.addresses[0]);
    let pod = format!("--pod=shop/unlisted={}", client.path().display());
    let _agent = cluster
        .node
        .spawn(command.args(["agent", "--node-name=node1", &url, &pod]).stderr(Stdio::null()));
    eventually("it takes lookups", || run(client, "nft", &["list tables"]).contains("live_dns"));
    assert_eq!(network.reached(FOO), ["foo"; 3]);
}
