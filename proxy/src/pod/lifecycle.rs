//! A pod's life in the mesh, as a state machine with no socket and no clock.
//!
//! ```text
//! Stage:  Enrolling ──▶ Active
//!         Enrolling or Active ──▶ Draining       the agent is stopping
//!         Enrolling or Active ──▶ Terminating    the pod has left the mesh
//!
//! Mtls:   Unrequested ──▶ Requested ──▶ AwaitingCertificate ──▶ Accepting or Off
//!         Off ──▶ Accepting ◀──▶ Withdrawing ──▶ Off
//!         any ──▶ Closed                         the pod has left, or the agent is about to exit
//! ```
//!
//! Nothing here waits. The control loop calls [`Lifecycle::advance`] with the time and the facts, does
//! what the new state calls for, and comes back at [`Lifecycle::next_deadline`] or when a fact changes.
//! So the loop is free for other pods and other changes while this one waits.

use std::time::{Duration, Instant};

use rhumb_dataplane::InboundPhase;

/// How long conntrack runs in a pod before its exclusions start, so that a UDP flow that is busy in
/// that time is known, and keeps its host.
const UDP_TRACKING_TIME: Duration = Duration::from_millis(500);
/// How long a pod waits for its first certificate, so that its first calls have mTLS.
const CERTIFICATE_TIMEOUT: Duration = Duration::from_secs(2);
/// How long a pod goes on accepting mTLS once the snapshot no longer says that it does, for the
/// agents that are a little behind.
pub(crate) const WITHDRAWAL_GRACE: Duration = Duration::from_secs(3);
/// How long a pod that should stop accepting mTLS waits for the snapshot to stop saying that it does.
const ANNOUNCEMENT_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Lifecycle {
    stage: Stage,
    mtls: Mtls,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Stage {
    /// The agent listens in the pod and conntrack runs there, but no outbound flow is redirected yet.
    Enrolling { not_before: Option<Instant> },
    /// Its rules are kept in step with the snapshot.
    Active,
    /// The agent is stopping. New connections go to kube-proxy, and open ones are asked to end.
    Draining,
    /// It has left the mesh, and is kept for its open connections and for an alias that it may hold.
    Terminating { aliases_until: Option<Instant> },
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Mtls {
    /// It has never needed a certificate.
    Unrequested,
    /// Its first certificate is wanted, but the request goes out only once the control loop is idle.
    Requested,
    /// Its first certificate has been asked for. Its inbound rules stay as they are meanwhile.
    AwaitingCertificate { until: Instant },
    /// It speaks plaintext, because mTLS is off for it or it has no certificate.
    Off,
    /// It accepts mTLS, calls with it, and is announced to other agents.
    Accepting,
    /// It is no longer announced, and still accepts mTLS from the agents that have not heard that.
    Withdrawing { since: Instant, unannounced_since: Option<Instant> },
    /// It will never accept mTLS again.
    Closed,
}

/// What the pod's mTLS state depends on.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Facts {
    /// Whether its mode is permissive or strict.
    pub(crate) wants_mtls: bool,
    pub(crate) has_certificate: bool,
    /// Whether a first request for a certificate, which it should wait for, is still unanswered.
    pub(crate) is_certificate_pending: bool,
    /// Whether the snapshot tells other agents to call it with mTLS.
    pub(crate) is_announced: bool,
}

impl Lifecycle {
    /// `has_udp_flows` says that an exclusion could move a UDP flow that the pod has now.
    pub(crate) fn new(now: Instant, has_udp_flows: bool) -> Self {
        let not_before = has_udp_flows.then(|| now + UDP_TRACKING_TIME);
        Self { stage: Stage::Enrolling { not_before }, mtls: Mtls::Unrequested }
    }

    /// Makes every transition that the time and the facts call for.
    pub(crate) fn advance(&mut self, now: Instant, facts: Facts) {
        let is_terminating = matches!(self.stage, Stage::Terminating { .. });
        self.mtls = match self
            .mtls
            .next(now, Facts { wants_mtls: facts.wants_mtls && !is_terminating, ..facts })
        {
            Mtls::Unrequested | Mtls::Off if is_terminating => Mtls::Closed,
            next => next,
        };
        self.stage = match self.stage {
            Stage::Enrolling { not_before }
                if Some(now) >= not_before && !self.awaits_certificate() =>
            {
                Stage::Active
            }
            Stage::Terminating { aliases_until } => {
                Stage::Terminating { aliases_until: aliases_until.filter(|until| now < *until) }
            }
            unchanged => unchanged,
        };
    }

    /// The control loop is idle, so a new request for a certificate goes out now. The wait is counted from
    /// here, or else a long pass over many pods could use it up.
    pub(crate) fn start_certificate_timer(&mut self, now: Instant) {
        if self.mtls == Mtls::Requested {
            self.mtls = Mtls::AwaitingCertificate { until: now + CERTIFICATE_TIMEOUT };
        }
    }

    /// The pod has left the mesh. It may dial an alias that it was given until `aliases_until`.
    pub(crate) fn leave(&mut self, now: Instant, aliases_until: Option<Instant>) {
        self.stage =
            Stage::Terminating { aliases_until: aliases_until.filter(|until| now < *until) };
    }

    /// The agent is stopping. A pod that has left the mesh keeps its aliases to the last.
    pub(crate) fn drain(&mut self) {
        if !matches!(self.stage, Stage::Terminating { .. }) {
            self.stage = Stage::Draining;
        }
    }

    pub(crate) fn is_draining(&self) -> bool {
        self.stage == Stage::Draining
    }

    /// The pod is to take no more mTLS, from now on.
    pub(crate) fn close(&mut self) {
        self.mtls = Mtls::Closed;
    }

    /// The agent could not start to accept mTLS for the pod. The next `advance` tries again.
    pub(crate) fn accept_failed(&mut self) {
        self.mtls = Mtls::Off;
    }

    /// When time alone will next change the state.
    pub(crate) fn next_deadline(&self) -> Option<Instant> {
        let of_stage = match self.stage {
            Stage::Enrolling { not_before } if !self.awaits_certificate() => not_before,
            Stage::Terminating { aliases_until } => aliases_until,
            _ => None,
        };
        of_stage.into_iter().chain(self.mtls.deadline()).min()
    }

    /// Whether the pod's outbound rules have yet to be written.
    pub(crate) fn is_enrolling(&self) -> bool {
        matches!(self.stage, Stage::Enrolling { .. })
    }

    /// Until when the pod waits for its first certificate, if it does.
    pub(crate) fn certificate_deadline(&self) -> Option<Instant> {
        match self.mtls {
            Mtls::AwaitingCertificate { until } => Some(until),
            _ => None,
        }
    }

    pub(crate) fn awaits_certificate(&self) -> bool {
        matches!(self.mtls, Mtls::Requested | Mtls::AwaitingCertificate { .. })
    }

    /// Whether some of what is wanted for the pod is being held back.
    pub(crate) fn is_waiting(&self) -> bool {
        self.is_enrolling() || self.awaits_certificate()
    }

    /// Whether the pod calls with mTLS, and other pods should call it so.
    pub(crate) fn offers_mtls(&self) -> bool {
        self.mtls == Mtls::Accepting
    }

    /// Whether marked SYNs should be redirected to the agent.
    pub(crate) fn accepts_mtls(&self) -> bool {
        matches!(self.mtls, Mtls::Accepting | Mtls::Withdrawing { .. })
    }

    /// Whether the pod has left the mesh, and may still dial an alias.
    pub(crate) fn holds_aliases(&self) -> bool {
        matches!(self.stage, Stage::Terminating { aliases_until: Some(_) })
    }

    /// What the workers should do with the pod's inbound connections.
    pub(crate) fn inbound_phase(&self) -> InboundPhase {
        match (self.mtls, self.stage) {
            (Mtls::Closed, _) => InboundPhase::Closing,
            (Mtls::Accepting, Stage::Enrolling { .. } | Stage::Active) => InboundPhase::Serving,
            _ => InboundPhase::Leaving,
        }
    }
}

impl Mtls {
    fn next(self, now: Instant, facts: Facts) -> Self {
        match self {
            Self::Unrequested | Self::Requested if facts.wants_mtls => Self::Requested,
            Self::Unrequested | Self::Closed => self,
            Self::AwaitingCertificate { until }
                if facts.wants_mtls && facts.is_certificate_pending && now < until =>
            {
                self
            }
            _ if facts.wants_mtls && facts.has_certificate => Self::Accepting,
            Self::Requested | Self::AwaitingCertificate { .. } | Self::Off => Self::Off,
            Self::Accepting => {
                Self::Withdrawing { since: now, unannounced_since: None }.next(now, facts)
            }
            Self::Withdrawing { since, unannounced_since } => {
                let unannounced_since =
                    (!facts.is_announced).then_some(unannounced_since.unwrap_or(now));
                let next = Self::Withdrawing { since, unannounced_since };
                if next.deadline() <= Some(now) { Self::Off } else { next }
            }
        }
    }

    fn deadline(self) -> Option<Instant> {
        match self {
            Self::AwaitingCertificate { until } => Some(until),
            Self::Withdrawing { since, unannounced_since } => {
                let at_latest = since + ANNOUNCEMENT_TIMEOUT;
                Some(unannounced_since.unwrap_or(at_latest).min(at_latest) + WITHDRAWAL_GRACE)
            }
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PLAINTEXT: Facts = Facts {
        wants_mtls: false,
        has_certificate: false,
        is_certificate_pending: false,
        is_announced: false,
    };
    const PENDING: Facts = Facts { wants_mtls: true, is_certificate_pending: true, ..PLAINTEXT };
    const CERTIFIED: Facts = Facts { wants_mtls: true, has_certificate: true, ..PLAINTEXT };
    const TURNED_OFF: Facts = Facts { wants_mtls: false, is_announced: true, ..CERTIFIED };

    /// A pod on fake time, which is counted in milliseconds from its start.
    struct Pod {
        start: Instant,
        life: Lifecycle,
    }

    impl Pod {
        fn new(has_udp_flows: bool) -> Self {
            let start = Instant::now();
            Self { start, life: Lifecycle::new(start, has_udp_flows) }
        }

        fn accepting() -> Self {
            let mut pod = Self::new(false);
            pod.at(0, PENDING);
            pod.at(0, CERTIFIED);
            pod
        }

        fn time(&self, milliseconds: u64) -> Instant {
            self.start + Duration::from_millis(milliseconds)
        }

        fn at(&mut self, milliseconds: u64, facts: Facts) -> Lifecycle {
            self.life.advance(self.time(milliseconds), facts);
            self.life.start_certificate_timer(self.time(milliseconds));
            self.life
        }

        fn deadline(&self) -> Option<u128> {
            self.life.next_deadline().map(|deadline| (deadline - self.start).as_millis())
        }
    }

    #[test]
    fn a_pod_with_nothing_to_wait_for_is_active_at_once() {
        let mut pod = Pod::new(false);
        assert!(!pod.at(0, PLAINTEXT).is_waiting());
        assert_eq!(pod.deadline(), None);
    }

    #[test]
    fn udp_flows_are_tracked_before_any_is_redirected() {
        let mut pod = Pod::new(true);
        assert!(pod.at(499, PLAINTEXT).is_enrolling());
        assert_eq!(pod.deadline(), Some(500));
        assert!(!pod.at(500, PLAINTEXT).is_enrolling());
    }

    #[test]
    fn a_new_pod_waits_for_its_certificate_and_no_longer() {
        let mut pod = Pod::new(false);
        assert!(pod.at(0, PENDING).is_enrolling());
        assert!(pod.at(29, PENDING).is_enrolling());
        let life = pod.at(30, CERTIFIED);
        assert!(!life.is_waiting() && life.offers_mtls());
        assert_eq!((life.inbound_phase(), pod.deadline()), (InboundPhase::Serving, None));
    }

    #[test]
    fn a_silent_signer_delays_a_pod_two_seconds_and_a_late_certificate_still_counts() {
        let mut pod = Pod::new(true);
        pod.at(0, PENDING);
        assert_eq!(pod.deadline(), Some(2000));
        assert!(pod.at(1999, PENDING).is_enrolling());
        let life = pod.at(2000, PENDING);
        assert!(!life.is_waiting() && !life.accepts_mtls());
        assert!(pod.at(9000, CERTIFIED).offers_mtls());
    }

    #[test]
    fn a_long_pass_takes_nothing_from_the_wait_for_a_certificate() {
        let mut pod = Pod::new(false);
        pod.life.advance(pod.time(0), PENDING);
        assert!(pod.at(5000, PENDING).is_enrolling());
        assert_eq!(pod.deadline(), Some(7000));
    }

    #[test]
    fn a_refusal_ends_the_wait_at_once() {
        let mut pod = Pod::new(false);
        pod.at(0, PENDING);
        let life = pod.at(5, Facts { is_certificate_pending: false, ..PENDING });
        assert!(!life.is_waiting() && !life.offers_mtls());
    }

    #[test]
    fn an_active_pod_that_turns_mtls_on_keeps_its_outbound_rules_meanwhile() {
        let mut pod = Pod::new(false);
        pod.at(0, PLAINTEXT);
        let life = pod.at(100, PENDING);
        assert!(life.awaits_certificate() && !life.is_enrolling());
    }

    #[test]
    fn mtls_is_accepted_until_three_seconds_after_its_announcement_ends() {
        let mut pod = Pod::accepting();
        let life = pod.at(1000, TURNED_OFF);
        assert!(life.accepts_mtls() && !life.offers_mtls());
        assert_eq!(life.inbound_phase(), InboundPhase::Leaving);
        let unannounced = Facts { is_announced: false, ..TURNED_OFF };
        pod.at(5000, unannounced);
        assert!(pod.at(7999, unannounced).accepts_mtls());
        assert_eq!(pod.deadline(), Some(8000));
        assert!(!pod.at(8000, unannounced).accepts_mtls());
        assert!(pod.at(9000, CERTIFIED).offers_mtls());
    }

    #[test]
    fn an_announcement_that_never_ends_is_given_up_on() {
        let mut pod = Pod::accepting();
        pod.at(0, TURNED_OFF);
        assert_eq!(pod.deadline(), Some(33_000));
        assert!(pod.at(32_999, TURNED_OFF).accepts_mtls());
        assert!(!pod.at(33_000, TURNED_OFF).accepts_mtls());
    }

    #[test]
    fn a_pod_that_leaves_withdraws_for_good_and_keeps_its_aliases_for_a_while() {
        let mut pod = Pod::accepting();
        pod.life.leave(pod.time(1000), Some(pod.time(10_000)));
        assert!(pod.at(1000, CERTIFIED).accepts_mtls());
        let life = pod.at(4000, CERTIFIED);
        assert_eq!((life.inbound_phase(), life.holds_aliases()), (InboundPhase::Closing, true));
        assert_eq!(pod.deadline(), Some(10_000));
        let life = pod.at(10_000, CERTIFIED);
        assert!(!life.holds_aliases() && !life.accepts_mtls());
        assert_eq!(pod.deadline(), None);
    }

    #[test]
    fn a_draining_agent_accepts_mtls_until_it_closes() {
        let mut pod = Pod::accepting();
        pod.life.drain();
        assert_eq!(
            (pod.life.inbound_phase(), pod.life.accepts_mtls()),
            (InboundPhase::Leaving, true)
        );
        pod.life.close();
        assert_eq!(pod.at(1, CERTIFIED).inbound_phase(), InboundPhase::Closing);
    }

    /// A deadline that has passed would make the control loop spin.
    #[test]
    fn no_deadline_is_ever_left_in_the_past() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..500 {
            let (mut pod, mut now) = (Pod::new(rng.bool()), 0);
            for _ in 0..20 {
                now += rng.u64(..4000);
                if rng.u8(..10) == 0 {
                    pod.life.leave(pod.time(now), Some(pod.time(rng.u64(..40_000))));
                }
                let [wants_mtls, has_certificate, is_certificate_pending, is_announced] =
                    [(); 4].map(|()| rng.bool());
                let life = pod.at(
                    now,
                    Facts { wants_mtls, has_certificate, is_certificate_pending, is_announced },
                );
                assert!(pod.deadline().is_none_or(|deadline| deadline > now.into()), "{life:?}");
                assert!(!life.is_waiting() || pod.deadline().is_some(), "{life:?}");
            }
        }
    }
}
