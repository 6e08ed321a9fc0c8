//! Who the two ends of a connection are, whether it is encrypted, and whether it is let in.
//!
//! [`super::address`] adds this to its explanation. The answers come from [`crate::authz`], as the
//! agent's do.

use std::{
    collections::BTreeSet,
    net::{IpAddr, Ipv4Addr, SocketAddr},
};

use rhumb_policy::MtlsMode;

use super::explanation::Explanation;
use crate::{
    annotations::Membership, authz::Decision, classify::Disposition, object::Pod,
    settings::Settings, snapshot::Snapshot, status::EnrolmentStatus,
};

/// The most reasons given, where a Service's endpoints differ.
const MAX_REASONS: usize = 3;

/// A word, and the reason for it.
type Finding = (&'static str, String);

#[derive(Clone, Copy)]
pub(crate) struct SecurityCheck<'a> {
    pub(crate) snapshot: &'a Snapshot,
    pub(crate) settings: &'a Settings,
    pub(crate) client: Option<&'a Pod>,
    pub(crate) path: Disposition,
}

impl SecurityCheck<'_> {
    /// Adds what holds for a TCP connection that ends at one of `servers`.
    pub(crate) fn add_to(self, explanation: &mut Explanation, servers: &[SocketAddr]) {
        let uri = |pod: &Pod| Some(pod.identity.as_ref()?.uri(&self.settings.trust_domain));
        let pod_at = |server: &SocketAddr| self.snapshot.pod_at(server.ip()).map(|pod| &**pod);
        let identities: BTreeSet<_> = servers.iter().filter_map(pod_at).filter_map(uri).collect();
        explanation.server_identities = identities.into_iter().collect();
        let Some(client) = self.client.filter(|_| !servers.is_empty()) else { return };
        explanation.client_identity = uri(client);
        if self.path == Disposition::Sidecar {
            let why = format!("{} is in another mesh, which decides that", client.name);
            (explanation.client_identity, explanation.server_identities) = (None, Vec::new());
            (explanation.encryption, explanation.encryption_reason) =
                (Some("sidecar".into()), Some(why));
            return;
        }
        let (encryption, authorization) = (servers.iter())
            .map(|server| {
                let plaintext_reason = self.plaintext_reason(client, pod_at(server));
                let verdict =
                    self.verdict(client, plaintext_reason.is_none(), pod_at(server), *server);
                let mtls = || ("mtls", "both pods accept it".into());
                (plaintext_reason.map_or_else(mtls, |why| ("plaintext", why)), verdict)
            })
            .unzip();
        (explanation.encryption, explanation.encryption_reason) = summary(encryption);
        (explanation.authorization, explanation.authorization_reason) = summary(authorization);
    }

    /// Why the connection is not mTLS, if it is not.
    fn plaintext_reason(self, client: &Pod, server: Option<&Pod>) -> Option<String> {
        let Some(server) = server else { return Some("the endpoint is not a pod".into()) };
        let of_pod = |pod: &Pod| match pod.name.namespace() {
            _ if self.snapshot.has_other_mesh(&pod.name) => {
                Some(format!("{} is in another mesh", pod.name))
            }
            _ if !self.is_enrolled(pod) => Some(format!("{} is not enrolled", pod.name)),
            namespace if self.snapshot.asked_mode(self.settings, namespace) == MtlsMode::Off => {
                Some(format!("mTLS is off in namespace {namespace}"))
            }
            _ if pod.mtls_peer().is_none() => Some(format!("{} holds no certificate", pod.name)),
            _ => None,
        };
        of_pod(client).or_else(|| of_pod(server)).or_else(|| {
            // A socket balancer turns the call into one to a pod's own address, and the agent carries those.
            let is_left = self.path == Disposition::KubeProxy
                && !self.snapshot.has_socket_balancer(&client.name);
            is_left.then(|| "the agent does not carry it".into())
        })
    }

    fn verdict(self, client: &Pod, mtls: bool, server: Option<&Pod>, at: SocketAddr) -> Finding {
        let Self { snapshot, settings, .. } = self;
        let Some(server) = server.filter(|pod| self.is_enrolled(pod)) else {
            return ("allowed", "the receiver is not enrolled, so nothing is enforced".into());
        };
        if snapshot.has_other_mesh(&server.name) {
            return (
                "allowed",
                "the receiver is in another mesh, so rhumb enforces nothing".into(),
            );
        }
        let inbound = snapshot.asked_inbound(settings, &server.name, &server.node);
        let node = snapshot.node(&client.node).filter(|_| client.host_network);
        let source = (client.addresses.iter().chain(node.iter().flat_map(|node| &node.addresses)))
            .find(|address| address.is_ipv4() == at.is_ipv4())
            .map_or(IpAddr::from(Ipv4Addr::UNSPECIFIED), |address| *address);
        let decision =
            inbound.authorize(client.identity.as_ref().filter(|_| mtls), source, at.port());
        let word = match decision {
            Decision::Allowed => "allowed",
            Decision::Audited(_) => "audited",
            Decision::Refused(_) => "refused",
        };
        (word, inbound.describe(&decision, at.port()))
    }

    /// A pod that `--pod` names has no label, only the status that its agent reports.
    fn is_enrolled(self, pod: &Pod) -> bool {
        let is_reported =
            matches!(pod.enrolment(), Some(EnrolmentStatus::Enrolled | EnrolmentStatus::ByName));
        let is_labelled = self.snapshot.membership(self.settings, pod) == Membership::Enrolled;
        !self.settings.disabled && pod.skip_reason().is_none() && (is_labelled || is_reported)
    }
}

fn summary(findings: BTreeSet<Finding>) -> (Option<String>, Option<String>) {
    let words: BTreeSet<_> = findings.iter().map(|(word, _)| *word).collect();
    let first_reason = |word: &&str| {
        let (_, reason) = findings.iter().find(|(other, _)| other == word)?;
        Some(format!("{word} where {reason}"))
    };
    let (word, reasons): (_, Vec<_>) = match words.first().filter(|_| words.len() == 1) {
        Some(word) => {
            (*word, findings.iter().take(MAX_REASONS).map(|(_, why)| why.clone()).collect())
        }
        None => ("mixed", words.iter().filter_map(first_reason).collect()),
    };
    (Some(word.into()), Some(reasons.join("; ")))
}
