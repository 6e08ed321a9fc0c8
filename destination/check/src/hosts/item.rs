//! One word or cell of a list of hosts.
//!
//! It says whether that is an address, a range, a name or a port. The parsers of all the formats build
//! on it.

use std::{
    fmt,
    net::{IpAddr, Ipv6Addr},
    ops::RangeInclusive,
};

use ipnet::{IpNet, IpSubnets, Ipv4Subnets, Ipv6Subnets};
use rhumb_destination_core::{Protocol, ServicePort};
use rhumb_policy::{Cidr, Domain, lookalike};

/// What a word names, with the port that it gives, if any.
#[derive(Clone)]
pub(crate) enum Item {
    Ranges(Vec<Cidr>, Vec<Ports>),
    /// In lower case. A wildcard keeps its `*.`.
    Name(String, Vec<Ports>),
}

/// A port or a run of them. With no protocol, it is of any.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Ports {
    first: u16,
    last: u16,
    pub(crate) protocol: Option<Protocol>,
}

impl Item {
    pub(crate) fn parse(whole: &str) -> Result<Self, String> {
        let whole = whole.trim();
        if let Some(character) = whole.chars().find_map(lookalike) {
            return Err(format!("{whole:?} contains {character}"));
        }
        let text = whole.to_ascii_lowercase();
        let (text, implied) = match text.split_once("://") {
            Some((scheme, rest)) => {
                let authority = rest.split(['/', '?']).next().unwrap_or(rest);
                let port = [("http", "80/tcp"), ("https", "443/tcp")]
                    .into_iter()
                    .find_map(|(known, port)| (known == scheme).then_some(port));
                (authority.rsplit('@').next().unwrap_or(authority), port)
            }
            None => (text.as_str(), None),
        };
        let (host, port) = match text.rsplit_once(':') {
            Some((host, port)) if host.ends_with(']') || !host.contains(':') => (host, Some(port)),
            _ => (text, implied),
        };
        let ports = Vec::from_iter(port.map(Ports::parse).transpose()?);
        let host = host.trim_matches(['[', ']']);
        match ranges(host) {
            Some(ranges) => Ok(Self::Ranges(ranges, ports)),
            None if resembles_address(host) || host.bytes().all(|b| b.is_ascii_digit()) => Err(
                format!("{whole:?} is not an address such as 10.0.121.215, nor a CIDR or a range"),
            ),
            None => {
                let wildcard = if host.starts_with("*.") { "*." } else { "" };
                Ok(Self::Name(format!("{wildcard}{}", host.parse::<Domain>()?), ports))
            }
        }
    }

    /// Whether it is an address or a whole name, as no ordinary word is.
    pub(crate) fn is_plain(&self) -> bool {
        !matches!(self, Self::Name(name, ports) if ports.is_empty() && !name.as_str().contains('.'))
    }

    /// Gives the item these ports, unless it has its own.
    pub(crate) fn on(mut self, others: &[Ports]) -> Self {
        let (Self::Ranges(_, ports) | Self::Name(_, ports)) = &mut self;
        if ports.is_empty() {
            ports.extend_from_slice(others);
        }
        self
    }
}

/// Whether a word that is no address was surely meant as one.
pub(crate) fn resembles_address(text: &str) -> bool {
    let numbers = text.split('.').take_while(|part| part.parse::<u32>().is_ok()).count();
    let is_hex = |c: char| c.is_ascii_hexdigit() || ":/[]".contains(c);
    let ends_in_word = text
        .rsplit('.')
        .next()
        .is_some_and(|last| last.len() > 1 && last.bytes().all(|byte| byte.is_ascii_alphabetic()));
    (numbers >= 2 && text.matches('.').count() >= 2 && !ends_in_word)
        || (text.contains("::") && text.chars().all(is_hex))
}

/// An address, a CIDR, or `FIRST-LAST`.
fn ranges(text: &str) -> Option<Vec<Cidr>> {
    let one = |address: IpAddr| Some(vec![IpNet::from(address.to_canonical()).into()]);
    if let Ok(address) = text.parse() {
        return one(address);
    }
    if let Some((address, _interface)) = text.split_once('%') {
        return one(address.parse::<Ipv6Addr>().ok()?.into());
    }
    if let Some((address, length)) = text.split_once('/') {
        let net = IpNet::new(address.parse().ok()?, length.parse().ok()?).ok()?;
        // Address managers write a host with its network's length.
        return if net.trunc() == net { Some(vec![net.into()]) } else { one(net.addr()) };
    }
    let (first, last) = text.split_once('-')?;
    let nets = match (first.trim().parse().ok()?, last.trim().parse().ok()?) {
        (IpAddr::V4(a), IpAddr::V4(b)) if a <= b => IpSubnets::V4(Ipv4Subnets::new(a, b, 0)),
        (IpAddr::V6(a), IpAddr::V6(b)) if a <= b => IpSubnets::V6(Ipv6Subnets::new(a, b, 0)),
        _ => return None,
    };
    Some(nets.map(Cidr::from).collect())
}

impl Ports {
    pub(crate) fn new(numbers: RangeInclusive<u16>, protocol: Option<Protocol>) -> Self {
        Self { first: *numbers.start(), last: *numbers.end(), protocol }
    }

    /// `443`, `8000-8010`, `53/udp` or `udp/53`.
    pub(crate) fn parse(text: &str) -> Result<Self, String> {
        let (numbers, protocol) = match text.split_once('/') {
            Some((a, b)) if protocol(b).is_some() => (a, protocol(b)),
            Some((a, b)) if protocol(a).is_some() => (b, protocol(a)),
            _ => (text, None),
        };
        let (first, last) = numbers.split_once('-').unwrap_or((numbers, numbers));
        // A spreadsheet may have taken it for a quantity.
        let number = |text: &str| text.strip_suffix(".0").unwrap_or(text).parse::<u16>().ok();
        match (number(first), number(last)) {
            (Some(first @ 1..), Some(last)) if first <= last => Ok(Self { first, last, protocol }),
            _ => Err(format!("{text:?} is not a port such as 443, 53/udp or 8000-8010")),
        }
    }

    pub(crate) fn covers(&self, port: &ServicePort) -> bool {
        (self.first..=self.last).contains(&port.number)
            && self.protocol.is_none_or(|protocol| protocol == port.protocol)
    }
}

pub(crate) fn protocol(text: &str) -> Option<Protocol> {
    [Protocol::Tcp, Protocol::Udp, Protocol::Sctp]
        .into_iter()
        .find(|known| known.to_string().eq_ignore_ascii_case(text))
}

impl fmt::Display for Ports {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.first)?;
        if self.last != self.first {
            write!(f, "-{}", self.last)?;
        }
        match self.protocol {
            None | Some(Protocol::Tcp) => Ok(()),
            Some(other) => write!(f, "/{other}"),
        }
    }
}
