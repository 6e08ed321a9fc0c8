//! Reads ip-masq-agent's configuration, from files or ConfigMaps, and adds it to a feed's settings.
//!
//! The agent turns those settings into the node's masquerade table.

use std::{io, path::PathBuf, time::Duration};

pub use rhumb_destination_core::masquerade::Masquerade;
use rhumb_destination_core::{
    Name,
    masquerade::{Files, read, warnings},
};
use tokio::sync::watch;

use crate::{
    feed::{Feed, FeedSender, Update},
    kube::api::Access,
};

/// How often files are read. They count once two readings agree.
const POLL_INTERVAL: Duration = Duration::from_millis(200);

/// Where the configuration is.
#[derive(Clone, Debug)]
pub enum Source {
    /// A folder of `ip-masq*` files, one such file by any name, or a ConfigMap's manifest.
    Path(PathBuf),
    /// ConfigMaps, watched through the API: a mounted one follows its edits a minute late.
    ConfigMaps(Box<Access>, Vec<Name>),
}

/// Returns `feed` with the masquerade in its settings, and an update whenever that changes.
pub fn attach(mut feed: Feed, source: Source) -> io::Result<Feed> {
    let (reports, signer) = (feed.reports.clone(), feed.signer.clone());
    let attached = Feed::spawn("masquerade", async move |FeedSender { updates, .. }| {
        let (sender, mut files) = watch::channel(Err("not read yet".into()));
        match source {
            Source::Path(path) => drop(tokio::spawn(poll(path, sender))),
            Source::ConfigMaps(access, names) => {
                drop(tokio::spawn(access.follow_config_maps(names, sender)))
            }
        }
        let _ = files.changed().await;
        let mut masquerade = after_reading(&Masquerade::default(), &files.borrow_and_update());
        let mut latest = None;
        loop {
            let mut update = tokio::select! {
                update = feed.updates.recv() => match update {
                    Some(update) => update,
                    None => return,
                },
                Ok(()) = files.changed() => {
                    masquerade = after_reading(&masquerade, &files.borrow_and_update());
                    let Some(settings) = latest.clone() else { continue };
                    Update::Changes { settings, changes: Vec::new() }
                }
            };
            if let Update::Changes { settings, .. } = &mut update {
                settings.masquerade = Some(masquerade.clone());
                latest = Some(settings.clone());
            }
            let _ = updates.send(update).await;
        }
    })?;
    Ok(Feed { updates: attached.updates, reports, signer })
}

fn after_reading(last: &Masquerade, files: &Files) -> Masquerade {
    warnings(files).iter().for_each(|warning| tracing::warn!("{warning}"));
    last.after_reading(files)
}

async fn poll(path: PathBuf, sender: watch::Sender<Files>) {
    let mut last = read(&path);
    let _ = sender.send_replace(last.clone());
    loop {
        tokio::time::sleep(POLL_INTERVAL).await;
        let now = read(&path);
        if now == last && now != *sender.borrow() {
            let _ = sender.send_replace(now.clone());
        }
        last = now;
    }
}
