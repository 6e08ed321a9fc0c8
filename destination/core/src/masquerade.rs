//! Reads ip-masq-agent's configuration: which destinations see the node's address.
//!
//! The result travels to agents in [`crate::Settings`]. `rhumb-destination` watches the files or
//! ConfigMaps, and calls [`Masquerade::after_reading`] for each new state.

use std::{
    collections::BTreeMap,
    fs, io,
    path::{Path, PathBuf},
};

use rhumb_policy::{Cidr, MasqueradeConfig};
use serde_json::Value;

use crate::{
    decode,
    input::{document::each_document, error::Error, text},
};

/// The masquerade in force, on a node that has one configured.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Masquerade {
    /// The destinations that see the node's address. None if no good configuration has been read
    /// yet: whatever rules a node has then stay.
    pub destinations: Option<Vec<Cidr>>,
    /// What is wrong with the latest configuration.
    pub fault: Option<String>,
}

/// Each file's bytes by its name, or why they cannot be had.
pub type Files = Result<BTreeMap<PathBuf, Vec<u8>>, String>;

impl Masquerade {
    /// Reads the files once.
    pub fn read(path: &Path) -> Self {
        Self::default().after_reading(&read(path))
    }

    /// What is worth a warning in the files, though they can be used.
    pub fn warnings(path: &Path) -> Vec<String> {
        warnings(&read(path))
    }

    /// The state after reading `files`. A bad one leaves the last good destinations in force.
    pub fn after_reading(&self, files: &Files) -> Self {
        match files
            .as_ref()
            .map_err(String::clone)
            .and_then(|files| parse(files).map_err(|error| error.to_string()))
        {
            Ok(config) => Self { destinations: Some(config.destinations().cidrs()), fault: None },
            Err(error) => Self { destinations: self.destinations.clone(), fault: Some(error) },
        }
    }
}

/// A warning for each key of `files` that is ignored.
pub fn warnings(files: &Files) -> Vec<String> {
    let config = files.as_ref().ok().and_then(|files| parse(files).ok()).unwrap_or_default();
    let warning = |key| {
        format!(
            "the masquerade configuration has the key {key:?}, which rhumb does not know and ignores"
        )
    };
    config.unknown_keys().iter().map(warning).collect()
}

/// Reads one file, or every `ip-masq*` file of a folder.
pub fn read(path: &Path) -> Files {
    let files = || {
        if !fs::metadata(path)?.is_dir() {
            return Ok([(path.into(), text::read(path)?)].into());
        }
        let mut files =
            fs::read_dir(path)?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
        files.retain(|file| {
            file.is_file()
                && file.file_name().is_some_and(|name| is_config_file(&name.to_string_lossy()))
        });
        files.into_iter().map(|file| text::read(&file).map(|bytes| (file, bytes))).collect()
    };
    files().map_err(|error: io::Error| format!("{path:?}: {error}"))
}

/// Whether a file in a folder is configuration. An editor's backup of one is not.
fn is_config_file(name: &str) -> bool {
    name.starts_with("ip-masq") && !name.ends_with('~')
}

/// Whether a ConfigMap's key holds configuration. The first ip-masq-agent calls its one key `config`.
pub fn is_config_key(key: &str) -> bool {
    is_config_file(key) || key == "config"
}

fn parse(files: &BTreeMap<PathBuf, Vec<u8>>) -> Result<MasqueradeConfig, Error> {
    let mut configs = Vec::new();
    for (file, bytes) in files {
        parse_file(file, bytes, true, &mut configs)?;
    }
    // That would masquerade everything, and is what a failed `kubectl get >` leaves.
    if let Some(file) = files.keys().next().filter(|_| configs.is_empty()) {
        return Err(Error::in_file(
            file,
            None,
            "there is no configuration in it, nor in any other file",
        ));
    }
    Ok(MasqueradeConfig::merge(configs))
}

fn parse_file(
    file: &Path,
    bytes: &[u8],
    may_be_manifest: bool,
    configs: &mut Vec<MasqueradeConfig>,
) -> Result<(), Error> {
    each_document(file, bytes, |document| {
        if !may_be_manifest || document.get("kind").is_none() {
            configs.push(decode::read(document)?);
            return Ok(None);
        }
        let objects =
            document["items"].as_array().map_or(std::slice::from_ref(document), |items| items);
        let maps = objects.iter().filter(|object| object["kind"] == "ConfigMap");
        let mut entries = maps
            .filter_map(|map| map["data"].as_object())
            .flatten()
            .filter(|(key, _)| is_config_key(key));
        let parse_entry = |(key, text): (&String, &Value)| {
            let name = PathBuf::from(format!("{} ({key})", file.display()));
            parse_file(&name, text.as_str().unwrap_or_default().as_bytes(), false, configs)
        };
        Ok(entries.try_for_each(parse_entry).err())
    })
}
