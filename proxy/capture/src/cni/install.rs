//! Puts the plugin on a node, keeps it in the network configuration, and takes it away.
//!
//! The agent calls this regularly, since the network's own installer may write its configuration again.

use std::{
    env, fs,
    fs::{File, Permissions},
    io,
    io::Read,
    os::unix::{fs::PermissionsExt, net::UnixListener},
    path::{Path, PathBuf},
    thread,
    time::Duration,
};

use serde_json::{Value, json};

use super::protocol::{HOLD_LIST, HoldList, PLUGIN, RECORDS, SOCKET};

/// How long the runtime gets to notice that the plugin is out of the chain, before the file goes.
const RUNTIME_RELOAD: Duration = Duration::from_secs(1);

/// The agent's copy of the network configuration. Its name comes before any that starts with two digits.
const COPY: &str = "0-rhumb.conflist";

/// The node's CNI folders.
#[derive(Clone, Debug)]
pub struct Installation {
    /// Where the plugins are, such as `/opt/cni/bin`.
    pub binaries: PathBuf,
    /// Where the network configurations are, such as `/etc/cni/net.d`.
    pub configurations: PathBuf,
}

impl Installation {
    /// Copies this program into place, and listens for it. Nothing runs it before [`Self::chain`].
    pub fn install(&self) -> io::Result<UnixListener> {
        let (own, plugin) = (env::current_exe()?, self.binaries.join(PLUGIN));
        // An agent that has restarted finds its own copy there, and has more urgent things to do.
        if !is_copy(&own, &plugin).unwrap_or(false) {
            replace(&plugin, File::open(own)?, 0o755)?;
        }
        fs::create_dir_all(self.binaries.join(RECORDS))?;
        // Bound in a folder that only its owner can enter, since a socket starts out open to all.
        let private = tempfile::Builder::new()
            .prefix(".rhumb")
            .permissions(Permissions::from_mode(0o700))
            .tempdir_in(&self.binaries)?;
        let draft = private.path().join("s");
        let listener = UnixListener::bind(&draft)?;
        fs::set_permissions(&draft, Permissions::from_mode(0o600))?;
        fs::rename(draft, self.binaries.join(SOCKET))?;
        Ok(listener)
    }

    /// Whether an agent has installed and synced here, and nothing has been deleted since.
    pub fn is_complete(&self) -> bool {
        [PLUGIN, SOCKET, RECORDS, HOLD_LIST].iter().all(|name| self.binaries.join(name).exists())
    }

    /// Leaves the hold list for the plugin.
    pub fn write_hold_list(&self, hold_list: &HoldList) -> io::Result<()> {
        replace(&self.binaries.join(HOLD_LIST), &*serde_json::to_vec(hold_list)?, 0o600)
    }

    /// Puts the plugin into the configuration that the runtime uses, and says if that changed it.
    pub fn chain(&self) -> io::Result<bool> {
        let Some(file) = self.files()?.into_iter().next() else {
            return Err(io::Error::other(format!(
                "{:?} has no network configuration",
                self.configurations
            )));
        };
        if file.extension().is_none_or(|ending| ending != "conflist") {
            return Err(io::Error::other(format!(
                "{file:?} is not a .conflist, so no plugin can be chained to it"
            )));
        }
        // A chain that names a missing plugin would stop every pod on the node.
        let wanted = self.binaries.join(PLUGIN).exists();
        edit(&file, usize::from(wanted))
    }

    /// Whether the configuration that the runtime uses has the plugin.
    pub fn is_chained(&self) -> bool {
        let first = self.files().ok().and_then(|files| fs::read(files.first()?).ok());
        first.is_some_and(|contents| has_plugin(&contents) == Some(true))
    }

    /// Keeps a copy of the chained configuration that the runtime uses in its place, or removes that.
    ///
    /// Some networks write their configuration anew at each boot, before any agent runs. The copy still has the
    /// plugin then, and so holds back the node's labelled pods.
    pub fn keep_copy(&self, is_wanted: bool) -> io::Result<()> {
        let copy = self.configurations.join(COPY);
        let original = if is_wanted { self.files()?.into_iter().next() } else { None };
        let Some(original) = original else {
            return if copy.exists() { fs::remove_file(copy) } else { Ok(()) };
        };
        let contents = fs::read(&original)?;
        // It may have been rewritten since it was chained, and is then chained and copied at the next look.
        let is_chained = has_plugin(&contents) == Some(self.binaries.join(PLUGIN).exists());
        if is_chained && fs::read(&copy).ok().as_ref() != Some(&contents) {
            replace(&copy, &*contents, fs::metadata(original)?.permissions().mode())?;
        }
        Ok(())
    }

    /// Removes the plugin's entries and files, and returns what it changed.
    pub fn uninstall(&self) -> io::Result<Vec<PathBuf>> {
        let mut changed = Vec::new();
        // Cilium renames the files of others, unless it is told not to.
        let copies =
            [COPY, &format!("{COPY}.cilium_bak")].map(|name| self.configurations.join(name));
        for copy in copies.into_iter().filter(|copy| copy.exists()) {
            fs::remove_file(&copy)?;
            changed.push(copy);
        }
        for file in self.files().unwrap_or_default() {
            let mentions_us = fs::read_to_string(&file).is_ok_and(|text| text.contains(PLUGIN));
            // On an error the binary stays, since the entry may too.
            if mentions_us && edit(&file, 0).or_else(|_| edit(&file, 0))? {
                changed.push(file);
            }
        }
        for name in [HOLD_LIST, SOCKET, PLUGIN, RECORDS] {
            if name == PLUGIN && !changed.is_empty() {
                thread::sleep(RUNTIME_RELOAD);
            }
            let path = self.binaries.join(name);
            match if name == RECORDS { fs::remove_dir_all(&path) } else { fs::remove_file(&path) } {
                Ok(()) => changed.push(path),
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                Err(error) => return Err(error),
            }
        }
        Ok(changed)
    }

    /// The network's own configurations, in the order in which runtimes try them.
    fn files(&self) -> io::Result<Vec<PathBuf>> {
        let mut files = fs::read_dir(&self.configurations)?
            .map(|entry| Ok(entry?.path()))
            .collect::<io::Result<Vec<_>>>()?;
        files.retain(|file| {
            file.extension()
                .is_some_and(|ending| ["conf", "conflist", "json"].iter().any(|e| ending == *e))
        });
        files.retain(|file| !file.ends_with(COPY));
        files.sort();
        Ok(files)
    }
}

/// Whether a configuration list has an entry of ours. None if it is not JSON.
fn has_plugin(contents: &[u8]) -> Option<bool> {
    let list: Value = serde_json::from_slice(contents).ok()?;
    Some(list["plugins"].as_array().into_iter().flatten().any(|plugin| plugin["type"] == PLUGIN))
}

/// Gives a configuration list this many entries of ours, and says if that changed it.
fn edit(file: &Path, entries: usize) -> io::Result<bool> {
    let before = fs::read(file)?;
    let mut list: Value = serde_json::from_slice(&before)
        .map_err(|error| io::Error::other(format!("{file:?}: {error}")))?;
    let Some(plugins) = list.get_mut("plugins").and_then(Value::as_array_mut) else {
        return if entries == 0 {
            Ok(false)
        } else {
            Err(io::Error::other(format!("{file:?} has no list of plugins")))
        };
    };
    // Where it stands is left alone, so as not to fight another plugin for the last place.
    if plugins.iter().filter(|plugin| plugin["type"] == PLUGIN).count() == entries {
        return Ok(false);
    }
    plugins.retain(|plugin| plugin["type"] != PLUGIN);
    plugins.extend(std::iter::repeat_n(json!({"type": PLUGIN}), entries));
    let target = fs::canonicalize(file)?;
    let draft =
        draft(&target, format!("{list:#}\n").as_bytes(), fs::metadata(file)?.permissions().mode())?;
    // Its owner may be writing it too, and that must not be undone. The next look tries again.
    if fs::read(file)? != before {
        return Err(io::Error::other(format!("{file:?} is being rewritten")));
    }
    draft.persist(target)?;
    Ok(true)
}

/// Whether `copy` can be run, and has the same bytes. They are read a part at a time, since a program is large.
fn is_copy(original: &Path, copy: &Path) -> io::Result<bool> {
    let (mut original, mut copy) = (File::open(original)?, File::open(copy)?);
    let found = copy.metadata()?;
    if found.len() != original.metadata()?.len() || found.permissions().mode() & 0o100 == 0 {
        return Ok(false);
    }
    let (mut wanted, mut got) = (vec![0; 64 << 10], vec![0; 64 << 10]);
    while let count @ 1.. = original.read(&mut wanted)? {
        copy.read_exact(&mut got[..count])?;
        if wanted[..count] != got[..count] {
            return Ok(false);
        }
    }
    Ok(true)
}

fn replace(file: &Path, contents: impl Read, mode: u32) -> io::Result<()> {
    Ok(draft(file, contents, mode)?.persist(file)?)
}

/// A finished and closed file beside `file`, ready to be renamed over it.
fn draft(file: &Path, mut contents: impl Read, mode: u32) -> io::Result<tempfile::TempPath> {
    let mut draft =
        tempfile::Builder::new().prefix(".rhumb").tempfile_in(file.parent().unwrap_or(file))?;
    io::copy(&mut contents, &mut draft)?;
    draft.as_file().set_permissions(Permissions::from_mode(mode))?;
    draft.as_file().sync_all()?;
    Ok(draft.into_temp_path())
}
