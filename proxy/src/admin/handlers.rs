//! The pages that reveal traffic: those of `status`, `explain`, `tap`, `top`, `stat` and `edges`.
//!
//! [`super::router`] lets only local peers reach them. What only the control loop knows, they ask for
//! with an [`AdminRequest`].

use std::{error::Error, sync::Arc, time::Duration};

use hyper::StatusCode;
use rhumb_capture::{Netns, nft::Nftables};
use rhumb_dataplane::{ClusterState, ServiceTable, Subscriber, TapFilter, Taps, json_line};
use rhumb_destination::{RouteQuestion, grpc::DestinationClient};
use rhumb_traffic::Resource;
use tokio::{
    sync::{mpsc, oneshot},
    task::spawn_blocking,
    time::sleep,
};

use super::{
    connections,
    explain::ExplainRequest,
    http::{Body, HttpError, Query},
    request::AdminRequest,
    security::complete_security,
    top::TrafficMeter,
    traffic::{call_filter, request_filter},
};
use crate::traffic::collector::Collector;

/// The shortest period that `/top` can be asked for.
const MIN_TOP_MILLISECONDS: u64 = 100;
/// The longest period that `/top` can be asked for.
const MAX_TOP_MILLISECONDS: u64 = 60_000;

const DEFAULT_CALLS_SECONDS: u32 = 60;

/// Answers the operator's commands.
pub(crate) struct AdminHandlers {
    pub(crate) control_loop: mpsc::Sender<AdminRequest>,
    pub(crate) cluster: Subscriber<ClusterState>,
    pub(crate) services: Arc<ServiceTable>,
    pub(crate) taps: Arc<Taps>,
    pub(crate) traffic: Arc<Collector>,
    pub(crate) destination: Option<DestinationClient>,
    pub(crate) host_netns: Arc<Netns>,
}

impl AdminHandlers {
    pub(crate) const PAGES: [&str; 10] = [
        "/status",
        "/connections",
        "/explain",
        "/route",
        "/tap",
        "/top",
        "/requests",
        "/calls",
        "/edges",
        "/pods",
    ];

    pub(crate) async fn answer(&self, page: &str, query: Query<'_>) -> Result<Body, HttpError> {
        match page {
            "/status" => {
                let mut status = self.ask(AdminRequest::Status).await?;
                let chains = spawn_blocking(|| Ok(Nftables::open()?.earlier_masquerades()?));
                let chains: Result<_, Box<dyn Error + Send + Sync>> =
                    chains.await.unwrap_or_else(|e| Err(e.into()));
                match chains {
                    Ok(chains) => status.earlier_masquerades.extend(chains),
                    Err(error) => status.problems.push(format!("cannot read nftables: {error}")),
                }
                Ok(Body::whole(json_line(&status)))
            }
            "/connections" => {
                let workloads = self.ask(AdminRequest::Workloads).await?;
                let (cluster, host_netns) = (self.cluster.clone(), self.host_netns.clone());
                let list = move || connections::list(&workloads, &cluster.load(), &host_netns);
                Ok(Body::whole(json_line(&spawn_blocking(list).await.map_err(unavailable)?)))
            }
            "/explain" => {
                let request = ExplainRequest::parse(query)?;
                let from = request.from.clone();
                let lookup = self.ask(|reply| AdminRequest::LookUpPod(from.clone(), reply)).await?;
                let lookup = lookup.ok_or_else(|| unavailable("the agent has not synced yet"))?;
                let (cluster, host_netns) = (self.cluster.clone(), self.host_netns.clone());
                let explained =
                    spawn_blocking(move || request.explain(lookup, &cluster, &host_netns)).await;
                let mut explained = explained.map_err(unavailable)??;
                if let Some((destination, from)) = self.destination.as_ref().zip(from) {
                    let snapshot = self.cluster.load().snapshot.clone();
                    complete_security(&mut explained.explanation, &from, &snapshot, destination)
                        .await;
                }
                Ok(Body::whole(json_line(&explained)))
            }
            "/route" => {
                let question = query.one::<String>("question")?.unwrap_or_default();
                let question: RouteQuestion =
                    serde_json::from_str(&question).map_err(HttpError::bad)?;
                let cluster = self.cluster.load();
                let explained = question.explain(&cluster.snapshot, &cluster.config.settings);
                Ok(Body::whole(json_line(&explained.map_err(HttpError::bad)?)))
            }
            "/tap" => {
                let filter =
                    TapFilter { namespace: query.one("namespace")?, from: query.one("from")? };
                self.stream_tap(self.taps.flows.add(filter)).await
            }
            "/requests" => self.stream_tap(self.taps.requests.add(request_filter(query)?)).await,
            "/calls" | "/edges" => {
                let (traffic, filter) = (self.traffic.clone(), call_filter(query)?);
                let seconds: u32 = query.one("seconds")?.unwrap_or(DEFAULT_CALLS_SECONDS);
                let (is_fresh, is_calls) = (query.one("fresh")?.unwrap_or(true), page == "/calls");
                let read = move || match is_calls {
                    true => json_line(&traffic.calls(seconds.into(), &filter, is_fresh)),
                    false => json_line(&traffic.edges(&filter, is_fresh)),
                };
                Ok(Body::whole(spawn_blocking(read).await.map_err(unavailable)?))
            }
            "/pods" => {
                let wanted: Resource =
                    query.one("of")?.ok_or_else(|| HttpError::bad("of is missing"))?;
                let lookup = self.ask(|reply| AdminRequest::LookUpPod(None, reply)).await?;
                let node =
                    lookup.ok_or_else(|| unavailable("the agent has not synced yet"))?.source.node;
                let mut pods = wanted.pods(&self.cluster.load().snapshot);
                pods.sort_by_key(|pod| {
                    pod.addresses.is_empty() || pod.terminating || pod.node != node
                });
                Ok(Body::whole(json_line(&Vec::from_iter(
                    pods.iter().map(|pod| pod.name.as_str()),
                ))))
            }
            _ => self.top(query),
        }
    }

    async fn stream_tap(
        &self,
        added: Result<mpsc::Receiver<String>, impl ToString>,
    ) -> Result<Body, HttpError> {
        let lines =
            added.map_err(|error| HttpError(StatusCode::TOO_MANY_REQUESTS, error.to_string()))?;
        self.control_loop.send(AdminRequest::TapAdded).await.map_err(|_| stopping())?;
        Ok(Body::Lines(lines))
    }

    fn top(&self, query: Query<'_>) -> Result<Body, HttpError> {
        let period = query
            .one("milliseconds")?
            .unwrap_or(2000u64)
            .clamp(MIN_TOP_MILLISECONDS, MAX_TOP_MILLISECONDS);
        let (sender, lines) = mpsc::channel(1);
        let mut meter = TrafficMeter::start(
            self.services.clone(),
            self.traffic.clone(),
            self.cluster.clone(),
            query.one("namespace")?,
        );
        let control_loop = self.control_loop.clone();
        tokio::spawn(async move {
            let measure = async {
                loop {
                    let Ok(room) = sender.reserve().await else { return };
                    sleep(Duration::from_millis(period)).await;
                    room.send(json_line(&meter.read()));
                }
            };
            // An agent that is stopping hangs up, so that the command finds its successor.
            tokio::select! { () = measure => {}, () = sender.closed() => {}, () = control_loop.closed() => {} }
        });
        Ok(Body::Lines(lines))
    }

    async fn ask<T>(
        &self,
        request: impl FnOnce(oneshot::Sender<T>) -> AdminRequest,
    ) -> Result<T, HttpError> {
        let (reply, answer) = oneshot::channel();
        self.control_loop.send(request(reply)).await.map_err(|_| stopping())?;
        answer.await.map_err(|_| stopping())
    }
}

fn unavailable(why: impl ToString) -> HttpError {
    HttpError(StatusCode::SERVICE_UNAVAILABLE, why.to_string())
}

fn stopping() -> HttpError {
    unavailable("the agent is stopping")
}
