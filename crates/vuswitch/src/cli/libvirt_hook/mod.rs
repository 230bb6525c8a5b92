//! Gives a libvirt domain the ports that its metadata asks for, while it runs.
//!
//! The ports are called `libvirt/DOMAIN/N`. That name is the only record of whose they are, so it
//! lasts as long as the port does. A domain's name holds no slash, and is fixed while it runs.

mod metadata;

use std::io::{self, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::Args;
use roxmltree::Document;
use rustix::process::geteuid;
use serde::Deserialize;

use crate::control::{self, Request};
use crate::keys::quoted;
use metadata::WantedPort;

const LONGEST_XML: u64 = 32 << 20;

pub const EXAMPLES: &str = "\
Install dist/libvirt-hook as /etc/libvirt/hooks/qemu.d/vuswitch, and restart libvirtd.

Example, in a domain whose vhostuser interface has the same path:
  <metadata>
    <ports xmlns='urn:vuswitch:1'>
      <port path='/run/vuswitch/web.sock' group='kvm' mtu='1500'/>
    </ports>
  </metadata>";

#[derive(Args)]
pub struct HookArguments {
    /// The domain's name; its XML comes on standard input
    domain: String,
    /// What libvirt is doing, such as prepare or release
    operation: String,
    /// libvirt's other arguments, which are ignored
    rest: Vec<String>,
}

/// Prints nothing: on a migration or a restore, libvirt would take any output for the domain's new XML.
pub fn run(control: Option<&Path>, HookArguments { domain, operation, .. }: &HookArguments) -> Result<()> {
    let mut xml = String::new();
    io::stdin().take(LONGEST_XML).read_to_string(&mut xml).context("cannot read the domain's XML")?;
    // `prepare` follows `migrate` and `restore` too. Unlike them, it is always answered by a `release`.
    if !["prepare", "reconnect", "release"].contains(&operation.as_str()) {
        return Ok(());
    }
    let document = Document::parse(&xml).context("standard input must hold the domain's XML")?;
    if !metadata::concerns_us(&document) {
        return Ok(());
    }
    // A switch that root has started beside the service must not get the system's domains.
    let service = geteuid().is_root().then(control::service_path);
    let switch = SwitchClient(control.or(service.as_deref()));
    let listed = switch.ports()?;
    let own: Vec<_> = listed.iter().filter(|port| port.domain() == Some(domain)).collect();
    if operation == "release" {
        return own.iter().try_for_each(|port| switch.remove(port));
    }
    let mut wanted = metadata::ports(&document, &format!("libvirt/{domain}/"))?;
    if operation == "prepare" {
        // A crash of the host leaves ports behind, perhaps with other keys.
        own.into_iter().chain(stale_rivals(&listed, domain, &wanted)?).try_for_each(|port| switch.remove(port))?;
    } else {
        wanted.retain(|port| own.iter().all(|other| other.name != port.name));
    }
    wanted.iter().try_for_each(|port| switch.add(port))
}

#[derive(Deserialize)]
struct SwitchPort {
    name: String,
    socket: PathBuf,
    state: String,
}

impl SwitchPort {
    /// Whose it is, if it is the hook's.
    fn domain(&self) -> Option<&str> {
        let (domain, number) = self.name.strip_prefix("libvirt/")?.split_once('/')?;
        number.parse::<usize>().is_ok().then_some(domain)
    }
}

/// The ports of other domains that have a wanted socket and no longer run. Those stopped while the switch was down.
fn stale_rivals<'l>(listed: &'l [SwitchPort], domain: &str, wanted: &[WantedPort]) -> Result<Vec<&'l SwitchPort>> {
    let mut rivals = Vec::new();
    for port in listed.iter().filter(|port| wanted.iter().any(|wanted| port.socket == wanted.socket)) {
        let Some(rival) = port.domain().filter(|&owner| owner != domain) else { continue };
        let is_connected = listed.iter().any(|port| port.domain() == Some(rival) && port.state != "waiting");
        ensure!(
            !is_connected && !is_running(rival),
            "{:?} is the socket of port {}, whose domain runs; give this domain another path, or stop that one",
            port.socket,
            quoted(&port.name)
        );
        rivals.push(rival);
    }
    Ok(listed.iter().filter(|port| port.domain().is_some_and(|owner| rivals.contains(&owner))).collect())
}

/// A hook must not call libvirt, which waits for it. The driver keeps a status file for each domain that runs.
fn is_running(domain: &str) -> bool {
    let session = std::env::var_os("XDG_RUNTIME_DIR").map(|folder| Path::new(&folder).join("libvirt/qemu/run"));
    let mut folders = session.into_iter().chain(["/run/libvirt/qemu".into()]);
    folders.any(|folder| folder.join(format!("{domain}.xml")).exists())
}

/// Its control socket, or `None` for the user's default.
struct SwitchClient<'p>(Option<&'p Path>);

impl SwitchClient<'_> {
    fn ports(&self) -> Result<Vec<SwitchPort>> {
        Ok(serde_json::from_value(control::ask(self.0, &Request::Ports)?)?)
    }

    fn remove(&self, port: &SwitchPort) -> Result<()> {
        control::ask(self.0, &Request::PortRemove { name: port.name.clone() }).map(drop)
    }

    fn add(&self, port: &WantedPort) -> Result<()> {
        let add = |spec| control::ask(self.0, &Request::PortAdd { spec, directory: None }).map(drop);
        let Some(mac) = port.mac else { return add(port.spec.clone()) };
        match add(format!("{},mac={mac}", port.spec)) {
            // The switch still runs the release from before that key, which has no use for the address.
            Err(error) if error.to_string().contains(&format!("\"mac={mac}\": there is no such key")) => {
                add(port.spec.clone())
            }
            outcome => outcome,
        }
    }
}
