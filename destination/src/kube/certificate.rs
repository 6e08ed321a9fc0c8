//! The destination service's certificate. The first replica to start makes it, so that the chart's
//! output can be the same every time.

use std::collections::BTreeMap;

use k8s_openapi::{
    ByteString,
    api::core::v1::{ConfigMap, Secret, ServiceAccount},
    jiff::{Timestamp, tz::TimeZone},
};
use kube::{
    Resource,
    api::{Patch, PatchParams},
};
use rhumb_destination_core::Name;
use serde_json::{Value, json};

use super::api::{Api, Error, call};

const VALIDITY_YEARS: i32 = 10;

impl Api {
    /// The PEM certificate and key of the Service `service`.
    ///
    /// They are in the Secret of that name, which is made if need be. The certificate to trust is
    /// copied to the ConfigMap of that name. Both go when the ServiceAccount of that name does.
    pub async fn certificate(&self, service: &Name) -> Result<(Vec<u8>, Vec<u8>), Error> {
        let (namespace, name) = (service.namespace(), service.local());
        let data = self.shared_secret(service, name, || generate(service)).await?;
        let metadata = self.owned_by(service, name).await?;
        let field = |key: &str| data.get(key).map(|bytes| bytes.0.clone());
        let (certificate, key) =
            (field("tls.crt").unwrap_or_default(), field("tls.key").unwrap_or_default());
        let trusted =
            String::from_utf8_lossy(&field("ca.crt").unwrap_or(certificate.clone())).into_owned();
        let map = json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": {"ca.crt": trusted}});
        let maps = kube::Api::<ConfigMap>::namespaced(self.0.clone(), namespace);
        call(maps.patch(name, &PatchParams::apply("rhumb").force(), &Patch::Apply(map))).await?;
        Ok((certificate, key))
    }

    /// The data of a TLS Secret beside `service`, which the first replica to miss it makes.
    pub(crate) async fn shared_secret(
        &self,
        service: &Name,
        name: &str,
        generate: impl FnOnce() -> Result<(String, String), rcgen::Error>,
    ) -> Result<BTreeMap<String, ByteString>, Error> {
        let secrets = kube::Api::<Secret>::namespaced(self.0.clone(), service.namespace());
        if let Some(secret) = call(secrets.get_opt(name)).await? {
            return Ok(secret.data.unwrap_or_default());
        }
        let (metadata, (certificate, key)) = (self.owned_by(service, name).await?, generate()?);
        let data =
            json!({"tls.crt": ByteString(certificate.into()), "tls.key": ByteString(key.into())});
        let secret = json!({"apiVersion": "v1", "kind": "Secret", "type": "kubernetes.io/tls", "metadata": metadata, "data": data});
        // Under a manager of its own, the apply conflicts if another replica got there first.
        let manager = PatchParams::apply(&format!("rhumb-{:08x}", fastrand::u32(..)));
        match call(secrets.patch(name, &manager, &Patch::Apply(secret))).await {
            Ok(_) | Err(Error::Refused(409, _)) => {}
            Err(error) => return Err(error),
        }
        Ok(call(secrets.get(name)).await?.data.unwrap_or_default())
    }

    /// The metadata of an object that goes when the ServiceAccount `owner` does.
    async fn owned_by(&self, owner: &Name, name: &str) -> Result<Value, Error> {
        let accounts = kube::Api::<ServiceAccount>::namespaced(self.0.clone(), owner.namespace());
        let account = call(accounts.get(owner.local())).await?;
        Ok(json!({"name": name, "ownerReferences": [account.owner_ref(&())]}))
    }
}

/// A self-signed certificate that can sign nothing else.
fn generate(service: &Name) -> Result<(String, String), rcgen::Error> {
    let host = format!("{}.{}.svc", service.local(), service.namespace());
    // `localhost` is for `kubectl port-forward`.
    let mut params = rcgen::CertificateParams::new([host.clone(), "localhost".into()])?;
    params.distinguished_name.push(rcgen::DnType::CommonName, host);
    let year = i32::from(Timestamp::now().to_zoned(TimeZone::UTC).year());
    (params.not_before, params.not_after) =
        (rcgen::date_time_ymd(year - 1, 1, 1), rcgen::date_time_ymd(year + VALIDITY_YEARS, 12, 31));
    params.extended_key_usages.push(rcgen::ExtendedKeyUsagePurpose::ServerAuth);
    crate::crypto::self_signed(params)
}
