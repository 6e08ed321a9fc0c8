//! Asks or follows many agents at once.
//!
//! `status`, `stat`, `edges`, `tap` and `top` use it to cover the whole cluster.

use std::time::Duration;

use futures_util::{StreamExt, stream};
use serde::de::DeserializeOwned;
use tokio::{
    sync::mpsc,
    time::{Instant, sleep},
};

use super::{conn::Agent, flags::AgentFlags};
use crate::{
    error::bad_input,
    runtime::block_on,
    terminal::{Progress, warn},
};

/// How long a stream that has ended is tried again, as one does when its agent is replaced.
const RECONNECT_TIMEOUT: Duration = Duration::from_secs(60);
/// How many agents are asked at once, and how many may be followed.
const MAX_CONCURRENT_AGENTS: usize = 64;

/// One page from each agent that answered.
pub struct Gathered<T> {
    /// How many agents were asked.
    pub asked: usize,
    /// The node of each page.
    pub nodes: Vec<String>,
    pub pages: Vec<T>,
}

/// Finds the agents, and waits for a page from each.
pub fn gather<T: DeserializeOwned>(agents: &AgentFlags, page: &str) -> anyhow::Result<Gathered<T>> {
    block_on(async {
        let (agents, _) = agents.find(None).await?;
        let answers = answered(ask_all(&agents, (page, Duration::ZERO), &Progress::new()).await)?;
        let (nodes, pages) = answers.into_iter().unzip();
        Ok(Gathered { asked: agents.len(), nodes, pages })
    })
}

/// Asks each agent for one line, and returns their names and answers in order.
pub async fn ask_all<T: DeserializeOwned>(
    agents: &[Agent],
    (page, period): (&str, Duration),
    progress: &Progress,
) -> Vec<(String, anyhow::Result<T>)> {
    let ask = async |agent: &Agent| (agent.name(), agent.ask(page, period).await);
    let (mut asking, mut answers) =
        (stream::iter(agents).map(ask).buffered(MAX_CONCURRENT_AGENTS), Vec::new());
    loop {
        progress.say(&format!("asking the agents: {} of {}", answers.len(), agents.len()));
        let Some(answer) = asking.next().await else { return answers };
        answers.push(answer);
    }
}

/// Keeps the answers, and remarks on the rest. If there are none, the first failure is the error.
pub fn answered<T>(all: Vec<(String, anyhow::Result<T>)>) -> anyhow::Result<Vec<(String, T)>> {
    let (mut answers, mut failures) = (Vec::new(), Vec::new());
    for (name, answer) in all {
        match answer {
            Ok(answer) => answers.push((name, answer)),
            Err(error) => failures.push((name, error)),
        }
    }
    if answers.is_empty() && !failures.is_empty() {
        return Err(failures.swap_remove(0).1);
    }
    failures.iter().for_each(|(name, error)| warn(&format!("leaving out {name}: {error}")));
    Ok(answers)
}

/// Streams a page from every agent, through upgrades, until all are gone for good. Each line comes
/// with its agent's name, and None says that a stream has ended.
pub async fn follow<T: DeserializeOwned + Send + 'static>(
    agents: Vec<Agent>,
    (page, period): (&str, Duration),
) -> anyhow::Result<mpsc::Receiver<(String, Option<T>)>> {
    if agents.len() > MAX_CONCURRENT_AGENTS {
        return Err(bad_input(format!(
            "that is {} nodes at once; choose one with --node",
            agents.len()
        )));
    }
    let open =
        async |agent: Agent| (agent.name(), agent.open(page).await.map(|lines| (agent, lines)));
    let opened =
        answered(stream::iter(agents).map(open).buffered(MAX_CONCURRENT_AGENTS).collect().await)?;
    let (sender, receiver) = mpsc::channel(256);
    for (name, (mut agent, mut lines)) in opened {
        let (sender, page) = (sender.clone(), page.to_owned());
        tokio::spawn(async move {
            loop {
                while let Ok(item) = lines.next(period).await {
                    sender.send((name.clone(), Some(item))).await.ok()?;
                }
                sender.send((name.clone(), None)).await.ok()?;
                let start = Instant::now();
                lines = loop {
                    sleep(Duration::from_millis(500)).await;
                    agent = agent.successor().await.unwrap_or(agent);
                    match agent.open(&page).await {
                        Ok(lines) => break lines,
                        Err(_) if start.elapsed() < RECONNECT_TIMEOUT => {}
                        Err(error) => {
                            warn(&format!("leaving out {name}: {error}"));
                            return None::<()>;
                        }
                    }
                };
            }
        });
    }
    Ok(receiver)
}
