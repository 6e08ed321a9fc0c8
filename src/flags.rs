//! Flags that several subcommands share.
//!
//! Each group is flattened into the subcommands that take it, so a flag has one name and one help text
//! everywhere.

use std::{path::PathBuf, str::FromStr, time::Duration};

use rhumb_destination::{
    AliasPrefixes, Authority, Feed, IssuerError, IssuerSource, Name, Problem, Settings, Trust,
    grpc::DestinationClient, kube::Access, masquerade,
};
use rhumb_policy::{Cidr, Domain, MtlsMode};

use crate::error::bad_input;

const DAY: Duration = Duration::from_secs(86_400);

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Output {
    Text,
    Json,
}

#[derive(clap::Args)]
pub struct ManifestsFlag {
    /// Read what `kubectl get -o yaml` or `-o json` wrote, in place of the current cluster
    #[arg(long, value_name = "FILE_OR_DIR")]
    pub manifests: Option<PathBuf>,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Source (by default, the current kubeconfig or service account)")]
pub struct SourceFlags {
    #[command(flatten)]
    pub files: ManifestsFlag,
    /// Ask a destination service, rhumb's control plane. Only its policy applies
    #[arg(long, value_name = "URL", conflicts_with_all = ["manifests", "PolicyFlags"])]
    destination: Option<String>,
    /// The certificate to trust for it, in PEM
    #[arg(long, value_name = "FILE", requires = "destination")]
    destination_ca: Option<PathBuf>,
    /// A ServiceAccount token to send to it
    #[arg(long, value_name = "FILE", requires = "destination")]
    token_file: Option<PathBuf>,
}

impl SourceFlags {
    pub fn is_given(&self) -> bool {
        self.files.manifests.is_some() || self.destination.is_some()
    }

    pub fn link(&self) -> anyhow::Result<Option<DestinationClient>> {
        let link = |url: &String| {
            DestinationClient::new(url, self.destination_ca.clone(), self.token_file.clone())
        };
        self.destination.as_ref().map(link).transpose().map_err(bad_input)
    }
}

#[derive(clap::Args)]
#[command(next_help_heading = "Policy (lists are repeatable or comma-separated)")]
pub struct PolicyFlags {
    /// The kill switch: take every pod out of the mesh, whatever its labels. That ends exclusions,
    /// mTLS and AuthorizationPolicies. Masquerade stays on
    #[arg(long)]
    disabled: bool,
    /// Addresses that lead out of the cluster, even where a Service has the same one. Enrolled pods
    /// then reach that Service only by name
    #[arg(long, value_name = "CIDR", value_delimiter = ',')]
    exclude_cidr: Vec<Cidr>,
    /// Domains whose names lead out of the cluster, even where a Service has the same address
    #[arg(long, value_name = "DOMAIN", value_delimiter = ',')]
    external_domain: Vec<Domain>,
    /// The domain of the cluster's own names [default: cluster.local]
    #[arg(long, value_name = "DOMAIN")]
    cluster_domain: Option<Domain>,
    /// Answer DNS names for a Service's pods in one zone: [POD.]SERVICE.NAMESPACE.ZONE.DOMAIN
    #[arg(long, value_name = "DOMAIN")]
    locality_domain: Option<Domain>,
    /// Masquerade as ip-masq-agent does, by its folder, file or ConfigMap manifest
    #[arg(long, value_name = "FILE_OR_DIR")]
    pub masquerade_config: Option<PathBuf>,
    /// Read the masquerade configuration from these ConfigMaps, which are watched through the API
    #[arg(long, value_name = "NS/NAME", value_delimiter = ',', conflicts_with_all = ["masquerade_config", "manifests"])]
    pub masquerade_config_map: Vec<Name>,
    /// off, permissive or strict, for namespaces with no rhumb.dev/mtls label [default: permissive]
    #[arg(long, value_name = "MODE")]
    mtls: Option<MtlsMode>,
    /// The domain in every SPIFFE ID [default: cluster.local]
    #[arg(long, value_name = "DOMAIN")]
    trust_domain: Option<Domain>,
    /// The Service range, where no ServiceCIDR object gives it
    #[arg(long, value_name = "CIDR", value_delimiter = ',')]
    service_cidr: Vec<Cidr>,
    /// The pod ranges, beside those that Nodes give
    #[arg(long, value_name = "CIDR", value_delimiter = ',')]
    cluster_networks: Vec<Cidr>,
    /// Accept exclusions that cover a whole Service range
    #[arg(long)]
    shadow_all_services: bool,
    /// Let outside hosts in the Service range see the pod's address, not the node's. They then need
    /// a route back to the pods
    #[arg(long)]
    keep_pod_address: bool,
    /// Get calls to outside hosts through where kube-proxy would refuse them. The risk: the node's
    /// firewall rules cannot match those calls by the host's real address,
    /// NetworkPolicy included
    #[arg(long)]
    cloak: bool,
    /// The range for external aliases, the substitute addresses that stand for outside hosts
    /// [default: 241.0.0.0/8,fd72:6875:6d62:241::/64]
    #[arg(long, value_name = "CIDR", value_delimiter = ',')]
    external_alias_prefix: Vec<Cidr>,
    /// The range for Service aliases, the substitute addresses that stand for excluded Services
    /// [default: 242.0.0.0/8,fd72:6875:6d62:242::/64]
    #[arg(long, value_name = "CIDR", value_delimiter = ',')]
    service_alias_prefix: Vec<Cidr>,
}

impl PolicyFlags {
    /// Adds the masquerade to a feed, if one is configured.
    pub async fn with_masquerade(&self, feed: Feed) -> anyhow::Result<Feed> {
        let source = match (&self.masquerade_config, &self.masquerade_config_map[..]) {
            (Some(path), _) => masquerade::Source::Path(path.clone()),
            (None, []) => return Ok(feed),
            (None, names) => masquerade::Source::ConfigMaps(
                Box::new(crate::kubeconfig::access().await.map_err(bad_input)?),
                names.into(),
            ),
        };
        Ok(masquerade::attach(feed, source)?)
    }

    pub fn settings(&self) -> anyhow::Result<Settings> {
        let cluster_domain =
            self.cluster_domain.clone().unwrap_or(Settings::default().cluster_domain);
        let services = format!("svc.{cluster_domain}");
        let clashes = |domain: &&Domain| {
            domain.covers(&services) || domain.as_str().ends_with(&format!(".{services}"))
        };
        if let Some(domain) = self.locality_domain.as_ref().filter(clashes) {
            return Err(bad_input(format!(
                "--locality-domain {domain} would take Services' own names, under {services}"
            )));
        }
        let mut alias_prefixes = AliasPrefixes::default();
        alias_prefixes.external.extend(&self.external_alias_prefix);
        alias_prefixes.service.extend(&self.service_alias_prefix);
        alias_prefixes
            .validate()
            .map_err(|error| bad_input(Problem::Aliases(error).to_string()))?;
        Ok(Settings {
            mtls: self.mtls.unwrap_or_default(),
            trust_domain: self.trust_domain.clone().unwrap_or(Settings::default().trust_domain),
            trust: Trust::default(),
            disabled: self.disabled,
            external_domains: self.external_domain.clone(),
            cluster_domain,
            locality_domain: self.locality_domain.clone(),
            masquerade: None,
            exclude: self.exclude_cidr.clone(),
            service_cidrs: self.service_cidr.clone(),
            cluster_networks: self.cluster_networks.clone(),
            alias_prefixes,
            shadow_all_services: self.shadow_all_services,
            keep_pod_address: self.keep_pod_address,
            cloak: self.cloak,
        })
    }
}

#[derive(clap::Args)]
#[command(next_help_heading = "Certificates")]
pub struct IssuerFlags {
    /// The issuer: a folder with tls.crt, tls.key and ca.crt, reloaded on change
    /// [default: one made at first start; with --manifests, at every start]
    #[arg(long, value_name = "DIR")]
    issuer: Option<PathBuf>,
    /// The roots to trust in place of ca.crt, in PEM, reloaded on change
    #[arg(long, value_name = "FILE")]
    trust_bundle: Option<PathBuf>,
    /// How long a pod's certificate lasts, such as 90s, 30m or 12h [default: 24h]
    #[arg(long, value_name = "DURATION", value_parser = lifetime)]
    certificate_lifetime: Option<Duration>,
}

impl IssuerFlags {
    pub fn authority(&self) -> Authority {
        Authority::new(self.certificate_lifetime.unwrap_or(DAY))
    }

    /// Makes `authority` a feed's signer. `cluster` is where to keep an issuer, if none is given.
    pub async fn attach(
        &self,
        authority: &Authority,
        feed: Feed,
        cluster: Option<(Access, Name)>,
    ) -> anyhow::Result<Feed> {
        let source = match (self.issuer.clone(), cluster, self.trust_bundle.clone()) {
            (Some(folder), _, bundle) => IssuerSource::Folder { folder, bundle },
            (None, Some((access, service)), bundle) => {
                IssuerSource::Secret { access: Box::new(access), service, bundle }
            }
            (None, None, None) => IssuerSource::Throwaway,
            (None, None, Some(_)) => return Err(bad_input("--trust-bundle needs --issuer")),
        };
        authority.attach(feed, source).await.map_err(|error| match error {
            IssuerError::Bad { .. } => bad_input(error),
            _ => error.into(),
        })
    }

    /// Gives an agent's feed a signer in this process, where its source calls for one.
    pub async fn attach_for_agent(
        &self,
        feed: Feed,
        source: &SourceFlags,
        policy: &PolicyFlags,
    ) -> anyhow::Result<Feed> {
        let has_issuer = self.issuer.is_some() || source.files.manifests.is_some();
        let any_given = self.issuer.is_some()
            || self.trust_bundle.is_some()
            || self.certificate_lifetime.is_some();
        match (&source.destination, policy.mtls) {
            (Some(_), _) if any_given => Err(bad_input(
                "with --destination that service signs, so give it the certificate flags instead",
            )),
            (Some(_), _) => Ok(feed),
            _ if has_issuer => self.attach(&self.authority(), feed, None).await,
            (_, mode) if any_given || mode.is_some_and(|mode| mode != MtlsMode::Off) => {
                Err(bad_input("an agent that reads the cluster itself needs --issuer for mTLS"))
            }
            _ => {
                tracing::warn!("with no --issuer, mTLS is off in every namespace");
                Ok(feed)
            }
        }
    }
}

fn lifetime(text: &str) -> Result<Duration, String> {
    let (number, unit) = text.split_at(text.find(|c: char| !c.is_ascii_digit()).unwrap_or(0));
    let units = [("s", 1), ("m", 60), ("h", 3600), ("d", DAY.as_secs())];
    let unit = units.into_iter().find(|(name, _)| *name == unit);
    (number.parse::<u32>().ok().zip(unit))
        .map(|(number, (_, seconds))| Duration::from_secs(seconds) * number)
        .filter(|lifetime| (Duration::from_secs(2)..=365 * DAY).contains(lifetime))
        .ok_or_else(|| "expected a time from 2s to 365d, such as 90s, 30m or 24h".into())
}

/// A pod and its network namespace.
#[derive(Clone)]
pub struct PodFlag {
    pub name: Name,
    pub netns: PathBuf,
}

impl FromStr for PodFlag {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (name, netns) = text
            .split_once('=')
            .ok_or("expected NAMESPACE/NAME=PATH, such as shop/test=/var/run/netns/test")?;
        Ok(Self { name: name.parse()?, netns: netns.into() })
    }
}
