//! The keys of a port: what each is called, and what it sets.

use anyhow::{Result, bail};
use vuswitch_core::{MacAddr, Priority};

use super::{PortSpec, SetterHome, SocketRole, policy, values};

/// Each key, with an example of its values and its meaning.
const KEYS: [(&str, &str, &str); 24] = [
    ("name", "NAME", "default: the file name without .sock, or the interface's"),
    ("strategy", "copy|remap|s2h", "how frames reach this guest"),
    ("swap-from", "BYTES", "the shortest frame that remap swaps (default: 1024)"),
    ("tenant", "NAME", "ports that trust each other"),
    ("setter", "child|fifo|external", "where s2h runs the guest's setter (default: child)"),
    ("socket", "listen|connect", "what the switch does (default: listen)"),
    ("group", "GROUP", "who else may connect to the socket"),
    ("mtu", "BYTES|auto", "default: what the VMM names, or else 9000"),
    ("disable", "packed+uso", "features not to offer"),
    ("link", "up|down|unplugged", "down cuts the port's traffic; unplugged also hangs up on its VMM"),
    ("network", "NAME", "a broadcast domain of its own"),
    ("peer", "NAME", "a wire: the two ports exchange every frame, with nobody else"),
    ("vlan", "10", "the untagged VLAN"),
    ("trunk", "20+30-40|all", "the tagged VLANs"),
    ("mac", "ADDRESS", "the guest's address, which the port owns (default: from the path)"),
    ("allow-mac", "A+B", "the only source addresses that the port may use"),
    ("isolated", "on|off", "exchange no frames with other isolated ports"),
    ("send-rate", "100mbit|10kpps|off", "limit on what the port sends"),
    ("priority", "high|normal|low", "scheduling class"),
    ("worker", "N|auto", "the worker that reads the port"),
    ("direct", "on|off", "on a wire, read a TAP's frames straight into the guest (default: off)"),
    ("queues", "N", "tap: how many queues to use (default: 1)"),
    ("force", "on|off", "xdp: take an interface that the host uses"),
    ("forward", "2222:22+udp:5353:53", "nat: [udp:][HOST_ADDRESS:]PORT:[GUEST_ADDRESS:]PORT"),
];

pub fn keys_help() -> String {
    KEYS.iter().fold("Keys:".to_owned(), |help, (key, values, meaning)| {
        format!("{help}\n  {:30}{meaning}", format!("{key}={values}"))
    })
}

pub fn key_names() -> impl Iterator<Item = &'static str> + Clone {
    KEYS.into_iter().map(|(key, ..)| key)
}

/// A key as people type it, in the form in which it is known.
pub fn normal_key(key: &str) -> String {
    key.trim().to_ascii_lowercase().replace('_', "-")
}

/// The complaint about a key that is none of `known`.
pub fn no_such_key<'a>(key: &str, known: impl Iterator<Item = &'a str> + Clone) -> String {
    let key: String = key.chars().take(40).collect();
    // The first measure favours a common start, and the second forgives two letters that are swapped.
    let measures = [strsim::jaro_winkler, strsim::normalized_damerau_levenshtein];
    let likeness = |known: &&str| measures.map(|measure| (measure(&key, known) * 1000.0) as u32).iter().sum::<u32>();
    let nearest = known.clone().max_by_key(likeness).unwrap_or_default();
    format!("there is no such key; the nearest is {nearest} (the keys are {})", known.collect::<Vec<_>>().join(", "))
}

impl PortSpec {
    /// Sets one key, which is in its normal form. Afterwards, `check` the whole.
    pub fn set(&mut self, key: &str, value: &str) -> Result<()> {
        let (Self { name, attachment, settings, policy, .. }, value) = (&mut *self, value.trim());
        // Keys that have no value by default are cleared like this.
        let some = Some(value).filter(|value| !value.is_empty() && !value.eq_ignore_ascii_case("none"));
        attachment.kind.check_key(key)?;
        match key {
            "name" => *name = values::name(value)?,
            "strategy" => attachment.strategy = values::variant(value)?,
            "swap-from" => attachment.swap_from = values::number_or_auto(value, 0..=u16::MAX)?,
            "tenant" => attachment.tenant = some.map(values::name).transpose()?,
            "setter" => {
                use SetterHome::{Child, External, Fifo};
                attachment.setter = values::choice(value, &[("child", Child), ("fifo", Fifo), ("external", External)])?;
            }
            "socket" => {
                use SocketRole::{Connect, Listen};
                attachment.role = values::choice(value, &[("listen", Listen), ("connect", Connect)])?;
            }
            "group" => attachment.group = some.map(values::group).transpose()?,
            "disable" => attachment.offer = values::offer(value)?,
            "mtu" => settings.mtu = values::number_or_auto(value, 68..=u16::MAX)?,
            "link" => policy.link = policy::link(value)?,
            "direct" => settings.is_direct = values::switch(value, ["on", "off"])?,
            "network" => policy.network = some.map(values::name).transpose()?,
            "peer" => policy.peer = some.map(values::name).transpose()?,
            "vlan" => policy.vlan = some.map(policy::vlan).transpose()?,
            "trunk" => policy.trunk = policy::trunk(some.unwrap_or_default())?,
            "mac" => policy.mac = some.map(policy::address).transpose()?,
            "allow-mac" => policy.allowed_sources = policy::addresses(some.unwrap_or_default())?,
            "isolated" => policy.is_isolated = values::switch(value, ["on", "off"])?,
            "send-rate" => settings.send_rate = values::rate(value)?,
            "priority" => {
                use Priority::{High, Low, Normal};
                settings.priority = values::choice(value, &[("high", High), ("normal", Normal), ("low", Low)])?;
            }
            "worker" => settings.worker = values::number_or_auto(value, 0..=255)?,
            "queues" | "force" | "forward" => attachment.kind.set_own_key(value)?,
            _ => bail!(no_such_key(key, key_names())),
        }
        // Other commands pass these addresses on, so they are kept in the one form that every program reads.
        let join = |addresses: &[MacAddr]| addresses.iter().map(ToString::to_string).collect::<Vec<_>>().join("+");
        let text = match (key, some) {
            ("allow-mac", Some(_)) => join(&policy.allowed_sources),
            ("mac", Some(_)) => join(policy.mac.as_slice()),
            _ => value.to_owned(),
        };
        self.given.0.insert(key.to_owned(), text);
        Ok(())
    }
}
