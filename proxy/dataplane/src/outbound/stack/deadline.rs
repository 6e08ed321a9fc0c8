//! The time that a route gives one request.
//!
//! [`super::timeout`] applies it until the response's head has come, and the protocol applies what is left of it
//! to the body.

use std::{
    cell::Cell,
    fmt,
    pin::{Pin, pin},
    task::{Context, Poll},
    time::Duration,
};

use pin_project_lite::pin_project;
use rhumb_policy::route::{CallPolicy, format_duration};
use tokio::{
    task::unconstrained,
    time::{Instant, Sleep, sleep_until},
};

/// A rule's timeouts and retries, for one request that has begun.
pub(crate) struct CallLimits<'a> {
    pub(crate) policy: &'a CallPolicy,
    request: Option<Deadline>,
    /// That of the latest attempt.
    attempt: Cell<Option<Deadline>>,
}

/// The limits on one wait. The default has none.
#[derive(Clone, Copy, Default)]
pub(crate) struct TimeLimits {
    deadline: Option<Deadline>,
    idle: Option<Duration>,
}

pin_project! {
    /// The future of [`TimeLimits::run`].
    pub(crate) struct Limited<F> {
        #[pin]
        work: F,
        limits: TimeLimits,
        // It is made only once there is a wait. Most responses have all come by the time that their head has.
        timer: Option<Pin<Box<Timer>>>,
    }
}

pin_project! {
    struct Timer {
        #[pin]
        sleep: Sleep,
        timeout: Timeout,
    }
}

#[derive(Clone, Copy)]
struct Deadline {
    at: Instant,
    timeout: Timeout,
}

/// A limit, and how long it was.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Timeout {
    pub(crate) kind: TimeoutKind,
    length: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum TimeoutKind {
    Request,
    BackendRequest,
    /// The wait for a response's head, after which the route asks for another attempt.
    Retry,
    Idle,
    /// The client's own `grpc-timeout`.
    Client,
}

impl<'a> CallLimits<'a> {
    /// Starts the clock. `client` is how long the client has said that it will wait.
    pub(crate) fn start(policy: &'a CallPolicy, client: Option<Duration>) -> Self {
        let own = Deadline::after(TimeoutKind::Request, policy.timeouts.request);
        let request = earlier(own, Deadline::after(TimeoutKind::Client, client));
        Self { policy, request, attempt: Cell::new(None) }
    }

    /// The limits on the wait for a response's head, over all attempts.
    pub(crate) fn on_request(&self) -> TimeLimits {
        TimeLimits { deadline: self.request, idle: self.policy.timeouts.idle }
    }

    /// Starts an attempt, and returns its limits: first with the retry timeout, and then without.
    pub(crate) fn start_attempt(&self) -> [TimeLimits; 2] {
        let whole =
            Deadline::after(TimeoutKind::BackendRequest, self.policy.timeouts.backend_request);
        self.attempt.set(whole);
        let head_timeout = self.policy.retry.as_ref().and_then(|retry| retry.head_timeout);
        let head = Deadline::after(TimeoutKind::Retry, head_timeout);
        [earlier(whole, head), whole].map(|deadline| TimeLimits { deadline, idle: None })
    }

    /// The limits on the rest of the response that has begun.
    pub(crate) fn on_body(&self) -> TimeLimits {
        TimeLimits { deadline: earlier(self.request, self.attempt.get()), ..self.on_request() }
    }
}

impl TimeLimits {
    pub(crate) fn has_any(self) -> bool {
        self.deadline.is_some() || self.idle.is_some()
    }

    /// Runs `work` until it is done or a limit is reached. It is idle for as long as nothing wakes it.
    pub(crate) fn run<F: Future>(self, work: F) -> Limited<F> {
        Limited { work, limits: self, timer: None }
    }
}

impl<F: Future> Future for Limited<F> {
    type Output = Result<F::Output, Timeout>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.project();
        let has_expired = this.timer.as_ref().is_some_and(|timer| timer.sleep.is_elapsed());
        if let Poll::Ready(output) = this.work.poll(cx) {
            return Poll::Ready(Ok(output));
        }
        let TimeLimits { deadline, idle } = *this.limits;
        if (this.timer.is_none() || (idle.is_some() && !has_expired))
            && let Some(Deadline { at, timeout }) =
                earlier(deadline, Deadline::after(TimeoutKind::Idle, idle))
        {
            match this.timer {
                Some(timer) => {
                    let timer = timer.as_mut().project();
                    timer.sleep.reset(at);
                    *timer.timeout = timeout;
                }
                None => *this.timer = Some(Box::pin(Timer { sleep: sleep_until(at), timeout })),
            }
        }
        let Some(timer) = this.timer else { return Poll::Pending };
        let timer = timer.as_mut().project();
        // A busy transfer may leave the task none of its budget.
        pin!(unconstrained(timer.sleep)).poll(cx).map(|()| Err(*timer.timeout))
    }
}

impl Deadline {
    fn after(kind: TimeoutKind, length: Option<Duration>) -> Option<Self> {
        let length = length?;
        Some(Self { at: Instant::now().checked_add(length)?, timeout: Timeout { kind, length } })
    }
}

fn earlier(a: Option<Deadline>, b: Option<Deadline>) -> Option<Deadline> {
    match (a, b) {
        (Some(first), Some(second)) if second.at < first.at => b,
        _ => a.or(b),
    }
}

impl fmt::Display for Timeout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = match self.kind {
            TimeoutKind::Request => "request timeout",
            TimeoutKind::BackendRequest => "backend request timeout",
            TimeoutKind::Retry => "retry timeout",
            TimeoutKind::Idle => "idle timeout",
            TimeoutKind::Client => "client's grpc-timeout",
        };
        write!(f, "the {name} of {} ran out", format_duration(self.length))
    }
}

impl std::error::Error for Timeout {}
