//! The names of the cluster's ServiceAccounts, so that a policy which names another can be pointed out.

use std::collections::BTreeSet;

use k8s_openapi::api::core::v1::ServiceAccount;
use kube::api::ApiResource;
use rhumb_destination_core::Name;
use tokio::sync::mpsc;

use super::{
    api::Api,
    watch::{Event, WATCH_PERIOD, Watch, Watcher, name_of},
};

/// Nothing waits for them. A role that was written for an earlier release has no right to list them.
pub(crate) struct ServiceAccounts {
    events: mpsc::Receiver<((), Event<Name>)>,
    /// None until they have been listed.
    pub(crate) names: Option<BTreeSet<Name>>,
}

impl ServiceAccounts {
    /// With no `api`, they stay unknown.
    pub(crate) fn watch(api: Option<Api>) -> Self {
        let (sender, events) = mpsc::channel(1024);
        if let Some(api) = api {
            let resources = vec![ApiResource::erase::<ServiceAccount>(&())];
            let watch = Watch { resources, is_optional: false, only: None, period: WATCH_PERIOD };
            tokio::spawn(
                Watcher {
                    api,
                    watch,
                    key: (),
                    read: |(), object| Some(name_of(&object)),
                    events: sender,
                }
                .run(),
            );
        }
        Self { events, names: None }
    }

    /// Takes in what the watch has seen, and says whether anything has changed.
    pub(crate) fn catch_up(&mut self) -> bool {
        let mut has_changed = false;
        while let Ok(((), event)) = self.events.try_recv() {
            has_changed |= match (event, &mut self.names) {
                (Event::Listed(all), names) => {
                    names.insert(all.into_iter().collect()).first().is_some()
                }
                (Event::Put(name), Some(names)) => names.insert(name),
                (Event::Deleted(name), Some(names)) => names.remove(&name),
                _ => false,
            };
        }
        has_changed
    }
}
