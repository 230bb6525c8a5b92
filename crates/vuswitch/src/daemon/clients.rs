//! The thread that serves the control socket and the metrics, and watches for signals. It only does I/O.

use std::io::{self, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use serde::{Serialize, Serializer};
use serde_json::json;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::net::{TcpListener, UnixListener};
use tokio::runtime::Runtime;
use tokio::sync::Notify;
use vuswitch_port_runtime::receive_descriptor;

use super::admission::RequestAdmission;
use super::controller::Daemon;
use super::event_stream::{self, MOST_STREAMS};
use super::recorder::{self, MOST_CAPTURES};
use super::threads::{JobQueue, SharedReport, StreamThreads, in_background};
use super::{metrics, status};
use crate::api::Switch;
use crate::control::{self, Reply, Request, RequestRefusal, accept_clients, result_line};
use crate::signals::PendingSignals;
use crate::unit;

const DESCRIPTOR_PATIENCE: Duration = Duration::from_secs(1);

pub fn start(runtime: Runtime, daemon: &Daemon, signals: PendingSignals, queue: JobQueue) -> io::Result<()> {
    let entered = runtime.enter();
    let (control, metrics) = daemon.listeners()?;
    let control = UnixListener::from_std(control)?;
    let metrics = metrics.map(TcpListener::from_std).transpose()?;
    // SAFETY: `PendingSignals` owns its one descriptor until it is dropped.
    let signals = unsafe { AsyncFd::register_with_interest(Arc::new(signals), Interest::READABLE) }?;
    drop(entered);
    let switch = daemon.switch();
    let serve = async move || {
        let admission = RequestAdmission::default();
        tokio::join!(
            serve_control(control, &switch, &queue, &admission),
            serve_metrics(metrics, &switch, &admission),
            watch(signals, &queue, &admission),
            remove_abandoned_ports(&switch, &queue, &admission)
        );
    };
    let thread = std::thread::Builder::new().name("clients".to_owned());
    thread.spawn(move || tokio::task::LocalSet::new().block_on(&runtime, serve())).map(drop)
}

async fn serve_control(listener: UnixListener, switch: &Switch, queue: &JobQueue, admission: &RequestAdmission) {
    let router = Rc::new(RequestRouter {
        ports: SharedReport::new(switch, |switch| result_line(switch.ports())),
        addresses: SharedReport::new(switch, |switch| result_line(AddressList(switch))),
        leases: SharedReport::new(switch, |switch| result_line(switch.leases())),
        workers: SharedReport::new(switch, |switch| result_line(switch.workers())),
        findings: SharedReport::new(switch, |switch| result_line(switch.doctor())),
        status: SharedReport::new(switch, |switch| result_line(status::gather(switch))),
        event_streams: StreamThreads::default(),
        captures: StreamThreads::default(),
        switch: switch.clone(),
        queue: queue.clone(),
        admission: admission.clone(),
    });
    accept_clients(async || {
        let (socket, _) = admission.accept(async || listener.accept().await).await?;
        let router = router.clone();
        Ok(control::converse(socket, async move |request, client| {
            router
                .answer(request, client)
                .await
                .map_err(|error| RequestRefusal::of(&error).code.because(unit::explain(error)))
        }))
    })
    .await;
}

async fn serve_metrics(listener: Option<TcpListener>, switch: &Switch, admission: &RequestAdmission) {
    let Some(listener) = listener else { return };
    let page = SharedReport::new(switch, metrics::render);
    accept_clients(async || {
        let (socket, _) = admission.accept(async || listener.accept().await).await?;
        Ok(metrics::converse(socket, page.clone(), admission.clone()))
    })
    .await;
}

/// A port of `vuswitch exec` that was killed goes when its namespace has ended.
async fn remove_abandoned_ports(switch: &Switch, queue: &JobQueue, admission: &RequestAdmission) {
    let ended = Arc::new(Notify::new());
    let notifier = ended.clone();
    switch.on_end_of_namespace(move || notifier.notify_one());
    loop {
        ended.notified().await;
        let _ticket = admission.begin_request();
        // Such a port says so again until it is removed.
        let _ = queue.change(|daemon| daemon.detach_ports(None)).await;
    }
}

/// Only the control thread takes a signal, so that none is lost if that thread is about to `exec`.
async fn watch(signals: AsyncFd<Arc<PendingSignals>>, queue: &JobQueue, admission: &RequestAdmission) {
    while let Ok(mut readiness) = signals.readable().await {
        let pending = signals.get_ref().clone();
        // The log is the only place for the outcome, and has it.
        let _ = queue.change(move |daemon| daemon.obey(&pending)).await;
        if queue.run(|daemon| daemon.is_stopping()).await.unwrap_or(true) {
            let _closed = admission.close().await;
            let _ = queue.run(Daemon::end).await;
            return std::future::pending().await;
        }
        if signals.get_ref().is_empty() {
            readiness.clear_ready();
        }
    }
}

struct RequestRouter {
    ports: SharedReport,
    addresses: SharedReport,
    leases: SharedReport,
    workers: SharedReport,
    findings: SharedReport,
    status: SharedReport,
    event_streams: StreamThreads,
    captures: StreamThreads,
    switch: Switch,
    queue: JobQueue,
    admission: RequestAdmission,
}

impl RequestRouter {
    async fn answer(&self, request: Request, client: BorrowedFd<'_>) -> Result<Reply> {
        let queue = &self.queue;
        let ticket = self.admission.begin_request();
        match request {
            Request::Ports => return self.ports.get().await.map(Reply::Line),
            Request::Fdb => return self.addresses.get().await.map(Reply::Line),
            Request::Leases => return self.leases.get().await.map(Reply::Line),
            Request::Workers => return self.workers.get().await.map(Reply::Line),
            Request::Doctor => return self.findings.get().await.map(Reply::Line),
            Request::Status => return self.status.get().await.map(Reply::Line),
            Request::Events => {
                let events = self.switch.events();
                let stream = move |client: &_| event_stream::stream(&events, client);
                self.event_streams.start("event streams", MOST_STREAMS, client.try_clone_to_owned()?.into(), stream)?;
                return Ok(Reply::HandedOn);
            }
            Request::FdbFlush { port } => {
                queue.run(move |daemon| daemon.switch().flush_addresses(port.as_deref())).await??;
            }
            Request::Reload => queue.change(Daemon::reload).await?,
            Request::PortAdd { spec, directory } => {
                queue.change(move |daemon| daemon.add_port(&spec, directory.as_deref())).await?;
            }
            Request::PortAttach { settings } => {
                let mut client = std::os::unix::net::UnixStream::from(client.try_clone_to_owned()?);
                client.write_all(result_line(()).as_bytes())?;
                let device = in_background(move || receive_descriptor(&client, DESCRIPTOR_PATIENCE)).await??;
                return Ok(Reply::of(queue.run(move |daemon| daemon.attach_port(&settings, device)).await??));
            }
            Request::PortDetach { name, mac } => {
                queue.change(move |daemon| daemon.detach_ports(Some((name, mac)))).await?
            }
            Request::PortRemove { name } => queue.change(move |daemon| daemon.remove_port(&name)).await?,
            Request::PortSet { name, settings } => {
                let (switch, port) = (self.switch.clone(), name.clone());
                in_background(move || switch.ask_external_setter(&port)).await?;
                queue.change(move |daemon| daemon.set_port(&name, &settings)).await?;
            }
            Request::WorkersAdd { cpu } => {
                let worker = queue.run(move |daemon| daemon.add_worker(cpu)).await??;
                return Ok(Reply::of(json!({ "worker": worker })));
            }
            Request::WorkersRemove { worker } => queue.run(move |daemon| daemon.remove_worker(worker)).await??,
            Request::Capture { name, count } => {
                let port = name.clone();
                let capture = queue.run(move |daemon| daemon.switch().capture(&port)).await??;
                let stream = move |client: &_| recorder::stream(capture, &name, count.unwrap_or(u64::MAX), client);
                self.captures.start("captures", MOST_CAPTURES, client.try_clone_to_owned()?.into(), stream)?;
                return Ok(Reply::HandedOn);
            }
            Request::Upgrade { binary } => {
                let client = client.try_clone_to_owned()?;
                drop(ticket);
                let _closed = self.admission.close().await;
                return Err(queue.run(move |daemon| daemon.upgrade(binary, client.as_fd())).await?);
            }
        }
        Ok(Reply::of(()))
    }
}

/// The table, written row by row.
struct AddressList<'a>(&'a Switch);

impl Serialize for AddressList<'_> {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        out.collect_seq(self.0.addresses())
    }
}
