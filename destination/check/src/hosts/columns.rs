//! What a spreadsheet's headings mean, and the hosts in a row under them.
//!
//! [`super::table`] finds the heading row, and hands each later row to this module.

use std::net::IpAddr;

use super::{
    host::Host,
    item::{Item, Ports, protocol, resembles_address},
    list::words,
    span::joined,
};

/// The headings of each column, the likeliest first, in lower case and with only letters and digits.
const NAMES: [&str; 8] =
    ["fqdn", "dnsname", "hostname", "host", "servername", "server", "name", "domain"];
/// Every one of these counts, since IPv4 and IPv6 often have a column each.
const ADDRESSES: [&str; 17] = [
    "ip",
    "ips",
    "ipaddress",
    "ipaddresses",
    "ipaddr",
    "ipadresse",
    "adresseip",
    "ipv4",
    "ipv6",
    "ipv4address",
    "ipv6address",
    "hostip",
    "addresses",
    "ipv4addresses",
    "ipv6addresses",
    "ipv4addr",
    "ipv6addr",
];
/// Beside a column of addresses, these say only where a host is.
const NETWORKS: [&str; 6] = ["address", "cidr", "prefix", "range", "subnet", "network"];
/// A heading with one of these words is not about the row's own address.
const ASIDES: [&str; 9] =
    ["gateway", "gw", "dns", "mask", "netmask", "type", "version", "owner", "count"];
const LENGTHS: [&str; 7] =
    ["prefix", "cidr", "prefixlength", "prefixlen", "length", "masklength", "bits"];
/// The ends of a range, once the fillers are gone.
const STARTS: [&str; 5] = ["start", "starting", "first", "begin", "from"];
const ENDS: [&str; 5] = ["end", "ending", "last", "stop", "to"];
const FILLERS: [&str; 6] = ["ipv4", "ipv6", "ip", "address", "addr", "range"];
/// A DNS server's export has every type of record in one of these.
const RECORDS: [&str; 3] = ["data", "recorddata", "value"];
const PORTS: [&str; 2] = ["port", "ports"];
/// What people write for an address or port that they do not have.
const BLANKS: [&str; 10] =
    ["", "na", "none", "null", "nan", "tbd", "unknown", "dhcp", "any", "all"];

pub(crate) struct Columns {
    name: Option<usize>,
    pub(crate) addresses: Vec<usize>,
    /// Those of `addresses` whose heading only has the word IP, and that may hold remarks.
    loose: Vec<usize>,
    /// The first and last address of a range.
    span: Option<(usize, usize)>,
    networks: Vec<usize>,
    masks: Vec<usize>,
    lengths: Vec<usize>,
    /// Whether rows with something other than an address are to be expected.
    is_mixed: bool,
    port: Option<usize>,
    protocol: Option<usize>,
}

impl Columns {
    pub(crate) fn of(cells: &[String]) -> Option<Self> {
        let keys: Vec<_> = cells.iter().map(|cell| key(cell)).collect();
        let best = |known: &[&str]| known.iter().find_map(|k| keys.iter().position(|key| key == k));
        let all = |is_wanted: &dyn Fn(usize) -> bool| {
            (0..keys.len()).filter(|&i| is_wanted(i)).collect::<Vec<_>>()
        };
        let end = |known: &[&str]| {
            let bare = |key: &String| FILLERS.iter().fold(key.clone(), |key, f| key.replace(f, ""));
            keys.iter().position(|key| known.contains(&bare(key).as_str()))
        };
        let span = end(&STARTS).zip(end(&ENDS));
        let mut addresses = all(&|i| ADDRESSES.contains(&keys[i].as_str()));
        // A title may have the word too, so it takes another heading to make this a row of them.
        let is_headed =
            best(&NAMES).or(best(&NETWORKS)).is_some() || !addresses.is_empty() || span.is_some();
        let loose = all(&|i| {
            let is_end = span.is_some_and(|(first, last)| i == first || i == last);
            cells.len() > 1
                && is_headed
                && !is_end
                && !addresses.contains(&i)
                && speaks_of_addresses(&cells[i])
        });
        if addresses.is_empty() {
            let network = if loose.is_empty() { best(&NETWORKS) } else { best(&NETWORKS[..1]) };
            addresses.extend(network);
        }
        addresses.extend(&loose);
        addresses.sort_unstable();
        let records = best(&RECORDS).filter(|_| addresses.is_empty());
        addresses.extend(records);
        let columns = Self {
            name: best(&NAMES),
            addresses,
            loose,
            span,
            networks: all(&|i| NETWORKS.contains(&keys[i].as_str())),
            masks: all(&|i| keys[i].ends_with("mask")),
            lengths: all(&|i| LENGTHS.contains(&keys[i].as_str())),
            is_mixed: records.is_some(),
            port: best(&PORTS),
            protocol: best(&["protocol", "proto"]),
        };
        (columns.name.is_some() || !columns.addresses.is_empty() || span.is_some())
            .then_some(columns)
    }

    /// Whether these are surely headings, though they come after rows under `earlier`. A row of data may have
    /// the word IP in a remark, the role `Network` or the family `IPv4`.
    pub(crate) fn can_follow(&self, earlier: &Self, cells: &[String]) -> bool {
        let is_exact = |&i: &usize| {
            ADDRESSES.contains(&key(&cells[i]).as_str()) || key(&cells[i]) == NETWORKS[0]
        };
        let has_addresses = !self.addresses.is_empty();
        let is_repeat = (self.name, &self.addresses) == (earlier.name, &earlier.addresses);
        self.span.is_some()
            || (has_addresses && (is_repeat || self.name == Some(0)))
            || (self.addresses.iter().any(is_exact)
                && (self.name.is_some() || self.addresses[0] == 0))
    }

    /// The mask or prefix length in a cell, if that is what it holds.
    fn length<'a>(&self, cells: &'a [String], column: usize) -> Option<&'a str> {
        let text = filled(cells, column)?;
        let number = text.trim_start_matches('/').trim_end_matches(".0");
        if number.parse::<u32>().is_ok() && !text.starts_with("255.") {
            let is_meant = self.masks.contains(&column) || self.lengths.contains(&column);
            return (is_meant || text.starts_with('/')).then_some(number);
        }
        let is_mask = text.starts_with("255.") && self.networks.contains(&column);
        (is_mask || self.masks.contains(&column)).then_some(text)
    }

    /// A cell of addresses, with the mask or prefix length that another column gives it.
    fn addresses_in(&self, cells: &[String], column: usize) -> Option<String> {
        let is_bare = |text: &&str| text.parse::<IpAddr>().is_ok();
        // Under `Network,Prefix` the likelier heading has only the length.
        let text = match self.length(cells, column) {
            Some(_) => self.networks.iter().find_map(|&i| filled(cells, i).filter(is_bare)),
            None => None,
        };
        let text = text.or(filled(cells, column))?;
        // Of several columns of addresses, a length goes with the one before it.
        let is_own = |i: &usize| {
            self.addresses.iter().rfind(|&a| a <= i).or(self.addresses.first()) == Some(&column)
        };
        let length = (0..cells.len()).filter(is_own).find_map(|i| self.length(cells, i));
        Some(match length.filter(|_| is_bare(&text)) {
            Some(length) => format!("{text}/{length}"),
            None => text.into(),
        })
    }

    /// The range from a row's first address to its last. Such headings may also stand over dates.
    fn span_in(&self, cells: &[String]) -> Result<Option<Item>, String> {
        let Some((first, last)) = self.span else { return Ok(None) };
        let ends: Vec<_> = [first, last].iter().filter_map(|&i| filled(cells, i)).collect();
        let is_meant = |end: &&str| end.parse::<IpAddr>().is_ok() || end.matches('.').count() == 3;
        if !ends.iter().any(is_meant) {
            return Ok(None);
        }
        match Item::parse(&ends.join("-"))? {
            Item::Name(text, _) => Err(format!("{text:?} is not a range of addresses")),
            ranges => Ok(Some(ranges)),
        }
    }

    pub(crate) fn hosts(&self, cells: &[String]) -> Result<Vec<Host>, String> {
        let cell = |column: Option<usize>| filled(cells, column?);
        let mut ports = Vec::new();
        for word in cell(self.port).into_iter().flat_map(words) {
            let mut port = Ports::parse(word)?;
            port.protocol = port.protocol.or(cell(self.protocol).and_then(protocol));
            ports.push(port);
        }
        let mut items = Vec::from_iter(self.span_in(cells)?);
        for &column in &self.addresses {
            let Some(text) = self.addresses_in(cells, column) else { continue };
            let is_loose = self.loose.contains(&column);
            for word in words(&joined(&text)?) {
                match Item::parse(word) {
                    Ok(item @ Item::Ranges(..)) => items.push(item),
                    _ if self.is_mixed => {}
                    _ if is_loose
                        && !word.starts_with(|c: char| c.is_ascii_digit())
                        && !resembles_address(word) => {}
                    _ if is_loose && !word.contains(['.', ':']) => {}
                    Ok(item) if item.is_plain() => items.push(item),
                    Ok(_) => {
                        return Err(format!("{text:?} is not an address such as 10.0.121.215"));
                    }
                    Err(cause) => return Err(cause),
                }
            }
        }
        if self.addresses.is_empty() && items.is_empty() {
            // The addresses may stand under a heading that is not known here.
            let others = (0..cells.len()).filter(|&i| Some(i) != self.name);
            let texts: Vec<_> = others.filter_map(|i| joined(&cells[i]).ok()).collect();
            let parsed =
                texts.iter().flat_map(|text| words(text)).filter_map(|word| Item::parse(word).ok());
            items.extend(parsed.filter(|item| matches!(item, Item::Ranges(..))));
        }
        let is_name =
            |text: &&str| matches!(Item::parse(text), Ok(i @ Item::Name(..)) if i.is_plain());
        let label = match self.name {
            Some(_) => cell(self.name),
            None => cells.iter().map(String::as_str).find(is_name),
        };
        match label.map(Item::parse) {
            // An inventory also lists things that are no hosts, such as a patch panel.
            Some(Err(_)) if items.is_empty() && label.is_some_and(is_prose) => Ok(Vec::new()),
            Some(item) if items.is_empty() && !self.is_mixed => {
                Ok(Host::of(None, item?.on(&ports)))
            }
            named => {
                let (label, own) = match &named {
                    Some(Ok(Item::Name(name, own))) => (Some(name.as_str()), own.as_slice()),
                    _ => (label, [].as_slice()),
                };
                Ok(items.into_iter().flat_map(|i| Host::of(label, i.on(own).on(&ports))).collect())
            }
        }
    }
}

/// Whether a name is a description, and no misspelt host name or address.
fn is_prose(name: &str) -> bool {
    let is_like_host = |word: &str| {
        let last_label = word.trim_end_matches('.').rsplit_once('.').map(|(_, label)| label);
        last_label.is_some_and(|label| label.contains(char::is_alphabetic))
            && !word.starts_with(|c: char| c.is_ascii_digit())
    };
    !name.split_whitespace().any(|word| is_like_host(word) || resembles_address(word))
}

/// A cell, unless it says that there is nothing to say.
fn filled(cells: &[String], column: usize) -> Option<&str> {
    cells.get(column).map(String::as_str).filter(|text| !BLANKS.contains(&key(text).as_str()))
}

/// Such as "Primary IP", "VIP", "IP address 2" or "ManagementIP".
fn speaks_of_addresses(heading: &str) -> bool {
    let is_camel = heading.contains(char::is_lowercase);
    let heading =
        if is_camel { heading.replace("IP", " IP") } else { heading.into() }.to_lowercase();
    let words = || heading.split(|c: char| !c.is_alphabetic());
    let is_ip = |word| ["ip", "ips", "ipv", "ipaddress", "ipaddr", "vip", "vips"].contains(&word);
    words().any(is_ip) && !words().any(|word| ASIDES.contains(&word))
}

/// A heading without its case, punctuation, or remark in brackets.
pub(crate) fn key(cell: &str) -> String {
    let heading = cell.split(['(', '[']).find(|part| !part.is_empty()).unwrap_or(cell);
    heading.chars().filter(|c| c.is_alphanumeric()).flat_map(char::to_lowercase).collect()
}
