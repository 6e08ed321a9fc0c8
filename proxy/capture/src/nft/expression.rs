//! Compiles one [`Variant`] of a rule to the kernel's expressions, each of which [`super::assembler`] writes.
//!
//! The kernel runs a load of up to four header bytes, a mask of four and a comparison in line. Every other expression is a
//! call, and costs several times as much. So a rule that every packet meets should start with a port, if it has one.

use std::os::fd::AsRawFd;

use ipnet::IpNet;
use netlink_bindings::nftables::{CmpOps, CtDirection, CtKeys, MetaKeys, VerdictCode};

use super::{
    assembler::{Assembler, REGISTER},
    packet_field::{
        DESTINATION_PORT, DNS_ANSWER_COUNT, Field, ICMP_TYPE, SOURCE_PORT, TCP_ACKNOWLEDGEMENT,
        TCP_DATA_OFFSET, TCP_FLAGS, TCP_FLAGS_WORD, TCP_WINDOW, TRAFFIC_CLASS,
    },
    ruleset::{CountedBy, Extension, LOCAL_SET, Programs, Ruleset, tcp_flag},
    table::{Action, DNS_PORT, Family, Match, TCP, UDP},
    variant::{LocalTest, Variant},
};
use crate::{
    marks::{Bits, LOOPBACK_MARK},
    netlink::{link::LOOPBACK_INDEX, request::octets},
};

const CT_STATE_ESTABLISHED_OR_RELATED: u32 = 2 | 4;
const CT_STATE_INVALID: u32 = 1;
const CT_STATE_NEW: u32 = 8;
const CT_STATE_UNTRACKED: u32 = 64;
const CT_STATUS_DNAT: u32 = 32;
const CT_STATUS_CONFIRMED: u32 = 8;
const CT_STATUS_CONFIRMED_OR_DNAT: u32 = CT_STATUS_CONFIRMED | CT_STATUS_DNAT;
const CT_STATUS_SNAT: u32 = 16;
/// A protocol and a type. In IPv4, "fragmentation needed" is one code of that type.
const ICMP_UNREACHABLE: [u8; 2] = [libc::IPPROTO_ICMP as u8, 3];
const ICMPV6_TOO_BIG: [u8; 2] = [libc::IPPROTO_ICMPV6 as u8, 2];
const LOGGED_PER_SECOND: u32 = 500;
/// A chance is a number of draws out of so many.
const DRAWS: u32 = 1_000_000;

impl Match {
    fn is_same_in_both_families(&self) -> bool {
        matches!(
            self,
            Self::Protocol(_)
                | Self::Port(_)
                | Self::Mark(_)
                | Self::FlowMark(_)
                | Self::ReplyInZone(_)
        )
    }
}

impl Variant<'_> {
    /// Appends the rule's expressions to `out`. `is_last` says that no rule follows it in its chain.
    pub(crate) fn compile(
        self,
        Ruleset { programs, while_alive, .. }: &Ruleset,
        is_last: bool,
        out: &mut Vec<u8>,
    ) {
        let family = self.family.unwrap_or(Family::V4);
        let mut compiler = Compiler {
            code: Assembler::new(out, family),
            programs,
            family,
            local_test: self.local_test,
            seen_in: None,
            is_family_untested: self.family.is_some(),
        };
        for condition in &self.rule.0 {
            compiler.condition(condition);
        }
        if self.reset {
            compiler.condition(&Match::Protocol(TCP));
        }
        let is_for_agent = matches!(
            self.rule.1,
            Action::Redirect(_) | Action::Deliver(_) | Action::Untrack(LOOPBACK_MARK)
        );
        if let Some(program) = while_alive.as_ref().filter(|_| is_for_agent) {
            compiler.code.run_program(program.0.as_raw_fd());
        }
        for extension in self.extensions {
            compiler.extension(extension);
        }
        compiler.test_family();
        let has_left = matches!(
            self.extensions,
            [.., Extension::GoTo(_) | Extension::GoOn | Extension::TranslateSource(_)]
        );
        // A chain accepts what runs off its end.
        let is_implied = is_last && self.rule.1 == Action::Accept;
        if !has_left && !is_implied {
            compiler.action(&self.rule.1, self.reset);
        }
    }
}

struct Compiler<'a> {
    code: Assembler<'a>,
    programs: &'a Programs,
    family: Family,
    local_test: LocalTest,
    /// The network of the rule's [`Match::SeenIn`], once that has been passed.
    seen_in: Option<IpNet>,
    /// Whether the rule is for one family, and has yet to test for it.
    is_family_untested: bool,
}

impl Compiler<'_> {
    /// This comes as late as it can, since an earlier condition turns most packets away.
    fn test_family(&mut self) {
        if std::mem::take(&mut self.is_family_untested) {
            self.code.load_meta(MetaKeys::Nfproto, REGISTER).equals(&[self.family.number()]);
        }
    }

    fn condition(&mut self, condition: &Match) {
        if !condition.is_same_in_both_families() {
            self.test_family();
        }
        let Self { code, programs, family, local_test, seen_in, .. } = self;
        let family = *family;
        if let Some(program) = condition.lookup(family, *seen_in).and_then(|key| programs.get(&key))
        {
            code.run_program(program.0.as_raw_fd());
            return;
        }
        // The register after an address, for the next field of a set's key.
        let after_address = REGISTER + family.address_registers();
        match condition {
            Match::Protocol(number) => {
                code.load_meta(MetaKeys::L4Proto, REGISTER).equals(&[*number])
            }
            Match::Port(port) => code.load(DESTINATION_PORT, REGISTER).equals(&port.to_be_bytes()),
            Match::Ports(ports) => code
                .load(DESTINATION_PORT, REGISTER)
                .compare(CmpOps::Gte, &ports.start().to_be_bytes())
                .compare(CmpOps::Lte, &ports.end().to_be_bytes()),
            Match::Local => is_local(code, *local_test, true),
            Match::NotLocal => is_local(code, *local_test, false),
            Match::FromLoopback => {
                code.load_meta(MetaKeys::Iif, REGISTER).equals(&LOOPBACK_INDEX.to_ne_bytes())
            }
            Match::Opening => syn_and_ack(code).equals(&[tcp_flag::SYN]),
            Match::MidStream => syn_and_ack(code).differs(&[tcp_flag::SYN]),
            Match::Dscp(dscp) => {
                let bits = |value: u8| (u16::from(value) << family.pick(2, 6)).to_be_bytes();
                code.load(TRAFFIC_CLASS, REGISTER).mask(&bits(0x3f), &[0; 2]).equals(&bits(*dscp))
            }
            Match::Window(window) => code.load(TCP_WINDOW, REGISTER).equals(&window.to_be_bytes()),
            Match::FlowMark(mark) => code.load_ct(CtKeys::Mark).equals(&mark.to_ne_bytes()),
            Match::ReplyInZone(zone) => code
                .load_original_ct(CtKeys::Zone)
                .equals(&zone.to_ne_bytes())
                .load_ct(CtKeys::Direction)
                .equals(&[CtDirection::Reply as u8]),
            Match::ForwardedAndMasqueraded => ct_bits(code, CtKeys::Status, CT_STATUS_SNAT)
                .differs(&[0; 4])
                .load_meta(MetaKeys::Iif, REGISTER)
                .differs(&[0; 4]),
            Match::ToHost(set) => {
                destination(code, None).constant(after_address, &[0; 8]).lookup(set)
            }
            Match::Mark(mark) => {
                code.load_meta(MetaKeys::Mark, REGISTER).equals(&mark.to_ne_bytes())
            }
            Match::NotMark(mark) => {
                code.load_meta(MetaKeys::Mark, REGISTER).differs(&mark.to_ne_bytes())
            }
            Match::Established => {
                ct_bits(code, CtKeys::State, CT_STATE_ESTABLISHED_OR_RELATED).differs(&[0; 4])
            }
            Match::New => ct_bits(code, CtKeys::State, CT_STATE_NEW).differs(&[0; 4]),
            Match::FirstAndUntranslated => {
                ct_bits(code, CtKeys::Status, CT_STATUS_CONFIRMED_OR_DNAT).equals(&[0; 4])
            }
            Match::To(net) => within(destination(code, None), *net),
            Match::OriginallyTo(net) => {
                within(code.load_original_ct(family.pick(CtKeys::DstIp, CtKeys::DstIp6)), *net)
            }
            Match::FromSet(set) => code.load_source().lookup(set),
            Match::ToSet(set) => destination(code, *seen_in).lookup(set),
            Match::ToPort(set) => destination(code, *seen_in)
                .load_meta(MetaKeys::L4Proto, after_address)
                .load(DESTINATION_PORT, after_address + 1)
                .lookup(set),
            Match::SeenIn(net) => {
                *seen_in = Some(*net);
                code
            }
            Match::OneIn(n) => code.load_random(*n).equals(&[0; 4]),
        };
    }

    fn extension(&mut self, extension: &Extension) {
        if !matches!(extension, Extension::Also(_)) {
            self.test_family();
        }
        let code = &mut self.code;
        _ = match extension {
            Extension::Also(condition) => return self.condition(condition),
            Extension::ArrivedBy(index) => {
                code.load_meta(MetaKeys::Iif, REGISTER).equals(&index.to_ne_bytes())
            }
            Extension::NotFromLoopback => {
                code.load_meta(MetaKeys::Iif, REGISTER).differs(&LOOPBACK_INDEX.to_ne_bytes())
            }
            Extension::NotFromEthernet => code
                .load_meta(MetaKeys::Iftype, REGISTER)
                .differs(&libc::ARPHRD_ETHER.to_ne_bytes()),
            Extension::NotLeavingBy(index) => {
                code.load_meta(MetaKeys::Oif, REGISTER).differs(&index.to_ne_bytes())
            }
            Extension::From(net) => within(code.load_source(), *net),
            Extension::IsReply(is_reply) => {
                let direction = if *is_reply { CtDirection::Reply } else { CtDirection::Original };
                code.load_ct(CtKeys::Direction).equals(&[direction as u8])
            }
            Extension::NotFromSet(set) => code.load_source().lookup_absent(set),
            Extension::Priority(priority) => {
                code.load_meta(MetaKeys::Priority, REGISTER).equals(&priority.to_ne_bytes())
            }
            Extension::TcpOption(kind) => code.load_has_tcp_option(*kind).equals(&[1]),
            Extension::SourcePort(port) => {
                code.load(SOURCE_PORT, REGISTER).equals(&port.to_be_bytes())
            }
            Extension::IsTracked(is_tracked) => ct_bits(code, CtKeys::State, CT_STATE_UNTRACKED)
                .compare(equal_if(*is_tracked), &[0; 4]),
            Extension::Translated => ct_bits(code, CtKeys::Status, CT_STATUS_DNAT).differs(&[0; 4]),
            Extension::SourceTranslated => {
                ct_bits(code, CtKeys::Status, CT_STATUS_SNAT).differs(&[0; 4])
            }
            Extension::ClearSourcePort => {
                code.constant(REGISTER, &[0; 2]).store_in_tcp_header(SOURCE_PORT)
            }
            Extension::RestoreSourcePort => code
                .load(SOURCE_PORT, REGISTER)
                .equals(&[0; 2])
                .load_original_ct(CtKeys::ProtoSrc)
                .store_in_tcp_header(SOURCE_PORT),
            Extension::OriginalPorts(ports) => code
                .load_original_ct(CtKeys::ProtoDst)
                .compare(CmpOps::Gte, &ports.start().to_be_bytes())
                .compare(CmpOps::Lte, &ports.end().to_be_bytes()),
            Extension::Count(set, by) => load_key(code, self.family, *by).count_in(set),
            Extension::AtMostPerEndpoint(set, per_second) => {
                load_key(code, self.family, CountedBy::Sent).limit_in(set, *per_second)
            }
            Extension::CallerHasSent(packets) => code
                .load_original_ct(CtKeys::Pkts)
                .make_big_endian(8)
                .compare(CmpOps::Gte, &packets.to_be_bytes()),
            Extension::AtMostPerSecond(count) => code.limit(*count),
            Extension::Chance(chance) => {
                let wins = (chance * DRAWS as f32).ceil() as u32;
                code.load_random(DRAWS).make_big_endian(4).compare(CmpOps::Lt, &wins.to_be_bytes())
            }
            Extension::LogAs(group, prefix) => code.log_as(*group, prefix),
            Extension::RememberDialled(set, milliseconds) => {
                let after_address = REGISTER + self.family.address_registers();
                code.load_original_ct(self.family.pick(CtKeys::DstIp, CtKeys::DstIp6))
                    .constant(after_address, &[TCP])
                    .load_original_ct_into(CtKeys::ProtoDst, after_address + 1)
                    .remember_in(set, *milliseconds)
            }
            Extension::ClearAcknowledgement => {
                code.constant(REGISTER, &[0; 4]).store_in_tcp_header(TCP_ACKNOWLEDGEMENT)
            }
            Extension::GoOn => code,
            Extension::DnsAnswer => code
                .load(SOURCE_PORT, REGISTER)
                .equals(&DNS_PORT.to_be_bytes())
                .load_meta(MetaKeys::L4Proto, REGISTER)
                .equals(&[UDP])
                .load(DNS_ANSWER_COUNT, REGISTER)
                .differs(&[0; 2]),
            Extension::SetFlowMark(mark) => code.set_ct_mark(*mark),
            Extension::SetMark(mark) => code.set_mark(*mark),
            Extension::DisguiseSource(net) => move_into(code.load_source(), *net).store_source(),
            Extension::DisguiseQuotedSource(net) => {
                let [protocol, kind] = self.family.pick(ICMP_UNREACHABLE, ICMPV6_TOO_BIG);
                code.load_meta(MetaKeys::L4Proto, REGISTER).equals(&[protocol]);
                code.load(ICMP_TYPE, REGISTER).equals(&[kind]);
                move_into(code.load_quoted_source(), *net).store_quoted_source()
            }
            Extension::ArrivedByName(start, did) => code
                .load_meta(MetaKeys::Iifname, REGISTER)
                .compare(equal_if(*did), start.as_bytes()),
            Extension::LeavingByName(start) => {
                code.load_meta(MetaKeys::Oifname, REGISTER).equals(start.as_bytes())
            }
            Extension::NextHopIsNot(hop) => code.load_next_hop().differs(&octets(*hop)),
            Extension::Confirmed => {
                ct_bits(code, CtKeys::Status, CT_STATUS_CONFIRMED).differs(&[0; 4])
            }
            Extension::HasNoFlow => {
                ct_bits(code, CtKeys::State, CT_STATE_INVALID | CT_STATE_UNTRACKED).differs(&[0; 4])
            }
            Extension::NotEstablished => {
                ct_bits(code, CtKeys::State, CT_STATE_ESTABLISHED_OR_RELATED).equals(&[0; 4])
            }
            // The rule ends here for a packet that has no owner.
            Extension::FromProgram => code.load_meta(MetaKeys::Skuid, REGISTER).differs(&[0xff; 4]),
            Extension::FromHost(set) => code
                .load_source()
                .constant(REGISTER + self.family.address_registers(), &[0; 8])
                .lookup(set),
            Extension::MarkIs(bits) => has_bits(code.load_meta(MetaKeys::Mark, REGISTER), *bits),
            Extension::FlowMarkIs(bits) => has_bits(code.load_ct(CtKeys::Mark), *bits),
            Extension::SetMarkBits(bits) => {
                with_bits(code.load_meta(MetaKeys::Mark, REGISTER), *bits).store_mark()
            }
            Extension::SetFlowMarkBits(bits) => {
                with_bits(code.load_ct(CtKeys::Mark), *bits).store_ct_mark()
            }
            Extension::MarkFromFlow(mask) => ct_bits(code, CtKeys::Mark, *mask).store_mark(),
            Extension::HasTcpFlag(flags) => code
                .load(TCP_FLAGS_WORD, REGISTER)
                .mask(&[0, *flags, 0, 0], &[0; 4])
                .differs(&[0; 4])
                .load_meta(MetaKeys::L4Proto, REGISTER)
                .equals(&[TCP]),
            Extension::Untrack => code.notrack(),
            Extension::ClampSegmentSize => code.clamp_segment_size(),
            Extension::GoTo(chain) => code.go_to(chain),
            Extension::CountAs(counter) => code.count_as(counter),
            Extension::TranslateSource(address) => code.snat_to(*address),
        };
    }

    fn action(&mut self, action: &Action, reset: bool) {
        let code = &mut self.code;
        match action {
            Action::Accept => code.accept(),
            Action::Drop => code.verdict(VerdictCode::Drop),
            Action::Refuse if reset => code.reject_with_reset(),
            Action::Refuse => code.reject_as_unreachable(),
            Action::Redirect(to) => code.redirect(to.port()),
            Action::Take(to, mark) => code.set_ct_mark(*mark).redirect(to.port()),
            Action::Mark(mark) => code.set_mark(*mark).accept(),
            Action::Zone(zone) => code.set_original_zone(*zone).accept(),
            Action::SetWindow(window) => code
                .constant(REGISTER, &window.to_be_bytes())
                .store_in_tcp_header(TCP_WINDOW)
                .accept(),
            Action::Log(group) => code.limit(LOGGED_PER_SECOND).log(*group).accept(),
            Action::Translate(to) => code.dnat_to(*to),
            Action::MoveTo(net) => destination(code, Some(*net)).dnat_to_register(),
            Action::Disguise(net) => destination(code, Some(*net)).store_destination().accept(),
            Action::Untrack(mark) => code.set_mark(*mark).notrack().accept(),
            Action::Deliver(to) => code.tproxy(*to).accept(),
            Action::Masquerade => code.masquerade(),
        };
    }
}

/// Loads the fields of a set's key into one register after another.
fn load_key<'c, 'a>(
    code: &'c mut Assembler<'a>,
    family: Family,
    by: CountedBy,
) -> &'c mut Assembler<'a> {
    let address_registers = family.address_registers();
    let second = REGISTER + address_registers;
    let (address, port) = match by {
        CountedBy::Destination => {
            code.load_destination().load_meta(MetaKeys::L4Proto, second);
            return code.load(DESTINATION_PORT, second + 1);
        }
        CountedBy::Source => {
            return code.load_source().load_hop_limit(second).load(DESTINATION_PORT, second + 1);
        }
        CountedBy::Sent => (Field::destination(family), DESTINATION_PORT),
        CountedBy::Received => (Field::source(family), SOURCE_PORT),
    };
    let fourth = second + 1 + address_registers;
    code.load_original_ct(family.pick(CtKeys::DstIp, CtKeys::DstIp6))
        .load_original_ct_into(CtKeys::ProtoDst, second)
        .load(address, second + 1)
        .load(port, fourth)
        .load(TCP_DATA_OFFSET, fourth + 1)
}

/// Loads the destination address, with its prefix replaced by `moved_to` if that is given.
fn destination<'c, 'a>(
    code: &'c mut Assembler<'a>,
    moved_to: Option<IpNet>,
) -> &'c mut Assembler<'a> {
    code.load_destination();
    match moved_to {
        Some(net) => move_into(code, net),
        None => code,
    }
}

/// Replaces the prefix of the loaded address.
fn move_into<'c, 'a>(code: &'c mut Assembler<'a>, net: IpNet) -> &'c mut Assembler<'a> {
    code.mask(&octets(net.hostmask()), &octets(net.network()))
}

/// Goes on only if the packet is for this namespace, or only if it is not.
fn is_local<'c, 'a>(
    code: &'c mut Assembler<'a>,
    test: LocalTest,
    wanted: bool,
) -> &'c mut Assembler<'a> {
    let operator = equal_if(wanted);
    match test {
        LocalTest::LeavesByLoopback => {
            code.load_meta(MetaKeys::Oif, REGISTER).compare(operator, &LOOPBACK_INDEX.to_ne_bytes())
        }
        LocalTest::InSet if wanted => code.load_destination().lookup(LOCAL_SET),
        LocalTest::InSet => code.load_destination().lookup_absent(LOCAL_SET),
        LocalTest::ByRoute => {
            code.load_address_type().compare(operator, &u32::from(libc::RTN_LOCAL).to_ne_bytes())
        }
    }
}

fn equal_if(wanted: bool) -> CmpOps {
    if wanted { CmpOps::Eq } else { CmpOps::Neq }
}

/// Goes on only if the loaded address is in `net`.
fn within<'c, 'a>(code: &'c mut Assembler<'a>, net: IpNet) -> &'c mut Assembler<'a> {
    let netmask = octets(net.netmask());
    code.mask(&netmask, &vec![0; netmask.len()]).equals(&octets(net.network()))
}

fn ct_bits<'c, 'a>(code: &'c mut Assembler<'a>, key: CtKeys, bits: u32) -> &'c mut Assembler<'a> {
    code.load_ct(key).mask(&bits.to_ne_bytes(), &[0; 4])
}

/// Goes on only if the loaded mark has these bits.
fn has_bits<'c, 'a>(
    code: &'c mut Assembler<'a>,
    Bits { mask, value }: Bits,
) -> &'c mut Assembler<'a> {
    code.mask(&mask.to_ne_bytes(), &[0; 4]).equals(&value.to_ne_bytes())
}

/// Sets these bits of the loaded mark.
fn with_bits<'c, 'a>(
    code: &'c mut Assembler<'a>,
    Bits { mask, value }: Bits,
) -> &'c mut Assembler<'a> {
    code.mask(&(!mask).to_ne_bytes(), &value.to_ne_bytes())
}

/// Goes on only for TCP, and loads its SYN and ACK flags.
fn syn_and_ack<'c, 'a>(code: &'c mut Assembler<'a>) -> &'c mut Assembler<'a> {
    code.load_meta(MetaKeys::L4Proto, REGISTER).equals(&[TCP]);
    code.load(TCP_FLAGS, REGISTER).mask(&[tcp_flag::SYN | tcp_flag::ACK], &[0])
}
