//! The cases that put a load on each contender, and measure its rate, CPU and latency.

use std::time::Duration;

use rhumb_capture::kernel_flows;
use rhumb_sandbox::Result;

use crate::{
    client::STREAMS,
    load::{Load, Tally},
    paired::paired,
    plan::Plan,
    results::{Metric, RHUMB, RHUMB_WITH_FEW_RULES, Sample, Series},
    rig::{
        Contender,
        Contender::{Direct, Dnat, EnrolledVxlan, HaProxy, HaProxyMtls, Nginx, Vxlan},
        Rig,
    },
    routes,
    setup::{Mode, Setup},
};

const CLIENTS: usize = 32;
const FEW_RULES: usize = 20;
const FIXED_RATE: u32 = 10_000;
/// A run at the fixed rate is this many times as long as others, so that a few hundred requests lie beyond its p99.
const FIXED_RATE_RUN_LENGTHS: u32 = 10;
const MANY_ENDPOINTS: usize = 10;

#[derive(Clone, Copy)]
pub struct Traffic {
    setup: Setup,
    load: Load,
}

impl Traffic {
    pub fn all() -> Vec<(String, Self)> {
        let flat_out = |mode, clients| Self {
            setup: Setup::plain(mode),
            load: Load { mode, path: "/", clients, rate: None },
        };
        let Self { setup, load } = flat_out(Mode::External, 1);
        let mut all =
            vec![("external".into(), Self { setup: Setup { has_exclusion: true, ..setup }, load })];
        for (name, mode, clients, endpoints) in [
            ("kernel", Mode::Tcp, 1, 1),
            ("kernel-32-clients", Mode::Tcp, CLIENTS, 1),
            ("kernel-connect", Mode::Connect, CLIENTS, MANY_ENDPOINTS),
        ] {
            let Self { setup, load } = flat_out(mode, clients);
            all.push((
                name.into(),
                Self { setup: Setup { in_kernel: true, endpoints, ..setup }, load },
            ));
        }
        let Self { setup, load } = flat_out(Mode::Tcp, 1);
        all.push((
            "kernel-overlap".into(),
            Self { setup: Setup { in_kernel: true, has_exclusion: true, ..setup }, load },
        ));
        for (name, mode) in [("tcp", Mode::Tcp), ("http1", Mode::Http1), ("http2", Mode::Http2)] {
            let Self { setup, load } = flat_out(mode, CLIENTS);
            all.extend([
                (name.into(), Self { setup, load }),
                (
                    format!("{name}-fixed-rate"),
                    Self { setup, load: Load { rate: Some(FIXED_RATE), ..load } },
                ),
                (format!("{name}-2-workers"), Self { setup: Setup { workers: 2, ..setup }, load }),
                (format!("{name}-mtls"), Self { setup: Setup { mtls: true, ..setup }, load }),
            ]);
        }
        let Self { setup, load } = flat_out(Mode::Http1, CLIENTS);
        all.push((
            "http1-10-endpoints".into(),
            Self { setup: Setup { endpoints: MANY_ENDPOINTS, ..setup }, load },
        ));
        for (name, mode, rules) in [
            ("http1-routes", Mode::Http1, FEW_RULES),
            ("http2-routes", Mode::Http2, FEW_RULES),
            ("http1-1000-rules", Mode::Http1, 1000),
        ] {
            let Self { setup, load } = flat_out(mode, CLIENTS);
            all.push((
                name.into(),
                Self { setup: Setup { rules, ..setup }, load: Load { path: routes::PATH, ..load } },
            ));
        }
        for (name, mode, clients) in [("egress", Mode::External, 1), ("egress-bulk", Mode::Bulk, 2)]
        {
            let Self { setup, load } = flat_out(mode, clients);
            all.push((name.into(), Self { setup: Setup { has_gateway: true, ..setup }, load }));
        }
        for (name, mode, clients) in [("bulk", Mode::Bulk, 2), ("connect", Mode::Connect, CLIENTS)]
        {
            let Self { setup, load } = flat_out(mode, clients);
            all.push((name.into(), Self { setup, load }));
            all.push((format!("{name}-mtls"), Self { setup: Setup { mtls: true, ..setup }, load }));
        }
        all
    }

    pub fn measure(self, plan: &Plan) -> Result<Vec<Series>> {
        let others: &[_] = match self.setup {
            Setup { has_gateway: true, .. } => &[Vxlan, EnrolledVxlan, HaProxy],
            Setup { in_kernel: true, .. } => &[Dnat, HaProxy],
            Setup { mtls: true, .. } => &[HaProxy, HaProxyMtls],
            Setup { rules: 1.., .. } | Setup { endpoints: 2.., .. } => &[HaProxy],
            _ if self.load.rate.is_some() => &[Direct, HaProxy, Nginx],
            Setup { workers: 2.., .. } => &[HaProxy, Nginx],
            _ => &[Direct, Dnat, HaProxy, Nginx],
        };
        let rigs = Contender::with_builds(others, plan)
            .into_iter()
            .map(|contender| Rig::new(plan, contender, self.setup));
        let mut rigs = rigs.collect::<Result<Vec<_>>>()?;
        if self.setup.rules > FEW_RULES {
            let few = Setup { rules: FEW_RULES, ..self.setup };
            rigs.push_mut(Rig::new(plan, Contender::Rhumb(&plan.builds[0]), few)?).name =
                RHUMB_WITH_FEW_RULES;
        }
        let rounds =
            |count, length| paired(count, &rigs, |rig| rig.name, |rig| self.run(plan, rig, length));
        // A first, discarded round warms up each contender's pools and allocator.
        rounds(1, plan.length)?;
        match self.load.rate {
            Some(_) => rounds(plan.rounds.div_ceil(2), plan.length * FIXED_RATE_RUN_LENGTHS),
            None => rounds(plan.rounds, plan.length),
        }
    }

    pub fn hold(self, plan: &Plan, length: Duration) -> Result<()> {
        let rig = Rig::new(plan, Contender::Rhumb(&plan.builds[0]), self.setup)?;
        self.run(plan, &rig, plan.length)?;
        rig.proxies().for_each(|agent| println!("agent pid {}", agent.0.id()));
        for (metric, value) in self.run(plan, &rig, length)? {
            println!("{}: {value:.1}", metric.heading());
        }
        Ok(())
    }

    fn run(self, plan: &Plan, rig: &Rig, length: Duration) -> Result<Sample> {
        let before = rig.carried(self.load.mode)?;
        let handshakes =
            |label| Result::Ok(rig.counted("rhumb_handshakes_total", label)?.iter().sum::<usize>());
        let (all_before, resumed_before) = (handshakes("")?, handshakes("\"true\"")?);
        let tally = self.load.run(&plan.cpus, (&rig.client, rig.target), length, || rig.cpu())?;
        let Tally { latencies, other_statuses, unanswered, elapsed, cpu, machine_cpu, .. } = tally;
        let (count, errors) = (latencies.len(), other_statuses + unanswered);
        if count == 0 {
            return Err(format!("no request succeeded, and {errors} failed").into());
        }
        if let Some((before, after)) = before.zip(rig.carried(self.load.mode)?) {
            self.check_path(rig, after - before, count)?;
        }
        let micros = |time: Duration| time.as_secs_f64() * 1e6;
        let percentile =
            |per_mille: usize| micros(latencies[(count * per_mille).div_ceil(1000) - 1]);
        let mut sample = Sample::from([
            (Metric::Rate, count as f64 / elapsed.as_secs_f64()),
            (Metric::MachineCpu, micros(machine_cpu) / count as f64),
            (Metric::P50, percentile(500)),
            (Metric::P90, percentile(900)),
            (Metric::P99, percentile(990)),
            (Metric::P999, percentile(999)),
            (Metric::Errors, errors as f64),
        ]);
        sample.extend(rig.proxies().next().map(|_| (Metric::Cpu, micros(cpu) / count as f64)));
        let all = handshakes("")? - all_before;
        if self.load.mode == Mode::Connect && all > 0 {
            let resumed = handshakes("\"true\"")? - resumed_before;
            sample.insert(Metric::Resumed, 100.0 * resumed as f64 / all as f64);
        }
        Ok(sample)
    }

    /// With no agent, kube-proxy would answer these requests, and rhumb would look free.
    fn check_path(self, rig: &Rig, carried: usize, requests: usize) -> Result<()> {
        let wanted = match self.load.mode {
            _ if self.setup.has_gateway => 0..=0,
            Mode::External => 0..=0,
            Mode::Connect => requests..=usize::MAX,
            Mode::Http2 => self.load.clients / STREAMS..=usize::MAX,
            _ => self.load.clients..=usize::MAX,
        };
        if !wanted.contains(&carried) {
            return Err(
                format!("the agent carried {carried} connections, not {}", wanted.start()).into()
            );
        }
        // The counters do not tell the kernel path from the proxy. Conntrack keeps a connection after it has closed.
        let in_kernel = rig.client.run(kernel_flows)?.len();
        let is_as_meant =
            if self.setup.in_kernel { in_kernel >= self.load.clients } else { in_kernel == 0 };
        if !is_as_meant && rig.name == RHUMB {
            return Err(format!("{in_kernel} connections took the kernel path").into());
        }
        let handshakes = rig.counted("rhumb_handshakes_total", "")?;
        if handshakes.iter().any(|count| (*count > 0) != self.setup.mtls) {
            return Err(format!("the agents' counts of mTLS handshakes are {handshakes:?}").into());
        }
        Ok(())
    }
}
