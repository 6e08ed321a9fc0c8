//! Which pod each network namespace was made for. The plugin writes it down, agent or no agent,
//! since the API shows a pod's address late, and goes on showing it after it has gone to another.

use std::{
    fs, io,
    path::{Path, PathBuf},
};

use super::{
    install::Installation,
    protocol::{CniAddRequest, RECORDS},
};

/// The record of one container, whose id the runtime gives.
fn file(binaries: &Path, container: &str) -> PathBuf {
    binaries.join(RECORDS).join(container.replace(|c: char| !c.is_ascii_alphanumeric(), "_"))
}

/// The folder is the agent's to make, so that nothing is left after an uninstall.
pub(crate) fn add(binaries: &Path, container: &str, request: &CniAddRequest) -> io::Result<()> {
    fs::write(file(binaries, container), serde_json::to_vec(request)?)
}

pub(crate) fn remove(binaries: &Path, container: &str) -> io::Result<()> {
    fs::remove_file(file(binaries, container))
}

impl Installation {
    /// The pods that the plugin has seen come and not go, the newest last.
    pub fn recorded_pods(&self) -> Vec<CniAddRequest> {
        let files = fs::read_dir(self.binaries.join(RECORDS)).into_iter().flatten().flatten();
        let read = |entry: fs::DirEntry| {
            Some((
                entry.metadata().ok()?.modified().ok()?,
                serde_json::from_slice(&fs::read(entry.path()).ok()?).ok()?,
            ))
        };
        let mut records: Vec<(_, CniAddRequest)> = files.filter_map(read).collect();
        records.sort_by_key(|(written, _)| *written);
        records.into_iter().map(|(_, request)| request).collect()
    }
}
