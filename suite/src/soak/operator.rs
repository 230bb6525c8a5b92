//! The soak's commands to the daemon, from several threads.

use std::sync::RwLock;

use crate::{TestPortRow, TestSwitch, eventually_some};

pub struct SoakOperator<'a> {
    pub switch: &'a TestSwitch,
    /// An upgrade hangs up on the commands that wait behind it. Guests are not held back.
    upgrading: RwLock<()>,
}

impl<'a> SoakOperator<'a> {
    pub fn new(switch: &'a TestSwitch) -> Self {
        Self { switch, upgrading: RwLock::new(()) }
    }

    fn between_upgrades<T>(&self, command: impl FnOnce(&TestSwitch) -> T) -> T {
        let _shared = self.upgrading.read().expect("no upgrade has failed");
        command(self.switch)
    }

    pub fn upgrade(&self) {
        let _alone = self.upgrading.write().expect("no upgrade has failed");
        self.switch.succeed(&["upgrade"]);
    }

    pub fn command(&self, arguments: &[&str]) {
        self.between_upgrades(|switch| switch.succeed(arguments));
    }

    pub fn add_port(&self, name: &str, keys: &str) {
        let spec = format!("{},{keys}", self.switch.socket(name).display());
        self.command(&["port", "add", &spec]);
    }

    pub fn remove_port(&self, name: &str) {
        self.command(&["port", "remove", name]);
    }

    /// Two rows of one listing.
    pub fn ports(&self, names: &[String; 2]) -> [TestPortRow; 2] {
        let ports = self.between_upgrades(TestSwitch::ports);
        names.each_ref().map(|name| ports.iter().find(|port| port.name == *name).expect("the port is listed").clone())
    }

    #[track_caller]
    pub fn wait_for_ports(
        &self,
        names: &[String; 2],
        what: &str,
        holds: impl Fn(&[TestPortRow; 2]) -> bool,
    ) -> [TestPortRow; 2] {
        eventually_some(&format!("of the ports {names:?}, {what}"), || Some(self.ports(names)).filter(&holds))
    }
}
