//! One HTTP/1 request on a port with routes.
//!
//! It is routed by its head, whatever kind of request it is. Only a tunnel, such as a WebSocket, is then relayed both
//! ways. In any other case whatever the client sends next is routed too, or else ends the connection.

use std::{io, ops::ControlFlow};

use futures_util::{TryFutureExt, future::LocalBoxFuture};
use rhumb_destination_core::RouteTable;
use rhumb_traffic::CallError;

use super::{
    mirror,
    reply::{Refusal, answer, refuse},
    request::{
        Downstream, Http1Request, Http1Response, NoResponse, relay_exchange, relay_rest, send_body,
    },
};
use crate::{
    balance::in_flight::InFlight,
    future::boxed,
    http1::{
        body::Transfer,
        edit,
        exchange::{Client, End, Exchange},
        head, routed,
        routed::{RoutedRequest, Unroutable},
    },
    net::relay::HalfDuplex,
    outbound::{
        connection::{Connection, Error, Upstream},
        heads::Http1Head,
        record::RequestRecord,
        route::{
            mirror::Mirrors,
            plan::{Plan, plan},
            reply::LocalReply,
        },
        stack,
        stack::{
            deadline::{CallLimits, TimeLimits},
            request::{Failure, Request, Response},
        },
    },
};

/// A request that has a backend.
struct Routed<'a> {
    plan: Plan<'a>,
    head: head::Request,
    head_bytes: usize,
    may_tunnel: bool,
    mirrors: Mirrors<Vec<u8>>,
}

/// A request that goes to no backend.
enum Unsent<'a> {
    /// With no head, it could not be parsed.
    Answered(Option<head::Request>, LocalReply<'a>),
    TooLong,
}

/// A response whose head has come.
struct BackendResponse {
    response: Http1Response,
    in_flight: InFlight,
    /// Those on the rest of it.
    limits: TimeLimits,
}

/// A request that has got no response from its backend.
enum Unanswered<'a> {
    Reply(Box<LocalReply<'a>>),
    Server(NoResponse),
}

/// Like [`super::request::forward`], for a request whose head has not been parsed yet.
pub(crate) fn forward<'a>(
    downstream: Downstream<'a>,
    table: &'a RouteTable,
    mut client: Client<'a>,
    upstream: Option<Box<Upstream>>,
) -> LocalBoxFuture<'a, Result<ControlFlow<()>, Error>> {
    let connection = downstream.connection;
    // Boxed, to keep the future below within its size.
    let record =
        Box::new(RequestRecord::start(connection, &mut Http1Head(&mut client.request.bytes)));
    let read = routed::read(&client.request.bytes, |request| {
        route(downstream, table, &request, &record)
            .map_err(|reply| Unsent::Answered(Some(request.head), reply))
    });
    let (mut routed, filtered) = match read.unwrap_or_else(|why| Err(why.into())) {
        Ok(routed) => routed,
        Err(unsent) => {
            upstream.into_iter().for_each(|unused| unused.release());
            return Box::pin(unsent.tell(connection, client, record).err_into());
        }
    };
    if let Some(filtered) = filtered {
        routed.head.framing.resize_head(routed.head_bytes, filtered.len());
        let old_length = std::mem::replace(&mut routed.head_bytes, filtered.len());
        client.request.replace_head(old_length, filtered);
    }
    // This stays under 1 KiB, the most that glibc serves from its per-thread cache.
    boxed(move || async move {
        let response = match routed.send(downstream, &mut client, upstream, &record).await {
            Ok(response) => response,
            Err(Unanswered::Reply(reply)) => {
                return Ok(Box::pin(answer(
                    connection,
                    client,
                    Some(routed.head),
                    *reply,
                    &record,
                ))
                .await?);
            }
            // The client sees what the server did, as on any other port.
            Err(Unanswered::Server(NoResponse::Closed(server))) => {
                server.disarm_reset();
                return Ok(ControlFlow::Break(()));
            }
            Err(Unanswered::Server(NoResponse::Failed(error))) => return Err(error.into()),
        };
        routed.respond(downstream, client, response, &record).await
    })
}

/// Also returns the request's head after its filters, if they change it.
fn route<'a>(
    Downstream { connection, last_server, .. }: Downstream<'_>,
    table: &'a RouteTable,
    request: &RoutedRequest<'_>,
    record: &RequestRecord<'_>,
) -> Result<(Routed<'a>, Option<Vec<u8>>), LocalReply<'a>> {
    let plan = plan(
        connection,
        table,
        &request.parts,
        last_server.dedicated_endpoint().as_deref(),
        record,
    )?;
    if request.needs_own_connection {
        last_server.dedicate();
    }
    // A copy of these could not go on from its response.
    let mirrors = match request.may_tunnel || request.needs_own_connection {
        true => Mirrors::default(),
        false => Mirrors::choose(connection, &plan, |filters| {
            edit::request(request, filters).unwrap_or_else(|| request.bytes.into())
        }),
    };
    let filtered = edit::request(request, plan.filters);
    let RoutedRequest { head, bytes, may_tunnel, .. } = *request;
    Ok((Routed { plan, head, head_bytes: bytes.len(), may_tunnel, mirrors }, filtered))
}

impl From<Unroutable> for Unsent<'_> {
    fn from(why: Unroutable) -> Self {
        match why {
            Unroutable::TooLong => Self::TooLong,
            Unroutable::Malformed(why) => Self::Answered(None, LocalReply::bad_request(why)),
        }
    }
}

impl Unsent<'_> {
    async fn tell(
        self,
        connection: &Connection,
        client: Client<'_>,
        record: Box<RequestRecord<'_>>,
    ) -> io::Result<ControlFlow<()>> {
        match self {
            Self::Answered(head, reply) => answer(connection, client, head, reply, &record).await,
            Self::TooLong => refuse(connection, client.socket, Refusal::HeadTooLong, &record)
                .await
                .map(ControlFlow::Break),
        }
    }
}

impl<'a> Routed<'a> {
    async fn send(
        &mut self,
        downstream: Downstream<'_>,
        client: &mut Client<'_>,
        upstream: Option<Box<Upstream>>,
        record: &RequestRecord<'_>,
    ) -> Result<BackendResponse, Unanswered<'a>> {
        let Downstream { connection, last_server, .. } = downstream;
        self.start_mirrors(client.request);
        let (rule, balancer) = (self.plan.rule, self.plan.balancer.clone());
        let limits = CallLimits::start(&rule.policy, None);
        let (in_flight, socket) = match upstream {
            Some(dialled) if balancer.endpoint_set().contains(&dialled.in_flight.endpoint) => {
                (Some(dialled.in_flight), Some(dialled.socket))
            }
            unused => {
                unused.into_iter().for_each(|unused| unused.release());
                let held = last_server
                    .dedicated_endpoint()
                    .filter(|held| balancer.endpoint_set().contains(held));
                (held.map(|endpoint| InFlight::new(balancer.clone(), endpoint)), None)
            }
        };
        // The next agent would only relay the response, so the rule must have nothing left to do to it.
        let may_pin = rule.policy == Default::default()
            && !self.may_tunnel
            && self.plan.filters.response_edits().next().is_none();
        let client = Client { socket: client.socket, request: client.request };
        let message = Http1Request::new(downstream, record, self.head, client, socket, may_pin);
        let request = Request::routed(connection, &balancer, &limits, message);
        request.preselected.set(in_flight);
        connection.pod.budgets.deposit(balancer.address);
        let result = stack::call(&request).await;
        let client = request.message.into_client();
        self.start_mirrors(client.request);
        let reply = match result {
            Ok(Response { body, in_flight }) => {
                return Ok(BackendResponse { response: body, in_flight, limits: limits.on_body() });
            }
            Err(Failure::Connect { error, .. }) => LocalReply::unavailable(&balancer, &error),
            Err(Failure::Timeout { timeout, .. }) => LocalReply::timeout(rule, timeout),
            Err(Failure::Send { error, .. }) => return Err(Unanswered::Server(error.detail)),
        };
        Err(Unanswered::Reply(Box::new(reply)))
    }

    async fn respond(
        &mut self,
        Downstream { connection, last_server, must_pin }: Downstream<'_>,
        mut client: Client<'_>,
        BackendResponse { response, mut in_flight, limits }: BackendResponse,
        record: &RequestRecord<'_>,
    ) -> Result<ControlFlow<()>, Error> {
        let Http1Response { mut exchange, number, status } = response;
        if let Some((length, filtered)) =
            status.and_then(|_| edit::response(&exchange.response.bytes, self.plan.filters))
        {
            exchange.response.replace_head(length, filtered);
        }
        // The head has gone to the client, so a timeout can only reset the connection.
        let end = limits
            .run(send_body(&mut exchange, &mut client, &mut in_flight, must_pin, record))
            .await;
        if end.is_err() {
            record.failed(CallError::Timeout);
        }
        record.finish();
        self.start_mirrors(client.request);
        let next = match end.map_err(io::Error::other)?? {
            End::Reusable => ControlFlow::Continue(()),
            End::CloseAfterResponse => ControlFlow::Break(()),
            End::Pinned => {
                in_flight.cancel_timer();
                in_flight.set_idle(true);
                if self.may_tunnel && status.is_some_and(|status| self.head.is_tunnelled_by(status))
                {
                    let meter = Some(connection.meter(Some(&exchange.server)));
                    return Box::pin(relay_exchange(connection, &mut client, &mut exchange, meter))
                        .await;
                }
                let limits =
                    if exchange.has_response_ended() { TimeLimits::default() } else { limits };
                let rest = Box::pin(async {
                    let (up, down) = finish_upload(&mut exchange, &mut client).await?;
                    self.start_mirrors(client.request);
                    *client.request = Transfer::new(Vec::new());
                    relay_rest(connection, client.socket, up, &exchange.server, down, None).await
                });
                return limits.run(rest).await.map_err(io::Error::other)?;
            }
        };
        client.request.end();
        last_server.keep(in_flight.endpoint.clone(), exchange.server, number);
        Ok(next)
    }

    /// Starts the copies, if the whole request has come.
    fn start_mirrors(&mut self, inbox: &Transfer) {
        if self.mirrors.is_empty() {
            return;
        }
        let Some(whole) = inbox.whole_message(self.head.framing) else { return };
        let body = &whole[self.head_bytes..];
        self.mirrors
            .start(|connection, head| mirror::send(connection, self.head, [&head, body].concat()));
    }
}

/// Sends what is left of the request, while the server's bytes go to the client unread. Returns the two directions
/// for the relay. The client's is sealed, since nothing but this request may reach the server.
async fn finish_upload(
    exchange: &mut Exchange,
    client: &mut Client<'_>,
) -> io::Result<(HalfDuplex, HalfDuplex)> {
    let mut down = exchange.response.take_unsent();
    std::future::poll_fn(|cx| exchange.poll_upload(cx, client, &mut down)).await?;
    // The server then closes after its response, which tells the client that the rest was not taken.
    if client.request.has_more() || !client.request.is_complete() {
        exchange.server.shutdown_write();
    }
    Ok((HalfDuplex::sealed(), down))
}
