//! How control threads reach a worker: by message, between its batches.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, mpsc};
use std::thread::{self, JoinHandle};

use rustix::event::{EventfdFlags, eventfd};
use rustix::thread::{CpuSet, sched_getcpu, sched_setaffinity};

use super::poll_loop::{Worker, WorkerCounters};
use super::polled::PolledWorker;
use super::waiter::{KickWaiter, WakeTarget};
use crate::port::PortTable;
use crate::sync::lock;
use crate::{Forwarder, Tick, WorkerId};

type WorkerJob = Box<dyn FnOnce(&mut Worker) + Send>;

/// Dropping it ends the worker.
pub(crate) struct WorkerHandle {
    runner: WorkerRunner,
    pub counters: Arc<WorkerCounters>,
    pub started: Tick,
    pub is_bound: bool,
}

enum WorkerRunner {
    Thread { mailbox: Arc<Mailbox>, thread: Option<JoinHandle<()>> },
    Caller(PolledWorker),
}

struct Mailbox {
    has_mail: AtomicBool,
    /// `None` ends the worker.
    jobs: Mutex<Vec<Option<WorkerJob>>>,
    wakeup: Arc<OwnedFd>,
}

impl Mailbox {
    fn post(&self, job: Option<WorkerJob>) {
        lock(&self.jobs).push(job);
        self.has_mail.store(true, Ordering::SeqCst);
        crate::eventfd::signal(&self.wakeup);
    }
}

impl WorkerHandle {
    pub fn spawn(
        id: WorkerId,
        cpu: Option<usize>,
        forwarder: Box<dyn Forwarder>,
        ports: Arc<PortTable>,
    ) -> io::Result<Self> {
        let wakeup = Arc::new(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?);
        let mailbox = Arc::new(Mailbox { has_mail: false.into(), jobs: Mutex::default(), wakeup });
        let (report, outcome) = mpsc::channel();
        let inbox = mailbox.clone();
        let thread = thread::Builder::new().name(format!("worker-{id}")).spawn(move || {
            match prepare_thread(cpu, &inbox).map(|waiter| Worker::new(id, forwarder, ports, waiter)) {
                Ok(worker) => {
                    worker.counters.cpu.set(sched_getcpu() as u64);
                    let _ = report.send(Ok(worker.counters.clone()));
                    run(worker, &inbox);
                }
                Err(error) => drop(report.send(Err(error))),
            }
        })?;
        let counters = outcome.recv().map_err(io::Error::other)??;
        Ok(Self {
            runner: WorkerRunner::Thread { mailbox, thread: Some(thread) },
            counters,
            started: Tick::now(),
            is_bound: cpu.is_some(),
        })
    }

    pub fn polled(
        id: WorkerId,
        forwarder: Box<dyn Forwarder>,
        ports: Arc<PortTable>,
    ) -> io::Result<(Self, PolledWorker)> {
        let polled = PolledWorker::new(id, forwarder, ports)?;
        let counters = polled.visit(|worker| worker.counters.clone());
        let runner = WorkerRunner::Caller(polled.clone());
        Ok((Self { runner, counters, started: Tick::now(), is_bound: false }, polled))
    }

    /// Has the worker do `job` before its next step.
    pub fn send(&self, job: impl FnOnce(&mut Worker) + Send + 'static) {
        match &self.runner {
            WorkerRunner::Thread { mailbox, .. } => mailbox.post(Some(Box::new(job))),
            WorkerRunner::Caller(polled) => polled.visit(job),
        }
    }

    /// Like `send`, but waits for the result. The worker has then finished every earlier batch.
    pub fn call<R: Send + 'static>(&self, job: impl FnOnce(&mut Worker) -> R + Send + 'static) -> R {
        let (reply, result) = mpsc::sync_channel(1);
        self.send(move |worker| drop(reply.send(job(worker))));
        result.recv().expect("a worker runs until its handle is dropped")
    }
}

impl Drop for WorkerHandle {
    fn drop(&mut self) {
        if let WorkerRunner::Thread { mailbox, thread } = &mut self.runner {
            mailbox.post(None);
            thread.take().map(JoinHandle::join);
        }
    }
}

fn prepare_thread(cpu: Option<usize>, mailbox: &Mailbox) -> io::Result<KickWaiter> {
    if let Some(cpu) = cpu {
        let mut only = CpuSet::new();
        only.set(cpu);
        sched_setaffinity(None, &only)?;
    }
    let mut waiter = KickWaiter::for_this_thread()?;
    waiter.watch(mailbox.wakeup.clone(), WakeTarget::Mailbox)?;
    Ok(waiter)
}

fn run(mut worker: Worker, mailbox: &Mailbox) {
    let _abort_on_panic = AbortOnPanic;
    let has_mail = || mailbox.has_mail.load(Ordering::Acquire);
    loop {
        if has_mail() {
            mailbox.has_mail.store(false, Ordering::SeqCst);
            worker.counters.cpu.set(sched_getcpu() as u64);
            let jobs = std::mem::take(&mut *lock(&mailbox.jobs));
            for job in jobs {
                let Some(job) = job else { return worker.signal_all() };
                job(&mut worker);
            }
        }
        if worker.is_held {
            worker.wait_while_held(has_mail);
        } else {
            worker.step_or_sleep(has_mail);
        }
    }
}

/// A switch that lost a worker would look alive and carry nothing. One that is gone gets restarted.
struct AbortOnPanic;

impl Drop for AbortOnPanic {
    fn drop(&mut self) {
        if thread::panicking() {
            std::process::abort();
        }
    }
}
