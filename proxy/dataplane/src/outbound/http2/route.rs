//! One HTTP/2 stream on a port with routes, and the responses that the agent makes for one itself.

use http::{Method, Response};
use rhumb_destination_core::RouteTable;
use tokio::time::timeout;

use super::{
    mirror,
    request::{Http2Request, NoResponse},
    response::Client,
    session::Session,
};
use crate::{
    balance::stats::ReplyKind,
    http2::{edit, grpc},
    outbound::{
        record::RequestRecord,
        route::{
            mirror::Mirrors,
            plan::{Plan, plan},
            reply::{LINGER_TIMEOUT, LocalReply},
        },
        stack,
        stack::{
            deadline::{CallLimits, TimeLimits},
            request::{Failure, Request},
        },
    },
    quota::charge::counted_copy,
};

type Head = http::Request<()>;

/// Like [`super::request::forward`], by the rules of `table`.
pub(crate) async fn forward(
    session: &Session,
    table: &RouteTable,
    mut head: Head,
    mut client: Client,
) {
    let connection = &*session.connection;
    let record = RequestRecord::start(connection, &mut head);
    let (plan, mut mirrors) = match route(session, table, &mut head, &record) {
        Ok(routed) => routed,
        Err(reply) => return Box::pin(answer(session, &head, &mut client, &reply, &record)).await,
    };
    start_mirrors(session, &mut mirrors, &client);
    let client_timeout = grpc::timeout(head.headers());
    let limits = CallLimits::start(&plan.rule.policy, client_timeout);
    let message = Http2Request::new(session, &record, head, client).with_timeout(client_timeout);
    let request = Request::routed(connection, &plan.balancer, &limits, message);
    connection.pod.budgets.deposit(plan.balancer.address);
    let result = stack::call(&request).await;
    let may_have_been_processed = request.history.borrow().may_have_been_processed;
    let (head, mut client) = request.message.into_parts();
    start_mirrors(session, &mut mirrors, &client);
    let reply = match result {
        Ok(mut response) => {
            if mirrors.is_empty() {
                client.upload.stop_recording();
            }
            edit::response(response.body.headers_mut(), plan.filters);
            let is_tunnel = head.method() == Method::CONNECT;
            let limits = if is_tunnel { TimeLimits::default() } else { limits.on_body() };
            response.body.stream_to(&mut client, response.in_flight, limits, &record).await;
            return start_mirrors(session, &mut mirrors, &client);
        }
        Err(Failure::Connect { error, .. }) => LocalReply::unavailable(&plan.balancer, &error),
        Err(Failure::Timeout { timeout, .. }) => LocalReply::timeout(plan.rule, timeout),
        Err(Failure::Send { error, .. }) => {
            return NoResponse::tell(error.detail, may_have_been_processed, &head, &mut client);
        }
    };
    Box::pin(answer(session, &head, &mut client, &reply, &record)).await;
}

/// Chooses the backend and the mirrors, and applies the filters to `head`.
fn route<'a>(
    session: &Session,
    table: &'a RouteTable,
    head: &mut Head,
    record: &RequestRecord<'_>,
) -> Result<(Plan<'a>, Mirrors<Head>), LocalReply<'a>> {
    let connection = &session.connection;
    let routed = edit::with_parts(head, |parts| {
        let plan = plan(connection, table, parts, None, record)?;
        let mirrors = Mirrors::choose(connection, &plan, |filters| {
            let mut copy = head.clone();
            edit::request(&mut copy, filters, filters.target(parts));
            copy
        });
        Ok((plan.filters.target(parts), plan, mirrors))
    });
    let (target, plan, mirrors) = routed
        .unwrap_or_else(|| Err(LocalReply::bad_request("a header has a control character")))?;
    edit::request(head, plan.filters, target);
    Ok((plan, mirrors))
}

/// Starts the copies, if the whole request has come.
fn start_mirrors(session: &Session, mirrors: &mut Mirrors<Head>, client: &Client) {
    if mirrors.is_empty() {
        return;
    }
    let Some(body) = client.upload.whole() else { return };
    mirrors.start(|connection, head| {
        mirror::send(connection, session.mirror_pool(), head, body.clone())
    });
}

async fn answer(
    session: &Session,
    request: &Head,
    client: &mut Client,
    reply: &LocalReply<'_>,
    record: &RequestRecord<'_>,
) {
    client.awaited = None;
    reply.record(&session.connection, record);
    if let Some(why) = reply.why().filter(|_| grpc::is_grpc(request.headers())) {
        let status = match reply.kind {
            ReplyKind::NoMatch => grpc::UNIMPLEMENTED,
            ReplyKind::Timeout => grpc::DEADLINE_EXCEEDED,
            ReplyKind::InvalidBackend | ReplyKind::NoEndpoints => grpc::UNAVAILABLE,
            ReplyKind::BadRequest | ReplyKind::Redirect => grpc::INTERNAL,
        };
        record.responded(Some(200), Some(status));
        let _ = client.respond.send_response(grpc::reply(grpc::failure(status, why)), true);
        return;
    }
    record.finish();
    let (fields, body) = reply.message();
    let mut response = Response::new(());
    (*response.status_mut(), *response.headers_mut()) = (reply.status, fields);
    edit::response(response.headers_mut(), reply.filters);
    let has_body = !body.is_empty() && request.method() != Method::HEAD;
    if let (Ok(mut stream), true) = (client.respond.send_response(response, !has_body), has_body) {
        let _ = stream.send_data(counted_copy(&body, 0), true);
    }
    // Leaving an upload unread resets its stream, which some clients report in place of the reply.
    let _ = timeout(LINGER_TIMEOUT, client.upload.discard()).await;
}
