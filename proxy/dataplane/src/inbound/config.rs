//! What the control loop tells the workers about one pod's inbound connections.
//!
//! It arrives on a watch channel, so that open connections are checked again when the rules change.

use std::sync::Arc;

use rhumb_destination_core::Inbound;

use crate::handover::key::HandoverKey;

/// It is published whole, and open connections are checked again each time.
///
/// When its publisher is dropped, the workers reset the pod's inbound connections.
#[derive(Clone, Default, PartialEq)]
pub struct InboundConfig {
    /// Who may connect.
    pub rules: Arc<Inbound>,
    /// Whether the pod goes on accepting mTLS.
    pub phase: InboundPhase,
    /// The agent that open connections are to move to. A caller whose connection moves is not asked to leave.
    pub successor: Option<HandoverKey>,
}

/// How far a pod is from no longer accepting mTLS.
#[derive(Clone, Copy, Debug, Default, PartialEq, PartialOrd)]
pub enum InboundPhase {
    /// It accepts mTLS, and means to go on.
    #[default]
    Serving,
    /// Callers are asked to send no new request on the connections that they have.
    Leaving,
    /// Callers are asked to leave, and the listeners close once the last has.
    Closing,
}
