//! When the destination service's certificate ends.
//!
//! [`crate::installed`] reports this along with the rest of an installation's health.

use jiff::Timestamp;
use x509_parser::pem::Pem;

use crate::{
    finding::{
        Finding,
        Level::{Fail, Ok, Warn},
    },
    inventory::Inventory,
    json::text,
};

/// How long before its end a certificate is warned of.
const NOTICE_SECONDS: i64 = 30 * 86_400;

/// The one that agents trust the destination service by. It is public, so no Secret is read.
pub(crate) fn certificate(inventory: &Inventory, now: Timestamp) -> Option<Finding> {
    let bundle = text(inventory.config_map("rhumb-destination")?, "/ca.crt");
    let renew = "delete the Secret rhumb-destination, then restart the destination service";
    let blocks = Pem::iter_from_buffer(bundle.as_bytes()).map_while(Result::ok);
    let Some(end) = blocks.filter_map(|block| end_of(&block)).max() else {
        return Some(
            Finding::new(Fail, "certificate", "the destination's certificate cannot be read")
                .fix(renew),
        );
    };
    let said = |verb| format!("the destination's certificate {verb} {}", end.strftime("%F"));
    Some(match end.as_second() - now.as_second() {
        ..0 => Finding::new(Fail, "certificate", said("expired on")).fix(renew),
        0..NOTICE_SECONDS => Finding::new(Warn, "certificate", said("expires on")).fix(renew),
        _ => Finding::new(Ok, "certificate", said("is valid until")),
    })
}

fn end_of(block: &Pem) -> Option<Timestamp> {
    Timestamp::from_second(block.parse_x509().ok()?.validity().not_after.timestamp()).ok()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// Years from 2050 are written in another form than earlier ones.
    #[test]
    fn a_certificate_is_warned_of_before_it_expires() {
        for (year, now, level) in [
            (2030, "2030-01-01T00:00:00Z", Ok),
            (2030, "2030-05-20T00:00:00Z", Warn),
            (2030, "2030-06-02T00:00:00Z", Fail),
            (2060, "2030-06-02T00:00:00Z", Ok),
        ] {
            let mut params = rcgen::CertificateParams::default();
            params.not_after = rcgen::date_time_ymd(year, 6, 1);
            let pem = params.self_signed(&rcgen::KeyPair::generate().unwrap()).unwrap().pem();
            let mut inventory = Inventory::default();
            let map = json!({"metadata": {"name": "rhumb-destination"}, "data": {"ca.crt": pem}});
            inventory.take("", "ConfigMap", &map);
            let found = certificate(&inventory, now.parse().unwrap()).unwrap();
            assert_eq!(found.level, level, "{now}");
            assert!(found.message.ends_with(&format!("{year}-06-01")), "{}", found.message);
        }
    }
}
