//! Checks callers of the destination service: who they are by TokenReview, what they may do by RBAC.
//!
//! [`super::server`] asks it about a call before it serves that call.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use k8s_openapi::api::{
    authentication::v1::{TokenReview, TokenReviewSpec, UserInfo},
    authorization::v1::{ResourceAttributes, SubjectAccessReview, SubjectAccessReviewSpec},
};
use kube::api::PostParams;
use rhumb_destination_core::{Kind, Name, Uid};
use tokio::sync::{Mutex, Semaphore};

use crate::kube::api::{Api, Error, call};

/// The audience of agents' tokens. Such a token is of no use against the API server.
const AUDIENCE: &str = "rhumb.dev";
/// How long an admission is remembered.
const CACHE_TTL: Duration = Duration::from_secs(60);
/// The most reviews in flight, so that strangers cannot flood the API server through this one.
const MAX_REVIEWS: usize = 8;

/// What a caller wants, as a verb on the resource `destinations.rhumb.dev`, which exists only in RBAC.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Verb {
    Get,
    Watch,
    Update,
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum AuthError {
    #[error("send a ServiceAccount token as `authorization: Bearer TOKEN`")]
    NoToken,
    #[error("the API server does not accept the token")]
    BadToken,
    #[error("{user} may not {verb} destinations.rhumb.dev")]
    Forbidden { user: String, verb: String },
    #[error(transparent)]
    Api(#[from] Error),
}

/// The pod that a token is bound to, if any.
type Binding = Option<(Name, Uid)>;

pub(crate) struct Authorizer {
    pub(crate) api: Api,
    admitted: Mutex<HashMap<(String, Verb), (Instant, Binding)>>,
    reviews: Semaphore,
}

impl Verb {
    /// The verb as RBAC spells it.
    fn as_str(self) -> &'static str {
        match self {
            Self::Get => "get",
            Self::Watch => "watch",
            Self::Update => "update",
        }
    }
}

impl Authorizer {
    pub(crate) fn new(api: Api) -> Self {
        Self { api, admitted: Mutex::default(), reviews: Semaphore::new(MAX_REVIEWS) }
    }

    pub(crate) async fn admit(
        &self,
        token: Option<&str>,
        verb: Verb,
    ) -> Result<Binding, AuthError> {
        let key =
            (token.filter(|token| !token.is_empty()).ok_or(AuthError::NoToken)?.to_owned(), verb);
        if let Some((_, binding)) =
            self.admitted.lock().await.get(&key).filter(|(at, _)| at.elapsed() < CACHE_TTL)
        {
            return Ok(binding.clone());
        }
        let _turn = self.reviews.acquire().await;
        let user = match self.authenticate(&key.0, Some(AUDIENCE)).await? {
            Some(user) => user,
            // What `kubectl create token` gives by default.
            None => self.authenticate(&key.0, None).await?.ok_or(AuthError::BadToken)?,
        };
        let binding = binding(&user);
        self.authorize(user, verb).await?;
        let mut admitted = self.admitted.lock().await;
        // Only when the map would grow, or thousands of agents that come together would each sweep it.
        if admitted.len() == admitted.capacity() {
            admitted.retain(|_, (at, _)| at.elapsed() < CACHE_TTL);
        }
        admitted.insert(key, (Instant::now(), binding.clone()));
        Ok(binding)
    }

    async fn authenticate(
        &self,
        token: &str,
        audience: Option<&str>,
    ) -> Result<Option<UserInfo>, Error> {
        let spec = TokenReviewSpec {
            token: token.to_owned().into(),
            audiences: audience.map(|name| vec![name.into()]),
        };
        let review = TokenReview { spec, ..TokenReview::default() };
        let review =
            call(kube::Api::all(self.api.0.clone()).create(&PostParams::default(), &review))
                .await?;
        Ok(review
            .status
            .filter(|status| status.authenticated == Some(true))
            .and_then(|status| status.user))
    }

    async fn authorize(&self, user: UserInfo, verb: Verb) -> Result<(), AuthError> {
        let verb = verb.as_str().to_owned();
        let wanted = ResourceAttributes {
            group: Some(Kind::OutboundPolicy.group().into()),
            resource: Some("destinations".into()),
            verb: Some(verb.clone()),
            ..ResourceAttributes::default()
        };
        let UserInfo { username, uid, groups, extra } = user;
        let spec = SubjectAccessReviewSpec {
            user: username.clone(),
            uid,
            groups,
            extra,
            resource_attributes: Some(wanted),
            non_resource_attributes: None,
        };
        let review = SubjectAccessReview { spec, ..SubjectAccessReview::default() };
        let review =
            call(kube::Api::all(self.api.0.clone()).create(&PostParams::default(), &review))
                .await?;
        match review.status.is_some_and(|status| status.allowed) {
            true => Ok(()),
            false => Err(AuthError::Forbidden { user: username.unwrap_or_default(), verb }),
        }
    }
}

fn binding(user: &UserInfo) -> Binding {
    let (namespace, _) =
        user.username.as_deref()?.strip_prefix("system:serviceaccount:")?.split_once(':')?;
    let extra = |key: &str| {
        user.extra.as_ref()?.get(&format!("authentication.kubernetes.io/{key}"))?.first()
    };
    Some((Name::new(namespace, extra("pod-name")?), extra("pod-uid")?.as_str().into()))
}
