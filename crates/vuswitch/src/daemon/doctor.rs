//! Why a port carries nothing, and what to do about it.

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::Duration;

use rustix::fs::Access;
use vuswitch_core::{DropReason, Drops, PortReport, PortState, Tick, Traffic};

use super::Daemon;
use super::ports::Entry;
use crate::control::Finding;
use crate::spec::{Kind, PortSpec, SocketRole, StrategyName};

pub const PERIOD: Duration = Duration::from_secs(60);

/// Tells drops that are news from those that are history. News is at most two periods old, and came
/// after the port's settings last changed.
#[derive(Default)]
pub struct Recent {
    marks: [Traffic; 2],
}

fn both_ways(report: &PortReport) -> Traffic {
    let mut both = report.received;
    both.add(&report.sent);
    both
}

impl Recent {
    pub fn start_over(&mut self, report: &PortReport) {
        self.marks = [both_ways(report); 2];
    }

    /// Call once a period.
    pub fn age(&mut self, report: &PortReport) {
        self.marks = [self.marks[1], both_ways(report)];
    }
}

/// A problem's name for programs, and its cause and remedy for people.
type Problem = (&'static str, String);

pub fn examine(daemon: &Daemon) -> Vec<Finding> {
    let (mut findings, contested) = (Vec::new(), daemon.bridge.contested(Tick::now()));
    for (entry, report) in daemon.ports.reports() {
        let mut problems = connection(entry, &report);
        if report.state == PortState::Up {
            problems.extend(traffic(entry, &report, &both_ways(&report).since(&entry.recent.marks[0]).drops));
        }
        if daemon.ports.is_loose_end(&entry.spec.name) && entry.spec.partner(daemon.ports.specs()).is_none() {
            let message = "the port that names it as its peer could not start; see the log, or remove that port";
            problems.push(("no_peer", message.to_owned()));
        } else {
            problems.extend(settings(&entry.spec, daemon.ports.specs()));
        }
        for (mac, [_, rival]) in contested.iter().filter(|(_, [port, _])| *port == entry.port.id()) {
            let rival =
                daemon.ports.iter().find(|other| other.port.id() == *rival).map_or("?", |other| &other.spec.name);
            let message = format!(
                "its guest and that of port {rival} both use the address {mac}; give each NIC a mac= of its own"
            );
            problems.push(("duplicate_address", message));
        }
        let port = &entry.spec.name;
        findings.extend(problems.into_iter().map(|(problem, message)| Finding {
            port: port.clone(),
            problem: problem.to_owned(),
            message,
        }));
    }
    findings
}

fn connection(entry: &Entry, report: &PortReport) -> Vec<Problem> {
    let (name, warning) = (&entry.spec.name, entry.port.log().last_warning());
    if !entry.spec.attachment.kind.has_socket() {
        // A device's warnings are forgotten when their cause has passed.
        return warning.map(|warning| ("device_unusable", warning)).into_iter().collect();
    }
    // Only the side that maps the memory can see this, and under s2h its log line is all that we get.
    let unshared = warning.as_ref().filter(|warning| warning.contains("share=on") && report.received.frames == 0);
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
            let remedy = "let the guest boot or resume, and load its virtio-net driver";
            ("driver_not_started", format!("a VMM is connected, but the guest's driver has not started; {remedy}"))
        }
        (PortState::Waiting, _) => {
            let last = warning.map(|warning| format!(" (the last connection: {warning})")).unwrap_or_default();
            let remedy = match entry.spec.attachment.kind {
                Kind::Stream => format!("start QEMU with -netdev stream on {:?}", entry.spec.attachment.path),
                _ => format!("start a VMM with the flags from `vuswitch port show {name} --for qemu`"),
            };
            let nobody = ("nobody_connected", format!("nobody is connected{last}; {remedy}{}", who_may_connect(entry)));
            return socket(entry).into_iter().chain([nobody]).collect();
        }
    };
    vec![problem]
}

fn who_may_connect(Entry { spec, .. }: &Entry) -> &'static str {
    match (spec.attachment.role, spec.attachment.group) {
        (SocketRole::Listen, None) => ". Only the switch's user has permission to connect: for another, set group=",
        _ => "",
    }
}

fn socket(entry: &Entry) -> Option<Problem> {
    let (path, group) = (&entry.spec.attachment.path, entry.spec.attachment.group);
    let denied = |message| Some(("socket_permissions", message));
    if entry.spec.attachment.role == SocketRole::Connect {
        let is_denied = rustix::fs::access(path, Access::WRITE_OK) == Err(rustix::io::Errno::ACCESS);
        let remedy = "let the switch's user write to it and enter its folder";
        return denied(format!("the switch has no permission to connect to {path:?}; {remedy}")).filter(|_| is_denied);
    }
    if entry.server.as_ref().is_some_and(|server| server.has_lost_its_file()) {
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
    let group = group?;
    let bars_group = |folder: &&Path| {
        folder.metadata().is_ok_and(|it| it.mode() & if it.gid() == group { 0o010 } else { 0o001 } == 0)
    };
    let folder = path.ancestors().skip(1).find(bars_group)?;
    denied(format!("its group has no permission to enter {folder:?}; let it, or put the socket elsewhere"))
}

fn traffic(entry: &Entry, report: &PortReport, recent: &Drops) -> Vec<Problem> {
    use DropReason::*;
    let mut problems = Vec::new();
    let is_stuck = report.sent.frames == 0 && report.backlog_frames > 0;
    if recent.get(BacklogExpired) > 0 || is_stuck || entry.port.is_out_of_buffers() {
        let message = match entry.spec.attachment.kind {
            Kind::VhostUser => {
                "its guest posts no receive buffers, or too few; bring its interface up, and see that the guest is \
                 neither paused nor overloaded"
            }
            _ => "what it leads to takes frames too slowly; see that it is neither paused nor overloaded",
        };
        problems.push(("no_receive_buffers", message.to_owned()));
    }
    for (problem, reason, cause, remedy) in [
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
    ] {
        if let frames @ 1.. = recent.get(reason) {
            problems.push((problem, format!("{frames} recent frames {cause}; {remedy}")));
        }
    }
    problems
}

fn settings<'a>(spec: &'a PortSpec, all: impl Iterator<Item = &'a PortSpec> + Clone) -> Vec<Problem> {
    let (name, policy, mut problems) = (&spec.name, &spec.policy, Vec::new());
    if policy.is_down {
        problems.push(("link_down", format!("its link is down; run `vuswitch port set {name} link=up`")));
    }
    if spec.attachment.strategy == StrategyName::Remap && !vuswitch_strategy_remap::is_helper_loaded() {
        let remedy = "load it with `modprobe kvm-helper`, or use strategy=copy";
        problems
            .push(("no_remap_helper", format!("remap copies every frame, because its helper is not loaded; {remedy}")));
    }
    if let Some(partner) = spec.partner(all.clone()) {
        if !all.clone().any(|other| other.name == partner) {
            problems.push(("no_peer", format!("its peer {partner} does not exist; add that port, or change peer=")));
        }
        return problems;
    }
    let is_neighbour = |other: &&PortSpec| other.name != *name && other.policy.network == policy.network;
    let mut neighbours = all.clone().filter(is_neighbour).peekable();
    if !policy.has_vlans() {
        if let Some(other) = neighbours.find(|other| other.policy.has_vlans()) {
            let message = format!(
                "it has no VLAN keys, so it sees every VLAN, that of port {} too; give it vlan= or trunk=",
                other.name
            );
            problems.push(("sees_every_vlan", message));
        }
    } else if neighbours.peek().is_some() && !neighbours.any(|other| shares_a_vlan(spec, other)) {
        problems.push(("wrong_vlan", "no other port is in any of its VLANs; check its vlan= and trunk=".to_owned()));
    }
    problems
}

fn shares_a_vlan(ours: &PortSpec, theirs: &PortSpec) -> bool {
    let ranges =
        |spec: &PortSpec| spec.policy.trunk.clone().into_iter().chain(spec.policy.vlan.map(|vlan| vlan..=vlan));
    !theirs.policy.has_vlans()
        || ranges(ours).any(|a| ranges(theirs).any(|b| a.start() <= b.end() && b.start() <= a.end()))
}
