//! Why a port carries nothing, and what to do about it.

use std::collections::HashMap;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rustix::fs::Access;
use vuswitch_core::bridge::{AddressConflict, ConflictKind, PortRole};
use vuswitch_core::{DropReason, PortState, WarningKind};
use vuswitch_gateway::{GATEWAY_MACS, Gateway};
use vuswitch_host_ports::{FAR_END_CLOSED, OVER_PATH_MTU, STRANGER};
use vuswitch_port_runtime::lock;

use super::guest_nics::{GuestNics, key_passed_by};
use super::port_set::PortSet;
use super::reach::{self, Solitude};
use super::reports::PortSnapshot;
use super::rows::{Finding, NOBODY_CONNECTED};
use crate::keys::{AttachmentKind, LinkState, PortSpec, SocketRole, StrategyName, quoted};

/// A problem's name for programs, and its cause and remedy for people.
type Problem = (&'static str, String);

pub fn examine(ports: &PortSet, snapshots: &[PortSnapshot], conflicts: Vec<AddressConflict>) -> Vec<Finding> {
    let by_id: HashMap<_, _> = snapshots.iter().map(|it| (it.port.handle.id(), &it.spec)).collect();
    let conflicts: HashMap<_, _> = conflicts.into_iter().map(|it| (it.port, it)).collect();
    let rivals: HashMap<_, _> = reach::mixed_tenants(ports).into_iter().map(|[it, rival]| (&it.name, rival)).collect();
    let solitary = reach::solitary(ports);
    let wires = ports.wires();
    let (nics, networks) = (GuestNics::of(ports), ports.gateways(&wires));
    let mut of_gateways: HashMap<_, Vec<_>> = HashMap::new();
    for (port, problem, message) in snapshots.iter().flat_map(|it| &it.gateway).flat_map(Gateway::problems) {
        of_gateways.entry(port).or_default().push((problem, message));
    }
    let mut findings = Vec::new();
    for snapshot @ PortSnapshot { spec, port, report, .. } in snapshots {
        let mut problems = if spec.is_plugged() { connection(snapshot) } else { Vec::new() };
        if report.state == PortState::Up {
            problems.extend(traffic(snapshot));
        }
        problems.extend(settings(spec));
        problems.extend(of_gateways.remove(&spec.name).into_iter().flatten());
        if wires.get(&*spec.name) == Some(&None) && !spec.policy.is_mirror() {
            problems.push(("no_peer", missing_peer(spec)));
        }
        problems.extend(missing_mirrored(spec, ports));
        problems.extend(lanes(spec, nics.beside(spec), networks.serving(spec)));
        problems.extend(solitary.get(&*spec.name).map(solitude));
        problems.extend(rivals.get(&spec.name).map(|rival| ("mixed_tenants", reach::describe_mixed_tenants(rival))));
        problems
            .extend(conflicts.get(&port.handle.id()).and_then(|it| Some(conflict(it, spec, by_id.get(&it.other)?))));
        for (problem, message) in problems {
            findings.push(Finding { port: spec.name.clone(), problem: problem.to_owned(), message });
        }
    }
    let message =
        "it could not start, and the log says why; mend that and add it again, or reload if the config has it";
    let unstarted =
        |name: &String| Finding { port: name.clone(), problem: "not_started".into(), message: message.into() };
    findings.extend(ports.left_out.keys().map(unstarted));
    findings
}

fn missing_peer(spec: &PortSpec) -> String {
    if let Some(peer) = &spec.policy.peer {
        return format!("its peer {peer} does not exist; add that port, or change peer=");
    }
    format!(
        "the port that named it as its peer could not start, or is gone, so it exchanges nothing; add a port that names \
         it as its peer, or say where it belongs, as `vuswitch port set {} network=none` does for the default network",
        as_argument(&spec.name)
    )
}

fn lanes(spec: &PortSpec, nic: Option<&PortSpec>, gateway: Option<&str>) -> Option<Problem> {
    let address = std::net::Ipv4Addr::from(spec.attachment.kind.vsock().filter(|it| it.has_address())?.cid);
    let Some(nic) = nic else {
        let remedy = format!("give port {} lease=PORT:{address}, with the port of this guest's NIC", gateway?);
        return Some(("no_fixed_address", format!("another guest may get {address}, which is its CID; {remedy}")));
    };
    let (key, name) = (key_passed_by(nic, spec)?, &nic.name);
    let cause = format!(
        "its guest's NIC, port {name}, has {key}=, which lanes and RDMA would pass by, so all stays on the NIC"
    );
    Some(("lanes_off", format!("{cause}; remove that key, or this port's lanes= and rdma=")))
}

fn missing_mirrored(spec: &PortSpec, ports: &PortSet) -> Option<Problem> {
    let mut missing = spec.policy.mirrored.iter().filter(|name| ports.get(name).is_none());
    let first = quoted(missing.next()?);
    let others = match missing.count() {
        0 => String::new(),
        count => format!(", nor do {count} others"),
    };
    let message = format!("the port {first} that it mirrors does not exist{others}; add that port, or change mirror=");
    Some(("no_mirrored_port", message))
}

fn connection(snapshot @ PortSnapshot { spec, port, report, .. }: &PortSnapshot) -> Vec<Problem> {
    let name = &spec.name;
    let warning = port.handle.log().last_warning();
    let is_unshared = warning.as_ref().is_some_and(|warning| warning.kind == WarningKind::MemoryNotShared);
    let is_refused = warning.as_ref().is_some_and(|warning| warning.kind == WarningKind::WrongUser);
    let warning = warning.map(|warning| warning.text);
    if !spec.attachment.kind.has_socket() && spec.attachment.kind != AttachmentKind::InProcess {
        // A device's warnings are forgotten when their cause has passed.
        return warning.map(|warning| ("device_unusable", warning)).into_iter().collect();
    }
    let is_mute = report.ingress.frames == report.frames_before_connection;
    let unshared = warning.as_ref().filter(|_| is_unshared && is_mute);
    let problem = match (&report.state, unshared) {
        (_, Some(warning)) => ("memory_not_shared", warning.clone()),
        _ if report.is_stalled => {
            let remedy = "see that it is neither stopped nor starved of CPU time, or end it";
            ("setter_stalled", format!("its setter does not answer; {remedy}"))
        }
        (PortState::Up, _) => return Vec::new(),
        (PortState::Faulted(cause), _) => {
            ("ring_fault", format!("it was stopped by a fault ({cause}); reset the guest's NIC, or reconnect its VMM"))
        }
        (PortState::Connected, _) => {
            let driver = if spec.attachment.kind.has_frames() { "virtio-net" } else { "vmw_vsock_virtio_transport" };
            let remedy = warning.unwrap_or(format!("let the guest boot or resume, and load its {driver} driver"));
            ("driver_not_started", format!("a VMM is connected, but the guest's driver has not started; {remedy}"))
        }
        (PortState::Waiting, _) if is_refused => ("wrong_user", format!("it {}", warning.unwrap_or_default())),
        (PortState::Waiting, _) => {
            let last = warning.map(|warning| format!(" (the last connection: {warning})")).unwrap_or_default();
            let arguments = match as_argument(name) {
                word if name.starts_with('-') => format!("--for qemu {word}"),
                word => format!("{word} --for qemu"),
            };
            let remedy = format!("start a VMM with the flags from `vuswitch port show {arguments}`");
            let nobody = (NOBODY_CONNECTED, format!("nobody is connected{last}; {remedy}{}", who_may_connect(spec)));
            return socket(snapshot).into_iter().chain([nobody]).collect();
        }
    };
    vec![problem]
}

/// A port's name in a suggested command.
fn as_argument(name: &str) -> String {
    let word = crate::text::shell_word(name).unwrap_or_default();
    if name.starts_with('-') { format!("-- {word}") } else { word }
}

fn who_may_connect(spec: &PortSpec) -> &'static str {
    match (spec.attachment.role, spec.attachment.group) {
        _ if spec.owner.is_some() => ". It must run as the user that owner= names",
        (SocketRole::Listen, None) => ". Only the switch's user has permission to connect: for another, set group=",
        _ => "",
    }
}

fn socket(PortSnapshot { spec, port, .. }: &PortSnapshot) -> Option<Problem> {
    let path = &spec.attachment.path;
    let group = spec.attachment.group;
    let denied = |message| Some(("socket_permissions", message));
    if spec.attachment.role == SocketRole::Connect {
        let is_denied = rustix::fs::access(path, Access::WRITE_OK) == Err(rustix::io::Errno::ACCESS);
        let remedy = "let the switch's user write to it and enter its folder";
        return denied(format!("the switch has no permission to connect to {path:?}; {remedy}")).filter(|_| is_denied);
    }
    if lock(&port.server).as_ref().is_some_and(|server| server.has_lost_its_file()) {
        return Some((
            "socket_missing",
            format!("its socket {path:?} was removed or replaced; remove the port and add it again"),
        ));
    }
    let file = path.metadata().ok()?;
    let needed = if group.is_some() { 0o220 } else { 0o200 };
    if file.mode() & needed != needed || group.is_some_and(|group| group != file.gid()) {
        let mode = file.mode() & 0o777;
        return denied(format!(
            "the permissions of {path:?} were changed (mode {mode:o}); remove the port and add it again"
        ));
    }
    if let Some(owner) = spec.owner.filter(|&owner| owner != 0) {
        // The owner may be in a folder's group, or in its ACL, whose mask the group's bits then show.
        let bars_owner = |folder: &&Path| folder.metadata().is_ok_and(|it| it.uid() != owner && it.mode() & 0o011 == 0);
        let folder = path.ancestors().skip(1).find(bars_owner)?;
        return denied(format!("its owner has no permission to enter {folder:?}; let it, or put the socket elsewhere"));
    }
    let group = group?;
    let bars_group = |folder: &&Path| {
        folder.metadata().is_ok_and(|it| it.mode() & if it.gid() == group { 0o010 } else { 0o001 } == 0)
    };
    let folder = path.ancestors().skip(1).find(bars_group)?;
    denied(format!("its group has no permission to enter {folder:?}; let it, or put the socket elsewhere"))
}

fn traffic(PortSnapshot { spec, port, report, .. }: &PortSnapshot) -> Vec<Problem> {
    use DropReason::*;
    let recent = |reason| lock(&port.recent).count(report, reason);
    let mut problems = Vec::new();
    if let Some(stall) = port.handle.recent_stall() {
        let remedy = "keep the guest's memory in RAM, and see that its VMM does not cut large holes in it";
        problems.push((
            "slow_memory",
            format!("its memory made a worker wait for {stall:.0?}, so it was paused; {remedy}"),
        ));
    }
    let is_behind = report.backlog_frames > 0 && (report.egress.frames == 0 || recent(BacklogExpired.name()) > 0);
    if is_behind || report.is_out_of_buffers {
        let message = match spec.attachment.kind {
            AttachmentKind::VhostUser => {
                "its guest posts no receive buffers, or too few; bring its interface up, and see that the guest is \
                 neither paused nor overloaded"
            }
            _ => "what it leads to takes frames too slowly; see that it is neither paused nor overloaded",
        };
        problems.push(("no_receive_buffers", message.to_owned()));
    }
    if let Some(tunnel) = spec.attachment.kind.tunnel() {
        if let (frames @ 1.., Ok(mtu)) = (recent(OVER_PATH_MTU), tunnel.guest_mtu()) {
            let remedy = format!(
                "give the guests an MTU of {mtu}, and 4 less for each VLAN tag that crosses it, or raise that of the path between the hosts"
            );
            problems
                .push(("mtu", format!("{frames} recent frames were too long for the tunnel, and not TCP; {remedy}")));
        }
        if recent(FAR_END_CLOSED) > 0 {
            let (peer, port) = (tunnel.peer, tunnel.port);
            problems.push((
                FAR_END_CLOSED,
                format!("nothing listens on UDP port {port} of {peer}; start the tunnel there, or match port="),
            ));
        }
        if let datagrams @ 1.. = recent(STRANGER) {
            let cause = "came from an address or with a VNI that no tunnel has";
            problems.push((
                STRANGER,
                format!("{datagrams} recent datagrams {cause}; see that both ends agree on their addresses and vni="),
            ));
        }
    }
    let of_core = [
        (
            "wrong_vlan",
            WrongVlan,
            "had a VLAN tag, or lacked one, that the port does not allow",
            "match vlan= and trunk= to the guest",
        ),
        ("mtu", Oversize, "from its guest were longer than its MTU", "lower the guest's MTU, or raise mtu="),
        ("mtu", OverMtu, "for its guest were longer than its MTU", "lower the senders' MTU, or raise mtu="),
        (
            "mtu",
            BufferTooSmall,
            "did not fit its guest's buffers",
            "lower the senders' MTU, or turn on mergeable buffers",
        ),
        ("host_refused", HostRefused, "were refused by its device or peer", "see that it stays up"),
        (
            "source_not_allowed",
            SourceNotAllowed,
            "came from an address that it may not use",
            "match allow-mac= to the guest",
        ),
    ];
    let of_core = of_core.map(|(problem, reason, cause, remedy)| (problem, reason.name(), cause, remedy));
    let of_stages = vuswitch_stages::drop_advice().map(|it| (it.reason, it.reason, it.cause, it.remedy));
    for (problem, reason, cause, remedy) in of_core.into_iter().chain(of_stages) {
        // An uplink brings all of its network's VLANs, and `trunk=` is there to drop some.
        let is_meant = reason == WrongVlan.name() && spec.attachment.kind.side() == PortRole::Uplink;
        if let (frames @ 1.., false) = (recent(reason), is_meant) {
            problems.push((problem, format!("{frames} recent frames {cause}; {remedy}")));
        }
    }
    problems
}

fn settings(spec: &PortSpec) -> Vec<Problem> {
    let mut problems = Vec::new();
    if spec.policy.link != LinkState::Up {
        let link = spec.policy.link.name();
        let name = as_argument(&spec.name);
        problems.push(("link_down", format!("its link is {link}; run `vuswitch port set {name} link=up`")));
    }
    if spec.attachment.strategy == StrategyName::Remap
        && spec.attachment.kind.has_frames()
        && !vuswitch_strategy_remap::is_helper_loaded()
    {
        let remedy = "load it with `modprobe kvm-helper`, or use strategy=copy";
        problems
            .push(("no_remap_helper", format!("remap copies every frame, because its helper is not loaded; {remedy}")));
    }
    problems
}

fn solitude(solitude: &Solitude<'_>) -> Problem {
    let cause = match solitude {
        Solitude::Vlan => {
            return ("wrong_vlan", "no other port is in any of its VLANs; check its vlan= and trunk=".to_owned());
        }
        Solitude::Isolated => {
            "it is isolated, and so is every other port that it could reach; add one that is not".into()
        }
        Solitude::Network(nearest) => {
            let nearest = nearest.map_or("the default one".to_owned(), quoted);
            format!("no other port is in its network, and the nearest is {nearest}; check network=")
        }
    };
    ("reaches_nobody", format!("it can reach nobody: {cause}"))
}

fn conflict(&AddressConflict { kind, mac, .. }: &AddressConflict, spec: &PortSpec, other: &PortSpec) -> Problem {
    let other = &other.name;
    match kind {
        ConflictKind::AddressTaken
            if GATEWAY_MACS.contains(&mac) && spec.attachment.kind.side() == PortRole::Uplink =>
        {
            (
                "second_gateway",
                format!(
                    "another gateway lies behind it, which does not know the leases of port {other}; keep one of them, with \
                 serve=all"
                ),
            )
        }
        ConflictKind::AddressTaken if spec.attachment.kind.side() == PortRole::Uplink => (
            "duplicate_address",
            format!(
                "a machine behind it sends from {mac}, which port {other} owns, so those frames are dropped as \
                 address_taken; if the address is that machine's, run `vuswitch port set {} mac={mac}`",
                as_argument(&spec.name)
            ),
        ),
        ConflictKind::AddressTaken => (
            "duplicate_address",
            format!(
                "it sends from {mac}, which port {other} owns, so those frames are dropped as address_taken; give each \
                 NIC an address of its own. If both ports are one guest's bond, give them the same tenant=, or list \
                 the address in the mac= or allow-mac= of both"
            ),
        ),
        ConflictKind::Flapping => (
            "loop",
            format!("{mac} flaps between it and port {other}; look for a loop, or for two machines with that address"),
        ),
        ConflictKind::Loop => (
            "loop",
            format!(
                "it forms a loop with port {other}, as {mac} shows, so its flooding is stopped for a growing time; \
                 have its guest stop bridging them, or put them in different networks"
            ),
        ),
    }
}
