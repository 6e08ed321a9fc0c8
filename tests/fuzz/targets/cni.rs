//! CNI: the plugin always answers in JSON, and chaining leaves the other plugins as they were.
//!
//! The input is a line each of `CNI_COMMAND` and `CNI_ARGS`, and then the network configuration.

#![no_main]

use std::{
    env,
    fs::{self, File},
    io,
    os::fd::AsRawFd,
    process::ExitCode,
};

use rhumb_capture::cni::{Installation, run_plugin};
use serde_json::Value;

libfuzzer_sys::fuzz_target!(|text: &str| {
    let [command, arguments, input] = text.splitn(3, '\n').collect::<Vec<_>>()[..] else { return };
    if arguments.contains('\0') {
        return;
    }
    let folder = tempfile::tempdir_in("/dev/shm").unwrap();
    let (list, output) = (folder.path().join("a.conflist"), folder.path().join("output"));
    fs::write(&list, input).unwrap();
    let before = serde_json::from_str::<Value>(input).ok();

    let (stdin, stdout) = (File::open(&list).unwrap(), File::create(&output).unwrap());
    // SAFETY: no other thread reads the environment, or uses standard input and output.
    unsafe {
        libc::dup2(stdin.as_raw_fd(), 0);
        libc::dup2(stdout.as_raw_fd(), 1);
        env::set_var("CNI_ARGS", arguments);
        env::set_var("CNI_NETNS", folder.path());
    }
    let succeeded = run_plugin(command) == ExitCode::SUCCESS;
    io::copy(&mut io::stdin(), &mut io::sink()).unwrap();
    let printed = fs::read(output).unwrap();
    if succeeded && command != "ADD" && printed.is_empty() {
        return;
    }
    let result: Value = serde_json::from_slice(&printed).unwrap();
    assert!(succeeded || result["code"].is_u64());
    // No roster holds the pod, so any JSON lets it start.
    if let Some(before) = before.as_ref().filter(|_| command == "ADD") {
        assert!(succeeded && before.get("prevResult").is_none_or(|last| alike(last, &result)));
    }

    fs::write(folder.path().join("rhumb"), "").unwrap();
    let path = || folder.path().to_owned();
    let installation = Installation { binaries: path(), configurations: path() };
    if installation.chain().is_err() {
        return assert_eq!(fs::read_to_string(list).unwrap(), input);
    }
    assert!(!installation.chain().unwrap(), "chaining twice changes nothing");
    let others = |mut list: Value| {
        list["plugins"].as_array_mut().unwrap().retain(|plugin| plugin["type"] != "rhumb");
        list
    };
    let after = serde_json::from_slice(&fs::read(list).unwrap()).unwrap();
    assert!(alike(&others(before.unwrap()), &others(after)));
});

/// Equal, but for the last digits of a fraction, which no CNI field is.
fn alike(a: &Value, b: &Value) -> bool {
    match (a, b) {
        (Value::Array(a), Value::Array(b)) => {
            a.len() == b.len() && a.iter().zip(b).all(|(a, b)| alike(a, b))
        }
        (Value::Object(a), Value::Object(b)) => {
            a.keys().eq(b.keys()) && a.values().zip(b.values()).all(|(a, b)| alike(a, b))
        }
        _ => a == b || (a.is_f64() && b.is_f64()),
    }
}
