//! rhumb beside HAProxy, nginx and no proxy at all. `make bench` runs it; docs/performance.md has the method.

mod balancing;
mod baselines;
mod bystander;
mod chart;
mod client;
#[path = "../common/cpus.rs"]
mod cpus;
mod gateway;
mod haproxy;
mod load;
mod lookups;
mod memory;
mod nginx;
#[path = "../common/page.rs"]
mod page;
mod paired;
mod plan;
mod report;
mod results;
mod rig;
mod routes;
mod setup;
mod targets;
mod traffic;

use std::{
    fs,
    path::{Path, PathBuf},
    process::ExitCode,
    time::{Duration, Instant, SystemTime},
};

use balancing::{CONNECTIONS, REQUESTS};
use clap::{Parser, value_parser};
use load::Load;
use plan::{Build, Plan};
use results::{Case, OTHER, RHUMB, Results};
use rhumb_sandbox::{Result, raise_descriptor_limit, seal};
use setup::Mode;
use traffic::Traffic;

/// With no option, it rewrites the results in docs/.
#[derive(Parser, PartialEq)]
struct Args {
    /// Fewer and shorter rounds
    #[arg(long)]
    quick: bool,
    /// How many times each contender runs each case [default: 15, or 5 if quick]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=1000))]
    rounds: Option<u32>,
    /// The length of one run [default: 350, or 200 if quick]
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(10..=60_000))]
    millis: Option<u64>,
    /// Only the case of this name, or else those whose names contain it (comma-separated)
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    only: Vec<String>,
    /// Measure this binary in place of the one just built
    #[arg(long, value_name = "FILE")]
    rhumb: Option<PathBuf>,
    /// Add this binary as one more contender
    #[arg(long, value_name = "FILE")]
    versus: Option<PathBuf>,
    /// Keep one case's load on rhumb for this long and print its pid, for a profiler
    #[arg(long, value_name = "SECONDS", requires = "only", value_parser = value_parser!(u64).range(1..=600))]
    hold: Option<u64>,
    /// Measure nothing, and rewrite the table and chart in docs/ from this run
    #[arg(long, value_name = "FILE")]
    from_json: Option<PathBuf>,
    /// Passed by cargo
    #[arg(long, hide = true)]
    bench: bool,
}

enum Work {
    Traffic(Traffic),
    IdleConnections(Mode),
    Resident { pods: usize },
    BadBackend { load: Load, delay_millis: u64, status: u16 },
    Bystander,
    Lookups,
}

fn cases() -> Vec<(String, Work)> {
    let others = [
        ("idle-tcp", Work::IdleConnections(Mode::Tcp)),
        ("idle-http1", Work::IdleConnections(Mode::Http1)),
        ("resident-1", Work::Resident { pods: 1 }),
        ("resident-100", Work::Resident { pods: 100 }),
        ("backend-slow", Work::BadBackend { load: REQUESTS, delay_millis: 50, status: 200 }),
        (
            "backend-slow-kernel",
            Work::BadBackend { load: CONNECTIONS, delay_millis: 50, status: 200 },
        ),
        ("backend-503", Work::BadBackend { load: REQUESTS, delay_millis: 0, status: 503 }),
        ("backend-busy", Work::Bystander),
        ("lookups", Work::Lookups),
    ];
    let traffic = Traffic::all().into_iter().map(|(name, traffic)| (name, Work::Traffic(traffic)));
    traffic.chain(others.map(|(name, work)| (name.into(), work))).collect()
}

fn main() -> ExitCode {
    let outcome = run(&Args::parse()).inspect_err(|error| eprintln!("error: {error}"));
    outcome.map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

fn run(args: &Args) -> Result<()> {
    if let Some(file) = &args.from_json {
        return report::publish(&Results::read(file)?);
    }
    let (cases, plan) = (select(&args.only)?, args.plan()?);
    raise_descriptor_limit(baselines::DESCRIPTORS)?;
    seal()?;
    if let Some(seconds) = args.hold {
        let [(_, Work::Traffic(traffic))] = &cases[..] else {
            return Err("--hold needs --only to name one case of traffic, such as http1".into());
        };
        return traffic.hold(&plan, Duration::from_secs(seconds));
    }

    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).with_file_name("bench");
    fs::create_dir_all(&folder)?;
    let file = folder.join(format!("{}.json", SystemTime::UNIX_EPOCH.elapsed()?.as_secs()));
    let (mut results, start) = (Results::new(&plan)?, Instant::now());
    for (name, work) in cases {
        eprintln!("{:4} s  {name}", start.elapsed().as_secs());
        let series = match work {
            Work::Traffic(traffic) => traffic.measure(&plan),
            Work::IdleConnections(mode) => memory::idle_connections(&plan, mode),
            Work::Resident { pods } => memory::resident(&plan, pods),
            Work::BadBackend { load, delay_millis, status } => {
                balancing::measure(&plan, load, Duration::from_millis(delay_millis), status)
            }
            Work::Bystander => bystander::measure(&plan),
            Work::Lookups => lookups::measure(&plan),
        };
        results
            .cases
            .push(Case { series: series.map_err(|error| format!("{name}: {error}"))?, name });
        // After each case, so that a late failure loses nothing.
        fs::write(&file, serde_json::to_string_pretty(&results)?)?;
    }
    println!("{}", report::markdown(&results));
    eprintln!("{:4} s  wrote {}", start.elapsed().as_secs(), file.display());
    let is_full = *args == Args { bench: args.bench, ..Args::parse_from([""]) };
    if is_full && !cfg!(debug_assertions) { report::publish(&results) } else { Ok(()) }
}

fn select(only: &[String]) -> Result<Vec<(String, Work)>> {
    let mut cases = cases();
    let names: Vec<_> = cases.iter().map(|(name, _)| name.clone()).collect();
    let picks = |word: &String, name: &String| {
        if names.contains(word) { name == word } else { name.contains(word) }
    };
    if let Some(word) = only.iter().find(|word| !names.iter().any(|name| picks(word, name))) {
        return Err(format!("--only {word:?} matches none of: {}", names.join(", ")).into());
    }
    cases.retain(|(name, _)| only.is_empty() || only.iter().any(|word| picks(word, name)));
    Ok(cases)
}

impl Args {
    fn plan(&self) -> Result<Plan> {
        let own = self.rhumb.clone().unwrap_or(env!("CARGO_BIN_EXE_rhumb").into());
        let mut builds = Vec::new();
        for (name, path) in
            [(RHUMB, own)].into_iter().chain(self.versus.clone().map(|path| (OTHER, path)))
        {
            let path = path.canonicalize().map_err(|error| format!("{path:?}: {error}"))?;
            builds.push(Build { name, path });
        }
        let (rounds, millis) = if self.quick { (5, 200) } else { (15, 350) };
        Ok(Plan {
            builds,
            rounds: self.rounds.unwrap_or(rounds),
            length: Duration::from_millis(self.millis.unwrap_or(millis)),
            cpus: cpus::Cpus::allowed()?,
        })
    }
}
