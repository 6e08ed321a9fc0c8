//! Events on Services.
//!
//! [`super::policies`] posts them, so that a Service's owner sees in `kubectl describe` that a policy
//! affects it.

use k8s_openapi::{
    api::core::v1::{Event, EventSource, Service},
    apimachinery::pkg::apis::meta::v1::Time,
    jiff::Timestamp,
};
use kube::{
    Resource,
    api::{ObjectMeta, PostParams},
};
use rhumb_destination_core::{Collision, Name, Uid};

use super::api::{Api, Error, call};

impl Api {
    pub(crate) async fn announce_collision(&self, collision: &Collision) -> Result<(), Error> {
        self.warn(&collision.service, "Collision", collision.to_string()).await
    }

    /// Records a warning once, however many replicas and nodes notice it.
    pub(crate) async fn warn(
        &self,
        service: &Name,
        reason: &str,
        message: String,
    ) -> Result<(), Error> {
        let services = kube::Api::<Service>::namespaced(self.0.clone(), service.namespace());
        let Some(found) = call(services.get_opt(service.local())).await? else { return Ok(()) };
        let involved_object = found.object_ref(&());
        let Uid(digest) = format!("{:?} {message}", involved_object.uid).as_str().into();
        let now = Some(Time(Timestamp::now()));
        let event = Event {
            metadata: ObjectMeta {
                name: Some(format!("{}.{digest:016x}", service.local())),
                ..ObjectMeta::default()
            },
            involved_object,
            type_: Some("Warning".into()),
            reason: Some(reason.into()),
            message: Some(message),
            source: Some(EventSource { component: Some("rhumb".into()), host: None }),
            first_timestamp: now.clone(),
            last_timestamp: now,
            count: Some(1),
            ..Event::default()
        };
        let events = kube::Api::<Event>::namespaced(self.0.clone(), service.namespace());
        unless_gone(call(events.create(&PostParams::default(), &event)).await)
    }
}

/// An object that has gone, or an Event that is there already, leaves nothing to do.
pub(crate) fn unless_gone<T>(result: Result<T, Error>) -> Result<(), Error> {
    match result {
        Ok(_) | Err(Error::Refused(404 | 409, _)) => Ok(()),
        Err(error) => Err(error),
    }
}
