//! The words of a policy or a flag: each reads back as it prints, or gets a printable error.

#![no_main]

use std::{
    fmt::{Debug, Display},
    str::FromStr,
};

use rhumb_destination::{ExplainTarget, Name, Target};
use rhumb_policy::{Cidr, Domain, PortSet};

fn parse<T: FromStr<Err: Display>>(text: &str) -> Option<T> {
    let printable = |error: &T::Err| assert!(!error.to_string().contains(char::is_control));
    text.parse().inspect_err(printable).ok()
}

fn round_trip<T: FromStr<Err: Display> + Display + Debug + PartialEq>(text: &str) {
    if let Some(value) = parse::<T>(text) {
        let printed = value.to_string();
        assert!(!printed.contains(char::is_control));
        assert_eq!(parse(&printed), Some(value));
    }
}

libfuzzer_sys::fuzz_target!(|text: &str| {
    round_trip::<Cidr>(text);
    round_trip::<Domain>(text);
    round_trip::<Name>(text);
    let (ports, _) = PortSet::read(text, |_| None);
    assert_eq!(PortSet::read(&ports.to_string(), |_| None).0, ports);
    parse::<Target>(text);
    parse::<ExplainTarget>(text);
});
