//! What becomes of one HTTP request, as its client sees it: after every retry, and whoever answers.
//!
//! The protocols and the stack fill a [`RequestRecord`] in. When the request ends, it goes to the pod's counters, to
//! any taps, and to the request's span. The balancer learns of each attempt apart, through `InFlight`.

use std::{
    cell::{Cell, OnceCell},
    net::SocketAddr,
};

use rhumb_destination_core::TableRule;
use rhumb_traffic::{CallError, Response, RouteName};

use super::connection::Connection;
use crate::{
    clock::{Time, now},
    pod_calls::EndedRequest,
    telemetry::requests::{Head, WatchedRequest},
};

/// One request. If it is dropped before any response, its client has gone.
pub(crate) struct RequestRecord<'a> {
    connection: &'a Connection,
    started: Time,
    route: OnceCell<RouteName>,
    endpoint: Cell<Option<SocketAddr>>,
    /// None until the latest attempt has a connection.
    mtls: Cell<Option<bool>>,
    attempts: Cell<u16>,
    /// None until a response has begun, or it is known that none will.
    latency: Cell<Option<f32>>,
    response: Cell<Response>,
    is_finished: Cell<bool>,
    /// None unless it is tapped or traced.
    watched: Option<Box<WatchedRequest>>,
}

impl<'a> RequestRecord<'a> {
    /// If the request is traced, this makes its span the parent of the server's.
    pub(crate) fn start(connection: &'a Connection, head: &mut impl Head) -> Self {
        let mut record = Self::of_unread(connection);
        record.watched = connection.pod.watchers.watch(&connection.pod.workload.name, head);
        record
    }

    /// For a request whose head could not be read.
    pub(crate) fn of_unread(connection: &'a Connection) -> Self {
        let (route, endpoint, mtls, attempts, latency, response, is_finished, watched) =
            Default::default();
        Self {
            connection,
            started: now(),
            route,
            endpoint,
            mtls,
            attempts,
            latency,
            response,
            is_finished,
            watched,
        }
    }

    /// Says which rule has taken it. With none, or one of no route, it goes by its method and path.
    pub(crate) fn name(&self, rule: Option<&TableRule>, method: &[u8], target: &[u8]) {
        let by_path =
            || self.connection.pod.paths.borrow_mut().of(method, target).map(RouteName::Path);
        if let Some(name) =
            rule.and_then(|rule| rule.label.clone()).map(RouteName::Rule).or_else(by_path)
        {
            let _ = self.route.set(name);
        }
    }

    pub(crate) fn attempt(&self, endpoint: SocketAddr) {
        self.endpoint.set(Some(endpoint));
        self.mtls.set(None);
        self.attempts.update(|attempts| attempts.saturating_add(1));
    }

    pub(crate) fn connected(&self, mtls: bool) {
        self.mtls.set(Some(mtls));
    }

    /// A response has begun. One that cannot be parsed has no status.
    pub(crate) fn responded(&self, status: Option<u16>, grpc_status: Option<u8>) {
        self.stop_timer();
        self.response.update(|response| Response { status, grpc_status, ..response });
    }

    /// Notes the status with which a gRPC call has ended, unless it has one already.
    pub(crate) fn grpc_ended(&self, status: Option<u8>) {
        self.response.update(|response| Response {
            grpc_status: response.grpc_status.or(status),
            ..response
        });
    }

    /// Only the first error counts.
    pub(crate) fn failed(&self, error: CallError) {
        self.stop_timer();
        self.response
            .update(|response| Response { error: response.error.or(Some(error)), ..response });
    }

    /// Counts it now, though its connections stay open. A hung server may never close them.
    pub(crate) fn finish(&self) {
        if self.is_finished.replace(true) {
            return;
        }
        if self.latency.get().is_none() {
            self.failed(CallError::Abandoned);
        }
        let Connection { pod, balancer, .. } = self.connection;
        let endpoint = self.endpoint.get();
        let expects_mtls =
            || endpoint.is_some_and(|to| pod.workload.expected_peer(to.ip()).is_some());
        let request = EndedRequest {
            called: balancer.address,
            service: balancer.called_service(),
            endpoint,
            mtls: self.mtls.get().unwrap_or_else(expects_mtls),
            route: self.route.get(),
            response: self.response.get(),
            latency: self.latency.get().unwrap_or_default().into(),
            retries: self.attempts.get().saturating_sub(1).into(),
        };
        pod.workload.calls.count_request(&request);
        if let Some(watched) = &self.watched {
            pod.watchers.report(
                &pod.workload.name,
                watched,
                &request,
                &pod.cluster.load().snapshot,
            );
        }
    }

    fn stop_timer(&self) {
        self.latency.update(|latency| latency.or(Some((now() - self.started) as f32)));
    }
}

impl Drop for RequestRecord<'_> {
    fn drop(&mut self) {
        self.finish();
    }
}
