//! Lists and watches one resource for ever, with kube's watcher.
//!
//! kube's watcher does the paging, resuming and relisting. It hides what an agent needs in order to say
//! how old its snapshot is: a healthy watch of a quiet resource and a dead connection both yield no
//! event. So each watch is asked to last only a short while, and the API server's reply to the next one
//! is reported as [`Event::Alive`].

use std::{pin::pin, sync::Arc, time::Duration};

use futures_util::StreamExt;
use kube::{
    api::{ApiResource, DynamicObject},
    runtime::watcher,
};
use rhumb_destination_core::Name;
use tokio::{
    sync::{Mutex, mpsc},
    time::{MissedTickBehavior, interval, sleep, timeout},
};

use super::api::{Api, Error};
use crate::backoff::Backoff;

/// How long each watch lasts, unless the caller chooses otherwise.
pub(crate) const WATCH_PERIOD: Duration = Duration::from_secs(20);
/// How long one page of a list may take. kube's watcher sets no limit.
const PAGE_TIMEOUT: Duration = Duration::from_secs(60);
/// How long the list may take when it is of one object.
const SINGLE_OBJECT_TIMEOUT: Duration = Duration::from_secs(10);
/// How often an optional resource that the API server lacks is asked for again.
const ABSENT_RETRY_INTERVAL: Duration = Duration::from_secs(10);
/// A server that ends every watch at once must not be asked in a tight loop.
const MIN_WATCH_INTERVAL: Duration = Duration::from_millis(500);

/// What a watcher reports. `T` is what is kept of an object.
pub(crate) enum Event<T> {
    /// All that there is. It replaces whatever was reported before.
    Listed(Vec<T>),
    Put(T),
    Deleted(Name),
    /// Nothing has changed, and the API server is known to be there.
    Alive,
    Failed(Error),
}

/// What to watch.
pub(crate) struct Watch {
    /// The versions of the resource. The first that the API server has is used.
    pub(crate) resources: Vec<ApiResource>,
    /// Whether a resource that the API server lacks counts as empty, rather than as a failure.
    pub(crate) is_optional: bool,
    /// The one object to watch. With none, all are watched, in every namespace.
    pub(crate) only: Option<Name>,
    /// How long each watch is asked to last, in whole seconds.
    pub(crate) period: Duration,
}

impl Watch {
    fn page_timeout(&self) -> Duration {
        if self.only.is_some() { SINGLE_OBJECT_TIMEOUT } else { PAGE_TIMEOUT }
    }

    /// A healthy watch is renewed every period, so this long with no word means a dead connection.
    fn silence_timeout(&self) -> Duration {
        self.period.mul_f32(1.5)
    }
}

/// Why kube's watcher has to start again from a new list, and what it was doing.
enum Stopped {
    Listing(Error),
    Watching(Error),
}

/// A running [`Watch`]. Many can share one channel, so each event comes with the watcher's `key`.
pub(crate) struct Watcher<K, T> {
    pub(crate) api: Api,
    pub(crate) watch: Watch,
    pub(crate) key: K,
    /// Cuts an object down as soon as it is read, so that a large list is never held whole.
    pub(crate) read: fn(K, DynamicObject) -> Option<T>,
    pub(crate) events: mpsc::Sender<(K, Event<T>)>,
}

impl<K: Copy + Send + Sync + 'static, T: Send + 'static> Watcher<K, T> {
    pub(crate) async fn run(self) {
        let mut backoff = Backoff::default();
        'relist: loop {
            for resource in &self.watch.resources {
                match self.follow(resource, &mut backoff).await {
                    // Only a list says that a resource is absent. A watch can get a 404 from an API
                    // server that is still starting, and taking that for "no policies" would fail open.
                    Stopped::Listing(Error::Refused(404, _)) if self.watch.is_optional => {}
                    Stopped::Listing(error) | Stopped::Watching(error) => {
                        self.send(Event::Failed(error)).await;
                        backoff.pause().await;
                        continue 'relist;
                    }
                }
            }
            self.send(Event::Listed(Vec::new())).await;
            sleep(ABSENT_RETRY_INTERVAL).await;
        }
    }

    /// Runs kube's watcher until an error that only a new list can cure.
    async fn follow(&self, resource: &ApiResource, backoff: &mut Backoff) -> Stopped {
        let (alive, mut heard) = mpsc::channel(1);
        let client = self.reporting_client(alive);
        let config = watcher::Config::default().timeout(self.watch.period.as_secs() as u32);
        let mut stream = pin!(match &self.watch.only {
            // Selecting by name is what lets RBAC allow this one object alone.
            Some(name) => watcher(
                kube::Api::namespaced_with(client, name.namespace(), resource),
                config.fields(&format!("metadata.name={}", name.local())),
            ),
            None => watcher(kube::Api::all_with(client, resource), config),
        });
        // The objects of the list that is being read, if one is.
        let mut listing: Option<Vec<T>> = None;
        // Whether the last watch that the API server accepted has failed since.
        let mut has_failed = false;
        loop {
            let limit = if listing.is_some() {
                self.watch.page_timeout()
            } else {
                self.watch.silence_timeout()
            };
            let next = tokio::select! {
                biased;
                Some(()) = heard.recv() => {
                    if !has_failed {
                        *backoff = Backoff::default();
                    }
                    has_failed = false;
                    self.send(Event::Alive).await;
                    continue;
                }
                Some(next) = stream.next() => next,
                () = sleep(limit) => {
                    if listing.is_some() {
                        return Stopped::Listing(Error::silent(limit));
                    }
                    // kube's watcher reconnects by itself, but tells nobody.
                    self.send(Event::Failed(Error::silent(limit))).await;
                    continue;
                }
            };
            let read = |object| (self.read)(self.key, object);
            let event = match next.map_err(Error::of_watch) {
                Ok(watcher::Event::Init) => {
                    listing = Some(Vec::new());
                    continue;
                }
                Ok(watcher::Event::InitApply(object)) => {
                    listing.get_or_insert_default().extend(read(object));
                    continue;
                }
                Ok(watcher::Event::InitDone) => Event::Listed(listing.take().unwrap_or_default()),
                Ok(watcher::Event::Apply(object)) => read(object).map_or(Event::Alive, Event::Put),
                Ok(watcher::Event::Delete(object)) => Event::Deleted(name_of(&object)),
                Err(error @ Error::Refused(404, _)) if listing.is_some() => {
                    return Stopped::Listing(error);
                }
                // The version is too old, or is from an API server that has since lost it. kube's
                // watcher would go on asking for it after a 404 or a 504.
                Err(error @ Error::Refused(404 | 410 | 504, _)) => return Stopped::Watching(error),
                Err(error) => {
                    has_failed = true;
                    self.send(Event::Failed(error)).await;
                    backoff.pause().await;
                    continue;
                }
            };
            *backoff = Backoff::default();
            self.send(event).await;
        }
    }

    /// A client that tells `alive` each time that the API server accepts a watch, and fails a watch
    /// that it does not answer.
    fn reporting_client(&self, alive: mpsc::Sender<()>) -> kube::Client {
        let client = self.api.0.clone();
        let silence = self.watch.silence_timeout();
        let mut pace = interval(MIN_WATCH_INTERVAL);
        pace.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let pace = Arc::new(Mutex::new(pace));
        let service = tower::service_fn(move |request: http::Request<kube::client::Body>| {
            let (client, alive, pace) = (client.clone(), alive.clone(), pace.clone());
            async move {
                if !request.uri().query().is_some_and(|query| query.contains("watch=true")) {
                    return Ok(client.send(request).await?);
                }
                pace.lock().await.tick().await;
                let sent = timeout(silence, client.send(request)).await;
                let response =
                    sent.map_err(|_| format!("silent for {} s", silence.as_secs()))??;
                if response.status().is_success() {
                    // If the channel is full, the same news is waiting in it.
                    let _ = alive.try_send(());
                }
                Ok::<_, tower::BoxError>(response)
            }
        });
        kube::Client::new(service, self.api.0.default_namespace())
    }

    async fn send(&self, event: Event<T>) {
        let _ = self.events.send((self.key, event)).await;
    }
}

pub(crate) fn name_of(object: &DynamicObject) -> Name {
    let name = object.metadata.name.as_deref().unwrap_or_default();
    match &object.metadata.namespace {
        Some(namespace) => Name::new(namespace, name),
        None => name.into(),
    }
}
