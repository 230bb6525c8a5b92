//! Debian's User-Mode Linux: Linux's own driver at native speed, for tests that need nothing of QEMU.
//!
//! Its guests have the shell and the tools of QEMU's, except `flood`. They lose a NIC for good when the switch hangs up.

use std::fs::File;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::sync::LazyLock;

use rustix::process::Signal;
use tempfile::TempDir;

use crate::downloads::{FolderOrError, made};
use crate::qemu::{ChildConsole, LinuxGuest, TestNic, UnixUser, VmmKind, image};

/// The shell is on the second serial port, as under QEMU. The kernel's messages go to standard error.
const KERNEL_OPTIONS: &str =
    "mem=128M initrd=initramfs uml_dir=. umid=uml quiet con=null con0=null,fd:2 ssl=null ssl1=fd:0,fd:1";

/// Builds the guests' image now, and not when the first of them starts.
pub fn prepare_image() {
    image_folder();
}

fn image_folder() -> &'static Path {
    static FOLDER: LazyLock<FolderOrError> = LazyLock::new(|| image::build("uml-guest", include_str!("build-image")));
    made(&FOLDER)
}

/// A guest that has yet to start.
pub struct UmlMachine {
    nics: Vec<TestNic>,
    user: UnixUser,
    arguments: Vec<String>,
}

impl UmlMachine {
    /// The NICs become `eth0`, `eth1` and so on. Only their sockets and addresses matter.
    pub fn new(nics: impl IntoIterator<Item = TestNic>) -> Self {
        let nics: Vec<_> = nics.into_iter().collect();
        let arguments = nics.iter().map(|nic| format!("virtio_uml.device={}:1", nic.socket().display())).collect();
        Self { nics, user: UnixUser::current(), arguments }
    }

    /// A machine whose NICs come from these arguments alone.
    pub fn described_by(arguments: Vec<String>) -> Self {
        Self { arguments, ..Self::new([]) }
    }

    pub fn run_by(self, user: UnixUser) -> Self {
        Self { user, ..self }
    }

    /// Boots it, and brings up its first NIC.
    pub fn boot(self) -> LinuxGuest {
        let folder = TempDir::with_prefix("vuswitch-guest-").expect("a temporary folder");
        // Another user may be unable to reach the target folder. Another process makes the copies, because a file that
        // this one has open for writing leaks into other tests' forks, and cannot be run meanwhile.
        let files = ["linux", "initramfs"].map(|name| image_folder().join(name));
        assert!(Command::new("install").args(files).arg(folder.path()).status().expect("install runs").success());
        self.user.take_over(folder.path());

        let mut linux = Command::new(folder.path().join("linux"));
        linux.args(KERNEL_OPTIONS.split(' ')).args(&self.arguments).current_dir(folder.path());
        // The guest's memory is a file in this folder.
        linux.env("TMPDIR", "/dev/shm");
        // Each of its processes is one of the host's, and they end together only as a group.
        linux.process_group(0).stderr(File::create(folder.path().join("kernel.log")).expect("the log opens"));
        // If the tests are interrupted, nobody kills the group, and the kernel has to end the others itself.
        let process = ChildConsole::spawn_with_death_signal(&mut linux, self.user, Signal::TERM);
        let guest = LinuxGuest::new(VmmKind::Uml, process, folder, self.nics);
        guest.await_boot();
        guest
    }
}
