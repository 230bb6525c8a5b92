//! Gives a libvirt domain the ports that its metadata asks for, while it runs.
//!
//! The ports are called `libvirt/DOMAIN/N`. That name is the only record of whose they are, so it
//! lasts as long as the port does. A domain's name holds no slash, and is fixed while it runs.

use std::io::{self, Read};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use clap::Args;
use roxmltree::{Document, Node};
use serde_json::Value;

use crate::control::{self, Request};
use crate::spec::quoted;

const NAMESPACE: &str = "urn:vuswitch:1";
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
pub struct Hook {
    /// The domain's name; its XML comes on standard input
    domain: String,
    /// What libvirt is doing, such as prepare or release
    operation: String,
    /// libvirt's other arguments, which are ignored
    rest: Vec<String>,
}

/// Prints nothing: on a migration or a restore, libvirt would take any output for the domain's new XML.
pub fn run(control: Option<&Path>, Hook { domain, operation, .. }: &Hook) -> Result<()> {
    let mut xml = String::new();
    io::stdin().take(LONGEST_XML).read_to_string(&mut xml).context("cannot read the domain's XML")?;
    // `prepare` follows `migrate` and `restore` too. Unlike them, it is always answered by a `release`.
    if !["prepare", "reconnect", "release"].contains(&operation.as_str()) {
        return Ok(());
    }
    let document = Document::parse(&xml).context("standard input must hold the domain's XML")?;
    let root = document.root_element();
    let mut metadata = children(root, "metadata").flat_map(|it| it.children());
    let Some(wanted) = metadata.find(|it| it.tag_name().namespace() == Some(NAMESPACE)) else { return Ok(()) };

    let prefix = format!("libvirt/{domain}/");
    let existing = ports_under(control, &prefix)?;
    let remove = |name: &String| control::ask(control, &Request::PortRemove { name: name.clone() }).map(drop);
    if operation == "release" {
        return existing.iter().try_for_each(remove);
    }
    ensure!(wanted.has_tag_name("ports"), "the metadata's element must be <ports>, with a <port> for each socket");
    let specs = wanted.children().filter(Node::is_element).enumerate().map(|(number, port)| {
        let name = format!("{prefix}{number}");
        spec(&name, port, root).with_context(|| format!("port {}", quoted(&name))).map(|spec| (name, spec))
    });
    let mut specs = specs.collect::<Result<Vec<_>>>()?;
    if operation == "prepare" {
        // A crash of the host leaves ports behind, perhaps with other keys.
        existing.iter().try_for_each(remove)?;
    } else {
        specs.retain(|(name, _)| !existing.contains(name));
    }
    let add = |(_, spec)| control::ask(control, &Request::PortAdd { spec, directory: None }).map(drop);
    specs.into_iter().try_for_each(add)
}

fn ports_under(control: Option<&Path>, prefix: &str) -> Result<Vec<String>> {
    let ports: Vec<Value> = serde_json::from_value(control::ask(control, &Request::Ports)?)?;
    let is_ours = |name: &&str| name.strip_prefix(prefix).is_some_and(|number| number.parse::<usize>().is_ok());
    Ok(ports.iter().filter_map(|port| port["name"].as_str()).filter(is_ours).map(str::to_owned).collect())
}

fn spec(name: &str, port: Node, domain: Node) -> Result<String> {
    let path = port.attribute("path").filter(|path| port.has_tag_name("port") && path.starts_with('/'));
    let path = path.context("write it as <port path='...'/>, with the socket's absolute path")?;
    let source = children(domain, "devices")
        .flat_map(|devices| children(devices, "interface"))
        .filter(|interface| interface.attribute("type") == Some("vhostuser"))
        .flat_map(|interface| children(interface, "source"))
        .find(|source| source.attribute("path") == Some(path))
        .with_context(|| format!("no vhostuser interface has the path {}; make the two agree", quoted(path)))?;
    let role = if source.attribute("mode") == Some("server") { "connect" } else { "listen" };

    let mut fields = vec![path.to_owned(), format!("name={name}"), format!("socket={role}")];
    for key in port.attributes().filter(|key| key.name() != "path") {
        ensure!(!["name", "socket"].contains(&key.name()), "the hook sets {} itself; leave it out", key.name());
        fields.push(format!("{}={}", key.name(), key.value()));
    }
    Ok(fields.iter().map(|field| field.replace(',', ",,")).collect::<Vec<_>>().join(","))
}

fn children<'a, 'x>(parent: Node<'a, 'x>, name: &'static str) -> impl Iterator<Item = Node<'a, 'x>> {
    parent.children().filter(move |child| child.has_tag_name(name))
}
