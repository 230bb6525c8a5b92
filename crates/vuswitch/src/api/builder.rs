//! Makes a switch.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::path::PathBuf;
use std::sync::{Arc, Mutex, Once};
use std::time::Duration;

use tracing::warn;
use vuswitch_core::bridge::{Bridge, DEFAULT_ADDRESSES_PER_PORT};
use vuswitch_core::{PolledWorker, Polling, SwitchCore};
use vuswitch_gateway::{Gateways, LeaseStore};
use vuswitch_port_runtime::lock;
use vuswitch_strategy_s2h::SetterLauncher;

use super::attach::{Attacher, child_command};
use super::balancer;
use super::error::{Error, ErrorKind, invalid, refused_by_core};
use super::events::Subscribers;
use super::port_set::PortSet;
use super::switch::{Switch, SwitchParts};
use super::table::RunningPorts;
use crate::custom::{Strategy, StrategyMaker};
use crate::keys::{DefaultKeys, SpecContext, StrategyName};

const MOST_ADDRESSES_PER_PORT: usize = 1 << 20;

/// Making a switch.
impl Switch {
    /// A switch with one worker thread, which sleeps while no frames flow.
    ///
    /// # Errors
    /// If the process is out of threads or descriptors.
    pub fn new() -> io::Result<Self> {
        Ok(Self::builder().start()?)
    }

    /// A switch with no thread. It moves frames when the caller steps the poller.
    ///
    /// # Errors
    /// If the process is out of descriptors.
    pub fn polled() -> io::Result<(Self, Poller)> {
        Ok(Self::builder().polled()?)
    }

    /// For a switch with other options.
    pub fn builder() -> SwitchBuilder {
        SwitchBuilder::default()
    }
}

/// The options of a new [`Switch`].
#[derive(Clone, Default)]
#[must_use = "call `start` or `polled`"]
pub struct SwitchBuilder {
    workers: Option<u8>,
    balances: bool,
    polling: Polling,
    confines_workers: bool,
    addresses_per_port: Option<usize>,
    default_strategy: Option<String>,
    default_keys: Vec<(String, String)>,
    custom_strategies: BTreeMap<&'static str, StrategyMaker>,
    child_program: Option<PathBuf>,
    lease_file: Option<PathBuf>,
    hidden_ports: Vec<u16>,
}

impl SwitchBuilder {
    /// How many worker threads it starts with. The default is one.
    pub fn workers(mut self, count: u8) -> Self {
        self.workers = Some(count);
        self
    }

    /// Has a thread add and remove workers and move queues by load, as `--workers auto` does.
    pub fn balance_workers(mut self) -> Self {
        self.balances = true;
        self
    }

    /// How long workers poll an empty queue before they sleep, as `--poll` says.
    pub fn polling(mut self, polling: Polling) -> Self {
        self.polling = polling;
        self
    }

    /// Puts the worker threads under the daemon's seccomp filter. Callbacks and strategies then run under it too.
    pub fn confine_workers(mut self) -> Self {
        self.confines_workers = true;
        self
    }

    /// How many addresses it learns for one port, from 1 to 1,048,576. The default is 8,192.
    pub fn addresses_per_port(mut self, count: usize) -> Self {
        self.addresses_per_port = Some(count);
        self
    }

    /// The strategy of specs that name none. The default is `copy`.
    pub fn default_strategy(mut self, name: &str) -> Self {
        self.default_strategy = Some(name.to_owned());
        self
    }

    /// Gives a key to every vhost-user, `vsock:` and `netns:` port that lacks it, as `[defaults]` in the config does.
    pub fn default_key(mut self, key: &str, value: &str) -> Self {
        self.default_keys.push((key.to_owned(), value.to_owned()));
        self
    }

    /// Adds a choice for `strategy=`. `make` is called each time that a receive queue starts, on a thread that is
    /// not confined.
    pub fn strategy<S: Strategy>(mut self, name: &'static str, make: impl Fn() -> S + Send + Sync + 'static) -> Self {
        self.custom_strategies.insert(name, Arc::new(move || Box::new(make())));
        self
    }

    /// Names the `vuswitch` executable that runs the setters of `strategy=s2h`, and the helpers of `nat` and `netns:`
    /// ports.
    /// Without one, the former need `setter=external`, and the latter are refused.
    pub fn setter_program(mut self, program: impl Into<PathBuf>) -> Self {
        self.child_program = Some(program.into());
        self
    }

    /// Keeps the leases of `nat` ports in this file, so that they outlast the program.
    pub fn lease_file(mut self, path: impl Into<PathBuf>) -> Self {
        self.lease_file = Some(path.into());
        self
    }

    /// Names a TCP port that this program listens on, which `allow-host=all` then does not open to guests.
    pub fn hide_port(mut self, port: u16) -> Self {
        self.hidden_ports.push(port);
        self
    }

    /// Starts the switch with its worker threads.
    ///
    /// # Errors
    /// If an option is not valid, or the process is out of threads or descriptors.
    pub fn start(self) -> Result<Switch, Error> {
        let workers = self.workers.unwrap_or(1);
        if workers == 0 {
            return Err(Error::new(
                ErrorKind::Invalid,
                "a switch needs a worker; ask for one, or make a polled switch",
            ));
        }
        let switch = self.without_workers()?;
        for _ in 0..workers {
            switch.start_worker(None)?;
        }
        self.start_housekeeping(&switch)?;
        Ok(switch)
    }

    /// Makes a switch whose one worker is the poller, whatever [`workers`](Self::workers) and
    /// [`balance_workers`](Self::balance_workers) say.
    ///
    /// # Errors
    /// If an option is not valid, or the process is out of descriptors.
    pub fn polled(self) -> Result<(Switch, Poller), Error> {
        let switch = self.without_workers()?;
        let worker = switch.0.core.add_polled_worker().map_err(refused_by_core)?;
        Ok((switch, Poller(worker)))
    }

    pub(crate) fn strategy_names(&self) -> Vec<&'static str> {
        self.custom_strategies.keys().copied().collect()
    }

    fn attacher(&self) -> Result<Attacher, Error> {
        let setters = self.child_program.clone().map(|program| {
            SetterLauncher::new(move |is_real_time| {
                let mut command = child_command(&program, "setter");
                command.args(is_real_time.then_some("--fifo"));
                command
            })
        });
        let leases = self.lease_file.clone().map(LeaseStore::open).transpose().map_err(Error::host)?;
        let gateways = Gateways::new(leases.unwrap_or_default(), &self.hidden_ports);
        Ok(Attacher {
            custom_strategies: self.custom_strategies.clone(),
            setters,
            child_program: self.child_program.clone(),
            handed: Mutex::default(),
            on_end_of_namespace: Default::default(),
            gateways,
            vsock: Default::default(),
        })
    }

    pub(super) fn without_workers(&self) -> Result<Switch, Error> {
        let addresses = self.addresses_per_port.unwrap_or(DEFAULT_ADDRESSES_PER_PORT);
        if !(1..=MOST_ADDRESSES_PER_PORT).contains(&addresses) {
            let remedy = format!("a port cannot learn {addresses} addresses; use 1 to {MOST_ADDRESSES_PER_PORT}");
            return Err(Error::new(ErrorKind::Invalid, remedy));
        }
        let custom_strategies = self.strategy_names();
        let default_strategy =
            StrategyName::parse(self.default_strategy.as_deref().unwrap_or("copy"), &custom_strategies);
        let default_strategy = default_strategy.map_err(|error| invalid(error.within("the default strategy")))?;
        let mut context = SpecContext { default_strategy, custom_strategies, ..SpecContext::default() };
        let defaults = DefaultKeys::parse(self.default_keys.iter().map(|(key, value)| (&**key, &**value)), &context);
        context.defaults = defaults.map_err(|error| invalid(error.within("the default keys")))?;
        let ports = PortSet::new(context);

        let bridge = Bridge::new(addresses);
        let core = SwitchCore::new(bridge.clone());
        core.set_polling(self.polling);
        if self.confines_workers {
            core.prepare_workers(confine_worker);
        }
        let subscribers = Subscribers::default();
        let listener = subscribers.clone();
        core.set_event_listener(move |port, event| listener.forward(port, event));
        Ok(Switch(Arc::new(SwitchParts {
            table: Mutex::new(RunningPorts::new(core.clone(), self.attacher()?, ports, subscribers.clone())),
            core,
            bridge,
            subscribers,
            balancer: Default::default(),
            report_lock: Default::default(),
            balancing: Default::default(),
            ageing: Default::default(),
        })))
    }

    pub(super) fn start_housekeeping(&self, switch: &Switch) -> Result<(), Error> {
        switch.age_drops();
        if self.balances {
            let thread = switch.every(balancer::PERIOD, "balancer", |parts| {
                let table = lock(&parts.table);
                lock(&parts.balancer).sample(&parts.core, &table);
            });
            let _ = switch.0.balancing.set(thread.map_err(Error::host)?);
        }
        Ok(())
    }
}

fn confine_worker() -> io::Result<()> {
    static WARNING: Once = Once::new();
    if let Err(gap) = vuswitch_sandbox::confine_worker() {
        WARNING.call_once(|| warn!("{gap}"));
    }
    Ok(())
}

/// The worker of a [`Switch::polled`]. Its descriptor, for `poll` or `epoll`, becomes readable when it has new work.
///
/// The switch and its ports may be changed between steps, or from other threads.
#[must_use = "nothing moves unless the poller is stepped"]
pub struct Poller(PolledWorker);

impl Poller {
    /// Moves a bounded number of frames, and never waits.
    ///
    /// Call it again once the descriptor is readable, or after the time that it returns. That is zero while frames
    /// flow, and `None` while there is nothing to wait for but the descriptor.
    pub fn step(&mut self) -> Option<Duration> {
        self.0.step_before_waiting()
    }
}

impl AsFd for Poller {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl AsRawFd for Poller {
    fn as_raw_fd(&self) -> RawFd {
        self.as_fd().as_raw_fd()
    }
}

crate::library::opaque_debug!(SwitchBuilder, Poller);
