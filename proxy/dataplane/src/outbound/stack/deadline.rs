//! The time that a route gives one request.
//!
//! [`super::timeout`] applies it until the response's head has come, and the protocol applies what is left of it
//! to the body.

use std::{
    cell::{Cell, RefCell},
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

use crate::clock;

/// The most timers that a worker keeps for later requests.
const MAX_SPARE_TIMERS: usize = 64;

thread_local! {
    /// Timers whose work is done. They are left running, since tokio postpones one for far less than it starts one.
    static SPARE_TIMERS: RefCell<Vec<Pin<Box<Sleep>>>> = const { RefCell::new(Vec::new()) };
}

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
        timer: Option<Timer>,
    }
}

struct Timer {
    sleep: Pin<Box<Sleep>>,
    timeout: Timeout,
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
            this.timer.take().into_iter().for_each(Timer::release);
            return Poll::Ready(Ok(output));
        }
        let TimeLimits { deadline, idle } = *this.limits;
        if (this.timer.is_none() || (idle.is_some() && !has_expired))
            && let Some(deadline) = earlier(deadline, Deadline::after(TimeoutKind::Idle, idle))
        {
            *this.timer = Some(Timer::set(deadline, this.timer.take()));
        }
        let Some(Timer { sleep, timeout }) = this.timer else { return Poll::Pending };
        // A busy transfer may leave the task none of its budget.
        pin!(unconstrained(sleep)).poll(cx).map(|()| Err(*timeout))
    }
}

impl Timer {
    /// Moves `running` to the deadline, or else a spare timer, or else starts one.
    fn set(Deadline { at, timeout }: Deadline, running: Option<Self>) -> Self {
        let mut sleep = running
            .map(|timer| timer.sleep)
            .or_else(|| SPARE_TIMERS.with_borrow_mut(Vec::pop))
            .unwrap_or_else(|| Box::pin(sleep_until(at)));
        sleep.as_mut().reset(at);
        Self { sleep, timeout }
    }

    fn release(self) {
        SPARE_TIMERS.with_borrow_mut(|spares| {
            if spares.len() < MAX_SPARE_TIMERS {
                spares.push(self.sleep);
            }
        });
    }
}

impl Deadline {
    fn after(kind: TimeoutKind, length: Option<Duration>) -> Option<Self> {
        let length = length?;
        Some(Self { at: clock::instant().checked_add(length)?, timeout: Timeout { kind, length } })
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
