//! Gives a port its socket and its strategy, or its device. This is the one place that names them all.

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Arc, Mutex};

use rustix::process::{getegid, geteuid, getgroups};
use vuswitch_core::PortHandle;
use vuswitch_gateway::{GatewayCommand, Gateways};
use vuswitch_host_ports::{EndOfNamespace, IvshmemServer, NamespaceAccess, NetnsDevice, StreamProtocol, TapDevice};
use vuswitch_port_runtime::{Endpoint, HostDevice, OpenError, PortServer, SocketFile, SocketProtocol, lock};
use vuswitch_strategy_remap::DEFAULT_SWAP_FROM;
use vuswitch_strategy_s2h::{InSetter, SetterLauncher};
use vuswitch_vhost_port::{GuestMapper, InProcess, VhostUser};

use super::error::{Error, ErrorKind};
use super::running::PATIENCE;
#[cfg(feature = "vsock")]
use super::vsock::VsockPorts;
#[cfg(not(feature = "vsock"))]
use super::without_vsock::NoVsockPorts as VsockPorts;
use crate::custom::{CustomMover, StrategyMaker};
use crate::keys::{Attachment, AttachmentKind, PortSpec, SetterHome, SocketRole, StrategyName};

/// What a switch's ports need from the program that runs it.
pub struct Attacher {
    pub custom_strategies: BTreeMap<&'static str, StrategyMaker>,
    pub setters: Option<SetterLauncher>,
    /// The `vuswitch` executable.
    pub child_program: Option<PathBuf>,
    /// The device that is about to become a port.
    pub handed: Mutex<Option<OwnedFd>>,
    pub on_end_of_namespace: EndOfNamespace,
    pub gateways: Gateways,
    pub vsock: VsockPorts,
}

/// What becomes of a port whose device is there, but does not open.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum BusyDevice {
    /// Whoever gave the command can mend the cause.
    Fail,
    /// It keeps trying, so that the switch's other ports can run.
    Wait,
}

impl Attacher {
    /// Finds what would keep a port from starting, without touching anything.
    pub fn check(&self, attachment: &Attachment) -> Result<(), Error> {
        if !attachment.group.is_none_or(is_our_group) {
            return Err(Error::host("the switch's user must be a member of that group"));
        }
        if attachment.strategy == StrategyName::S2h {
            self.setter(attachment)?;
        }
        if let Some(settings) = attachment.kind.vsock() {
            self.vsock.check(settings)?;
        }
        if attachment.kind.is_handed() && lock(&self.handed).is_none() {
            return Err(Error::new(
                ErrorKind::Invalid,
                "netns: needs a path, such as /proc/PID/ns/net, and a port of `vuswitch exec` cannot change its device",
            ));
        }
        if matches!(attachment.kind, AttachmentKind::Nat(_) | AttachmentKind::Netns(_)) {
            self.child_command("")?;
        }
        Ok(())
    }

    /// `endpoint` is the port's socket, if that has been made already.
    pub fn serve(
        &self,
        port: &PortHandle,
        spec: &PortSpec,
        endpoint: Option<Endpoint>,
        busy: BusyDevice,
    ) -> Result<Option<PortServer>, Error> {
        let attachment = &spec.attachment;
        if !spec.is_plugged() || attachment.kind == AttachmentKind::InProcess {
            return Ok(None);
        }
        let server = match self.device(spec)? {
            Some(device) => PortServer::open(port.clone(), device),
            None => {
                let endpoint = endpoint.map_or_else(|| self::endpoint(attachment), Ok)?;
                PortServer::start(port.clone(), endpoint, self.protocol(port, attachment)?, spec.owner)
            }
        };
        let server = server.map_err(|error| Error::host(format!("cannot start its thread: {error}")))?;
        if spec.owner.is_some() {
            server.open_to(spec.owner, attachment.group.is_some()).map_err(Error::host)?;
        }
        let is_fatal = |error: &&OpenError| match error {
            OpenError::Refused(_) => true,
            OpenError::Absent(_) => false,
            _ => busy == BusyDevice::Fail,
        };
        if let Some(cause) = server.first_failure().filter(is_fatal).map(ToString::to_string) {
            server.stop(PATIENCE);
            return Err(Error::host(cause));
        }
        Ok(Some(server))
    }

    /// Takes a port over after an upgrade.
    #[cfg(feature = "daemon")]
    pub fn resume(
        &self,
        port: &PortHandle,
        spec: &PortSpec,
        saved: vuswitch_port_runtime::SavedServer,
        inherited: &mut vuswitch_port_runtime::InheritedFds,
    ) -> Result<PortServer, Error> {
        let attachment = &spec.attachment;
        let path = socket_path(attachment);
        let server = match self.device(spec)? {
            Some(device) => PortServer::reopen(port.clone(), device, saved, inherited),
            None => {
                PortServer::resume(port.clone(), path, self.protocol(port, attachment)?, spec.owner, saved, inherited)
            }
        };
        server.map_err(Error::host)
    }

    fn protocol(&self, port: &PortHandle, attachment: &Attachment) -> Result<Box<dyn SocketProtocol>, Error> {
        if attachment.kind == AttachmentKind::Stream {
            return Ok(Box::new(StreamProtocol));
        }
        if let Some(settings) = attachment.kind.vsock() {
            return self.vsock.protocol(settings, attachment.group);
        }
        let mapper: Box<dyn GuestMapper> = match attachment.strategy {
            StrategyName::Copy => vuswitch_strategy_copy::strategy(),
            StrategyName::Remap => {
                let swap_from = attachment.swap_from.unwrap_or(DEFAULT_SWAP_FROM);
                vuswitch_strategy_remap::strategy(port, swap_from, attachment.tenant.as_deref())
            }
            StrategyName::S2h => vuswitch_strategy_s2h::strategy(self.setter(attachment)?),
            StrategyName::Custom(name) => Box::new(InProcess(CustomMover::new(self.custom_strategies[name].clone()))),
        };
        Ok(Box::new(VhostUser { offer: attachment.offer, mapper }))
    }

    fn setter(&self, attachment: &Attachment) -> Result<InSetter, Error> {
        const NO_PROGRAM: &str = "this switch has no program that runs setters; name one with \
                                  `SwitchBuilder::setter_program`, or use setter=external";
        Ok(match attachment.setter {
            SetterHome::External => InSetter::External,
            setter => InSetter::Child {
                launcher: self.setters.clone().ok_or_else(|| Error::new(ErrorKind::Invalid, NO_PROGRAM))?,
                tenant: attachment.tenant.clone(),
                is_real_time: setter == SetterHome::Fifo,
            },
        })
    }

    fn child_command(&self, subcommand: &'static str) -> Result<GatewayCommand, Error> {
        const NO_PROGRAM: &str = "this switch has no program for the helpers of nat and netns: ports; name one with \
                                  `SwitchBuilder::setter_program`";
        let program = self.child_program.clone().ok_or_else(|| Error::new(ErrorKind::Invalid, NO_PROGRAM))?;
        Ok(Arc::new(move || child_command(&program, subcommand)))
    }

    fn device(&self, spec: &PortSpec) -> Result<Option<Box<dyn HostDevice>>, Error> {
        Ok(match &spec.attachment.kind {
            AttachmentKind::VhostUser
            | AttachmentKind::Stream
            | AttachmentKind::Vsock(_)
            | AttachmentKind::InProcess => None,
            &AttachmentKind::Shared { size } => {
                let path = socket_path(&spec.attachment).to_owned();
                Some(Box::new(IvshmemServer { path, group: spec.attachment.group, size }))
            }
            AttachmentKind::Tap { name, queues } => Some(Box::new(TapDevice::new(name.clone(), *queues))),
            AttachmentKind::Xdp(xdp) => Some(Box::new(xdp.clone())),
            AttachmentKind::Vxlan(tunnel) => Some(Box::new(*tunnel)),
            AttachmentKind::Netns(netns) => {
                let access = match netns.path.clone() {
                    Some(path) => NamespaceAccess::ByPath(path, self.child_command("make-tap")?),
                    None => NamespaceAccess::Handed(lock(&self.handed).take(), self.on_end_of_namespace.clone()),
                };
                let device = spec.tap_request().map(|request| NetnsDevice::new(access, request));
                device.transpose().map_err(Error::host)?.map(|it| Box::new(it) as _)
            }
            AttachmentKind::Nat(_) => {
                self.gateways.device(&spec.name, self.child_command("gateway")?).map(|it| Box::new(it) as _)
            }
        })
    }
}

pub fn child_command(program: &Path, subcommand: &str) -> Command {
    let mut command = Command::new(program);
    command.arg0("vuswitch").args([subcommand, "--child"]);
    command
}

pub fn endpoint(attachment: &Attachment) -> Result<Endpoint, Error> {
    let endpoint = match attachment.role {
        SocketRole::Listen => Endpoint::listen(socket_path(attachment), attachment.group),
        SocketRole::Connect => Endpoint::connect(socket_path(attachment)),
    };
    endpoint.map_err(Error::host)
}

/// The absolute path wherever it fits, since a program that embeds the switch may change its working directory.
fn socket_path(attachment: &Attachment) -> &Path {
    if SocketFile::check_length(&attachment.path).is_ok() { &attachment.path } else { attachment.socket_path() }
}

/// Whether this user may give a file to the group.
fn is_our_group(group: u32) -> bool {
    let mut groups = getgroups().unwrap_or_default().into_iter().chain([getegid()]);
    geteuid().is_root() || groups.any(|ours| ours.as_raw() == group)
}
