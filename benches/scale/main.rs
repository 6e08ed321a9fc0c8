//! One agent and the destination service under load, at full size and at a tenth of it. `make bench-scale` runs it;
//! docs/performance.md has the method.

#[path = "../common/cpus.rs"]
#[allow(dead_code, reason = "the other benchmark uses the rest")]
mod cpus;
mod destination;
mod fairness;
mod inputs;
mod limits;
mod measure;
mod node;
#[path = "../common/page.rs"]
mod page;
mod policies;
mod replica;
mod report;
mod rig;
mod updates;

use std::path::PathBuf;

use clap::Parser;
use cpus::Cpus;
use report::{Row, Table};
use rhumb_sandbox::{Result, raise_descriptor_limit, seal};

/// With no option, it rewrites the results in docs/.
#[derive(Parser)]
struct Args {
    /// Only the cases of these names (comma-separated)
    #[arg(long, value_name = "NAME", value_delimiter = ',', value_parser = CASES.map(|case| case.name))]
    only: Vec<String>,
    /// Measure this binary in place of the one just built
    #[arg(long, value_name = "FILE")]
    rhumb: Option<PathBuf>,
    /// Be a replica of the destination service, for a cluster of this many nodes
    #[arg(long, hide = true)]
    replica: Option<u32>,
    /// Cargo passes it
    #[arg(long, hide = true)]
    bench: bool,
}

/// What every case is given.
struct Plan {
    rhumb: PathBuf,
    cpus: Cpus,
    /// What each size is divided by.
    divisor: u32,
}

struct Case {
    name: &'static str,
    input: &'static str,
    measure: fn(&Plan) -> Result<Vec<Row>>,
}

const CASES: [Case; 12] = [
    Case {
        name: "downloads",
        input: "One pod runs 64 mTLS downloads",
        measure: fairness::downloads,
    },
    Case {
        name: "handshakes",
        input: "One pod runs 500 reconnecting mTLS clients",
        measure: fairness::handshakes,
    },
    Case {
        name: "overload",
        input: "1,000 reconnecting mTLS clients",
        measure: fairness::overload,
    },
    Case {
        name: "node",
        input: "110 pods, 10,000 Services and 20,000 mTLS pods",
        measure: node::measure,
    },
    Case { name: "updates", input: "10,000 Services of ten pods each", measure: updates::measure },
    Case {
        name: "exclusions",
        input: "5,000 excluded ranges and 110 pods",
        measure: policies::unrelated_change,
    },
    Case {
        name: "node-joins",
        input: "600 policies, while Nodes join",
        measure: policies::node_joins,
    },
    Case {
        name: "reading",
        input: "1,000 policies, or one of 50,000 ranges",
        measure: inputs::policies,
    },
    Case {
        name: "descriptors",
        input: "1,100 stalled downloads, with 4,096 descriptors",
        measure: limits::descriptors,
    },
    Case {
        name: "streams",
        input: "2,400 stalled HTTP/2 streams, three times",
        measure: limits::streams,
    },
    Case { name: "files", input: "Files of 20 MB", measure: inputs::large_files },
    Case {
        name: "destination",
        input: "5,000 agents, 150,000 pods and 10,000 Services",
        measure: destination::measure,
    },
];

impl Plan {
    /// A size as it is in this run.
    fn size(&self, full: u32) -> u32 {
        full / self.divisor
    }
}

fn main() -> Result<()> {
    let args = Args::parse();
    if let Some(nodes) = args.replica {
        return replica::run(nodes);
    }
    seal()?;
    raise_descriptor_limit(12_000)?;
    let rhumb = args.rhumb.clone().unwrap_or(env!("CARGO_BIN_EXE_rhumb").into());
    let mut table = Table::default();
    for case in CASES
        .iter()
        .filter(|case| args.only.is_empty() || args.only.iter().any(|name| name == case.name))
    {
        let at = |divisor| {
            let plan = Plan { rhumb: rhumb.clone(), cpus: Cpus::allowed()?, divisor };
            // On a thread of its own, since a case may pin its thread to one CPU.
            let measured = std::thread::scope(|scope| scope.spawn(|| (case.measure)(&plan)).join());
            measured.map_err(|_| "the case panicked")?
        };
        table.add(case.name, case.input, at(10)?, at(1)?);
    }
    table.finish(args.only.is_empty() && args.rhumb.is_none())
}
