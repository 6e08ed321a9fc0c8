//! Lets responses that arrive close together go to an HTTP/2 client in one write.
//!
//! A write costs the agent, and the client that it wakes, far more than the bytes of a small response do. So while
//! some request of the connection awaits its response, [`super::io`] holds small frames back, and the worker
//! polls its sockets again. The frames go once that brings no more. Nothing waits on a timer or on a server.

use std::{cell::Cell, rc::Rc, task::Waker};

use tokio::sync::Notify;

use crate::{
    clock::{Seconds, Time},
    scheduler,
};

/// The most that is held. A larger write gains nothing from a copy.
const MAX_HELD_BYTES: usize = 16 << 10;
/// After this long, what is held does not wait for another poll of the sockets.
const MAX_HOLD: Seconds = 250e-6;

/// Decides when one client's frames are written.
#[derive(Default)]
pub(crate) struct Coalescer {
    awaited_responses: Cell<usize>,
    hold: Cell<Option<Hold>>,
    has_begun_to_hold: Notify,
    /// The task that writes to the client.
    writer: Cell<Option<Waker>>,
}

/// The frames that are being held.
#[derive(Clone, Copy)]
struct Hold {
    bytes: usize,
    /// How many there were before the latest poll of the sockets.
    earlier_bytes: usize,
    /// When they are to be written at the latest.
    deadline: Time,
}

/// A request that awaits its response's head, until this is dropped.
pub(crate) struct AwaitedResponse(Rc<Coalescer>);

impl Coalescer {
    pub(crate) fn await_response(self: &Rc<Self>) -> AwaitedResponse {
        self.awaited_responses.update(|count| count + 1);
        AwaitedResponse(self.clone())
    }

    /// Whether a write is to be buffered, if this much would then be unsent.
    pub(super) fn takes(&self, unsent_bytes: usize) -> bool {
        unsent_bytes <= MAX_HELD_BYTES && (self.hold.get().is_some() || self.expects_more())
    }

    /// Whether what is unsent is to wait. If so, `writer` is woken when it is due.
    pub(super) fn holds(&self, bytes: usize, writer: &Waker, now: Time) -> bool {
        if !(1..=MAX_HELD_BYTES).contains(&bytes) || !self.expects_more() {
            return false;
        }
        let hold = self.hold.get().unwrap_or_else(|| {
            self.writer.set(Some(writer.clone()));
            self.has_begun_to_hold.notify_one();
            Hold { bytes, earlier_bytes: 0, deadline: now + MAX_HOLD }
        });
        self.hold.set(Some(Hold { bytes, ..hold }));
        now < hold.deadline
    }

    /// Everything has been written.
    pub(super) fn sent(&self) {
        self.hold.set(None);
    }

    /// Ends each hold. It has to run in a task of its own, for as long as the connection does.
    pub(crate) async fn run(self: Rc<Self>, now: impl Fn() -> Time) {
        loop {
            self.has_begun_to_hold.notified().await;
            while let Some(hold) = self.hold.get() {
                if hold.bytes == hold.earlier_bytes || now() >= hold.deadline {
                    self.hold.set(Some(Hold { deadline: Time::MIN, ..hold }));
                    self.writer.take().into_iter().for_each(Waker::wake);
                    break;
                }
                self.hold.set(Some(Hold { earlier_bytes: hold.bytes, ..hold }));
                // tokio resumes this behind the servers' connections that its poll of the sockets has woken. They wake
                // their streams' tasks, and those wake the writer. Only speed depends on that order.
                tokio::task::yield_now().await;
                scheduler::requeue().await;
                scheduler::requeue().await;
            }
        }
    }

    /// Behind a busy pod, each poll would take a time slice.
    fn expects_more(&self) -> bool {
        self.awaited_responses.get() > 0 && !scheduler::is_another_pod_busy()
    }
}

impl Drop for AwaitedResponse {
    fn drop(&mut self) {
        self.0.awaited_responses.update(|count| count - 1);
    }
}

#[cfg(test)]
mod tests {
    use std::{cell::RefCell, future::poll_fn, io::Read, task::Poll};

    use socket2::{Domain, Type};
    use tokio::{
        io::AsyncWriteExt,
        task::{JoinSet, yield_now},
    };

    use super::*;
    use crate::{
        clock,
        http2::io::Http2Io,
        net::socket::Socket,
        quota::{NodeQuota, PodQuota},
    };

    /// Sends one response of each size, after as many polls of the sockets as it is paired with, while `awaited` other
    /// requests get none. Each response takes `cost` seconds. Returns the sizes of the writes.
    async fn writes(responses: &[(usize, usize)], awaited: usize, cost: Seconds) -> Vec<usize> {
        let coalescer = Rc::new(Coalescer::default());
        let _others: Vec<_> = (0..awaited).map(|_| coalescer.await_response()).collect();
        let (time, unsent) = (Rc::new(Cell::new(0.0)), Rc::new(Cell::new(0)));
        let (writes, writer) = (Rc::new(RefCell::new(Vec::new())), Rc::new(Cell::new(None)));
        let mut tasks = JoinSet::new();
        let clock = time.clone();
        tasks.spawn_local(coalescer.clone().run(move || clock.get()));
        tasks.spawn_local(poll_fn({
            let (coalescer, unsent) = (coalescer.clone(), unsent.clone());
            let (writes, writer, time) = (writes.clone(), writer.clone(), time.clone());
            move |cx| {
                writer.set(Some(cx.waker().clone()));
                if unsent.get() > 0 && !coalescer.holds(unsent.get(), cx.waker(), time.get()) {
                    writes.borrow_mut().push(unsent.take());
                    coalescer.sent();
                }
                Poll::Pending
            }
        }));
        let requests: Vec<_> = responses.iter().map(|_| coalescer.await_response()).collect();
        for (&(polls, bytes), request) in responses.iter().zip(requests) {
            for _ in 0..polls {
                yield_now().await;
            }
            drop(request);
            time.update(|time| time + cost);
            unsent.update(|unsent| unsent + bytes);
            writer.take().into_iter().for_each(Waker::wake);
        }
        for _ in 0..3 {
            yield_now().await;
        }
        writes.take()
    }

    fn in_worker(test: impl Future<Output = ()> + 'static) {
        scheduler::runtime().unwrap().block_on(async { scheduler::spawn(test).await.unwrap() });
    }

    #[test]
    fn responses_share_a_write_until_a_poll_of_the_sockets_brings_none() {
        in_worker(async {
            assert_eq!(writes(&[(1, 1), (1, 2), (1, 4), (2, 8), (1, 16)], 1, 0.0).await, [7, 24]);
        });
    }

    #[test]
    fn a_steady_flow_of_responses_is_written_when_it_has_waited_or_grown_too_much() {
        in_worker(async {
            assert_eq!(writes(&[(1, 1); 8], 1, MAX_HOLD / 2.5).await, [4, 4]);
            let size = MAX_HELD_BYTES / 2;
            assert_eq!(writes(&[(1, size); 6], 1, 0.0).await, [3 * size; 2]);
        });
    }

    #[test]
    fn nothing_is_held_unless_another_response_is_awaited() {
        let coalescer = Rc::new(Coalescer::default());
        let request = coalescer.await_response();
        assert!(coalescer.takes(MAX_HELD_BYTES) && !coalescer.takes(MAX_HELD_BYTES + 1));
        drop(request);
        assert!(!coalescer.takes(1) && !coalescer.holds(1, Waker::noop(), 0.0));
    }

    #[test]
    fn held_frames_reach_the_socket_together_ahead_of_a_large_write_or_the_end() {
        in_worker(async {
            // Each write is a message of its own.
            let (ours, theirs) =
                socket2::Socket::pair(Domain::UNIX, Type::SEQPACKET.nonblocking(), None).unwrap();
            let coalescer = Rc::new(Coalescer::default());
            let _request = coalescer.await_response();
            let socket = Socket::new(ours).unwrap();
            let mut io = Http2Io::to_client(socket, Rc::default(), coalescer, &[]).unwrap();
            let write = async {
                for bytes in [1, 2, MAX_HELD_BYTES, 4, 8] {
                    io.write_all(&vec![0; bytes]).await?;
                    io.flush().await?;
                }
                io.shutdown().await
            };
            let (mut write, start) = (std::pin::pin!(write), std::time::Instant::now());
            poll_fn(|cx| clock::during_poll(start, || write.as_mut().poll(cx))).await.unwrap();
            let sizes = [(); 4].map(|()| (&theirs).read(&mut [0; 2 * MAX_HELD_BYTES]).unwrap());
            assert_eq!(sizes, [3, MAX_HELD_BYTES, 12, 0]);
        });
    }

    #[test]
    fn nothing_is_held_behind_another_pod_that_is_busy() {
        in_worker(async {
            let quota = PodQuota::new("a/busy".into(), NodeQuota::new(1000, 1000));
            let mut busy = JoinSet::new();
            busy.spawn_local(scheduler::for_pod(&quota, async {
                loop {
                    while !scheduler::is_slice_over() {}
                    scheduler::yield_if_due().await;
                }
            }));
            assert_eq!(writes(&[(2, 1), (1, 2), (1, 4)], 1, 0.0).await, [1, 2, 4]);
            busy.shutdown().await;
            // The worker runs out of tasks.
            for _ in 0..10 {
                tokio::time::sleep(std::time::Duration::from_millis(1)).await;
            }
            assert_eq!(writes(&[(1, 1), (1, 2), (1, 4)], 1, 0.0).await, [7]);
        });
    }
}
