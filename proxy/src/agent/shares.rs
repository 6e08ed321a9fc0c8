//! When the control loop brings the shares of the pods' kernel paths up to date, between its whole passes.

use std::{future::pending, sync::Arc, time::Duration};

use tokio::{
    sync::Notify,
    time::{Instant, sleep_until},
};

use super::Agent;
use crate::reconcile::reconciler::Reconciler;

/// How often the shares follow the workers' news, at most.
const MIN_INTERVAL: Duration = Duration::from_millis(25);
/// How often they follow the estimates as those fade or warm up.
const FADE_INTERVAL: Duration = Duration::from_secs(1);

pub(super) struct ShareTimer {
    news: Arc<Notify>,
    quiet_until: Instant,
    next_fade: Option<Instant>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Cause {
    News,
    Fading,
}

impl ShareTimer {
    pub(super) fn new(news: Arc<Notify>) -> Self {
        Self { news, quiet_until: Instant::now(), next_fade: None }
    }

    pub(super) async fn due(&self) -> Cause {
        let news = async {
            sleep_until(self.quiet_until).await;
            self.news.notified().await;
        };
        let fading = async {
            match self.next_fade {
                Some(at) => sleep_until(at).await,
                None => pending().await,
            }
        };
        tokio::select! { () = news => Cause::News, () = fading => Cause::Fading }
    }

    pub(super) fn restart(&mut self, cause: Cause, is_any_changing: bool) {
        let now = Instant::now();
        self.quiet_until = now + MIN_INTERVAL;
        let pending_fade = self.next_fade.filter(|_| cause == Cause::News);
        self.next_fade = pending_fade.or(is_any_changing.then_some(now + FADE_INTERVAL));
    }
}

impl Agent {
    /// Returns whether any share that it has looked at may go on changing.
    pub(super) fn follow_estimates(&mut self, cause: Cause) -> bool {
        let (Reconciler { pods, context, .. }, planner) =
            (&mut self.reconciler, self.cache.planner());
        let mut is_any_changing = false;
        for pod in pods.current.values_mut() {
            is_any_changing |= pod.follow_estimates(cause == Cause::News, &planner, context);
        }
        is_any_changing
    }

    /// Follows an update. It needs no whole pass, which may not be due, or may fail before it comes to a pod.
    pub(super) fn follow_addresses(&mut self) {
        let (Reconciler { pods, context, .. }, planner) =
            (&mut self.reconciler, self.cache.planner());
        for pod in pods.current.values_mut() {
            pod.follow_addresses(&self.cache.changed, &planner, context);
        }
    }
}
