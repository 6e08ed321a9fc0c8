//! The forms in which either end of a call is named.

/// Stands for the hosts of a workload that has more than are listed.
pub(crate) const OTHER_HOSTS: &str = "(other hosts)";

/// What a name in a [`crate::Link`] stands for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Party<'a> {
    /// `shop/deploy/api`. Where the workload is unknown, its Service (`svc`) or ServiceAccount (`sa`) stands for it.
    Workload {
        /// `shop`.
        namespace: &'a str,
        /// `deploy`.
        kind: &'a str,
        /// `api`.
        name: &'a str,
    },
    /// `node/aks-3`: the node itself, a pod on its network, or a client that it has masqueraded.
    Node(&'a str),
    /// A domain name or an address.
    Host(&'a str),
}

impl<'a> Party<'a> {
    /// Reads a name.
    pub fn of(text: &'a str) -> Self {
        match text.split_once('/').map(|(first, rest)| (first, rest, rest.split_once('/'))) {
            Some((namespace, _, Some((kind, name)))) => Self::Workload { namespace, kind, name },
            Some((_, name, None)) => Self::Node(name),
            None => Self::Host(text),
        }
    }

    /// None for what is in no namespace.
    pub fn namespace(self) -> Option<&'a str> {
        match self {
            Self::Workload { namespace, .. } => Some(namespace),
            _ => None,
        }
    }
}
