//! Runs the commands that ask an agent.

use std::{
    fs::{self, File},
    process::Command,
};

use rhumb_sandbox::{Agent, Cluster, Process};
use serde_json::Value;

use crate::support::{eventually, rhumb};

#[derive(Clone, Copy)]
pub struct Operator<'a>(pub &'a Cluster, pub &'a Agent);

impl Operator<'_> {
    pub fn command(self, args: &[&str]) -> Command {
        let mut command = rhumb();
        command.args(args).arg(format!("--agent={}", self.1.admin));
        command
    }

    /// The exit code, and all that it printed.
    pub fn ask(self, args: &[&str]) -> (i32, String) {
        let output = self.0.node.output(&mut self.command(args)).unwrap();
        let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        assert!(!text.contains('\x1b'), "{text:?}");
        (output.status.code().unwrap(), text)
    }

    /// What a command that succeeds has printed, with each run of white space as one space.
    #[track_caller]
    pub fn words(self, args: &[&str]) -> String {
        let (code, text) = self.ask(args);
        assert_eq!(code, 0, "{text}");
        Vec::from_iter(text.split_whitespace()).join(" ")
    }

    #[track_caller]
    pub fn json(self, args: &[&str]) -> Value {
        let (code, text) = self.ask(&[args, &["-o", "json"]].concat());
        assert_eq!(code, 0, "{text}");
        serde_json::from_str(&text).unwrap()
    }

    /// Starts a command. Returns it, and what reads all that it has printed.
    pub fn start(self, args: &[&str]) -> (Process, impl Fn() -> String + use<>) {
        let path = self.0.scratch.path().join(format!("printed-{}", fastrand::u64(..)));
        let file = File::create(&path).unwrap();
        let process =
            self.0.node.spawn(self.command(args).stdout(file.try_clone().unwrap()).stderr(file));
        (process.unwrap(), move || fs::read_to_string(&path).unwrap())
    }

    /// Starts a tap, and waits until it is in place.
    pub fn tap(self, args: &[&str]) -> (Process, impl Fn() -> String + use<>) {
        let (process, printed) = self.start(&[&["tap", "--seconds=120"], args].concat());
        eventually("the tap is in place", || printed().contains("tapping"));
        (process, printed)
    }
}
