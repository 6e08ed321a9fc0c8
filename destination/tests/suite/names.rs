//! The DNS rewriter, on random clusters and random bytes.

use std::net::IpAddr;

use hickory_proto::{
    op::{Message, Query},
    rr::{Name as DnsName, RData, Record, RecordType, rdata::CNAME},
};
use proptest::prelude::*;
use rhumb_destination::*;

use crate::world::{self, CALLER, NODE, World, address, world};

fn name() -> impl Strategy<Value = String> {
    prop_oneof![
        r"[sS][0-9]\.default\.svc\.cluster\.local\.",
        r"[a-c]\.(onprem|ONPREM|notonprem|example)\.",
        r"s[0-9]\.default\.(any|eastus-1)\.mesh\."
    ]
}

fn reply() -> impl Strategy<Value = Message> {
    let record = (name(), 0..32u8, 0..4u8, name()).prop_map(|(owner, index, kind, other)| {
        let data = match kind {
            0 => RData::CNAME(CNAME(DnsName::from_ascii(other).unwrap())),
            1 => RData::A(std::net::Ipv4Addr::new(192, 0, 2, index).into()),
            _ => address(index).into(),
        };
        Record::from_rdata(DnsName::from_ascii(owner).unwrap(), 30, data)
    });
    (name(), prop::collection::vec(record, 0..6), 0..6usize).prop_map(
        |(asked, mut records, answers)| {
            let mut message = Message::query();
            message.metadata.id = 7;
            message.add_query(Query::query(DnsName::from_ascii(asked).unwrap(), RecordType::A));
            message.additionals = records.split_off(answers.min(records.len()));
            message.answers = records;
            message.into_response()
        },
    )
}

fn resolved(mut world: World) -> (Snapshot, Config) {
    world.settings.locality_domain = Some("mesh".parse().unwrap());
    let snapshot = world.objects.into_iter().collect();
    let config = Config::resolve(&world.settings, &snapshot);
    (snapshot, config)
}

/// What the pod should be told, by the table in the docs. None for a failure.
fn model(snapshot: &Snapshot, config: &Config, owner: &str, address: IpAddr) -> Option<IpAddr> {
    let pod = CALLER.into();
    let target = Target { address: (address, 1).into(), protocol: Protocol::Udp };
    let verdict = classify(snapshot, config, Source { pod: Some(&pod), node: Some(NODE) }, target);
    let Some(aliases) = config.aliases_of(address).filter(|_| verdict.reason != Reason::PodAddress)
    else {
        return Some(address);
    };
    let has_domain = config
        .policies_for(snapshot, Some(&pod))
        .any(|policy| !policy.spec.external_domains.is_empty());
    match owner.strip_suffix(".default.svc.cluster.local.") {
        Some(_) if verdict.reason != Reason::Excluded => Some(address),
        Some(service) => {
            let service =
                snapshot.service_at(address).filter(|found| found.name.local() == service)?;
            Some(if service.steward == HandledBy::Cluster {
                address
            } else {
                aliases.service_alias(address)
            })
        }
        None if has_domain && owner.ends_with(".onprem.") => Some(aliases.external_alias(address)),
        None => Some(address),
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 1000, ..world::config() })]

    #[test]
    fn nothing_changes_but_the_records_that_should(world in world(), reply in reply()) {
        let (snapshot, config) = resolved(world);
        let before = reply.to_vec().unwrap();
        let mut after = before.clone();
        let found = Resolver { snapshot: &snapshot, config: &config, pod: Some(&CALLER.into()) }.rewrite(&mut after);

        let (mut wanted, mut fails) = (reply, false);
        for record in wanted.answers.iter_mut().chain(&mut wanted.additionals) {
            match record.data.ip_addr().map(|address| model(&snapshot, &config, &record.name.to_ascii().to_lowercase(), address)) {
                Some(Some(told)) => record.data = told.into(),
                Some(None) => fails = true,
                None => {}
            }
        }
        prop_assert_eq!((found.unsure, found.aliased), (fails, after != before));
        prop_assert_eq!(after, if fails { before } else { wanted.to_vec().unwrap() });
    }

    #[test]
    fn no_input_panics_it(world in world(), reply in reply(), damage in prop::collection::vec(any::<(u8, u8)>(), 0..6), keep: u8) {
        let (snapshot, config) = resolved(world);
        let resolver = Resolver { snapshot: &snapshot, config: &config, pod: None };
        let mut bytes = reply.to_vec().unwrap();
        let length = bytes.len();
        damage.into_iter().for_each(|(at, byte)| bytes[usize::from(at) % length] = byte);
        for mut message in [bytes.clone(), bytes[..usize::from(keep).min(length)].to_vec()] {
            let before = message.clone();
            prop_assert!(resolver.rewrite(&mut message).aliased || message == before);
            let _ = (failure(&message), Resolver::unmap(&before, &message, true));
            if let Some(flags) = message.get_mut(2) {
                *flags &= 0x7f;
            }
            if let QueryAction::Answered(answer) = resolver.question(&message, true) {
                prop_assert_eq!(&answer[..2], &message[..2]);
            }
        }
    }
}
