//! Every sample of a run, as its JSON holds them, and the statistics drawn from them.

use std::{collections::BTreeMap, fmt, fs, path::Path, process::Command};

use rhumb_sandbox::Result;
use serde::{Deserialize, Serialize};

use crate::plan::Plan;

pub const DIRECT: &str = "direct";
pub const DNAT: &str = "DNAT";
pub const HAPROXY: &str = "HAProxy";
pub const HAPROXY_MTLS: &str = "two HAProxys, mTLS";
pub const NGINX: &str = "nginx";
pub const VXLAN: &str = "VXLAN by hand";
pub const ENROLLED_VXLAN: &str = "VXLAN by hand, enrolled pod";
pub const RHUMB: &str = "rhumb";
pub const RHUMB_WITH_FEW_RULES: &str = "rhumb, 20 rules";
pub const RELEASE: &str = "rhumb 0.1.0";
/// The binary that `--versus` names.
pub const OTHER: &str = "versus";

#[derive(Serialize, Deserialize)]
pub struct Results {
    pub hardware: String,
    pub rounds: u32,
    pub millis: u64,
    pub cases: Vec<Case>,
}

#[derive(Serialize, Deserialize)]
pub struct Case {
    pub name: String,
    pub series: Vec<Series>,
}

#[derive(Serialize, Deserialize)]
pub struct Series {
    pub contender: String,
    pub rounds: Vec<Sample>,
}

pub type Sample = BTreeMap<Metric, f64>;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Metric {
    Rate,
    Cpu,
    MachineCpu,
    P50,
    P90,
    P99,
    P999,
    Mean,
    KibEach,
    Mib,
    Share,
    Resumed,
    Errors,
}

/// A median, and the quartiles on each side of it.
#[derive(Clone, Copy)]
pub struct Spread {
    pub low: f64,
    pub median: f64,
    pub high: f64,
    pub count: usize,
}

impl Metric {
    pub fn heading(self) -> &'static str {
        match self {
            Self::Rate => "Requests a second",
            Self::Cpu => "CPU µs a request",
            Self::MachineCpu => "The whole machine's",
            Self::Resumed => "% of handshakes resumed",
            Self::P50 => "p50 µs",
            Self::P90 => "p90 µs",
            Self::P99 => "p99 µs",
            Self::P999 => "p99.9 µs",
            Self::Mean => "Mean µs at 1,000 a second",
            Self::KibEach => "KiB a connection",
            Self::Mib => "Resident MiB",
            Self::Share => "% of requests",
            Self::Errors => "Errors",
        }
    }
}

impl Results {
    pub fn new(plan: &Plan) -> Result<Self> {
        let cpuinfo = fs::read_to_string("/proc/cpuinfo")?;
        let model =
            cpuinfo.lines().find_map(|line| line.strip_prefix("model name")?.split_once(": "));
        let hardware = format!(
            "{}, {} CPUs, Linux {}, HAProxy {}, nginx {}",
            model.map_or(std::env::consts::ARCH, |(_, name)| name),
            plan.cpus.count(),
            fs::read_to_string("/proc/sys/kernel/osrelease")?.trim(),
            version("haproxy")?,
            version("nginx")?,
        );
        Ok(Self {
            hardware,
            rounds: plan.rounds,
            millis: plan.length.as_millis().try_into()?,
            cases: Vec::new(),
        })
    }

    pub fn read(file: &Path) -> Result<Self> {
        let read = || Result::Ok(serde_json::from_slice(&fs::read(file)?)?);
        Ok(read().map_err(|error| format!("{file:?}: {error}"))?)
    }

    pub fn case(&self, name: &str) -> Option<&Case> {
        self.cases.iter().find(|case| case.name == name)
    }
}

fn version(program: &str) -> Result<String> {
    let output = Command::new(program).arg("-v").output();
    let output = output.map_err(|error| format!("cannot run {program}: {error}"))?;
    let text = String::from_utf8([output.stdout, output.stderr].concat())?;
    let mut words = text.split(|c: char| !(c.is_ascii_digit() || c == '.'));
    Ok(words.find(|word| word.contains('.')).unwrap_or("unknown").into())
}

impl Case {
    /// One for each round, or none if it was not measured.
    pub fn values(&self, contender: &str, metric: Metric) -> Vec<f64> {
        let own = self.series.iter().filter(|series| series.contender == contender);
        own.flat_map(|series| &series.rounds)
            .filter_map(|sample| sample.get(&metric).copied())
            .collect()
    }

    pub fn absolute(&self, contender: &str, metric: Metric) -> Option<Spread> {
        Spread::of(self.values(contender, metric))
    }

    /// Divides within each round, so that the machine's drift cancels.
    pub fn ratio(&self, contender: &str, base: &str, metric: Metric) -> Option<Spread> {
        Spread::of_ratios(self.values(contender, metric), self.values(base, metric))
    }

    /// What it has over the direct path, in each round.
    pub fn added(&self, contender: &str, metric: Metric) -> Vec<f64> {
        let pairs = self.values(contender, metric).into_iter().zip(self.values(DIRECT, metric));
        pairs.map(|(own, direct)| own - direct).collect()
    }

    pub fn errors(&self, contender: &str) -> u64 {
        self.values(contender, Metric::Errors).iter().sum::<f64>() as u64
    }
}

impl Spread {
    pub fn of(mut values: Vec<f64>) -> Option<Self> {
        values.sort_by(f64::total_cmp);
        let last = values.len().checked_sub(1)?;
        let [low, median, high] = [0.25, 0.5, 0.75].map(|fraction| {
            let place = last as f64 * fraction;
            let (below, above) = (values[place as usize], values[place.ceil() as usize]);
            below + (above - below) * place.fract()
        });
        Some(Self { low, median, high, count: values.len() })
    }

    /// A round whose base is not above zero has no ratio, and most rounds must have one.
    pub fn of_ratios(own: Vec<f64>, base: Vec<f64>) -> Option<Self> {
        let rounds = base.len();
        let pairs = own.into_iter().zip(base).filter(|(_, base)| *base > 0.0);
        let ratios: Vec<_> = pairs.map(|(own, base)| own / base).collect();
        if ratios.len() * 2 > rounds { Self::of(ratios) } else { None }
    }

    /// Enough for about three figures.
    pub fn decimals(self) -> usize {
        [100.0, 10.0, 0.1].iter().filter(|bound| self.median.abs() < **bound).count()
    }
}

impl fmt::Display for Spread {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (Self { low, median, high, .. }, n) = (self, self.decimals());
        write!(f, "{median:.n$} ({low:.n$}–{high:.n$})")
    }
}
