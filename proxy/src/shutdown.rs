//! What the agent does between SIGTERM and its exit, as a state machine with no socket and no clock.
//!
//! ```text
//! Waiting ──▶ Draining ──▶ Closing ──────────────────────▶ Finishing ──▶ Done
//!    └──────▶ OpeningGates ──▶ Settling ──▶ Unenrolling ──▶┘                     an uninstall
//! ```
//!
//! The control loop goes on meanwhile, so the rules still follow the snapshot. The exclusions and the
//! plaintext filters stay in force after the agent has gone, unless rhumb is being uninstalled.

use std::time::{Duration, Instant};

use rhumb_capture::Successor;
use rhumb_dataplane::HandoverKey;

use crate::{
    pod::{lifecycle::WITHDRAWAL_GRACE, managed::DrainPlan},
    reconcile::reconciler::Goal,
};

/// How long an agent goes on serving while its replacement starts.
const SUCCESSOR_TIMEOUT: Duration = Duration::from_secs(30);
/// A hand-over goes on past the drain time until no connection has moved for this long.
const HANDOVER_IDLE_TIMEOUT: Duration = Duration::from_secs(4);
/// An uninstall stops waiting for other nodes when none has opened a gate for this long. A dead one never will.
const GATES_IDLE_TIMEOUT: Duration = Duration::from_secs(15);
/// The longest that it waits for them in all.
const GATES_TIMEOUT: Duration = Duration::from_secs(120);
/// How long an alias works after it was given, in an uninstall. The JVM and CoreDNS keep an answer this long.
pub(crate) const UNINSTALL_ALIAS_GRACE: Duration = Duration::from_secs(30);
/// How long the lookups that are under way at the very end may hold it up.
const FINISH_TIMEOUT: Duration = Duration::from_secs(2);

/// Why the agent was told to stop.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Cause {
    /// Its DaemonSet is still there, and will start another.
    Replacement,
    /// Its DaemonSet has gone.
    Uninstall,
    /// It has no DaemonSet.
    Manual,
}

/// What the next stage depends on.
#[derive(Clone)]
pub(crate) struct Facts {
    /// None while the API server is being asked.
    pub(crate) cause: Option<Cause>,
    pub(crate) successor: Successor<HandoverKey>,
    /// How many connections have moved to a successor.
    pub(crate) moved: u64,
    /// How many addresses in the cluster are still called with mTLS.
    pub(crate) announced: usize,
    pub(crate) has_pods: bool,
    pub(crate) has_outbound: bool,
    /// In either direction.
    pub(crate) has_connections: bool,
    pub(crate) holds_aliases: bool,
    /// Whether any of the node's pods has a status annotation. The uninstall hook takes one for a node that is not done.
    pub(crate) has_statuses: bool,
    pub(crate) has_peer_agent: bool,
    pub(crate) has_lookups: bool,
}

pub(crate) struct Shutdown {
    stage: Stage,
    /// When the stage ends at the latest.
    deadline: Instant,
    started: Instant,
    drain: Duration,
    /// The facts of the last step.
    last: Option<Facts>,
    /// Whether another agent has taken the node's new connections, at any time.
    is_replaced: bool,
    is_uninstalling: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Stage {
    /// It serves as usual, until it has a successor or knows that none is coming.
    Waiting,
    /// The pods' own connections move or end.
    Draining,
    /// So do those that they have accepted.
    Closing,
    /// This node's gates are open, and it sends mTLS until every other's are.
    OpeningGates,
    /// It gives the agents whose snapshots are a little behind the time to see that.
    Settling,
    Unenrolling,
    Finishing,
    Done,
}

impl Shutdown {
    /// `drain` is how long open connections get to end.
    pub(crate) fn new(now: Instant, drain: Duration) -> Self {
        Self {
            stage: Stage::Waiting,
            deadline: now + SUCCESSOR_TIMEOUT,
            started: now,
            drain,
            last: None,
            is_replaced: false,
            is_uninstalling: false,
        }
    }

    /// Makes the next transition, if the time and the facts call for one.
    pub(crate) fn advance(&mut self, now: Instant, mut facts: Facts) {
        // A successor that has failed on one pod is better than none for the others.
        if let Successor::Starting(key) = facts.successor
            && (self.is_replaced || now >= self.started + SUCCESSOR_TIMEOUT)
        {
            facts.successor = Successor::Ready(key);
        }
        let is_taken_over =
            matches!(facts.successor, Successor::Ready(_) | Successor::WithoutHandover);
        self.is_replaced |= is_taken_over && !self.is_uninstalling;
        self.extend_deadline(now, &facts);
        let is_late = now >= self.deadline;
        let expects_successor = facts.has_pods
            && (facts.cause == Some(Cause::Replacement)
                || matches!(facts.successor, Successor::Starting(_)));
        let (stage, deadline) = match self.stage {
            Stage::Waiting if is_taken_over => {
                let handover = facts.key().map_or(Duration::ZERO, |_| HANDOVER_IDLE_TIMEOUT);
                (Stage::Draining, now + self.drain.max(handover))
            }
            Stage::Waiting | Stage::Draining | Stage::Closing
                if facts.cause == Some(Cause::Uninstall) && !self.is_replaced =>
            {
                self.is_uninstalling = true;
                self.started = now;
                (Stage::OpeningGates, now + GATES_IDLE_TIMEOUT)
            }
            Stage::Waiting if is_late || (facts.cause.is_some() && !expects_successor) => {
                (Stage::Draining, now + self.drain)
            }
            Stage::Draining if is_late || !facts.has_outbound => (Stage::Closing, self.deadline),
            Stage::Closing if is_late || !facts.has_connections => {
                (Stage::Finishing, now + FINISH_TIMEOUT)
            }
            Stage::OpeningGates if is_late || facts.announced == 0 => {
                (Stage::Settling, if facts.has_pods { now + WITHDRAWAL_GRACE } else { now })
            }
            Stage::Settling if is_late => {
                (Stage::Unenrolling, now + self.drain.max(WITHDRAWAL_GRACE))
            }
            Stage::Unenrolling if self.is_unenrolled(now, &facts) => {
                (Stage::Finishing, now + FINISH_TIMEOUT)
            }
            Stage::Finishing if is_late || !facts.has_lookups => (Stage::Done, now),
            unchanged => (unchanged, self.deadline),
        };
        self.stage = stage;
        self.deadline = deadline;
        self.last = Some(facts);
    }

    /// What the rules are to be in this stage.
    pub(crate) fn goal(&self) -> Goal {
        match self.stage {
            Stage::Waiting => Goal::Serve,
            Stage::OpeningGates | Stage::Settling => Goal::OpenGates,
            _ if self.is_uninstalling => Goal::Unenrol,
            // With no other agent, mTLS callers would be refused, and lookups might be. So it serves both to the last.
            stage => Goal::Drain(DrainPlan {
                successor: self.last.as_ref().and_then(Facts::key),
                accepts_mtls: !self.is_replaced && stage == Stage::Draining,
                captures_dns: !self.is_replaced
                    && matches!(stage, Stage::Draining | Stage::Closing),
            }),
        }
    }

    pub(crate) fn is_replaced(&self) -> bool {
        self.is_replaced
    }

    pub(crate) fn is_uninstalling(&self) -> bool {
        self.is_uninstalling
    }

    pub(crate) fn is_done(&self) -> bool {
        self.stage == Stage::Done
    }

    fn is_unenrolled(&self, now: Instant, facts: &Facts) -> bool {
        // The node cannot be cleaned while another agent runs.
        let is_drained = now >= self.deadline || !(facts.has_connections || facts.has_peer_agent);
        // A pod that left the mesh before the uninstall may hold an alias for much longer.
        let is_held = facts.holds_aliases || facts.has_statuses;
        is_drained && (!is_held || now >= self.deadline + UNINSTALL_ALIAS_GRACE)
    }

    /// Gives more time to a stage that is getting somewhere.
    fn extend_deadline(&mut self, now: Instant, facts: &Facts) {
        let Some(last) = &self.last else { return };
        let has_new_successor = facts.key().is_some() && facts.key() != last.key();
        match self.stage {
            Stage::Draining | Stage::Closing if facts.moved > last.moved || has_new_successor => {
                self.deadline = self.deadline.max(now + HANDOVER_IDLE_TIMEOUT);
            }
            Stage::OpeningGates if facts.announced < last.announced => {
                self.deadline = (now + GATES_IDLE_TIMEOUT).min(self.started + GATES_TIMEOUT);
            }
            _ => {}
        }
    }
}

impl Facts {
    fn key(&self) -> Option<HandoverKey> {
        match self.successor {
            Successor::Ready(key) => Some(key),
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const DRAIN: Duration = Duration::from_secs(10);

    /// Runs a shutdown on fake time, and gives the second at which each stage began.
    fn stages(facts_at: impl Fn(u64) -> Facts) -> Vec<(Stage, u64)> {
        let start = Instant::now();
        let (mut shutdown, mut stages) = (Shutdown::new(start, DRAIN), Vec::new());
        for second in 0..300 {
            for _ in 0..8 {
                let before = shutdown.stage;
                shutdown.advance(start + Duration::from_secs(second), facts_at(second));
                stages.extend((shutdown.stage != before).then_some((shutdown.stage, second)));
            }
        }
        stages
    }

    fn busy(cause: Cause) -> Facts {
        Facts {
            cause: Some(cause),
            successor: Successor::Absent,
            moved: 0,
            announced: 9,
            has_pods: true,
            has_outbound: true,
            has_connections: true,
            holds_aliases: false,
            has_statuses: false,
            has_peer_agent: false,
            has_lookups: false,
        }
    }

    fn drained(from: u64, until: u64) -> [(Stage, u64); 4] {
        use Stage::*;
        [(Draining, from), (Closing, until), (Finishing, until), (Done, until)]
    }

    #[test]
    fn it_waits_for_a_successor_only_if_one_is_coming_and_not_for_ever() {
        assert_eq!(stages(|_| busy(Cause::Manual)), drained(0, 10));
        assert_eq!(stages(|_| busy(Cause::Replacement)), drained(30, 40));
        let key = HandoverKey::generate().unwrap();
        let arriving = |second| Facts {
            successor: if second < 7 { Successor::Starting(key) } else { Successor::Ready(key) },
            ..busy(Cause::Manual)
        };
        assert_eq!(stages(arriving), drained(7, 17));
    }

    #[test]
    fn a_successor_that_never_gets_ready_is_handed_what_it_will_take() {
        let (start, key) = (Instant::now(), HandoverKey::generate().unwrap());
        let mut shutdown = Shutdown::new(start, DRAIN);
        for (second, successor) in [(29, None), (30, Some(key))] {
            let facts = Facts { successor: Successor::Starting(key), ..busy(Cause::Replacement) };
            shutdown.advance(start + Duration::from_secs(second), facts);
            assert!(shutdown.goal().successor() == successor, "at {second} s");
        }
    }

    #[test]
    fn an_uninstall_that_is_heard_of_late_is_still_carried_out() {
        let facts = |second| busy(if second < 35 { Cause::Replacement } else { Cause::Uninstall });
        assert_eq!(stages(facts)[..2], [(Stage::Draining, 30), (Stage::OpeningGates, 35)]);
    }

    #[test]
    fn a_hand_over_outlasts_the_drain_time_while_connections_are_moving() {
        let successor = Successor::Ready(HandoverKey::generate().unwrap());
        let moving = |second: u64| Facts {
            successor: successor.clone(),
            moved: second.min(20),
            ..busy(Cause::Replacement)
        };
        assert_eq!(stages(moving), drained(0, 24));
    }

    #[test]
    fn an_uninstall_sends_mtls_until_the_clusters_gates_are_open_or_none_is_opening() {
        let unenrols_at = |announced: fn(u64) -> u64| {
            let facts =
                |second| Facts { announced: announced(second) as usize, ..busy(Cause::Uninstall) };
            stages(facts).into_iter().find(|(stage, _)| *stage == Stage::Unenrolling).unwrap().1
        };
        assert_eq!(unenrols_at(|second| 40 - second.min(40)), 43);
        assert_eq!(unenrols_at(|second| 40 - second.min(5)), 23);
        assert_eq!(unenrols_at(|second| 1000 - second), 123);
    }
}
