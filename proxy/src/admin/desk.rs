//! The pages that reveal traffic: `/status`, `/explain`, `/tap` and `/top`.

use std::{error::Error, str::FromStr, sync::Arc, time::Duration};

use hyper::StatusCode;
use rhumb_capture::nft::Nftables;
use rhumb_destination::Name;
use serde::Serialize;
use tokio::{
    sync::{mpsc, oneshot, watch},
    task::spawn_blocking,
    time::sleep,
};

use super::{
    Body, explain,
    report::{Source, Status},
    top::Meter,
};
use crate::{
    agent::Known,
    balance::Routes,
    caller::Caller,
    witness::{Filter, Journal},
};

/// The shortest and longest period of `/top`, in milliseconds.
const PERIODS: (u64, u64) = (100, 60_000);

/// Answers the operator's commands.
pub(crate) struct Desk {
    pub(crate) inquiries: mpsc::Sender<Inquiry>,
    pub(crate) known: watch::Receiver<Known>,
    pub(crate) routes: Arc<Routes>,
    pub(crate) journal: Arc<Journal>,
}

/// What only the control loop knows or can do.
pub(crate) enum Inquiry {
    Status(oneshot::Sender<Status>),
    /// Where a pod stands. There is no answer before the first snapshot.
    Standing(Option<Name>, oneshot::Sender<Option<Standing>>),
    /// A tap has been added to the journal.
    Tapped,
}

pub(crate) struct Standing {
    pub(crate) source: Source,
    /// None unless the pod is enrolled or observed.
    pub(crate) caller: Option<Arc<Caller>>,
}

/// A status other than 200, and why.
pub(super) struct Refusal(pub(super) StatusCode, pub(super) String);

/// A query string. No value that a page takes needs percent-encoding.
#[derive(Clone, Copy)]
pub(super) struct Query<'a>(pub(super) &'a str);

impl Desk {
    pub(super) const PAGES: [&str; 4] = ["/status", "/explain", "/tap", "/top"];

    pub(super) async fn answer(&self, page: &str, query: Query<'_>) -> Result<Body, Refusal> {
        match page {
            "/status" => {
                let mut status = self.ask(Inquiry::Status).await?;
                let chains = spawn_blocking(|| Ok(Nftables::open()?.earlier_masquerades()?));
                let chains: Result<_, Box<dyn Error + Send + Sync>> =
                    chains.await.unwrap_or_else(|e| Err(e.into()));
                match chains {
                    Ok(chains) => status.earlier_masquerades.extend(chains),
                    Err(error) => status.problems.push(format!("cannot read nftables: {error}")),
                }
                Ok(Body::whole(line(&status)))
            }
            "/explain" => {
                let asked = explain::Asked::parse(query)?;
                let standing =
                    self.ask(|reply| Inquiry::Standing(asked.from.clone(), reply)).await?;
                let standing =
                    standing.ok_or_else(|| unavailable("the agent has not synced yet"))?;
                let known = self.known.clone();
                let explained = spawn_blocking(move || asked.explain(standing, &known)).await;
                Ok(Body::whole(line(&explained.map_err(unavailable)??)))
            }
            "/tap" => {
                let filter = Filter { namespace: query.one("namespace")?, pod: query.one("from")? };
                let lines = self
                    .journal
                    .tap(filter)
                    .map_err(|error| Refusal(StatusCode::TOO_MANY_REQUESTS, error.to_string()))?;
                self.inquiries.send(Inquiry::Tapped).await.map_err(|_| stopping())?;
                Ok(Body::Lines(lines))
            }
            _ => self.top(query),
        }
    }

    fn top(&self, query: Query<'_>) -> Result<Body, Refusal> {
        let period = query.one("milliseconds")?.unwrap_or(2000u64).clamp(PERIODS.0, PERIODS.1);
        let (sender, lines) = mpsc::channel(1);
        let mut meter =
            Meter::start(self.routes.clone(), self.known.clone(), query.one("namespace")?);
        let inquiries = self.inquiries.clone();
        tokio::spawn(async move {
            let measure = async {
                loop {
                    let Ok(room) = sender.reserve().await else { return };
                    sleep(Duration::from_millis(period)).await;
                    room.send(line(&meter.read()));
                }
            };
            // An agent that is stopping hangs up, so that the command finds its successor.
            tokio::select! { () = measure => {}, () = sender.closed() => {}, () = inquiries.closed() => {} }
        });
        Ok(Body::Lines(lines))
    }

    async fn ask<T>(
        &self,
        inquiry: impl FnOnce(oneshot::Sender<T>) -> Inquiry,
    ) -> Result<T, Refusal> {
        let (reply, answer) = oneshot::channel();
        self.inquiries.send(inquiry(reply)).await.map_err(|_| stopping())?;
        answer.await.map_err(|_| stopping())
    }
}

impl Query<'_> {
    pub(super) fn all<T: FromStr<Err: ToString>>(self, key: &str) -> Result<Vec<T>, Refusal> {
        let values = self.0.split('&').filter_map(|pair| pair.strip_prefix(key)?.strip_prefix('='));
        let bad = |error: T::Err| Refusal::bad(format!("{key}: {}", error.to_string()));
        values.map(|value| value.parse().map_err(bad)).collect()
    }

    pub(super) fn one<T: FromStr<Err: ToString>>(self, key: &str) -> Result<Option<T>, Refusal> {
        Ok(self.all(key)?.pop())
    }
}

impl Refusal {
    pub(super) fn bad(why: impl ToString) -> Self {
        Self(StatusCode::BAD_REQUEST, why.to_string())
    }
}

fn unavailable(why: impl ToString) -> Refusal {
    Refusal(StatusCode::SERVICE_UNAVAILABLE, why.to_string())
}

fn stopping() -> Refusal {
    unavailable("the agent is stopping")
}

/// A value as one line of JSON.
pub(crate) fn line(value: &impl Serialize) -> String {
    serde_json::to_string(value).unwrap_or_default() + "\n"
}
