//! Makes the kernel hold the tables wanted, and notices when it no longer does.
//!
//! The agent has one [`Nftables`] for the node and one for each pod. It compares each [`Table`] with
//! the last, and sends only the difference where it can.

use std::{
    collections::BTreeMap,
    ffi::CStr,
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    io,
    os::fd::{AsFd, AsRawFd, RawFd},
    sync::Arc,
};

use netlink_bindings::{
    nftables,
    nftables::{
        Nfgenmsg, OpGetchainDump, OpGetgenDo, OpGetruleDump, OpGetsetDump, OpGetsetelemDump,
        OpGettableDump,
    },
    traits::NetlinkRequest,
};

use super::{
    counter,
    message::{Edits, SetEdit, header, inet, transaction},
    ruleset::Ruleset,
    table::{Chain, Table},
};
use crate::{
    error::Error,
    netlink::{request::Request, socket::Socket},
};

/// One namespace's nftables. Dropping it removes the [owned](Table::owned) tables that it wrote.
#[derive(Debug)]
pub struct Nftables {
    socket: Socket,
    written: BTreeMap<String, AppliedTable>,
    is_standby: bool,
}

#[derive(Debug)]
struct AppliedTable {
    ruleset: Ruleset,
    /// What the kernel held just after. Not kept for an owned table, which nobody else can edit.
    digest: u64,
    /// The ruleset's generation when the digest was last seen to hold.
    generation: Option<u32>,
}

impl Nftables {
    /// The nftables of the calling thread's namespace.
    pub fn open() -> Result<Self, Error> {
        let socket = Socket::netfilter().map_err(Error::Read)?;
        Ok(Self { socket, written: BTreeMap::new(), is_standby: false })
    }

    /// While this is set, tables that are not owned are left to another writer. What is applied
    /// meanwhile is written by the first [`Self::repair`] afterwards.
    pub fn set_standby(&mut self, is_standby: bool) {
        self.is_standby = is_standby;
    }

    /// Makes the kernel hold `table`, in place of whatever has its name.
    pub fn apply(&mut self, table: Table) -> Result<(), Error> {
        self.apply_ruleset(table.into())
    }

    /// Makes the kernel hold a ruleset, in place of whatever has its table's name.
    pub fn apply_ruleset(&mut self, ruleset: Ruleset) -> Result<(), Error> {
        let table = &ruleset.table;
        let old = self.written.get(&table.name);
        if old.is_some_and(|old| old.ruleset == ruleset) {
            return Ok(());
        }
        if self.is_standby && !table.owned {
            self.written
                .insert(table.name.clone(), AppliedTable { ruleset, digest: 0, generation: None });
            return Ok(());
        }
        // Editing a table that someone has tampered with would make their change ours.
        let editable = old.is_some_and(|old| can_edit_into(&old.ruleset, &ruleset))
            && self.is_intact(&table.name)?;
        let old = self.written.remove(&table.name).filter(|_| editable);
        let written = match old.map(|old| self.edit(&old.ruleset, &ruleset)) {
            Some(Ok(())) => Ok(()),
            _ => self.rewrite(&ruleset),
        };
        written.map_err(|cause| match cause.raw_os_error() {
            Some(libc::EPERM) => Error::Permission,
            Some(libc::EINVAL | libc::EOPNOTSUPP) if table.owned && !self.accepts(&[]) => {
                Error::NoOwnerFlag
            }
            _ => Error::Refused { table: table.name.clone(), cause },
        })?;
        let digest = if table.owned { 0 } else { self.digest(&table.name).map_err(read_error)? };
        self.written.insert(table.name.clone(), AppliedTable { ruleset, digest, generation: None });
        Ok(())
    }

    /// Writes again each table that someone else has changed, and returns their names.
    pub fn repair(&mut self) -> Result<Vec<String>, Error> {
        let mut repaired = Vec::new();
        for name in self.written.keys().cloned().collect::<Vec<_>>() {
            if self.is_standby || self.is_intact(&name)? {
                continue;
            }
            if let Some(AppliedTable { ruleset, .. }) = self.written.remove(&name) {
                self.apply_ruleset(ruleset)?;
                repaired.push(name);
            }
        }
        Ok(repaired)
    }

    /// Removes a table, and says whether it was there.
    pub fn remove(&mut self, name: &str) -> Result<bool, Error> {
        self.written.remove(name);
        let mut edits = Edits::new(name);
        edits.delete_table();
        match self.commit(&edits, 0) {
            Ok(()) => Ok(true),
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(false),
            Err(cause) if cause.kind() == io::ErrorKind::PermissionDenied => Err(Error::Permission),
            Err(cause) => Err(Error::Refused { table: name.into(), cause }),
        }
    }

    /// The comment of each `inet` table, by name.
    pub fn tables(&self) -> Result<BTreeMap<String, String>, Error> {
        let dump = nftables::Request::new().op_gettable_dump(&inet());
        let replies = self.query(&dump).map_err(read_error)?;
        let entries = replies.iter().filter_map(|reply| {
            let (_, table) = OpGettableDump::decode_reply(reply);
            // `nft` stores a comment as a type, a length, the text and a NUL.
            let comment = match table.get_userdata() {
                Ok([_, _, text @ .., _]) => String::from_utf8_lossy(text).into(),
                _ => String::new(),
            };
            Some((table.get_name().ok()?.to_str().ok()?.into(), comment))
        });
        Ok(entries.collect())
    }

    /// Whether this has applied a table of that name, and not removed it since.
    pub fn manages(&self, name: &str) -> bool {
        self.written.contains_key(name)
    }

    /// The packets that each named counter of a table has counted.
    pub(crate) fn named_counters(&self, table: &str) -> io::Result<BTreeMap<String, u64>> {
        let replies = self.socket.call(&counter::list(table))?;
        Ok(replies.iter().filter_map(|reply| counter::parse(reply)).collect())
    }

    /// Has the kernel load `xt_bpf` if it is a module. A rule would not, since no such module has an `inet` alias.
    pub(crate) fn load_bpf_match(&self) -> io::Result<()> {
        // From `linux/netfilter/nf_tables_compat.h`.
        const NFNL_MSG_COMPAT_GET: u16 = (libc::NFNL_SUBSYS_NFT_COMPAT as u16) << 8;
        const NFTA_COMPAT_NAME: u16 = 1;
        const NFTA_COMPAT_REV: u16 = 2;
        const NFTA_COMPAT_TYPE: u16 = 3;
        const TYPE_MATCH: u32 = 0;
        let mut request = Request::default();
        request.message(NFNL_MSG_COMPAT_GET, 0, header(libc::NFPROTO_IPV4).as_slice(), |m| {
            m.text(NFTA_COMPAT_NAME, "bpf")
                .bytes(NFTA_COMPAT_REV, &1u32.to_be_bytes())
                .bytes(NFTA_COMPAT_TYPE, &TYPE_MATCH.to_be_bytes())
        });
        self.socket.call(&request).map(drop)
    }

    /// The socket that owns its owned tables.
    pub(crate) fn descriptor(&self) -> RawFd {
        self.socket.as_fd().as_raw_fd()
    }

    /// Whether a table of any IP family has this chain.
    pub(crate) fn has_chain(&self, table: &str, chain: &str) -> bool {
        [libc::NFPROTO_IPV4, libc::NFPROTO_IPV6, libc::NFPROTO_INET].into_iter().any(|family| {
            let mut get = nftables::Request::new().op_getchain_do(&header(family));
            get.encode().push_table_bytes(table.as_bytes()).push_name_bytes(chain.as_bytes());
            self.query(&get).is_ok_and(|found| !found.is_empty())
        })
    }

    fn edit(&self, old: &Ruleset, new: &Ruleset) -> io::Result<()> {
        let mut edits = Edits::new(&new.table.name);
        edits.edit_regular_chains(&old.regular_chains, new);
        let atomic = edits.messages.len();
        for ((name, old), (_, new)) in old.table.ports.iter().zip(&new.table.ports) {
            if !Arc::ptr_eq(old, new) {
                edits.edit_ports(SetEdit::Add, name, new.difference(old));
                edits.edit_ports(SetEdit::Delete, name, old.difference(new));
            }
        }
        self.commit(&edits, atomic)
    }

    /// Replaces the rules and sets but keeps the chains. Deleting a chain and adding it again,
    /// even in one transaction, lets a packet pass between the two. A chain with no hook has no such gap, and is made anew.
    fn rewrite(&self, ruleset: &Ruleset) -> io::Result<()> {
        let table = &ruleset.table;
        let mut edits = Edits::new(&table.name);
        edits.add_table(table);
        edits.delete_rules();
        for set in self.set_names(&table.name)? {
            edits.delete_set(&set);
        }
        for reply in self.chains(&table.name)? {
            let name =
                OpGetchainDump::decode_reply(&reply).1.get_name().unwrap_or_default().to_bytes();
            if table.chains.iter().all(|wanted| wanted.name.as_bytes() != name) {
                edits.delete_chain(name);
            }
        }
        if !ruleset.named_counters.is_empty() {
            let unused = self
                .named_counters(&table.name)?
                .into_keys()
                .filter(|name| !ruleset.named_counters.contains(name));
            edits.messages.extend(unused.map(|name| counter::delete(&table.name, &name)));
        }
        self.fill(edits, ruleset).or_else(|_| {
            // What is there cannot be edited into shape: a chain has another hook, say.
            let mut edits = Edits::new(&table.name);
            edits.add_table(table);
            edits.delete_table();
            edits.add_table(table);
            self.fill(edits, ruleset)
        })
    }

    fn fill(&self, mut edits: Edits<'_>, ruleset: &Ruleset) -> io::Result<()> {
        let table = &ruleset.table;
        table.ranges.iter().for_each(|(name, ranges)| edits.add_range_set(name, ranges));
        table.ports.iter().for_each(|(name, _)| edits.add_port_set(name));
        ruleset.counters.iter().for_each(|(name, max_keys)| edits.add_counter_set(name, *max_keys));
        ruleset.flow_sets.iter().for_each(|name| edits.add_flow_set(name));
        // One that is there already keeps its count.
        edits
            .messages
            .extend(ruleset.named_counters.iter().map(|name| counter::add(&table.name, name)));
        edits.add_chains(ruleset);
        let atomic = edits.messages.len();
        table
            .ports
            .iter()
            .for_each(|(name, ports)| edits.edit_ports(SetEdit::Add, name, ports.iter()));
        self.commit(&edits, atomic)
    }

    /// Commits in one transaction. In a user namespace the socket's buffer cannot be grown to fit
    /// every table; then only the first `atomic` messages are sure to go together.
    fn commit(&self, edits: &Edits<'_>, atomic: usize) -> io::Result<()> {
        let whole = transaction(&edits.messages);
        let size = whole.as_bytes().len();
        if self.socket.reserve(size)? >= size {
            return self.socket.call(&whole).map(drop);
        }
        let (first, rest) = edits.messages.split_at(atomic);
        let mut parts = [first].into_iter().chain(rest.chunks(4));
        parts.try_for_each(|part| self.socket.call(&transaction(part)).map(drop))
    }

    /// Whether the kernel would take an owned table with these chains. Nothing is left behind.
    pub(crate) fn accepts(&self, chains: &[Chain]) -> bool {
        let probe = Table { name: "rhumb_probe".into(), owned: true, ..Table::default() };
        let mut edits = Edits::new(&probe.name);
        edits.add_table(&probe);
        edits.add_chains(&Table { chains: chains.into(), ..Table::default() }.into());
        edits.delete_table();
        self.commit(&edits, 0).is_ok()
    }

    fn is_intact(&mut self, name: &str) -> Result<bool, Error> {
        let Some(written) = self.written.get(name).filter(|written| !written.ruleset.table.owned)
        else {
            return Ok(true);
        };
        let generation = self.generation().map_err(read_error)?;
        let intact = generation == written.generation
            || self.digest(name).map_err(read_error)? == written.digest;
        if let Some(written) = self.written.get_mut(name).filter(|_| intact) {
            written.generation = generation;
        }
        Ok(intact)
    }

    /// A sum over all that the kernel holds in a table, since a hash set's order can change.
    fn digest(&self, table: &str) -> io::Result<u64> {
        let hasher = BuildHasherDefault::<DefaultHasher>::new();
        let mut sum = 0u64;
        let mut add = |part: &[u8]| sum = sum.wrapping_add(hasher.hash_one(part));
        for reply in self.query(&nftables::Request::new().op_gettable_dump(&inet()))? {
            let (_, attributes) = OpGettableDump::decode_reply(&reply);
            if is(attributes.get_name().ok(), table) {
                add(attributes.get_buf());
            }
        }
        for reply in self.chains(table)? {
            add(OpGetchainDump::decode_reply(&reply).1.get_buf());
        }
        let mut rules = nftables::Request::new().op_getrule_dump(&inet());
        rules.encode().push_table_bytes(table.as_bytes());
        for reply in self.query(&rules)? {
            add(OpGetruleDump::decode_reply(&reply).1.get_buf());
        }
        for set in self.set_names(table)? {
            let mut elements = nftables::Request::new().op_getsetelem_dump(&inet());
            elements.encode().push_table_bytes(table.as_bytes()).push_set_bytes(&set);
            for reply in self.query(&elements)? {
                let Ok(list) = OpGetsetelemDump::decode_reply(&reply).1.get_elements() else {
                    continue;
                };
                list.get_elem().for_each(|element| add(element.get_buf()));
            }
        }
        Ok(sum)
    }

    /// A number that changes with every edit of any table of the namespace.
    pub(crate) fn generation(&self) -> io::Result<Option<u32>> {
        let replies = self.query(&nftables::Request::new().op_getgen_do(&Nfgenmsg::new()))?;
        Ok(replies.first().and_then(|reply| OpGetgenDo::decode_reply(reply).1.get_id().ok()))
    }

    /// The reply for each chain of a table. The kernel lists every table's.
    fn chains(&self, table: &str) -> io::Result<Vec<Vec<u8>>> {
        let mut replies = self.query(&nftables::Request::new().op_getchain_dump(&inet()))?;
        replies.retain(|reply| is(OpGetchainDump::decode_reply(reply).1.get_table().ok(), table));
        Ok(replies)
    }

    fn set_names(&self, table: &str) -> io::Result<Vec<Vec<u8>>> {
        let mut dump = nftables::Request::new().op_getset_dump(&inet());
        dump.encode().push_table_bytes(table.as_bytes());
        let name = |reply: &Vec<u8>| {
            Some(OpGetsetDump::decode_reply(reply).1.get_name().ok()?.to_bytes().into())
        };
        Ok(self.query(&dump)?.iter().filter_map(name).collect())
    }

    /// The replies to an operation. Asking about what does not exist gives none.
    pub(crate) fn query(&self, operation: &impl NetlinkRequest) -> io::Result<Vec<Vec<u8>>> {
        match self.socket.execute(operation) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
            replies => replies,
        }
    }
}

/// Whether the two differ only in their ports and their chains with no hook.
fn can_edit_into(old: &Ruleset, new: &Ruleset) -> bool {
    let Ruleset {
        table,
        leading,
        entries,
        regular_chains: _,
        programs,
        while_alive,
        counters,
        flow_sets,
        nat_input,
        named_counters,
    } = old;
    let names = |table: &Table| Vec::from_iter(table.ports.iter().map(|(name, _)| name.clone()));
    (&table.chains, &table.ranges, names(table))
        == (&new.table.chains, &new.table.ranges, names(&new.table))
        && (leading, entries, nat_input) == (&new.leading, &new.entries, &new.nat_input)
        && (programs, while_alive) == (&new.programs, &new.while_alive)
        && (counters, flow_sets, named_counters)
            == (&new.counters, &new.flow_sets, &new.named_counters)
}

fn read_error(cause: io::Error) -> Error {
    if cause.kind() == io::ErrorKind::PermissionDenied {
        Error::Permission
    } else {
        Error::Read(cause)
    }
}

fn is(name: Option<&CStr>, wanted: &str) -> bool {
    name.is_some_and(|name| name.to_bytes() == wanted.as_bytes())
}
