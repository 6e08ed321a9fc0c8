//! The share of requests, or of connections on the kernel path, that one bad backend of five gets, from a cold start.

use std::time::Duration;

use rhumb_capture::kernel_flows;
use rhumb_sandbox::{Agent, KubeProxy, Overlap, Result, WEB};

use crate::{
    load::Load,
    paired::paired,
    plan::{Build, Plan},
    results::{Metric, Sample, Series},
    rig::counted,
    setup::Mode,
};

pub const REQUESTS: Load = Load { mode: Mode::Http1, path: "/", clients: 32, rate: Some(1000) };
pub const CONNECTIONS: Load = Load { mode: Mode::Connect, path: "/", clients: 32, rate: Some(200) };
/// A share of 0.1% shows only in a long run.
const RUN_LENGTHS: u32 = 40;

pub fn measure(plan: &Plan, load: Load, delay: Duration, status: u16) -> Result<Vec<Series>> {
    let measure = |build: &Build| {
        let Overlap { cluster, client, web, .. } = &mut Overlap::new(KubeProxy::Iptables)?;
        let in_kernel = load.mode == Mode::Connect;
        if in_kernel {
            cluster.services.iter_mut().for_each(|service| service.port_name = "tcp".into());
            cluster.publish()?;
        }
        web[0].1.behave(delay, status);
        let agent =
            Agent::start(plan.cpus.proxy(1, &build.path), cluster, &[client], &["--workers=1"])?;
        let tally =
            load.run(&plan.cpus, (client, WEB.into()), plan.length * RUN_LENGTHS, || {
                agent.process.cpu()
            })?;
        let requests: Vec<_> =
            web.iter().map(|(_, server)| server.take_requests() as usize).collect();
        let balanced = match in_kernel {
            true => client.run(kernel_flows)?.len(),
            false => counted(&agent, &cluster.node, "rhumb_requests_total", "")?,
        };
        // A connection that has an earlier one's port takes its place in conntrack.
        if balanced < tally.latencies.len() * if in_kernel { 3 } else { 4 } / 4 {
            return Err(format!("only {balanced} calls were balanced as they should be").into());
        }
        let expected = if status == 200 { 0 } else { requests[0] };
        let errors = tally.unanswered + tally.other_statuses.saturating_sub(expected);
        let share = 100.0 * requests[0] as f64 / requests.iter().sum::<usize>() as f64;
        Ok(Sample::from([(Metric::Share, share), (Metric::Errors, errors as f64)]))
    };
    paired(plan.slow_rounds(), &plan.builds, |build| build.name, measure)
}
