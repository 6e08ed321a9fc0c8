//! One run of the plugin, as the CNI specification has it: environment and JSON in, JSON out.
//!
//! The container runtime runs the `rhumb` binary as this plugin. It holds a new pod until the agent has
//! enrolled it.

use std::{
    env, fs, io,
    io::{BufRead, BufReader, Read, Write},
    os::unix::net::UnixStream,
    path::{Path, PathBuf},
    process::ExitCode,
    time::Duration,
};

use serde_json::{Value, json};

use super::{
    protocol::{CniAddReply, CniAddRequest, HOLD_LIST, HoldList, SOCKET},
    records,
};

const VERSIONS: [&str; 5] = ["0.3.0", "0.3.1", "0.4.0", "1.0.0", "1.1.0"];
const MAX_INPUT_BYTES: u64 = 16 << 20;
/// How long the agent is waited for, for a pod that is on the hold list.
const HELD_POD_TIMEOUT: Duration = Duration::from_secs(20);
/// How long the agent is waited for, for any other pod. That pod then starts anyway.
const OTHER_POD_TIMEOUT: Duration = Duration::from_secs(3);

const BAD_ENVIRONMENT: u32 = 4;
const BAD_INPUT: u32 = 6;
const TRY_AGAIN_LATER: u32 = 11;

/// Carries out `command`, the value of `CNI_COMMAND`.
pub fn run_plugin(command: &str) -> ExitCode {
    let input =
        serde_json::from_reader::<_, Value>(BufReader::new(io::stdin().take(MAX_INPUT_BYTES)));
    let version = input
        .as_ref()
        .ok()
        .and_then(|input| input["cniVersion"].as_str())
        .unwrap_or("1.0.0")
        .to_owned();
    let result = match (command, input) {
        ("VERSION", _) => Ok(Some(json!({"cniVersion": version, "supportedVersions": VERSIONS}))),
        ("DEL", _) => {
            // The pod's rules go with its namespace. A missing record is no reason to fail.
            let _ = records::remove(&folder(), &container());
            Ok(None)
        }
        ("CHECK" | "GC" | "STATUS", _) => Ok(None),
        ("ADD", Ok(input)) => add().map(|()| {
            Some(input.get("prevResult").cloned().unwrap_or(json!({"cniVersion": version})))
        }),
        ("ADD", Err(error)) => {
            Err((BAD_INPUT, format!("the network configuration is not JSON: {error}")))
        }
        _ => Err((BAD_ENVIRONMENT, format!("unknown CNI_COMMAND {command:?}"))),
    };
    let (output, code) = match result {
        Ok(output) => (output, ExitCode::SUCCESS),
        Err((code, message)) => {
            (Some(json!({"cniVersion": version, "code": code, "msg": message})), ExitCode::FAILURE)
        }
    };
    output
        .map_or(Ok(()), |output| writeln!(io::stdout(), "{output}"))
        .map_or(ExitCode::FAILURE, |()| code)
}

fn add() -> Result<(), (u32, String)> {
    let arguments = env::var("CNI_ARGS").unwrap_or_default();
    let argument = |name: &str| {
        arguments.split(';').find_map(|pair| pair.strip_prefix(name)?.strip_prefix('='))
    };
    // Anything else that the runtime starts is not a pod.
    let (Some(namespace), Some(name), Some(netns)) =
        (argument("K8S_POD_NAMESPACE"), argument("K8S_POD_NAME"), env::var_os("CNI_NETNS"))
    else {
        return Ok(());
    };
    let uid = argument("K8S_POD_UID").filter(|uid| !uid.is_empty()).map(String::from);
    let request = CniAddRequest { pod: format!("{namespace}/{name}"), uid, netns: netns.into() };
    // Without its record the agent finds the pod by its address, later.
    let _ = records::add(&folder(), &container(), &request);
    let hold_list = fs::read(folder().join(HOLD_LIST))
        .ok()
        .and_then(|bytes| serde_json::from_slice(&bytes).ok());
    let HoldList { namespaces, pods } = hold_list.unwrap_or_default();
    let held = pods.get(&request.pod).copied().unwrap_or(namespaces.contains(namespace));
    let timeout = if held { HELD_POD_TIMEOUT } else { OTHER_POD_TIMEOUT };
    let reason = match ask(&folder().join(SOCKET), &request, timeout) {
        Ok(CniAddReply::Start) => return Ok(()),
        Ok(CniAddReply::Failed(reason)) => reason,
        _ if !held => return Ok(()),
        Ok(CniAddReply::Unknown) => {
            "the agent has not heard of the pod from the destination service".into()
        }
        Err(error) => format!("the agent on this node does not answer: {error}"),
    };
    Err((
        TRY_AGAIN_LATER,
        format!("rhumb holds the pod back from starting until its rules are in place: {reason}"),
    ))
}

fn folder() -> PathBuf {
    env::current_exe().unwrap_or_default().with_file_name("")
}

fn container() -> String {
    env::var("CNI_CONTAINERID").unwrap_or_default()
}

fn ask(socket: &Path, request: &CniAddRequest, timeout: Duration) -> io::Result<CniAddReply> {
    let mut stream = UnixStream::connect(socket)?;
    stream.set_read_timeout(Some(timeout))?;
    stream.write_all(format!("{}\n", serde_json::to_string(request)?).as_bytes())?;
    let mut line = String::new();
    BufReader::new(stream).read_line(&mut line)?;
    Ok(serde_json::from_str(&line)?)
}
