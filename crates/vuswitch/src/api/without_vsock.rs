//! Refuses vsock ports, in a library that is built without them.

use vuswitch_gateway::Gateways;
use vuswitch_port_runtime::SocketProtocol;

use super::error::{Error, ErrorKind};
use super::port_set::PortSet;
use crate::keys::VsockSettings;

#[derive(Default)]
pub struct NoVsockPorts;

fn refusal() -> Error {
    Error::new(ErrorKind::Invalid, "this program has no vsock ports; build it with the feature `vsock` of vuswitch")
}

impl NoVsockPorts {
    pub fn check(&self, _: &VsockSettings) -> Result<(), Error> {
        Err(refusal())
    }

    pub fn protocol(&self, _: &VsockSettings, _: Option<u32>) -> Result<Box<dyn SocketProtocol>, Error> {
        Err(refusal())
    }

    pub fn place(&self, _: &PortSet, _: &Gateways) {}
}
