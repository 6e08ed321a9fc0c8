//! Authenticates a long connection again, before either of its certificates ends.
//!
//! The receiving agent starts each new handshake, since every one of its connections has a task. The calling
//! agent takes part when it is asked to, and passes no byte once a certificate has ended.

use std::{
    future::poll_fn,
    io,
    task::Poll,
    time::{Duration, SystemTime},
};

use tokio::{task::yield_now, time::sleep};

use crate::net::{frame::ControlFrame, session::expired, socket::Socket};

/// With less time than this left, there is no further attempt.
const LAST_ATTEMPT: Duration = Duration::from_millis(250);

/// Ends only if a certificate has. Certificates are renewed half way through their lives, so a handshake
/// after half of the time that is left finds new ones. If it does not, the next comes after half of the rest.
pub(crate) async fn keep_authenticated(client: &Socket) -> io::Error {
    loop {
        let expires = client.expires();
        let Some(left) = expires.and_then(|at| at.duration_since(SystemTime::now()).ok()) else {
            return expired();
        };
        // Jitter keeps a pool's connections from all making their handshakes at once.
        let share = if left > LAST_ATTEMPT { 0.5 + fastrand::f64() / 8.0 } else { 1.0 };
        // Handshakes are made in this same task, so it needs no waker to see that one has finished.
        let has_moved =
            poll_fn(|_| if client.expires() == expires { Poll::Pending } else { Poll::Ready(()) });
        tokio::select! {
            biased;
            () = has_moved => continue,
            () = sleep(left.mul_f64(share)) => {}
        }
        match client.can_pause() {
            true => client.renew(),
            // A caller of release 0.1.0 can at least take its HTTP requests to a new connection.
            false => client.send_control(ControlFrame::Leaving, 0),
        }
        // The relay is polled again, and sends whatever of that has not fitted into the socket.
        yield_now().await;
    }
}
