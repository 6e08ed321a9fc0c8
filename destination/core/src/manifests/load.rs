//! The `--manifests` source: what `kubectl get -o yaml` or `-o json` writes, in a file or a folder.
//!
//! It reads the files once, for `check` and `explain`. `rhumb-destination` calls it again whenever they
//! change.

use std::{
    collections::BTreeMap,
    fs, io,
    path::{Path, PathBuf},
};

use super::{objects, objects::Seen};
use crate::{
    alias::overlap,
    config::{Config, Problem},
    input::{document::Position, error::Error, text},
    name::Name,
    object::{Change, Key, Kind, Object},
    settings::Settings,
    snapshot::Snapshot,
};

/// Reads every manifest under `path`, and checks the policy against the cluster that they describe.
///
/// [`Problem::RangeUnknown`] is left to the caller: it stops routing, but not classification.
pub fn load(path: &Path, settings: &Settings) -> Result<(Snapshot, Config), Error> {
    build(&read(path)?, settings)
}

/// Reads every manifest under `path` without judging the policy, and shows `seen` the API group,
/// kind and text of every object, those that a snapshot has no use for included.
pub fn read_all(path: &Path, seen: &mut Seen<'_>) -> Result<Snapshot, Error> {
    Ok(gather(&read(path)?, seen)?.0)
}

/// The bytes of each manifest.
pub type Files = BTreeMap<PathBuf, Vec<u8>>;

/// Reads every manifest under `path`. A folder with none is an error.
pub fn read(path: &Path) -> Result<Files, Error> {
    let files = list(path).map_err(|error| Error::in_file(path, None, error))?;
    if files.is_empty() {
        return Err(Error::in_file(path, None, "the folder has no .yaml, .yml or .json file"));
    }
    let contents = |file: PathBuf| match text::read(&file) {
        Ok(bytes) => Ok((file, bytes)),
        Err(error) => Err(Error::in_file(&file, None, error)),
    };
    files.into_iter().map(contents).collect()
}

/// The manifests under `path`. Hidden names are editors' files and a ConfigMap mount's innards.
pub fn list(path: &Path) -> io::Result<Vec<PathBuf>> {
    if !fs::metadata(path)?.is_dir() {
        return Ok(vec![path.into()]);
    }
    let mut files = Vec::new();
    for entry in fs::read_dir(path)? {
        let entry = entry?;
        let name = entry.file_name().to_string_lossy().to_ascii_lowercase();
        let is_manifest = [".yaml", ".yml", ".json"].iter().any(|ending| name.ends_with(ending));
        if !name.starts_with('.') && (is_manifest || entry.file_type()?.is_dir()) {
            files.extend(list(&entry.path()).or_else(|_| io::Result::Ok(vec![entry.path()]))?);
        }
    }
    Ok(files)
}

/// Where each object is defined.
type Origins<'a> = BTreeMap<Key, (&'a Path, Position)>;

fn error_at(
    files: &Files,
    (file, position): &(&Path, Position),
    field: &str,
    cause: String,
) -> Error {
    let text = text::decode(&files[*file]).unwrap_or_default();
    Error::in_file(file, position.line_of(&text, field), cause)
}

fn gather<'a>(files: &'a Files, seen: &mut Seen<'_>) -> Result<(Snapshot, Origins<'a>), Error> {
    let (mut snapshot, mut origins) = (Snapshot::default(), Origins::new());
    let error_at = |origin: &(&Path, Position), field, cause| error_at(files, origin, field, cause);
    for (file, bytes) in files {
        let objects = text::decode(bytes).and_then(|text| objects::parse(&text, seen));
        for (position, object) in objects.map_err(|f| Error::in_file(file, f.line, f.cause))? {
            let (key, origin) = (object.key(), (file.as_path(), position));
            // Overlapping dumps repeat objects, which is harmless while they agree.
            if snapshot.apply(Change::Put(object.clone())).is_some_and(|old| old != object) {
                let first = error_at(&origins[&key], "metadata.name", "has it otherwise".into());
                return Err(error_at(
                    &origin,
                    "metadata.name",
                    format!("{key} is defined twice: {first}"),
                ));
            }
            if let Some((address, other)) = conflicting_service(&snapshot, &object) {
                let cause = format!("{key} and Service {other} both have the ClusterIP {address}");
                return Err(error_at(&origin, "spec.clusterIP", cause));
            }
            origins.insert(key, origin);
        }
    }
    if origins.is_empty()
        && let Some((file, _)) = files.iter().find(|(_, bytes)| bytes.trim_ascii().is_empty())
    {
        return Err(Error::in_file(file, None, "the file is empty"));
    }
    Ok((snapshot, origins))
}

/// Parses `files`, and checks the policy against the cluster that they describe.
pub fn build(files: &Files, settings: &Settings) -> Result<(Snapshot, Config), Error> {
    let (snapshot, origins) = gather(files, &mut |_, _, _| {})?;
    let config = Config::resolve(settings, &snapshot);
    let Some(problem) = config.problems.iter().find(|p| **p != Problem::RangeUnknown) else {
        return Ok((snapshot, config));
    };
    if let Problem::ShadowsAll { policy, range } = problem
        && let Some(origin) =
            origins.get(&Key { kind: Kind::OutboundPolicy, name: policy.name.clone() })
    {
        let entry = policy.spec.exclude.iter().position(|e| overlap(*e.cidr, *range));
        let field = format!("spec.exclude[{}].cidr", entry.unwrap_or_default());
        return Err(error_at(files, origin, &field, problem.to_string()));
    }
    Err(Error { file: None, line: None, cause: problem.to_string() })
}

/// Another Service that has one of this object's ClusterIPs, which an API server never allows.
fn conflicting_service(snapshot: &Snapshot, object: &Object) -> Option<(std::net::IpAddr, Name)> {
    let Object::Service(service) = object else { return None };
    let mut claims = service.cluster_ips.iter().flat_map(|&ip| snapshot.services_in(ip..=ip));
    claims.find(|(_, other)| other.name != service.name).map(|(ip, other)| (ip, other.name.clone()))
}
