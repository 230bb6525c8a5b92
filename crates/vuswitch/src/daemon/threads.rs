//! How the thread that serves the sockets has its work done elsewhere, so that it never waits.

use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, mpsc};

use anyhow::{Context, Result, ensure};
use tokio::sync::{mpsc as queue, oneshot};

use super::controller::{Completion, Daemon};
use crate::api::Switch;
use crate::control::RefusalCode;

const STOPPING: &str = "the switch is stopping";

type Job = Box<dyn FnOnce(&mut Daemon) + Send>;

pub async fn in_background<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> Result<T> {
    let (reply, outcome) = oneshot::channel();
    run_aside(move || drop(reply.send(work())));
    outcome.await.context(STOPPING)
}

/// Runs work on a thread of its own, or on this one if the process is out of threads.
fn run_aside<Work: FnOnce() + Send + 'static>(work: Work) {
    let (sender, receiver) = mpsc::channel::<Work>();
    let _ = std::thread::Builder::new().name("request".to_owned()).spawn(move || {
        if let Ok(work) = receiver.recv() {
            work();
        }
    });
    if let Err(mpsc::SendError(work)) = sender.send(work) {
        work();
    }
}

/// Threads that each stream to one client.
#[derive(Default)]
pub struct StreamThreads(Arc<()>);

impl StreamThreads {
    /// `what` names them, in the plural. An error of `stream` means that the client has left.
    pub fn start(
        &self,
        what: &str,
        most: usize,
        client: UnixStream,
        stream: impl FnOnce(&UnixStream) -> Result<()> + Send + 'static,
    ) -> Result<()> {
        let counted = self.0.clone();
        let refusal = || RefusalCode::Limit.because(format_args!("at most {most} {what} can run at once; end one"));
        ensure!(Arc::strong_count(&counted) <= most + 1, refusal());
        client.set_nonblocking(false)?;
        std::thread::Builder::new().name(what.to_owned()).spawn(move || {
            let _ = stream(&client);
            drop(counted);
            let _ = client.shutdown(Shutdown::Both);
        })?;
        Ok(())
    }
}

/// Gives the control thread its work.
#[derive(Clone)]
pub struct JobQueue(queue::Sender<Job>);

impl JobQueue {
    pub fn new() -> (Self, queue::Receiver<Job>) {
        let (sender, jobs) = queue::channel(1);
        (Self(sender), jobs)
    }

    pub async fn run<T: Send + 'static>(&self, job: impl FnOnce(&mut Daemon) -> T + Send + 'static) -> Result<T> {
        let (reply, outcome) = oneshot::channel();
        self.0.send(Box::new(move |daemon| drop(reply.send(job(daemon))))).await.ok().context(STOPPING)?;
        outcome.await.context(STOPPING)
    }

    /// The completion runs aside, even if the client has left by then.
    pub async fn change(&self, job: impl FnOnce(&mut Daemon) -> Result<Completion> + Send + 'static) -> Result<()> {
        let (reply, outcome) = oneshot::channel();
        let begin = move |daemon: &mut Daemon| {
            let completion = job(daemon)?;
            run_aside(move || drop(reply.send(completion())));
            anyhow::Ok(())
        };
        self.run(begin).await??;
        outcome.await.context(STOPPING)?
    }
}

/// A text that takes long to make. All who ask while it is being made share the next one, which is then fresh for each.
#[derive(Clone)]
pub struct SharedReport(queue::UnboundedSender<oneshot::Sender<Arc<String>>>);

impl SharedReport {
    /// Call on the thread that serves the sockets.
    pub fn new(switch: &Switch, gather: fn(&Switch) -> String) -> Self {
        let (sender, mut requests) = queue::unbounded_channel::<oneshot::Sender<_>>();
        let switch = switch.clone();
        tokio::task::spawn_local(async move {
            let mut waiting = Vec::new();
            while requests.recv_many(&mut waiting, usize::MAX).await > 0 {
                let switch = switch.clone();
                let Ok(text) = in_background(move || Arc::new(gather(&switch))).await else { return };
                for client in waiting.drain(..) {
                    let _ = client.send(text.clone());
                }
            }
        });
        Self(sender)
    }

    pub async fn get(&self) -> Result<Arc<String>> {
        let (reply, text) = oneshot::channel();
        self.0.send(reply).ok().context(STOPPING)?;
        text.await.context(STOPPING)
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

    use super::*;

    #[test]
    fn requests_that_come_together_share_one_gathering_and_a_later_one_gets_a_fresh_one() {
        static GATHERINGS: AtomicUsize = AtomicUsize::new(0);
        let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
        tokio::task::LocalSet::new().block_on(&runtime, async {
            let report = SharedReport::new(&Switch::new().unwrap(), |_| GATHERINGS.fetch_add(1, SeqCst).to_string());
            let (first, second, third) = tokio::join!(report.get(), report.get(), report.get());
            assert_eq!([first, second, third].map(|text| text.unwrap().to_string()), ["0"; 3]);
            assert_eq!(*report.get().await.unwrap(), "1");
        });
    }
}
