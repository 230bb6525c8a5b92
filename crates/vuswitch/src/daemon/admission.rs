//! Lets the requests that are under way get their answers before the process stops or is replaced.

use std::time::Duration;

use tokio::sync::watch;

/// Longer than a request waits for a setter or a front end.
const PATIENCE: Duration = Duration::from_secs(5);

/// Counts things that each hold a [`Ticket`].
type Tickets = watch::Sender<()>;
pub type Ticket = watch::Receiver<()>;

#[derive(Clone, Default)]
pub struct RequestAdmission {
    requests: Tickets,
    closures: Tickets,
    has_closed: Tickets,
}

impl RequestAdmission {
    /// Hold the ticket until the request is answered.
    pub fn begin_request(&self) -> Ticket {
        self.requests.subscribe()
    }

    /// Waits for the requests that are under way. New connections stay with the kernel until the ticket is dropped.
    pub async fn close(&self) -> Ticket {
        let closure = self.closures.subscribe();
        self.has_closed.send_replace(());
        let _ = tokio::time::timeout(PATIENCE, self.requests.closed()).await;
        closure
    }

    /// Runs `accept`, but only while nobody has closed the admission.
    pub async fn accept<T>(&self, accept: impl AsyncFn() -> T) -> T {
        loop {
            self.closures.closed().await;
            let mut has_closed = self.has_closed.subscribe();
            tokio::select! {
                biased;
                _ = has_closed.changed() => {}
                accepted = accept() => return accepted,
            }
        }
    }
}
