//! `rhumb reserve`: prints the objects that keep Services off the addresses of outside hosts.
//!
//! It reads the same input as `rhumb check`. `rhumb-destination-check` makes the objects.

use std::io::{Write, stdout};

use rhumb_destination::{
    Settings,
    check::{Host, Method, Scope, pluralize, reserve, yaml},
};
use rhumb_policy::Cidr;
use serde_json::json;

use crate::{
    error::bad_input,
    inventory::InventoryFlags,
    terminal::{Progress, warn},
};

/// Print the objects that keep hosts' addresses from future Services
#[derive(clap::Args)]
#[command(after_help = "It changes nothing itself, and what it prints works without rhumb.

Examples:
  rhumb reserve --hosts onprem.txt | kubectl apply -f -
  rhumb reserve 10.0.121.0/24 bar.onprem -o json
  kubectl delete ipaddresses -l rhumb.dev/reserved    # frees them
  kubectl delete namespace rhumb-reserved             # frees placeholders")]
pub struct Args {
    #[command(flatten)]
    inventory: InventoryFlags,
    /// The Service range, where no ServiceCIDR object gives it
    #[arg(long, value_name = "CIDR", value_delimiter = ',')]
    service_cidr: Vec<Cidr>,
    /// What holds each address [default: ip-addresses, where the cluster has them]
    #[arg(long = "as", value_name = "KIND")]
    kind: Option<Kind>,
    /// How to print the objects
    #[arg(short, long, value_name = "FORMAT", default_value = "yaml")]
    output: Output,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Kind {
    IpAddresses,
    Services,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Output {
    Yaml,
    Json,
}

pub fn run(args: &Args) -> anyhow::Result<()> {
    let hosts = args.inventory.hosts(Host::read)?;
    if hosts.is_empty() {
        return Err(bad_input(
            "name the hosts to reserve, as in `rhumb reserve --hosts onprem.txt`",
        ));
    }
    let progress = Progress::new();
    let inventory =
        args.inventory.inventory(Scope::Addresses, !args.service_cidr.is_empty(), &progress)?;
    let hosts = args.inventory.resolve(hosts, &progress);
    drop(progress);
    let settings = Settings { service_cidrs: args.service_cidr.clone(), ..Settings::default() };
    let method = args.kind.map(|kind| match kind {
        Kind::IpAddresses => Method::IpAddresses,
        Kind::Services => Method::Services,
    });
    let reservation = reserve(&inventory, &settings, &hosts, method).map_err(bad_input)?;
    let mut out = stdout().lock();
    match args.output {
        Output::Yaml => {
            reservation.objects.iter().try_for_each(|o| write!(out, "---\n{}", yaml(o)))?
        }
        Output::Json => {
            writeln!(
                out,
                "{:#}",
                json!({"apiVersion": "v1", "kind": "List", "items": reservation.objects})
            )?;
        }
    }
    reservation.warnings.iter().for_each(|warning| warn(&format!("warning: {warning}")));
    warn(&match (reservation.addresses, reservation.method) {
        (0, _) => {
            "No free address of the Service range is listed, so there is nothing to reserve.".into()
        }
        (count, Method::IpAddresses) => {
            format!("Apply these to reserve {}.", pluralize(count, "address"))
        }
        (count, Method::Services) => {
            format!(
                "Apply these to reserve {} with placeholder Services.",
                pluralize(count, "address")
            )
        }
    });
    Ok(())
}
