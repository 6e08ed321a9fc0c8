//! One pod's turn on one worker: how much of its time slice is left, and which of its tasks are waiting.
//!
//! It has no clock and no runtime. [`super`] times the tasks and wakes them.

use std::{collections::VecDeque, num::NonZeroU64, time::Duration};

/// How long a pod's tasks run before the other pods' do.
///
/// A call may pass through a worker four times, and wait for a slice of each busy pod at each. A slice is still
/// long enough for the extra `epoll_wait` that ends it to cost under a hundredth.
pub(super) const TIME_SLICE: Duration = Duration::from_micros(250);
/// A pod pays back up to this much that it has overrun. More is likely to be the kernel's time slice for another thread.
const MAX_USED: Duration = Duration::from_millis(1);
/// A queue that has emptied keeps room for this many tasks.
const KEPT_CAPACITY: usize = 64;

/// A task's place in the queue.
#[derive(Clone, Copy)]
pub(super) struct Ticket(NonZeroU64);

pub(super) struct RunQueue<T> {
    used: Duration,
    waiting: VecDeque<T>,
    /// How many tasks have ever been taken from the queue.
    admitted: u64,
    is_dispatching: bool,
    /// The latest of the worker's rounds in which a task asked to run.
    round: u64,
}

/// What the dispatcher is to do.
#[derive(Debug, PartialEq)]
pub(super) enum Next<T> {
    /// Wake this task, and let it run.
    Run(T),
    /// Let every other pod run, and ask again.
    Yield,
    /// End, since no task is waiting.
    Stop,
}

impl<T> Default for RunQueue<T> {
    fn default() -> Self {
        Self {
            used: Duration::ZERO,
            waiting: VecDeque::new(),
            admitted: 0,
            is_dispatching: false,
            round: 0,
        }
    }
}

impl<T> RunQueue<T> {
    /// Whether a task may run now. One that has no ticket must not overtake those that have, even the last
    /// to be taken, since a protocol may rely on its tasks running in the order in which they were woken.
    pub(super) fn may_run(&self, ticket: Option<Ticket>) -> bool {
        match ticket {
            Some(Ticket(number)) => number.get() <= self.admitted,
            None => !self.is_dispatching && self.used < TIME_SLICE,
        }
    }

    /// Puts a task at the back. The flag says that a dispatcher has to be started.
    pub(super) fn push(&mut self, task: T) -> (Ticket, bool) {
        let ticket = NonZeroU64::MIN.saturating_add(self.admitted + self.waiting.len() as u64);
        self.waiting.push_back(task);
        (Ticket(ticket), !std::mem::replace(&mut self.is_dispatching, true))
    }

    pub(super) fn time_left(&self) -> Duration {
        TIME_SLICE.saturating_sub(self.used)
    }

    pub(super) fn charge(&mut self, time: Duration) {
        self.used = (self.used + time).min(MAX_USED);
    }

    pub(super) fn next(&mut self) -> Next<T> {
        if self.waiting.is_empty() {
            self.is_dispatching = false;
            self.waiting.shrink_to(KEPT_CAPACITY);
        } else if self.used >= TIME_SLICE {
            return Next::Yield;
        }
        let Some(task) = self.waiting.pop_front() else { return Next::Stop };
        self.admitted += 1;
        Next::Run(task)
    }

    /// A round ends when the worker has nothing left to run, so a new one brings a new slice.
    pub(super) fn enter_round(&mut self, round: u64) {
        if std::mem::replace(&mut self.round, round) != round {
            self.start_slice();
        }
    }

    /// The other pods have had their turn.
    pub(super) fn start_slice(&mut self) {
        self.used = self.used.saturating_sub(TIME_SLICE);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The time that a pod gets in this many rounds, if its tasks are always ready and each poll takes `cost`.
    fn share(tasks: usize, cost: Duration, rounds: usize) -> Duration {
        let (mut queue, mut total) = (RunQueue::default(), Duration::ZERO);
        for task in 0..tasks {
            queue.push(task);
        }
        let mut expected = (0..tasks).cycle();
        for _ in 0..rounds {
            while let Next::Run(task) = queue.next() {
                assert_eq!(Some(task), expected.next());
                queue.charge(cost);
                total += cost;
                queue.push(task);
            }
            queue.start_slice();
        }
        total
    }

    #[test]
    fn a_pods_time_depends_neither_on_how_many_tasks_it_has_nor_on_how_long_each_takes() {
        for (tasks, micros) in [(1, 10), (1000, 10), (64, 240), (500, 700)] {
            let cost = Duration::from_micros(micros);
            let time = share(tasks, cost, 1000);
            assert!(time.abs_diff(1000 * TIME_SLICE) <= cost, "{tasks} of {cost:?}: {time:?}");
        }
    }

    #[test]
    fn a_task_waits_only_behind_its_own_pod_and_only_until_it_is_taken() {
        let mut queue = RunQueue::default();
        assert!(queue.may_run(None));
        queue.charge(Duration::from_secs(1));
        assert!(!queue.may_run(None));
        let [(first, starts), (second, starts_again)] = ["a", "b"].map(|task| queue.push(task));
        assert_eq!((starts, starts_again), (true, false));
        // A stall of a second costs four rounds.
        for _ in 0..4 {
            assert_eq!(queue.next(), Next::Yield);
            queue.start_slice();
        }
        assert_eq!(queue.next(), Next::Run("a"));
        assert_eq!(
            [Some(first), Some(second), None].map(|ticket| queue.may_run(ticket)),
            [true, false, false]
        );
        assert_eq!(queue.next(), Next::Run("b"));
        assert!(!queue.may_run(None));
        assert_eq!(queue.next(), Next::Stop);
        assert!(queue.may_run(None) && queue.push("c").1);
    }
}
