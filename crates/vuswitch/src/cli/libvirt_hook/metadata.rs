//! Reads the ports that a domain asks for. Whatever looks meant for us and is not understood is refused, because a
//! key that is passed over puts the guest on the wrong network.

use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use roxmltree::{Document, Node};
use vuswitch_core::MacAddr;
use vuswitch_keys::values;

use crate::keys::{ALLOW_MAC, ISOLATED, MAC, NAME, SOCKET, TRUNK, VLAN, normal_key, quoted};

const NAMESPACE: &str = "urn:vuswitch:1";
const FORM: &str =
    "write <ports xmlns='urn:vuswitch:1'> directly in <metadata>, with a <port path='...'/> for each socket";

/// Policy in an `<interface>` that libvirt does not apply to a vhost-user one, and the keys that take its place.
const IGNORED_BY_LIBVIRT: [(&str, &[&str]); 3] = [
    ("vlan", &[VLAN.info.name, TRUNK.info.name]),
    ("filterref", &[ALLOW_MAC.info.name]),
    ("port", &[ISOLATED.info.name]),
];

pub struct WantedPort {
    pub name: String,
    pub socket: PathBuf,
    /// Without `mac`.
    pub spec: String,
    /// The interface's address, unless the keys say otherwise.
    pub mac: Option<MacAddr>,
}

pub fn concerns_us(domain: &Document) -> bool {
    domain.descendants().any(looks_ours)
}

/// It has our namespace, or one that is mistyped or of another version, or our element's name and none.
fn looks_ours(node: Node) -> bool {
    let name = node.tag_name();
    let is_in_metadata = || node.parent().is_some_and(|parent| parent.has_tag_name("metadata"));
    match name.namespace().filter(|namespace| !namespace.is_empty()) {
        Some(namespace) => {
            let namespace = namespace.trim().to_ascii_lowercase();
            let is_near = namespace.len() < 2 * NAMESPACE.len() && strsim::osa_distance(&namespace, NAMESPACE) <= 2;
            let has_our_name = namespace.contains("vuswitch") && ["ports", "port"].contains(&name.name());
            is_near || has_our_name || namespace.starts_with("urn:vuswitch")
        }
        None => ["ports", "vuswitch"].contains(&name.name()) && is_in_metadata(),
    }
}

/// Each port's name is `prefix` and its number.
pub fn ports(domain: &Document, prefix: &str) -> Result<Vec<WantedPort>> {
    let root = domain.root_element();
    let mut outermost = domain.descendants().filter(|&it| looks_ours(it) && !it.ancestors().skip(1).any(looks_ours));
    let list = outermost.next().context(FORM)?;
    let is_in_place = children(root, "metadata").any(|metadata| list.parent() == Some(metadata));
    ensure!(list.has_tag_name((NAMESPACE, "ports")) && is_in_place, "{} is not understood; {FORM}", describe(list));
    if let Some(other) = outermost.next() {
        bail!("{} would be ignored; put every port in one <ports>", describe(other));
    }
    if let Some(key) = list.attributes().next() {
        bail!("<ports> takes no attribute; write {} on each <port>", quoted(key.name()));
    }
    let numbered = elements_only(list)?.enumerate().map(|(number, element)| {
        let name = format!("{prefix}{number}");
        port(&name, element, root).with_context(|| format!("port {}", quoted(&name)))
    });
    numbered.collect()
}

fn port(name: &str, port: Node, domain: Node) -> Result<WantedPort> {
    let path = port.attribute("path").filter(|path| port.has_tag_name("port") && path.starts_with('/'));
    let path = path.context("write it as <port path='...'/>, with the socket's absolute path")?;
    if let Some(child) = elements_only(port)?.next() {
        bail!("{} is not understood; write each key as an attribute, as in <port vlan='20' .../>", describe(child));
    }
    let (interface, source) = children(domain, "devices")
        .flat_map(|devices| children(devices, "interface"))
        .filter(|interface| interface.attribute("type") == Some("vhostuser"))
        .flat_map(|interface| children(interface, "source").map(move |source| (interface, source)))
        .find(|(_, source)| source.attribute("path") == Some(path))
        .with_context(|| format!("no vhostuser interface has the path {}; make the two agree", quoted(path)))?;
    let role = if source.attribute("mode") == Some("server") { "connect" } else { "listen" };

    let own_keys = [(NAME.info.name, name), (SOCKET.info.name, role)];
    let mut fields = vec![path.to_owned()];
    fields.extend(own_keys.map(|(key, value)| format!("{key}={value}")));
    for key in port.attributes().filter(|key| key.name() != "path") {
        ensure!(
            own_keys.iter().all(|&(own, _)| own != key.name()),
            "the hook sets {} itself; leave it out",
            key.name()
        );
        fields.push(format!("{}={}", key.name(), key.value()));
    }
    check_policy(interface, port)?;
    let spec = fields.iter().map(|field| field.replace(',', ",,")).collect::<Vec<_>>().join(",");
    Ok(WantedPort { name: name.to_owned(), socket: path.into(), spec, mac: address(interface, port) })
}

fn check_policy(interface: Node, port: Node) -> Result<()> {
    for (name, keys) in IGNORED_BY_LIBVIRT {
        let restricts = children(interface, name).any(|it| name != "port" || it.attribute("isolated") == Some("yes"));
        ensure!(
            !restricts || keys.iter().any(|key| value(port, key).is_some()),
            "libvirt does not apply <{name}> to a vhostuser interface; give the metadata's <port> the key {}",
            keys.join(" or ")
        );
    }
    Ok(())
}

/// A guest whose `allow-mac` leaves the interface's address out is meant to use another.
fn address(interface: Node, port: Node) -> Option<MacAddr> {
    let mac = values::mac_address(children(interface, "mac").next()?.attribute("address")?).ok()?;
    let allowed = values::items(value(port, ALLOW_MAC.info.name).unwrap_or_default());
    let allowed: Vec<_> = allowed.filter_map(|text| values::mac_address(text).ok()).collect();
    (value(port, MAC.info.name).is_none() && (allowed.is_empty() || allowed.contains(&mac))).then_some(mac)
}

fn value<'a>(port: Node<'a, '_>, key: &str) -> Option<&'a str> {
    port.attributes().find(|it| normal_key(it.name()) == key).map(|it| it.value())
}

/// The child elements, of an element that must hold no text.
fn elements_only<'a, 'x>(parent: Node<'a, 'x>) -> Result<impl Iterator<Item = Node<'a, 'x>>> {
    let mut texts = parent.children().filter(Node::is_text).filter_map(|node| node.text()).map(str::trim);
    if let Some(text) = texts.find(|text| !text.is_empty()) {
        bail!("the text {} is not understood; write each key as an attribute of a <port>", quoted(text));
    }
    Ok(parent.children().filter(Node::is_element))
}

fn describe(element: Node) -> String {
    let name = element.tag_name();
    format!("<{}> of the namespace {}", name.name(), quoted(name.namespace().unwrap_or_default()))
}

fn children<'a, 'x>(parent: Node<'a, 'x>, name: &'static str) -> impl Iterator<Item = Node<'a, 'x>> {
    parent.children().filter(move |child| child.has_tag_name(name))
}
