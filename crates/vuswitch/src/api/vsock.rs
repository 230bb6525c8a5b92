//! Joins vsock ports to the rest of a switch.

use std::collections::HashMap;

use vuswitch_gateway::Gateways;
use vuswitch_port_runtime::SocketProtocol;
use vuswitch_vsock::{VsockDirectory, VsockOptions, VsockPlace, VsockProtocol, check_host_path};

use super::error::Error;
use super::guest_nics::{GuestNics, key_passed_by};
use super::port_set::PortSet;
use crate::keys::{LinkState, PortSpec, VsockSettings};

#[derive(Default)]
pub struct VsockPorts(VsockDirectory);

impl VsockPorts {
    pub fn check(&self, settings: &VsockSettings) -> Result<(), Error> {
        settings.host.as_deref().map_or(Ok(()), check_host_path).map_err(Error::host)
    }

    pub fn protocol(&self, settings: &VsockSettings, group: Option<u32>) -> Result<Box<dyn SocketProtocol>, Error> {
        let VsockSettings { cid, host, has_lanes, has_rdma } = settings.clone();
        let options = VsockOptions { cid, host, group, has_lanes, has_rdma };
        Ok(Box::new(VsockProtocol { options, directory: self.0.clone() }))
    }

    /// Puts in force whom each of them may reach.
    pub fn place<'p>(&self, ports: &'p PortSet, gateways: &Gateways) {
        let networks = std::cell::LazyCell::new(|| ports.gateways(&ports.wires()));
        let nics = std::cell::LazyCell::new(|| GuestNics::of(ports));
        let place = |spec: &'p PortSpec| {
            let settings = spec.attachment.kind.vsock()?;
            let nic = nics.beside(spec);
            let is_isolated = spec.policy.is_isolated || nic.is_some_and(|nic| nic.policy.is_isolated);
            let network = spec.vsock_network().filter(|_| nic.and_then(|nic| key_passed_by(nic, spec)).is_none());
            let nat = (settings.has_lanes && network.is_some()).then(|| ports.get(networks.serving(spec)?)).flatten();
            let place = VsockPlace {
                cid: settings.cid,
                network,
                is_isolated,
                is_down: spec.policy.link != LinkState::Up,
                gateway: nat
                    .filter(|nat| nat.lets_lanes_by(is_isolated))
                    .and_then(|nat| gateways.get(&nat.name))
                    .cloned(),
            };
            Some((spec.name.clone(), place))
        };
        self.0.set(ports.specs().filter_map(|spec| place(spec)).collect::<HashMap<_, _>>());
    }
}
