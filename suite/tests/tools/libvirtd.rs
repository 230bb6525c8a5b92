//! A session libvirtd with the hook installed, in namespaces of its own.

use std::fs::{self, File};
use std::path::PathBuf;
use std::process::Command;

use tempfile::TempDir;
use vuswitch_suite::qemu::{ChildConsole, GUEST_PATIENCE, UnixUser, show_on_failure};
use vuswitch_suite::{TestSwitch, binary, within};

use crate::support::{attempt, dist, succeed};

/// libvirt looks for hooks in /etc alone, and runs a session only for a user other than root.
/// The shell stays as process 1, because libvirt waits until someone has reaped each QEMU.
const START: &str = r#"
    mount --bind "$HOME/etc" /etc/libvirt
    unshare --map-user=65534 --map-group=65534 /usr/sbin/libvirtd &
    wait"#;

/// A domain that has no system to boot. `parts` holds its devices.
pub fn domain(name: &str, parts: &str) -> String {
    let os = "<os><type arch='x86_64' machine='pc'>hvm</type></os>";
    format!("<domain type='qemu'><name>{name}</name><memory unit='MiB'>16</memory>{os}{parts}</domain>")
}

pub struct Libvirtd {
    /// Its end is the end of the process namespace, and so of every QEMU.
    _daemon: ChildConsole,
    home: TempDir,
}

impl Libvirtd {
    /// `host` tells the two ends of a migration apart.
    pub fn start(switch: &TestSwitch, host: u8) -> Self {
        let home = TempDir::with_prefix("virt-").expect("a temporary folder");
        let write = |name: &str, text: &str| {
            let path = home.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        };
        write(
            "config/libvirt/libvirtd.conf",
            &format!("host_uuid = \"5a1e0000-0000-4000-8000-0000000000{host:02x}\"\n"),
        );
        write("config/libvirt/qemu.conf", "stdio_handler = \"file\"\nsecurity_driver = \"none\"\n");
        write("wrapper", &format!("#!/bin/sh\nexec {:?} --control {:?} \"$@\"\n", binary(), switch.control()));
        // Another process makes the programs: a file that this one writes leaks into forks, and cannot be run.
        let install = |from, to: &str| succeed(Command::new("install").arg("-D").arg(from).arg(home.path().join(to)));
        install(home.path().join("wrapper"), "bin/vuswitch");
        install(dist("libvirt-hook"), "etc/hooks/qemu.d/vuswitch");
        // libvirt probes each QEMU on its path, so it gets only one.
        for program in ["qemu-system-x86_64", "mount", "unshare"] {
            let path = succeed(Command::new("sh").args(["-c", "command -v $0", program]));
            std::os::unix::fs::symlink(path.trim_end(), home.path().join("bin").join(program)).unwrap();
        }

        let mut command = Command::new(home.path().join("bin/unshare"));
        command.args(["--map-root-user", "--net", "--pid", "--kill-child", "--mount-proc", "/bin/sh", "-ec", START]);
        command.env_clear().env("HOME", home.path()).env("XDG_RUNTIME_DIR", home.path());
        for (name, folder) in [("PATH", "bin"), ("XDG_CONFIG_HOME", "config"), ("XDG_CACHE_HOME", "cache")] {
            command.env(name, home.path().join(folder));
        }
        command.stderr(File::create(home.path().join("log")).unwrap());
        Self { _daemon: ChildConsole::spawn(&mut command, UnixUser::current()), home }
    }

    pub fn file(&self, name: &str) -> PathBuf {
        self.home.path().join(name)
    }

    /// Waits for the daemon's socket.
    pub fn uri(&self) -> String {
        let socket = self.file("libvirt/libvirt-sock");
        within(GUEST_PATIENCE, "libvirtd listens", || std::os::unix::net::UnixStream::connect(&socket).ok());
        format!("qemu+unix:///session?socket={}", socket.display())
    }

    pub fn virsh(&self, arguments: &[&str]) -> Result<String, String> {
        let mut virsh = Command::new("timeout");
        virsh.arg(GUEST_PATIENCE.as_secs().to_string()).args(["virsh", "--keepalive-interval=0", "-c", &self.uri()]);
        attempt(virsh.args(arguments).current_dir(self.home.path()).env("LIBVIRT_AUTOSTART", "0"))
    }

    pub fn create(&self, xml: &str) -> Result<String, String> {
        fs::write(self.file("domain.xml"), xml).unwrap();
        self.virsh(&["create", "--paused", "--validate", "domain.xml"])
    }
}

impl Drop for Libvirtd {
    fn drop(&mut self) {
        show_on_failure("libvirtd's log", &self.file("log"));
    }
}
