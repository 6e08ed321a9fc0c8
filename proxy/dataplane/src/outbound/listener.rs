//! One worker's accept loop for one pod's outbound connections.
//!
//! It owns the connections' tasks, so they end, with a reset, when it does.

use std::{io, rc::Rc, time::Duration};

use tokio::{
    sync::watch,
    task::JoinSet,
    time::{MissedTickBehavior, interval, sleep},
};

use super::{
    pod::{OutboundPhase, WorkerPod},
    serve::{resume, serve},
};
use crate::{
    clock::now,
    handover::receiver::HandoverListener,
    net::listener::{DRAIN_GRACE, accept, register_all},
    scheduler::spawn_in_span,
};

const SWEEP_INTERVAL: Duration = Duration::from_secs(1);

/// Serves until the pod is no longer serving and its last connection has gone, or `phase`'s sender is dropped.
pub(crate) async fn run(
    pod: WorkerPod,
    listeners: Vec<socket2::Socket>,
    handover_listener: HandoverListener,
    mut phase: watch::Receiver<OutboundPhase>,
) -> io::Result<()> {
    let (pod, listeners) = (Rc::new(pod), register_all(listeners)?);
    let mut connections = JoinSet::new();
    let mut sweep = interval(SWEEP_INTERVAL);
    sweep.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        // A pod with nothing open has no timer, and so costs nothing.
        let is_active = pod.has_pooled_connections() || !connections.is_empty();
        let is_serving = *phase.borrow() == OutboundPhase::Serving;
        let is_drained = !is_serving && connections.is_empty();
        tokio::select! {
            (client, dialled) = accept(&listeners) => {
                let span = tracing::debug_span!("connection", pod = %pod.workload.name, %dialled);
                spawn_in_span(&mut connections, span, serve(pod.clone(), client, dialled));
            }
            offer = handover_listener.accept(&pod.workload), if is_serving => {
                let span = tracing::debug_span!("connection", pod = %pod.workload.name);
                spawn_in_span(&mut connections, span, resume(pod.clone(), offer));
            }
            Some(_) = connections.join_next() => {}
            _ = sweep.tick(), if is_active => pod.sweep(now()),
            () = async { sleep(DRAIN_GRACE).await }, if is_drained => break,
            changed = phase.changed() => match changed {
                Ok(()) => pod.enter(*phase.borrow()),
                Err(_) => break,
            },
        }
    }
    pod.http1.clear();
    Ok(())
}
