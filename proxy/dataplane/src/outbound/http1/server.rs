//! Reads request after request from an HTTP/1.1 client.
//!
//! On a port with no route it makes up only two responses itself: a 400 for a request with two lengths, and a
//! 431 for a head that is too large. Everything else is the server's to answer.

use std::{
    cell::Cell,
    convert::Infallible,
    future::{pending, poll_fn},
    io,
    ops::ControlFlow,
    task::Poll,
    time::Duration,
};

use futures_util::{TryFutureExt, future::LocalBoxFuture};
use rhumb_destination_core::RouteTable;
use tokio::task::unconstrained;
use tracing::Instrument;

use super::{
    last_server::LastServer,
    reply::{Refusal, refuse},
    request::{Downstream, forward, start_unrouted},
    route,
};
use crate::{
    balance::{in_flight::InFlight, picker::endpoints_left},
    clock::now,
    future::boxed,
    handover::{
        message::{End, Kind},
        sender::{HandedOver, Turn},
    },
    http1::{body::Transfer, exchange::Client, head, head::Head},
    net::{relay::HalfDuplex, socket::Socket},
    outbound::{
        connection::{Connection, Error, Upstream},
        record::RequestRecord,
        tcp,
    },
};

/// While draining, a connection is closed if it starts no request for this long.
const DRAIN_IDLE_TIMEOUT: Duration = Duration::from_secs(1);
/// In a hand-over, a request that is still under way at this many checks moves with its server's connection.
const PIN_CHECKS: u8 = 4;
const PIN_CHECK_INTERVAL: Duration = Duration::from_millis(500);
/// From this length, an unfinished head counts against its pod.
const LONG_HEAD_BYTES: usize = 16 << 10;

pub(crate) async fn serve(
    connection: &Connection,
    client: &Socket,
    first: Vec<u8>,
    upstream: Option<Box<Upstream>>,
) -> Result<(), Error> {
    let session = ClientSession {
        connection,
        client,
        last_server: LastServer::new(connection),
        idle_after: Cell::new(None),
        must_pin: Cell::new(false),
        has_tried_to_move: Cell::new(false),
    };
    // Ends once the agent is draining, and the client has started no request for a while.
    let drained = async {
        connection.pod.drain.started().await;
        loop {
            let before = session.idle_after.get();
            Box::pin(tokio::time::sleep(DRAIN_IDLE_TIMEOUT)).await;
            if before.is_some() && before == session.idle_after.get() {
                break;
            }
        }
    };
    tokio::select! {
        biased;
        result = session.requests(first, upstream) => result?,
        () = drained => {}
        never = session.pin_if_slow() => match never {},
    }
    client.disarm_reset();
    Ok(())
}

struct ClientSession<'a> {
    connection: &'a Connection,
    client: &'a Socket,
    last_server: LastServer<'a>,
    /// While the client is between requests, how many it has sent. None during a request.
    idle_after: Cell<Option<u64>>,
    must_pin: Cell<bool>,
    has_tried_to_move: Cell<bool>,
}

impl ClientSession<'_> {
    async fn requests(
        &self,
        first: Vec<u8>,
        mut upstream: Option<Box<Upstream>>,
    ) -> Result<(), Error> {
        let mut inbox = Transfer::new(first);
        for count in 0.. {
            let (mut seen, mut permit) = (0, None);
            while !head::has_request_come(&inbox.bytes, seen) {
                seen = inbox.bytes.len();
                if seen >= LONG_HEAD_BYTES && permit.is_none() {
                    permit = self.connection.pod.workload.quota.long_head();
                    if permit.is_none() {
                        return Box::pin(self.refuse(Refusal::TooManyLongHeads)).await;
                    }
                }
                self.idle_after.set((seen == 0).then_some(count));
                let read = tokio::select! {
                    biased;
                    read = poll_fn(|cx| inbox.poll_read(cx, self.client)) => read?,
                    server = self.last_server.spoke(), if seen == 0 => return Box::pin(self.follow(server)).await,
                    turn = self.turn(), if !self.has_tried_to_move.get() => {
                        if let Some(unused) = upstream.take() { unused.release(); }
                        Box::pin(self.hand_over(turn, &inbox.bytes)).await?;
                        continue;
                    }
                };
                match read {
                    0 if seen == 0 => return Ok(()),
                    0 => break,
                    _ => {}
                }
            }
            self.idle_after.set(None);
            drop(permit);
            let routes = self.connection.routes();
            let request = self.request(self.connection.table(&routes), &mut inbox, upstream.take());
            let next = request.instrument(tracing::debug_span!("request", number = count)).await?;
            drop(routes);
            if next.is_break() {
                break;
            }
            // A busy client might never be idle for long enough to get its turn above.
            let handover_sender = &self.connection.pod.handover_sender;
            if handover_sender.has_successor() && !self.has_tried_to_move.get() {
                Box::pin(async {
                    self.hand_over(handover_sender.turn_now().await, &inbox.bytes).await
                })
                .await?;
            }
        }
        Ok(())
    }

    /// Waits until the client can move to the next agent.
    async fn turn(&self) -> io::Result<Box<Turn>> {
        let handover_sender = &self.connection.pod.handover_sender;
        // `pin_if_slow` has the task woken for this, so no wait between two requests has to ask for that again.
        poll_fn(|_| if handover_sender.has_successor() { Poll::Ready(()) } else { Poll::Pending })
            .await;
        Box::pin(handover_sender.turn([], false)).await
    }

    /// Moves the client to the next agent, between two requests. If that fails, it is drained instead.
    async fn hand_over(&self, turn: io::Result<Box<Turn>>, unsent: &[u8]) -> io::Result<()> {
        let pod = &self.connection.pod;
        self.has_tried_to_move.set(true);
        self.idle_after.set(None);
        let end = End { pending: unsent.to_vec().into(), ..End::default() };
        let moved = self.connection.describe(Kind::Http1);
        if let Ok(turn) = turn
            && pod.handover_sender.send(turn, moved, vec![(self.client, end)]).await.is_ok()
        {
            return Err(io::Error::other(HandedOver));
        }
        pod.drain.start();
        Ok(())
    }

    /// Lets a long request, such as a download or a watch, move to the next agent as it is.
    async fn pin_if_slow(&self) -> Infallible {
        let handover_sender = &self.connection.pod.handover_sender;
        handover_sender.announced().await;
        let is_due = async {
            // A request that ends from now on is the connection's last here, so these are all the same one.
            let mut busy_checks = 0u8;
            // A pinned connection cannot be drained, so the successor must be there to take it.
            while busy_checks < PIN_CHECKS || handover_sender.turn_now().await.is_err() {
                tokio::time::sleep(PIN_CHECK_INTERVAL).await;
                busy_checks = busy_checks.saturating_add(self.idle_after.get().is_none().into());
            }
        };
        // A busy transfer may leave the task none of its budget.
        Box::pin(unconstrained(is_due)).await;
        self.must_pin.set(!self.has_tried_to_move.get());
        // This has the request polled again.
        tokio::task::yield_now().await;
        pending().await
    }

    /// Deals with the request at the front of `inbox`, and says whether the connection goes on.
    ///
    /// It is boxed, so that an idle connection does not hold the room that a request takes.
    fn request<'a>(
        &'a self,
        table: Option<&'a RouteTable>,
        inbox: &'a mut Transfer,
        mut upstream: Option<Box<Upstream>>,
    ) -> LocalBoxFuture<'a, Result<ControlFlow<()>, Error>> {
        // The client may have been silent for long since an endpoint was dialled for it.
        if let Some(retired) = upstream.take_if(|upstream| upstream.in_flight.endpoint.is_retired())
        {
            retired.release();
        }
        let Self { connection, last_server, must_pin, .. } = self;
        let downstream = Downstream { connection, last_server, must_pin };
        let client = Client { socket: self.client, request: inbox };
        if let Some(table) = table {
            return route::forward(downstream, table, client, upstream);
        }
        let refusal = match head::request(&client.request.bytes) {
            Head::Plain(head) => return boxed(|| forward(downstream, head, client, upstream)),
            Head::Partial | Head::Unusual => {
                let upstream = upstream.or_else(|| self.last_resort().map(Box::new));
                last_server.give_to_pool();
                let mut unsent = std::mem::take(&mut client.request.bytes);
                let record = Box::new(start_unrouted(connection, &mut unsent));
                let relay = tcp::serve(connection, self.client, unsent, upstream, Some(record));
                return Box::pin(relay.map_ok(ControlFlow::Break));
            }
            Head::Ambiguous => Refusal::TwoLengths,
            Head::TooLong => Refusal::HeadTooLong,
        };
        if let Some(unused) = upstream {
            unused.release();
        }
        Box::pin(self.refuse(refusal).map_ok(ControlFlow::Break))
    }

    async fn refuse(&self, refusal: Refusal) -> Result<(), Error> {
        Ok(refuse(
            self.connection,
            self.client,
            refusal,
            &RequestRecord::of_unread(self.connection),
        )
        .await?)
    }

    /// Passes on what a server has done between requests, and whatever follows from that.
    async fn follow(&self, server: Socket) -> Result<(), Error> {
        let (mut up, mut down) = (HalfDuplex::new(Vec::new()), HalfDuplex::new(Vec::new()));
        up.is_sealed = self.connection.is_routed();
        Ok(self.connection.relay((self.client, &mut up), (&server, &mut down), |_| {}).await?)
    }

    /// The client's own connection, if the Service has no endpoint left to make another to.
    fn last_resort(&self) -> Option<Upstream> {
        let balancer = &self.connection.balancer;
        let endpoint =
            self.last_server.endpoint().filter(|_| endpoints_left(balancer, &[]) == 0)?;
        let socket = self.last_server.take_for(&endpoint, true)?.socket;
        Some(Upstream {
            in_flight: InFlight::new(balancer.clone(), endpoint),
            socket,
            connected_at: now(),
        })
    }
}
