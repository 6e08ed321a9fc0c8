//! Reads the IPv4 tables of legacy iptables, which nftables cannot see.
//!
//! It answers a few questions for [`crate::own_network`] and [`crate::data_plane`]. The layouts are those of
//! `linux/netfilter_ipv4/ip_tables.h`.

use std::{
    fs, io,
    os::fd::{AsRawFd, OwnedFd},
};

use rustix::net::{AddressFamily, SocketType};

use crate::nft::pod_firewall::has_allowance_comment;

const IPT_SO_GET_INFO: i32 = 64;
const IPT_SO_GET_ENTRIES: i32 = 65;
// Offsets into `ipt_getinfo`, and its size.
const FIRST_RULES: usize = 36;
const POLICIES: usize = 56;
const TABLE_SIZE: usize = 80;
const INFO_BYTES: usize = 84;
// Offsets into `ipt_get_entries`.
const NAME_BYTES: usize = 32;
const ENTRIES: usize = 40;
// Offsets into an `ipt_entry` that has no matches.
const CONDITIONS_END: usize = 84;
const TARGET_OFFSET: usize = 88;
const NEXT_OFFSET: usize = 90;
const TARGET: usize = 112;
const TARGET_NAME: usize = TARGET + 2;
const VERDICT: usize = TARGET + 32;
const DROP: i32 = -1;
/// A NAT table is read every two seconds, and so only up to this size.
const MAX_NAT_BYTES: usize = 1 << 20;

/// Whether the calling thread's namespace has a NAT table in either family.
pub(crate) fn has_nat_table() -> bool {
    let names =
        |list| fs::read_to_string(format!("/proc/thread-self/net/{list}")).unwrap_or_default();
    ["ip_tables_names", "ip6_tables_names"]
        .iter()
        .any(|list| names(list).lines().any(|name| name == "nat"))
}

/// Whether the NAT table of the calling thread's namespace has one of kube-proxy's chains.
///
/// Only kube-proxy makes a table that is too large to read, so that counts too.
pub(crate) fn has_nat_chain(name: &str) -> bool {
    let Some(table) = LegacyTable::open("nat") else { return false };
    let name = [name.as_bytes(), b"\0"].concat();
    table.size() > MAX_NAT_BYTES
        || table
            .entries()
            .is_ok_and(|entries| entries.windows(name.len()).any(|bytes| bytes == name))
}

/// The chains of the calling thread's namespace that drop whatever they do not know.
pub(crate) fn default_drops() -> Vec<String> {
    let Some(table) = LegacyTable::open("filter") else { return Vec::new() };
    let Ok(entries) = table.entries() else { return Vec::new() };
    let chains = [(libc::NF_INET_LOCAL_IN, "INPUT"), (libc::NF_INET_LOCAL_OUT, "OUTPUT")];
    let dropping = chains
        .iter()
        .filter(|(hook, _)| drops(&table.info, &entries, *hook as usize) == Some(true));
    dropping.map(|(_, name)| format!("iptables-legacy {name}")).collect()
}

fn drops(info: &[u8], entries: &[u8], hook: usize) -> Option<bool> {
    let offset = |list: usize| Some(u32::from_ne_bytes(field(info, list + 4 * hook)?) as usize);
    let (mut at, policy) = (offset(FIRST_RULES)?, offset(POLICIES)?);
    if has_allowance_comment(entries.get(at..policy)?) {
        return Some(false);
    }
    while at <= policy {
        let entry = entries.get(at..)?;
        let is_unconditional = field(entry, 0)? == [0; CONDITIONS_END]
            && usize::from(u16::from_ne_bytes(field(entry, TARGET_OFFSET)?)) == TARGET;
        let name = entry.get(TARGET_NAME..)?;
        let is_drop = name.starts_with(b"\0") && i32::from_ne_bytes(field(entry, VERDICT)?) == DROP;
        if is_unconditional && (is_drop || name.starts_with(b"REJECT\0")) {
            return Some(true);
        }
        at += usize::from(u16::from_ne_bytes(field(entry, NEXT_OFFSET)?)).max(1);
    }
    Some(false)
}

fn field<const N: usize>(bytes: &[u8], offset: usize) -> Option<[u8; N]> {
    bytes.get(offset..)?.first_chunk().copied()
}

struct LegacyTable {
    socket: OwnedFd,
    /// Its `ipt_getinfo`.
    info: Vec<u8>,
}

impl LegacyTable {
    /// None if the table is not in use, or cannot be read.
    fn open(name: &str) -> Option<Self> {
        // Asking for a table that is not in use would create it.
        let tables = fs::read_to_string("/proc/thread-self/net/ip_tables_names").ok()?;
        tables.lines().find(|table| *table == name)?;
        let socket = rustix::net::socket(AddressFamily::INET, SocketType::DGRAM, None).ok()?;
        let mut info = name.as_bytes().to_vec();
        info.resize(INFO_BYTES, 0);
        get_option(&socket, IPT_SO_GET_INFO, &mut info).ok()?;
        Some(Self { socket, info })
    }

    fn size(&self) -> usize {
        u32::from_ne_bytes(field(&self.info, TABLE_SIZE).unwrap_or_default()) as usize
    }

    fn entries(&self) -> io::Result<Vec<u8>> {
        let mut table = [&self.info[..NAME_BYTES], &self.info[TABLE_SIZE..]].concat();
        table.resize(ENTRIES + self.size(), 0);
        get_option(&self.socket, IPT_SO_GET_ENTRIES, &mut table)?;
        Ok(table.split_off(ENTRIES))
    }
}

fn get_option(socket: &OwnedFd, option: i32, value: &mut [u8]) -> io::Result<()> {
    let mut length = value.len() as libc::socklen_t;
    let (fd, pointer) = (socket.as_raw_fd(), value.as_mut_ptr().cast());
    #[allow(unsafe_code, reason = "no crate in use has these options")]
    // SAFETY: the descriptor is open, and the kernel writes no more than `length` bytes of `value`.
    let result = unsafe { libc::getsockopt(fd, libc::IPPROTO_IP, option, pointer, &mut length) };
    if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}
