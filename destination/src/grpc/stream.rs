//! The service's end of one `Watch` stream: from the store's batches to responses.
//!
//! Small batches go out at once. Large ones take turns, since each holds buffers and they share one thread anyway:
//! when many agents start together, the first are then served at full speed and the service stays small.

use std::{future::pending, pin::pin, sync::Arc, time::Duration};

use prost::Message;
use rhumb_destination_core::Settings;
use tokio::{
    sync::{Semaphore, SemaphorePermit, mpsc},
    time::{Instant, sleep, timeout},
};
use tonic::Status;

use super::{batch::Batch, convert, store::SnapshotStore, wire, wire::HEARTBEAT};

/// A response is closed once it has this many bytes of objects. Each stream keeps a buffer of about twice that.
const RESPONSE_BYTES: usize = 16 << 10;
/// A stream is ended after about this long, so that its caller's token is checked again.
const STREAM_LIFETIME: Duration = Duration::from_secs(1800);
/// A batch of more objects than this waits for a turn.
const SMALL_BATCH: usize = 512;
/// How long a turn lasts at most.
const TURN_TIMEOUT: Duration = Duration::from_secs(3);

pub(super) struct WatchStream {
    pub(super) store: SnapshotStore,
    /// It is kept up to date with what the agent has been sent.
    pub(super) request: wire::WatchRequest,
    pub(super) sender: mpsc::Sender<Result<wire::WatchResponse, Status>>,
}

impl WatchStream {
    /// None if the agent has gone.
    pub(super) async fn run(mut self) -> Option<()> {
        let mut state = self.store.state.subscribe();
        let end = Instant::now() + STREAM_LIFETIME.mul_f64(0.5 + fastrand::f64());
        let mut sent_settings = None;
        while Instant::now() < end {
            // The batch is made only once there is room for it, so it is as late as it can be.
            drop(self.sender.reserve().await.ok()?);
            let mut batch = state.borrow_and_update().batch_for(&self.request)?;
            let mut turn = None;
            if batch.len() > SMALL_BATCH {
                let turns = if batch.is_snapshot() {
                    &self.store.snapshot_turns
                } else {
                    &self.store.delta_turns
                };
                drop(batch);
                turn = Some(self.wait_for_turn(turns).await?);
                batch = state.borrow_and_update().batch_for(&self.request)?;
            }
            // A slow reader loses its turn, and goes on at its own pace.
            let end_turn = async move {
                if let Some(turn) = turn {
                    sleep(TURN_TIMEOUT).await;
                    drop(turn);
                }
                pending().await
            };
            tokio::select! {
                biased;
                sent = self.send(&batch, sent_settings.as_ref()) => sent?,
                () = end_turn => {}
            }
            self.request.position = Some(batch.position);
            self.request.digests = Vec::new();
            sent_settings = Some(batch.settings.clone());
            drop(batch);
            let _ = timeout(HEARTBEAT, state.changed()).await;
        }
        Some(())
    }

    async fn wait_for_turn<'a>(&self, turns: &'a Semaphore) -> Option<SemaphorePermit<'a>> {
        let mut turn = pin!(turns.acquire());
        loop {
            match timeout(HEARTBEAT, &mut turn).await {
                Ok(turn) => return turn.ok(),
                // An empty start of the batch keeps the agent from giving up. If there is no room, it has one to read.
                Err(_) => drop(self.sender.try_send(Ok(wire::WatchResponse::default()))),
            }
        }
    }

    async fn send(&self, batch: &Batch, sent_settings: Option<&Arc<Settings>>) -> Option<()> {
        let empty =
            wire::WatchResponse { snapshot: batch.is_snapshot(), ..wire::WatchResponse::default() };
        let (mut response, mut bytes) = (empty.clone(), 0);
        for (key, object) in batch.changes() {
            if bytes >= RESPONSE_BYTES {
                self.sender.send(Ok(std::mem::replace(&mut response, empty.clone()))).await.ok()?;
                bytes = 0;
            }
            bytes += match object {
                Some(object) => response.put.push_mut(object.clone()).len(),
                None => response.delete.push_mut(convert::encode_key(key)).encoded_len(),
            };
        }
        // A snapshot must be whole by itself, since an agent may start again from it.
        let has_settings = self.request.keeps_settings
            && !batch.is_snapshot()
            && sent_settings.is_some_and(|sent| Arc::ptr_eq(sent, &batch.settings));
        response.settings = (!has_settings).then(|| convert::encode_settings(&batch.settings));
        response.position = Some(batch.position);
        response.whole_buckets = batch.whole_buckets().into();
        response.dns_relays = self.store.dns_relays();
        response.age_milliseconds = self.store.age().as_millis() as u64;
        self.sender.send(Ok(response)).await.ok()
    }
}
