//! Follows the manifests as they are edited.
//!
//! It is a source like the others, for agents with no cluster. `rhumb-destination-core` does the
//! parsing.

use std::{
    collections::BTreeSet,
    fs,
    hash::{DefaultHasher, Hash, Hasher},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::{mpsc as std_mpsc, mpsc::Receiver},
    thread,
    time::{Duration, Instant},
};

use notify::{
    Event, EventKind, RecursiveMode, Watcher,
    event::{AccessKind, AccessMode, ModifyKind},
};
use rhumb_destination_core::{
    Change, Object, Settings, Snapshot,
    manifests::{Built, Files, build, list, read},
    namespaces_with_policy_mistakes,
};
pub use rhumb_destination_core::{input::Error, manifests::load};
use tokio::sync::mpsc;

use crate::{
    feed::{Feed, Update, log_annotation_errors},
    shared::SharedSnapshot,
};

/// How long the files must rest before they are read.
const SETTLE_DELAY: Duration = Duration::from_millis(50);
/// How often they are looked at unprompted: some file systems send no events.
const POLL_INTERVAL: Duration = Duration::from_secs(1);
/// How long a file that is still open for writing is waited for.
const WRITER_TIMEOUT: Duration = Duration::from_secs(10);

/// Reads the manifests, and then sends an update for each edit. The first update is ready at once.
///
/// Manifests that are bad to begin with are an error. A bad edit is sent as [`Update::Rejected`],
/// and the next good state is sent as changes from the last good one.
pub fn follow(path: &Path, settings: Settings) -> Result<Feed, Error> {
    follow_sharing(path, settings, None)
}

/// Like [`follow`], and publishes its snapshot to `shared` for the feed's readers.
pub fn follow_sharing(
    path: &Path,
    settings: Settings,
    shared: Option<SharedSnapshot>,
) -> Result<Feed, Error> {
    let (events_in, events) = std_mpsc::channel();
    let watcher = notify::recommended_watcher(events_in.clone()).and_then(|mut watcher| {
        // Editors replace a file by renaming, so it is the folder that is watched.
        match path.parent().filter(|_| !path.is_dir()) {
            Some(folder) => {
                watcher.watch(&Path::new(".").join(folder), RecursiveMode::NonRecursive)?
            }
            None => watcher.watch(path, RecursiveMode::Recursive)?,
        }
        Ok(watcher)
    });
    let mut state = ReloadState {
        path: path.into(),
        settings,
        fingerprint: fingerprint(path),
        good: Snapshot::default(),
        shared,
        had_content: BTreeSet::new(),
        route_problems: BTreeSet::new(),
    };
    let (updates_in, updates) = mpsc::channel(1);
    // The channel is new, so it has room.
    let _ = updates_in.try_send(state.accept(&read(path)?)?);
    if let Err(error) = &watcher {
        tracing::warn!(%error, "cannot watch the manifests; looking at them every second instead");
    }
    let run = move || {
        let _alive = (watcher, events_in);
        while !updates_in.is_closed() {
            wait(&events, &state.path);
            if let Some(update) = state.reload() {
                let _ = updates_in
                    .blocking_send(update.unwrap_or_else(|e| Update::Rejected(e.to_string())));
            }
        }
    };
    let spawned = thread::Builder::new().name("manifests".into()).spawn(run);
    spawned.map_err(|error| Error::in_file(path, None, error))?;
    Ok(Feed::without_reports(updates))
}

struct ReloadState {
    path: PathBuf,
    settings: Settings,
    fingerprint: u64,
    /// The last state that was accepted.
    good: Snapshot,
    shared: Option<SharedSnapshot>,
    had_content: BTreeSet<PathBuf>,
    /// What has been logged, since manifests have no status to say it in.
    route_problems: BTreeSet<String>,
}

impl ReloadState {
    /// What changed, if the files did and have come to rest.
    fn reload(&mut self) -> Option<Result<Update, Error>> {
        let before = fingerprint(&self.path);
        if before == self.fingerprint {
            return None;
        }
        let files = read(&self.path);
        thread::sleep(SETTLE_DELAY);
        if fingerprint(&self.path) != before {
            return None;
        }
        self.fingerprint = before;
        Some(files.and_then(|files| self.accept(&files)))
    }

    fn accept(&mut self, files: &Files) -> Result<Update, Error> {
        // `kubectl get … > file` empties the file long before it fills it, or when it fails.
        let (empty, full): (Vec<_>, Vec<_>) = files.iter().partition(|(_, bytes)| bytes.is_empty());
        if let Some((file, _)) = empty.iter().find(|(file, _)| self.had_content.contains(*file)) {
            let cause =
                "the file is now empty; to remove its objects, delete it or leave a comment";
            return Err(Error::in_file(file, None, cause));
        }
        let Built { snapshot: mut next, config, route_problems } = build(files, &self.settings)?;
        if let Some(problem) = config.problems.first() {
            return Err(Error { file: None, line: None, cause: problem.to_string() });
        }
        for namespace in
            namespaces_with_policy_mistakes(&next, |policy| next.policy_mistakes(policy, None))
        {
            next.apply(Change::Put(Object::Namespace(namespace.into())));
        }
        let changes = self.good.changes_to(&next);
        for change in &changes {
            let old = self.good.apply(change.clone());
            if let Change::Put(object) = change {
                log_annotation_errors(object, old.as_ref());
            }
        }
        route_problems
            .difference(&self.route_problems)
            .for_each(|problem| tracing::warn!("{problem}"));
        self.route_problems = route_problems;
        if let Some(shared) = &self.shared {
            shared.publish(&changes, &self.good);
        }
        self.had_content = full.into_iter().map(|(file, _)| file.clone()).collect();
        Ok(Update::Changes { settings: self.settings.clone(), changes })
    }
}

/// Returns after an edit is finished, or after [`POLL_INTERVAL`] with none.
fn wait(events: &Receiver<notify::Result<Event>>, manifests: &Path) {
    let start = Instant::now();
    let mut writing = BTreeSet::new();
    let mut edited = false;
    loop {
        let timeout = match (writing.is_empty(), edited) {
            (false, _) => WRITER_TIMEOUT.saturating_sub(start.elapsed()),
            (true, true) => SETTLE_DELAY.min(POLL_INTERVAL.saturating_sub(start.elapsed())),
            (true, false) => POLL_INTERVAL.saturating_sub(start.elapsed()),
        };
        let Some(Ok(Event { kind, paths, .. })) =
            events.recv_timeout(timeout).ok().filter(|_| !timeout.is_zero())
        else {
            return;
        };
        match kind {
            EventKind::Modify(ModifyKind::Data(_)) => {
                let names: Vec<_> = list(manifests).unwrap_or_default();
                let ours = |path: &PathBuf| names.iter().any(|n| n.file_name() == path.file_name());
                writing.extend(paths.into_iter().filter(ours));
            }
            EventKind::Access(AccessKind::Close(AccessMode::Write)) => {
                writing.retain(|path| !paths.contains(path));
                edited = true;
            }
            EventKind::Access(_) => {}
            _ => edited = true,
        }
    }
}

/// A digest that changes when any manifest does.
fn fingerprint(path: &Path) -> u64 {
    let mut files = list(path).unwrap_or_default();
    files.sort_unstable();
    let mut hasher = DefaultHasher::new();
    for file in files {
        // A pipe, such as `<(kubectl get …)`, is read once.
        let stat = fs::metadata(&file).ok().filter(|m| m.is_file());
        (stat.map(|m| (m.ino(), m.len(), m.ctime(), m.ctime_nsec())), file).hash(&mut hasher);
    }
    hasher.finish()
}
