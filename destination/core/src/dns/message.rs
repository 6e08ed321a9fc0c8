//! DNS messages. An address is rewritten in place, so every other byte passes as it came.
//!
//! The data plane gives each captured query and response to this module, which asks [`super::resolver`]
//! about each address record.

use std::{net::IpAddr, ops::Range};

use hickory_proto::{
    op::{Edns, Message, MessageType, OpCode, ResponseCode},
    rr::{DNSClass, Name as DnsName, RecordType},
    serialize::binary::{BinDecodable, BinDecoder},
};

use super::resolver::{Asker, Collision, DnsRewrite, Resolver};
use crate::{alias::replace_prefix, pod_policy::PodPolicy};

/// The most that a UDP reply may hold where the query does not say.
const CLASSIC_UDP: usize = 512;
pub(crate) const OUR_UDP: u16 = 1232;

/// What to do with a query.
#[derive(Debug)]
pub enum QueryAction {
    /// Send it on as it is.
    Forward,
    /// Send this on in its place, and give the reply to [`Resolver::unmap`].
    Mapped(Vec<u8>),
    /// Reply with this.
    Answered(Vec<u8>),
}

/// What rewriting a reply found.
#[derive(Debug, Default, PartialEq)]
pub struct Rewritten {
    /// Whether it now has an alias.
    pub aliased: bool,
    /// Whether some record cannot be checked yet. The reply is then unchanged, and must not be sent.
    pub unsure: bool,
    /// What the operator should be told.
    pub collisions: Vec<Collision>,
}

impl Resolver<'_> {
    /// Looks at a query. `udp` says whether the reply's size is limited.
    pub fn question(self, query: &[u8], udp: bool) -> QueryAction {
        let parsed = Message::from_vec(query).ok().filter(|message| {
            let is_query = message.metadata.message_type == MessageType::Query
                && message.metadata.op_code == OpCode::Query;
            is_query
                && message.signature.is_none()
                && matches!(&message.queries[..], [q] if q.query_class == DNSClass::IN)
        });
        let Some(mut message) = parsed else { return QueryAction::Forward };
        let asked = &message.queries[0];
        if let Some(answer) = self.locality(&text(&asked.name), asked, message.metadata.id) {
            let mut reply = reply_to(
                &message,
                if answer.exists { ResponseCode::NoError } else { ResponseCode::NXDomain },
            );
            (reply.metadata.authoritative, reply.answers, reply.additionals) =
                (true, answer.records, answer.additional);
            return fit(reply, &message, udp).map_or(QueryAction::Forward, QueryAction::Answered);
        }
        let alias = (asked.query_type == RecordType::PTR)
            .then(|| asked.name.parse_arpa_name().ok())
            .flatten();
        let real = alias.filter(|net| net.prefix_len() == net.max_prefix_len()).and_then(|net| {
            let range = self
                .config
                .aliases
                .iter()
                .find(|r| r.external.contains(&net) || r.service.contains(&net))?;
            Some(replace_prefix(range.real, net.addr()))
        });
        let Some(real) = real else { return QueryAction::Forward };
        message.queries[0].name = real.into();
        message.to_vec().map_or(QueryAction::Forward, QueryAction::Mapped)
    }

    /// Makes the reply to a [`QueryAction::Mapped`] one to the pod's own query.
    pub fn unmap(query: &[u8], reply: &[u8], udp: bool) -> Option<Vec<u8>> {
        let (query, mut reply) = (Message::from_vec(query).ok()?, Message::from_vec(reply).ok()?);
        let (asked, mapped) = (
            &query.queries.first()?.name,
            std::mem::replace(&mut reply.queries, query.queries.clone()),
        );
        for record in
            reply.answers.iter_mut().filter(|record| mapped.iter().any(|q| q.name == record.name))
        {
            record.name = asked.clone();
        }
        // They speak of the real address's zone.
        reply.authorities.clear();
        reply.metadata.authentic_data = false;
        fit(reply, &query, udp)
    }

    /// Rewrites the address records of a reply that would mislead the pod.
    pub fn rewrite(self, reply: &mut [u8]) -> Rewritten {
        self.rewrite_with(None, Asker::Pod, reply)
    }

    /// Like [`Self::rewrite`]. With `policy`, which must be the pod's, it need not go through every exclusion.
    pub fn rewrite_with(
        self,
        policy: Option<&PodPolicy>,
        asker: Asker,
        reply: &mut [u8],
    ) -> Rewritten {
        let (mut found, mut edits) = (Rewritten::default(), Vec::new());
        for (owner, address, at) in address_records(reply) {
            // Nearly every address is outside the Service range, and needs no name.
            if self.config.aliases_of(address).is_none() {
                continue;
            }
            let name = text(&owner);
            match self.classify_record_with(policy, asker, &name, address) {
                DnsRewrite::Same => {}
                DnsRewrite::Unsure => found.unsure = true,
                DnsRewrite::Alias(alias) => edits.push((at, alias)),
                DnsRewrite::Collision(service) => found
                    .collisions
                    .extend(name.parse().map(|name| Collision { name, address, service })),
            }
        }
        for (at, alias) in edits.into_iter().filter(|_| !found.unsure) {
            match alias {
                IpAddr::V4(alias) => reply[at].copy_from_slice(&alias.octets()),
                IpAddr::V6(alias) => reply[at].copy_from_slice(&alias.octets()),
            }
            found.aliased = true;
        }
        found
    }
}

/// SERVFAIL, for a query or for a reply that cannot be passed on. None for what is not DNS.
pub fn failure(message: &[u8]) -> Option<Vec<u8>> {
    reply_to(&Message::from_vec(message).ok()?, ResponseCode::ServFail).to_vec().ok()
}

/// REFUSED, for a query from someone who is not served. None for what is not a query.
pub fn refusal(query: &[u8]) -> Option<Vec<u8>> {
    let query = Message::from_vec(query).ok()?;
    (query.metadata.message_type == MessageType::Query).then_some(())?;
    reply_to(&query, ResponseCode::Refused).to_vec().ok()
}

fn reply_to(query: &Message, code: ResponseCode) -> Message {
    let mut reply = Message::error_msg(query.metadata.id, query.metadata.op_code, code);
    reply.metadata.recursion_desired = query.metadata.recursion_desired;
    reply.metadata.recursion_available = true;
    reply.queries.clone_from(&query.queries);
    if query.edns.is_some() {
        reply.set_edns(Edns::new().set_max_payload(OUR_UDP).clone());
    }
    reply
}

/// Encodes a reply within what the client can take: without its extras, or else cut and flagged.
fn fit(mut reply: Message, query: &Message, udp: bool) -> Option<Vec<u8>> {
    let limit =
        if udp { usize::from(query.max_payload()).max(CLASSIC_UDP) } else { u16::MAX.into() };
    loop {
        match reply.to_vec().ok() {
            Some(bytes) if bytes.len() <= limit => return Some(bytes),
            _ if !reply.additionals.is_empty() => reply.additionals.clear(),
            _ if reply.answers.is_empty() => return None,
            _ => {
                reply.answers.truncate(reply.answers.len() / 2);
                reply.metadata.truncation = true;
            }
        }
    }
}

/// A label's own dots and odd bytes stay escaped, so one name cannot pass for another.
pub(crate) fn text(name: &DnsName) -> String {
    let label =
        |label: &[u8]| label.to_ascii_lowercase().escape_ascii().to_string().replace('.', "\\046");
    name.iter().map(label).collect::<Vec<_>>().join(".")
}

/// Each A and AAAA record of a reply, as far as it can be read, and where its address is.
///
/// There are none in a zone transfer or a signed reply, which are not answers to act on.
fn address_records(reply: &[u8]) -> Vec<(DnsName, IpAddr, Range<usize>)> {
    const A: u16 = 1;
    const AAAA: u16 = 28;
    const IN: u16 = 1;
    const TSIG: u16 = 250;
    const TRANSFERS: [u16; 2] = [251, 252];
    let mut records = Vec::new();
    let mut read = || {
        let mut decoder = BinDecoder::new(reply);
        let word = |decoder: &mut BinDecoder<'_>| Some(decoder.read_u16().ok()?.unverified());
        let [_, flags, questions, a, b, c] =
            [(); 6].map(|()| word(&mut decoder).unwrap_or_default());
        // A reply to one standard query. A transfer's later messages have no question.
        (flags & 0xf800 == 0x8000 && questions == 1).then_some(())?;
        DnsName::read(&mut decoder).ok()?;
        let (kind, _class) = (word(&mut decoder)?, word(&mut decoder)?);
        (!TRANSFERS.contains(&kind)).then_some(())?;
        for _ in 0..u32::from(a) + u32::from(b) + u32::from(c) {
            let owner = DnsName::read(&mut decoder).ok()?;
            let [kind, class, _, _, length] = [(); 5].map(|()| word(&mut decoder));
            let start = decoder.index();
            let data = decoder.read_slice(length?.into()).ok()?.unverified();
            let address = match (kind?, class?) {
                (A, IN) => <[u8; 4]>::try_from(data).ok().map(IpAddr::from),
                (AAAA, IN) => <[u8; 16]>::try_from(data).ok().map(IpAddr::from),
                (TSIG, _) => {
                    records.clear();
                    return None;
                }
                _ => None,
            };
            records.extend(address.map(|address| (owner, address, start..decoder.index())));
        }
        Some(())
    };
    read();
    records
}
