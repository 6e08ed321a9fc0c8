//! Follows the ConfigMaps that hold ip-masq-agent's configuration, for [`crate::masquerade`].
//!
//! It is the alternative to reading that configuration from mounted files.

use std::{collections::BTreeMap, path::PathBuf};

use k8s_openapi::api::core::v1::ConfigMap;
use kube::api::{ApiResource, DynamicObject};
use rhumb_destination_core::{
    Name,
    masquerade::{Files, is_config_key},
};
use tokio::sync::{mpsc, watch};

use super::{
    api::{Access, Error},
    watch::{Event, WATCH_PERIOD, Watch, Watcher, name_of},
};

/// The configuration in one ConfigMap, as a file for each key.
type Entries = BTreeMap<PathBuf, Vec<u8>>;

/// What is known of one ConfigMap.
#[derive(Default)]
struct Watched {
    /// None until it has been listed. A ConfigMap that does not exist has no entries.
    entries: Option<Entries>,
    /// Why its watch is broken, if it is.
    error: Option<Error>,
}

impl Access {
    /// Sends the files of all the ConfigMaps, once each has been read and whenever one changes.
    pub(crate) async fn follow_config_maps(
        self: Box<Self>,
        names: Vec<Name>,
        sender: watch::Sender<Files>,
    ) {
        let api = match self.api() {
            Ok(api) => api,
            Err(error) => return publish(&sender, Err(unreadable(&error))),
        };
        let (events, mut received) = mpsc::channel(16);
        let mut maps = Vec::new();
        for (key, name) in names.into_iter().enumerate() {
            let resources = vec![ApiResource::erase::<ConfigMap>(&())];
            let watch =
                Watch { resources, is_optional: false, only: Some(name), period: WATCH_PERIOD };
            tokio::spawn(
                Watcher { api: api.clone(), watch, key, read, events: events.clone() }.run(),
            );
            maps.push(Watched::default());
        }
        while let Some((key, event)) = received.recv().await {
            maps[key].apply(event);
            if let Some(error) = maps.iter().find_map(|map| map.error.as_ref()) {
                publish(&sender, Err(unreadable(error)));
            } else if maps.iter().all(|map| map.entries.is_some()) {
                publish(
                    &sender,
                    Ok(maps.iter().filter_map(|map| map.entries.clone()).flatten().collect()),
                );
            }
        }
    }
}

impl Watched {
    fn apply(&mut self, event: Event<Entries>) {
        self.error = None;
        match event {
            Event::Listed(mut found) => self.entries = Some(found.pop().unwrap_or_default()),
            Event::Put(entries) => self.entries = Some(entries),
            Event::Deleted(_) => self.entries = Some(Entries::new()),
            // An expired watch is routine, and a new list follows at once.
            Event::Alive | Event::Failed(Error::Refused(410, _)) => {}
            Event::Failed(error) => self.error = Some(error),
        }
    }
}

fn read(_key: usize, map: DynamicObject) -> Option<Entries> {
    let name = name_of(&map);
    let data = map.data["data"].as_object().into_iter().flatten();
    let entries = data.filter(|(key, _)| is_config_key(key)).map(|(key, text)| {
        (format!("ConfigMap {name} ({key})").into(), text.as_str().unwrap_or_default().into())
    });
    Some(entries.collect())
}

fn unreadable(error: &Error) -> String {
    format!("cannot read the ConfigMaps: {error}")
}

fn publish(sender: &watch::Sender<Files>, files: Files) {
    if *sender.borrow() != files {
        let _ = sender.send_replace(files);
    }
}
