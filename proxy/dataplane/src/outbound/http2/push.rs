//! Carries the responses that a server pushes, to a client that allows that.
//!
//! [`super::request`] and [`super::response`] poll this ahead of the response itself, since a promise
//! must reach the client before whatever refers to it.

use std::{
    future::poll_fn,
    sync::Arc,
    task::{Context, Poll},
};

use bytes::Bytes;
use h2::{
    Reason,
    client::{PushPromises, PushedResponseFuture},
    server::{SendPushedResponse, SendResponse},
};

use crate::{
    http2::{
        body::{BodyPipe, PipeError},
        fields,
    },
    quota::PodQuota,
    scheduler,
};

/// The promises that a server makes on one stream.
pub(crate) struct Pushes {
    /// None once there can be no more.
    promises: Option<PushPromises>,
    quota: Arc<PodQuota>,
}

impl Pushes {
    pub(crate) fn new(promises: Option<PushPromises>, quota: Arc<PodQuota>) -> Self {
        Self { promises, quota }
    }

    /// Passes on the promises that have come. One that cannot be passed on is cancelled by being dropped.
    pub(crate) fn poll(&mut self, cx: &mut Context<'_>, client: &mut SendResponse<Bytes>) {
        while let Some(promises) = &mut self.promises {
            let Poll::Ready(promise) = promises.poll_push_promise(cx) else { return };
            let Some(Ok(promise)) = promise else {
                self.promises = None;
                return;
            };
            let (mut request, response) = promise.into_parts();
            let Some(permit) = self.quota.stream() else { continue };
            if !fields::count(request.headers_mut()) {
                continue;
            }
            let Ok(respond) = client.push_request(request) else { continue };
            scheduler::spawn(async move {
                carry(response, respond).await;
                drop(permit);
            });
        }
    }
}

async fn carry(response: PushedResponseFuture, mut respond: SendPushedResponse<Bytes>) {
    let response = tokio::select! {
        response = response => response,
        _ = poll_fn(|cx| respond.poll_reset(cx)) => return,
    };
    let (mut head, body) = match response {
        Ok(response) => response.into_parts(),
        Err(error) => return respond.send_reset(error.reason().unwrap_or(Reason::INTERNAL_ERROR)),
    };
    if !fields::count(&mut head.headers) {
        return respond.send_reset(Reason::ENHANCE_YOUR_CALM);
    }
    let mut download = BodyPipe::new(body, false);
    let head = http::Response::from_parts(head, ());
    let Ok(mut to_client) = respond.send_response(head, download.is_empty()) else { return };
    if let Err(PipeError::Sender(error)) =
        poll_fn(|cx| download.poll(cx, &mut to_client, |_| {})).await
    {
        to_client.send_reset(error.reason().unwrap_or(Reason::INTERNAL_ERROR));
    }
}
