//! A seeded fault run. `make soak` makes it long.

mod backend;
mod client;
mod hand_over;
mod payload;
mod world;

use std::{
    env,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    thread,
    time::{Duration, Instant},
};

use backend::Protocol::{Http1, Http2, Stream};
use client::Flow;
use payload::Ledger;
use rhumb_sandbox::{raise_descriptor_limit, seal};
use world::{Fault, Hosts, World};

use crate::support::{Stop, eventually, metric, run};

/// What the allocator may keep of one stretch of load beyond what it kept of the one before.
const MEMORY_SLACK: u64 = 4 << 20;
/// A connection whose reset was lost on a cut link stays until a keepalive probe finds it out.
const SETTLING: Duration = Duration::from_secs(150);

#[test]
fn faults_make_no_reply_wrong_and_leak_nothing_with_the_client_enrolled() {
    soak(false);
}

#[test]
fn faults_make_no_reply_wrong_and_leak_nothing_with_the_backends_enrolled_too() {
    soak(true);
}

fn setting(name: &str, usual: u64) -> u64 {
    let parse =
        |text: String| text.parse().unwrap_or_else(|_| panic!("{name} is not a whole number"));
    env::var(name).map_or(usual, parse)
}

fn soak(enrol_backends: bool) {
    let (seed, seconds) = (setting("RHUMB_SOAK_SEED", 1), setting("RHUMB_SOAK_SECONDS", 4));
    println!("seed {seed}, {seconds} s");
    seal().unwrap();
    raise_descriptor_limit(8192).unwrap();
    let ((hosts, cluster), ledger) = (Hosts::new(), Ledger::default());
    let mut world = World::new(&hosts, cluster, &ledger, enrol_backends);
    let flows = [
        Flow::new("10.0.2.1", Http1, "default/app-"),
        Flow::new("10.0.2.2", Http2, "default/app-"),
        Flow::new("10.0.2.3", Stream, "default/app-"),
        Flow::new("10.0.121.215", Http1, "on-prem"),
        Flow::new("bar.onprem", Http1, "on-prem"),
        Flow::new("bar.onprem", Stream, "on-prem"),
        Flow::new("foo.default.svc.cluster.local", Http1, "default/foo"),
    ];
    let mut random = fastrand::Rng::with_seed(seed);
    let mut history = Vec::new();
    // Load and faults for a part of the run, and at least one of each. Then all must work again.
    let mut stretch = |world: &mut World<'_>, part: f64, agents: bool| {
        let over = AtomicBool::new(false);
        // Its own seed, so that its faults do not depend on how many the last had time for.
        let mut random = random.fork();
        thread::scope(|scope| {
            let _stop = Stop(&over);
            for flow in flows.iter().chain(&flows[..3]) {
                scope.spawn(|| flow.run(&hosts.client, &hosts.nameserver, &ledger, &over));
            }
            let start = Instant::now();
            while start.elapsed().as_secs_f64() <= seconds.max(1) as f64 * part {
                for faults in Fault::deck(&mut random, agents).chunks(random.usize(1..=3)) {
                    thread::sleep(Duration::from_millis(random.u64(50..250)));
                    history
                        .push(format!("{faults:?} with {} wrongs before", ledger.wrongs().len()));
                    faults.iter().for_each(|fault| world.inflict(*fault));
                    thread::sleep(Duration::from_millis(20 << random.u32(..7)));
                    let unhealed = ledger.wrongs().len();
                    world.heal(faults);
                    let wrongs = ledger.wrongs();
                    assert!(
                        wrongs.is_empty(),
                        "seed {seed}: {} of {} wrongs, {unhealed} before the healing, after {:#?}\n{}",
                        wrongs[0],
                        wrongs.len(),
                        &history[history.len().saturating_sub(4)..],
                        world.agent.log()
                    );
                }
            }
            let before = flows.each_ref().map(|flow| flow.answered.load(Relaxed));
            for (flow, before) in flows.iter().zip(before) {
                eventually(flow.target, || flow.answered.load(Relaxed) > before + 5);
            }
        });
        world.rest();
    };

    stretch(&mut world, 0.5, true);
    // From here one agent lives on, so that what it keeps can be seen.
    world.inflict(Fault::KillAgent);
    world.heal(&[Fault::KillAgent]);
    let (fresh, baseline) = (world.agent.process.resident().unwrap(), descriptors(&world));
    let [first, second] = [(); 2].map(|()| {
        stretch(&mut world, 0.25, false);
        let start = Instant::now();
        while descriptors(&world) > baseline {
            let open = descriptors(&world);
            assert!(start.elapsed() < SETTLING, "seed {seed}: {open} descriptors, from {baseline}");
            thread::sleep(Duration::from_millis(100));
        }
        world.agent.process.resident().unwrap()
    });
    for Flow { target, protocol, answered, failed, .. } in &flows {
        println!("{target} {protocol:?}: {answered:?} answered, {failed:?} failed");
    }
    println!(
        "of {} connections, these lived through each kill in a hand-over: {:?}",
        hand_over::Held::COUNT,
        world.survivors
    );
    let handshakes = metric(&world.agent, &world.cluster, "handshakes_total");
    assert_eq!(handshakes > 0, enrol_backends, "mTLS is used between enrolled pods");
    let kibibytes = [fresh, first, second].map(|bytes| bytes >> 10);
    println!(
        "the last agent: back to {baseline} descriptors; KiB when new and at rest {kibibytes:?}"
    );
    assert_eq!(ledger.wrongs(), [""; 0], "seed {seed}");
    assert!(second <= first + MEMORY_SLACK, "seed {seed}: {kibibytes:?}");
}

/// The agent's descriptors, less the few empty pipes that each worker keeps, and the three for a port that has been
/// learnt.
fn descriptors(world: &World<'_>) -> usize {
    const SPARE_PIPE_ENDS: usize = 2 * 8 * 2;
    let all = world.agent.process.descriptors().unwrap();
    let pipe_ends = all.iter().filter(|target| target.starts_with("pipe")).count();
    let has_kernel_path = run(&world.hosts.client, "nft", &["list tables"]).contains("kernel_path");
    all.len() - pipe_ends.min(SPARE_PIPE_ENDS) - if has_kernel_path { 3 } else { 0 }
}
