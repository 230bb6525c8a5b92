//! All gateways of one switch.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::io;
use std::net::Ipv4Addr;
use std::sync::{Arc, Mutex};

use socket2::Socket;
use vuswitch_port_runtime::lock;

use super::child_socket::GatewayCommand;
use super::device::GatewayDevice;
use super::flow_log;
use super::lease_store::LeaseStore;
use super::listeners::{self, ForwardListeners};
use super::queues::{SenderPort, SenderTrailers};
use super::state::{Gateway, OwnListeners};
use crate::forward::{HostPort, PortForward};
use crate::lease::unix_time;
use crate::settings::GatewaySettings;

/// A `nat` port as it is to be.
pub struct WantedGateway<'a> {
    pub name: &'a str,
    pub settings: &'a GatewaySettings,
    /// The keys that `settings` were read from.
    pub keys: &'a BTreeMap<String, String>,
    pub mtu: Option<u16>,
    /// By the name of each port whose guard leaves it one IPv4 address.
    pub guarded_addresses: BTreeMap<String, Ipv4Addr>,
}

#[derive(Default)]
pub struct Gateways {
    running: BTreeMap<String, Gateway>,
    /// The sockets that `prepare` has made or found, by the gateway's name.
    prepared: HashMap<String, ForwardListeners>,
    store: LeaseStore,
    own_listeners: Arc<Mutex<OwnListeners>>,
    trailers: SenderTrailers,
}

impl Gateways {
    /// `own_ports` are the TCP ports on which the switch listens for other ends than forwards.
    pub fn new(store: LeaseStore, own_ports: &[u16]) -> Self {
        let own_listeners = OwnListeners::from([(None, own_ports.iter().map(|&port| (false, port)).collect())]);
        Self { store, own_listeners: Arc::new(Mutex::new(own_listeners)), ..Self::default() }
    }

    pub fn get(&self, name: &str) -> Option<&Gateway> {
        self.running.get(name)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, &Gateway)> {
        self.running.iter().map(|(name, gateway)| (&**name, gateway))
    }

    pub fn device(&self, name: &str, command: GatewayCommand) -> Option<GatewayDevice> {
        Some(GatewayDevice { gateway: self.get(name)?.clone(), command, trailers: self.trailers.clone() })
    }

    /// Opens what `apply` will need for these gateways, and changes nothing that runs. Returns what failed, by the
    /// gateway's name. A gateway can run without it, and tries again.
    pub fn prepare<'a>(&mut self, wanted: &[WantedGateway<'a>]) -> Vec<(&'a str, io::Error)> {
        let mut spare: Vec<_> = self
            .iter()
            .flat_map(|(name, it)| it.state().listeners.clone().into_iter().map(move |it| (name, it)))
            .collect();
        let mut prepared: HashMap<String, ForwardListeners> = HashMap::new();
        let by_name: HashMap<_, BTreeSet<_>> =
            wanted.iter().map(|it| (it.name, it.settings.forwards.iter().collect())).collect();
        for (name, (forward, socket)) in
            spare.extract_if(.., |(name, (forward, _))| by_name.get(name).is_some_and(|all| all.contains(&*forward)))
        {
            prepared.entry(name.to_owned()).or_default().insert(forward, socket);
        }
        let spare: Vec<_> = spare
            .into_iter()
            .map(|(_, (forward, socket))| (listeners::bound_port(&forward, &socket), socket))
            .collect();
        let mut reused = BTreeSet::new();
        let mut failures = Vec::new();
        for gateway in wanted {
            let running = self.get(gateway.name).map(|it| it.state().settings.clone()).unwrap_or_default();
            let listeners = prepared.entry(gateway.name.to_owned()).or_default();
            // One that has been busy since the start is no reason to refuse another change.
            let had: BTreeSet<_> = running.forwards.iter().collect();
            for forward in gateway.settings.forwards.iter().filter(|forward| !had.contains(forward)) {
                match listen(forward, &spare, &mut reused) {
                    Ok(socket) => drop(listeners.insert(forward.clone(), socket)),
                    Err(error) => failures.push((gateway.name, error)),
                }
            }
            let new_log = gateway.settings.flow_log().filter(|&path| Some(path) != running.flow_log());
            failures.extend(new_log.and_then(|path| flow_log::open(path).err()).map(|error| (gateway.name, error)));
        }
        self.prepared = prepared;
        failures
    }

    /// Closes what `prepare` has opened for a change that is not made.
    pub fn abandon(&mut self) {
        self.prepared.clear();
    }

    /// Makes these the gateways, and returns those that have something to confirm.
    pub fn apply(&mut self, wanted: &[WantedGateway<'_>], tunnel_ports: &[u16]) -> Vec<Gateway> {
        let before = lock(&self.own_listeners).clone();
        let mut former = std::mem::take(&mut self.running);
        let mut changed = BTreeSet::new();
        for &WantedGateway { name, settings, keys, mtu, ref guarded_addresses } in wanted {
            let gateway = former
                .remove(name)
                .unwrap_or_else(|| Gateway::new(name, self.store.clone(), self.own_listeners.clone()));
            let mut state = gateway.state();
            let listeners = self.prepared.remove(name).unwrap_or_default();
            if state.serial == 0 || (&state.keys, state.mtu) != (keys, mtu) {
                let forwards: BTreeSet<_> = settings.forwards.iter().collect();
                state.listeners.retain(|forward, _| forwards.contains(forward));
                state.listeners.extend(listeners);
                state.settings = settings.clone();
                state.keys = keys.clone();
                state.mtu = mtu;
                state.leases = state
                    .leases
                    .iter()
                    .filter(|it| settings.subnets.is_for_a_guest(it.address.into()))
                    .cloned()
                    .collect();
                state.troubles.clear();
                state.forget_refusals(|_| true);
                gateway.publish_claims(&state);
                gateway.publish_listeners(&state);
                changed.insert(name);
            }
            if state.tunnel_ports != tunnel_ports || state.guarded_addresses != *guarded_addresses {
                state.guarded_addresses = guarded_addresses.clone();
                state.tunnel_ports = tunnel_ports.to_vec();
                changed.insert(name);
            }
            drop(state);
            self.running.insert(name.to_owned(), gateway);
        }
        for (name, gone) in former {
            gone.state().listeners.clear();
            lock(&self.own_listeners).remove(&Some(name));
        }
        self.abandon();
        let listens_elsewhere = before != *lock(&self.own_listeners);
        let affected = self.iter().filter(|(name, _)| listens_elsewhere || changed.contains(name));
        affected.map(|(_, gateway)| gateway.clone()).inspect(|gateway| gateway.state().note_change()).collect()
    }

    /// Call once ports have started, since a gateway that opens may bind ports that the others do not know of yet.
    pub fn spread_listeners(&self) {
        self.running.values().for_each(|gateway| gateway.state().note_change());
    }

    /// Names the senders of frames to the gateways. Call it before a new port can send.
    pub fn set_senders<'a>(&self, ports: impl Iterator<Item = SenderPort<'a>>) {
        if !self.running.is_empty() {
            self.trailers.set(ports);
        }
    }

    /// Ends the leases and the connections of ports that have been removed. Returns who has that to confirm.
    pub fn forget(&self, ports: &[String]) -> Vec<Gateway> {
        let ports: BTreeSet<_> = ports.iter().map(String::as_str).collect();
        let forget = |gateway: &&Gateway| {
            let mut state = gateway.state();
            state.has_unsaved_leases |= state.leases.expire_at(|port| ports.contains(port), unix_time());
            state.forget_refusals(|port| port.is_some_and(|port| ports.contains(port)));
            if state.wakeup.strong_count() > 0 {
                state.removed_ports.extend(ports.iter().map(|&port| port.to_owned()));
            }
            gateway.publish_claims(&state);
            state.note_change();
        };
        self.running.values().filter(|_| !ports.is_empty()).inspect(forget).cloned().collect()
    }
}

/// `spare` are the sockets that no forward keeps, each with where it listens.
fn listen(
    forward: &PortForward,
    spare: &[(HostPort, Arc<Socket>)],
    reused: &mut BTreeSet<HostPort>,
) -> io::Result<Arc<Socket>> {
    if reused.iter().any(|other| other.collides_with(&forward.host)) {
        return listeners::bind(forward.host, &[]);
    }
    let in_the_way: Vec<_> = spare.iter().filter(|(at, _)| at.collides_with(&forward.host)).collect();
    reused.extend((!in_the_way.is_empty()).then_some(forward.host));
    match in_the_way.iter().find(|(at, _)| *at == forward.host) {
        Some((_, socket)) => Ok(socket.clone()),
        None => listeners::bind(forward.host, &in_the_way.iter().map(|(_, socket)| &**socket).collect::<Vec<_>>()),
    }
}
