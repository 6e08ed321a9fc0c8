//! Mistakes that look healthy: what Kubernetes accepts, rhumb then ignores or obeys, and the operator did not mean.
//!
//! `crate::misspelt` finds them in one object's labels and annotations, as that is read. [`policies`] finds them in
//! AuthorizationPolicies. [`objects`] lists them all, for `rhumb status` and `rhumb check`.

pub(crate) mod objects;
pub(crate) mod policies;
