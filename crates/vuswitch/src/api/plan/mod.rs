//! What must be done to get from the running ports to the wanted ones. It is a pure function.

#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::sync::Arc;

use super::port_set::PortSet;
use crate::keys::{AttachmentKind, PortSpec};

/// Ports, by name. Each is in at most one of the lists.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Plan {
    pub remove: Vec<String>,
    pub add: Vec<String>,
    /// Their keys change.
    pub change: Vec<String>,
    /// Their keys stay, but the other end of their wire, one of their mirrors or their gateway comes, goes or restarts.
    pub rewire: Vec<String>,
    /// Those of `change` whose socket or device must be closed, opened or both.
    pub restart: BTreeSet<String>,
    pub reserves_other_vlans: bool,
}

pub fn plan(running: &PortSet, wanted: &PortSet) -> Plan {
    let mut plan = Plan {
        remove: running.names().filter(|name| wanted.get(name).is_none()).map(str::to_owned).collect(),
        reserves_other_vlans: running.reserved_vlans != wanted.reserved_vlans,
        ..Plan::default()
    };
    let mut unchanged = Vec::new();
    for new in wanted.specs() {
        match running.get(&new.name) {
            None => plan.add.push(new.name.clone()),
            Some(old) if is_same(old, new) => unchanged.push(new),
            Some(old) => {
                plan.change.push(new.name.clone());
                if needs_restart(old, new) {
                    plan.restart.insert(new.name.clone());
                }
            }
        }
    }
    let old_wires = running.wires();
    let new_wires = wanted.wires();
    let old_mirrors = running.mirrors();
    let new_mirrors = wanted.mirrors();
    let old_gateways = running.gateways(&old_wires);
    let new_gateways = wanted.gateways(&new_wires);
    for spec in unchanged {
        let name = &*spec.name;
        let has_other_gateways = old_gateways.guarded_against(spec) != new_gateways.guarded_against(spec);
        let wire = new_wires.get(name);
        let mirrors = new_mirrors.get(name);
        let mut partners = wire.into_iter().flatten().chain(mirrors.into_iter().flatten());
        let partner_restarts = partners.any(|&partner| plan.restart.contains(partner));
        if partner_restarts || has_other_gateways || wire != old_wires.get(name) || mirrors != old_mirrors.get(name) {
            plan.rewire.push(name.to_owned());
        }
    }
    plan
}

fn needs_restart(old: &PortSpec, new: &PortSpec) -> bool {
    let has_server = new.attachment.kind != AttachmentKind::InProcess;
    has_server && (!old.attachment.can_become(&new.attachment) || old.is_plugged() != new.is_plugged())
}

/// Reports show the keys as they were typed, so that counts too.
fn is_same(old: &Arc<PortSpec>, new: &Arc<PortSpec>) -> bool {
    Arc::ptr_eq(old, new) || old == new && old.given.0 == new.given.0
}
