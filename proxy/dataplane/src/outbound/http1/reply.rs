//! Writes the responses that the agent makes itself to an HTTP/1 client.

use std::{future::poll_fn, io, ops::ControlFlow};

use http::StatusCode;
use rhumb_traffic::CallError;

use crate::{
    http1::{edit, exchange::Client, head},
    net::socket::Socket,
    outbound::{
        connection::Connection,
        record::RequestRecord,
        route::reply::{LINGER_TIMEOUT, LocalReply},
    },
    quota::Limit,
};

const TOO_LARGE: StatusCode = StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE;

/// Answers the request at the front of what the client has sent, and says whether the connection goes on. With no
/// `head`, the request could not be parsed.
pub(crate) async fn answer(
    connection: &Connection,
    client: Client<'_>,
    head: Option<head::Request>,
    reply: LocalReply<'_>,
    record: &RequestRecord<'_>,
) -> io::Result<ControlFlow<()>> {
    reply.record(connection, record);
    record.finish();
    let can_go_on = head
        .filter(|head| !(head.closes || head.is_http_1_0 || connection.pod.drain.has_started()));
    // The rest of a body that has not come yet could be of any length, so it is not waited for.
    let whole =
        can_go_on.and_then(|head| client.request.whole_message(head.framing)).map(<[u8]>::len);
    let (fields, body) = reply.message();
    let mut bytes = format!("HTTP/1.1 {}\r\n", reply.status).into_bytes();
    for (name, value) in &fields {
        bytes.extend([name.as_str().as_bytes(), b": ", value.as_bytes(), b"\r\n"].concat());
    }
    bytes.extend(if whole.is_some() { &b"\r\n"[..] } else { b"connection: close\r\n\r\n" });
    if let Some((_, filtered)) = edit::response(&bytes, reply.filters) {
        bytes = filtered;
    }
    if !head.is_some_and(|head| head.wants_no_body) {
        bytes.extend(body);
    }
    let Some(length) = whole else {
        return send_last(client.socket, &bytes).await.map(ControlFlow::Break);
    };
    client.request.discard(length);
    client.socket.send_all(&bytes).await.map(ControlFlow::Continue)
}

/// Why a request is refused before any route could see it.
pub(crate) enum Refusal {
    TwoLengths,
    HeadTooLong,
    TooManyLongHeads,
}

/// Refuses a request, and ends the connection.
pub(crate) async fn refuse(
    connection: &Connection,
    client: &Socket,
    refusal: Refusal,
    record: &RequestRecord<'_>,
) -> io::Result<()> {
    let (status, why) = match refusal {
        Refusal::TwoLengths => (
            StatusCode::BAD_REQUEST,
            "the request has conflicting Content-Length or Transfer-Encoding fields".into(),
        ),
        Refusal::HeadTooLong => {
            connection.pod.workload.quota.refused(Limit::HeaderBytes);
            (TOO_LARGE, format!("the request's head is over {} KiB", head::MAX_HEAD_BYTES >> 10))
        }
        Refusal::TooManyLongHeads => {
            (TOO_LARGE, "the pod has too many unfinished heads of over 16 KiB".into())
        }
    };
    record.responded(Some(status.as_u16()), None);
    record.failed(CallError::Rejected);
    record.finish();
    let body = format!("rhumb: {why}\n");
    let fields = format!("Connection: close\r\nContent-Length: {}", body.len());
    send_last(client, format!("HTTP/1.1 {status}\r\n{fields}\r\n\r\n{body}").as_bytes()).await
}

async fn send_last(client: &Socket, response: &[u8]) -> io::Result<()> {
    client.send_all(response).await?;
    client.shutdown_write();
    let discard = async {
        while let Ok(1..) = poll_fn(|cx| client.poll_append(cx, &mut Vec::new())).await {}
    };
    let _ = tokio::time::timeout(LINGER_TIMEOUT, discard).await;
    Ok(())
}
