//! The types that are generated from `destination.proto`, and the timing that both ends rely on.

#![allow(missing_docs, unused_qualifications, clippy::all, reason = "generated")]

tonic::include_proto!("rhumb.destination.v1");

/// The protocol's own description, for gRPC reflection.
pub(crate) const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"));

/// How long a quiet stream goes between heartbeats.
pub(crate) const HEARTBEAT: std::time::Duration = std::time::Duration::from_secs(5);

#[cfg(test)]
mod tests {
    use prost::Message;
    use protox::prost_reflect::{DescriptorPool, DynamicMessage};
    use rhumb_destination_core::Explanation;
    use serde_json::{Map, json};

    #[test]
    fn the_cores_explanation_is_the_protocols() {
        let pool = DescriptorPool::decode(super::DESCRIPTORS).unwrap();
        let message = pool.get_message_by_name("rhumb.destination.v1.Explanation").unwrap();
        let mut fields = Map::new();
        for field in message.fields() {
            let value = if field.is_list() { json!([field.name()]) } else { json!(field.name()) };
            fields.insert(field.json_name().into(), value);
        }
        let explanation: Explanation = serde_json::from_value(json!(fields)).unwrap();
        assert_eq!(json!(explanation), json!(fields));
        let sent = DynamicMessage::decode(message.clone(), &*explanation.encode_to_vec()).unwrap();
        for field in message.fields() {
            let value = sent.get_field(&field);
            let text = value.as_list().map_or(&*value, |list| &list[0]).as_str();
            assert_eq!(text, Some(field.name()));
        }
    }
}
