//! One worker's accept loop for one pod's outbound connections.
//!
//! It owns the connections' tasks, so they end, with a reset, when it does.

use std::{rc::Rc, time::Duration};

use tokio::{
    sync::watch,
    task::JoinSet,
    time::{MissedTickBehavior, interval, sleep},
};

use super::{pod::WorkerPod, serve::serve};
use crate::{
    clock::now,
    net::listener::{DRAIN_GRACE, accept, register_all},
    span::spawn_in_span,
};

const SWEEP_INTERVAL: Duration = Duration::from_secs(1);

/// Serves until `drain` has been sent and the last connection has ended, or its sender is dropped.
pub(crate) async fn run(
    pod: WorkerPod,
    listeners: Vec<socket2::Socket>,
    mut drain: watch::Receiver<()>,
) {
    let pod = Rc::new(pod);
    let listeners = match register_all(listeners) {
        Ok(listeners) => listeners,
        Err(error) => return tracing::error!(pod = %pod.workload.name, %error, "cannot listen"),
    };
    let mut connections = JoinSet::new();
    let mut sweep = interval(SWEEP_INTERVAL);
    sweep.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        // A pod with nothing open has no timer, and so costs nothing.
        let is_active = pod.has_pooled_connections() || !connections.is_empty();
        let is_drained = pod.drain.has_started() && connections.is_empty();
        tokio::select! {
            (client, dialled) = accept(&listeners) => {
                let span = tracing::debug_span!("connection", pod = %pod.workload.name, %dialled);
                spawn_in_span(&mut connections, span, serve(pod.clone(), client, dialled));
            }
            Some(_) = connections.join_next() => {}
            _ = sweep.tick(), if is_active => pod.sweep(now()),
            () = async { sleep(DRAIN_GRACE).await }, if is_drained => break,
            changed = drain.changed() => match changed {
                Ok(()) => pod.drain.start(),
                Err(_) => break,
            },
        }
    }
    pod.http1.clear();
}
