//! A guest's hardware, as QEMU's command line.

use std::fs::{self, File};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;

use super::{ChildConsole, LinuxGuest, TestNic, UnixUser, VmmKind, image};
use crate::qemu_10;

/// When memory is a multiple of 256 KiB, QEMU 7.2 loses an emulated CPU's own writes during a migration.
pub const MEMORY_BYTES: u64 = (192 << 20) + 8192;
/// On a busy host the kernel fails the check of its timer and panics, measures its TSC's rate several times too low,
/// and takes being descheduled for a lockup.
const KERNEL_OPTIONS: &str =
    "console=ttyS0 quiet panic=-1 no_timer_check tsc=unstable nosoftlockup mitigations=off cryptomgr.notests";

/// A guest that has yet to start.
pub struct QemuMachine {
    nics: Vec<TestNic>,
    user: UnixUser,
    /// `None` if the arguments set up the memory.
    shares_memory: Option<bool>,
    arguments: Vec<String>,
    programs: Vec<PathBuf>,
    has_tools: bool,
    is_qemu_10: bool,
}

impl QemuMachine {
    /// The NICs become `eth0`, `eth1` and so on.
    pub fn new(nics: impl IntoIterator<Item = TestNic>) -> Self {
        Self {
            nics: nics.into_iter().collect(),
            user: UnixUser::current(),
            shares_memory: Some(true),
            arguments: Vec::new(),
            programs: Vec::new(),
            has_tools: false,
            is_qemu_10: false,
        }
    }

    /// A machine whose memory and NICs come from these arguments alone.
    pub fn described_by(arguments: &[&str]) -> Self {
        Self { shares_memory: None, ..Self::new([]).arguments(arguments) }
    }

    /// Runs it on QEMU 10, with MSI-X, and not on the installed QEMU.
    pub fn on_qemu_10(self) -> Self {
        Self { is_qemu_10: true, ..self }
    }

    pub fn run_by(self, user: UnixUser) -> Self {
        Self { user, ..self }
    }

    pub fn with_private_memory(self) -> Self {
        Self { shares_memory: Some(false), ..self }
    }

    /// Adds to QEMU's command line.
    pub fn arguments(mut self, arguments: &[&str]) -> Self {
        self.arguments.extend(arguments.iter().map(|&argument| argument.to_owned()));
        self
    }

    /// Gives it Debian's full kernel, more memory, real programs and `vuswitch-guest`.
    pub fn with_tools(self) -> Self {
        Self { programs: crate::binary::guest_tools().to_vec(), has_tools: true, ..self }
    }

    /// Puts a Rust program of this workspace on the guest's `PATH`.
    pub fn with_program(self, program: PathBuf) -> Self {
        Self { programs: vec![program], ..self }
    }

    /// Starts QEMU, without waiting for the guest.
    pub fn launch(self) -> LinuxGuest {
        let folder = TempDir::with_prefix("vuswitch-guest-").expect("a temporary folder");
        // Another user may be unable to reach the target folder.
        for name in ["vmlinuz", "initramfs"] {
            let copy = folder.path().join(name);
            fs::copy(if self.has_tools { image::full_folder() } else { image::folder() }.join(name), &copy)
                .expect("the image can be copied");
            fs::set_permissions(copy, fs::Permissions::from_mode(0o644)).expect("the copy is ours");
        }
        if !self.programs.is_empty() {
            image::add_programs(folder.path(), &self.programs);
        }
        self.user.take_over(folder.path());
        let qemu = ChildConsole::spawn(&mut self.command(folder.path()), self.user);
        LinuxGuest::new(VmmKind::Qemu, qemu, folder, self.nics)
    }

    fn command(&self, folder: &Path) -> Command {
        let mut qemu = if self.is_qemu_10 { qemu_10() } else { Command::new("qemu-system-x86_64") };
        qemu.current_dir(folder).stderr(File::create(folder.join("qemu.log")).expect("the log opens"));
        qemu.args(["-accel", "tcg", "-nodefaults", "-no-user-config", "-no-reboot", "-display", "none"]);
        if let Some(shares) = self.shares_memory {
            let bytes = if self.has_tools { 512 << 20 } else { MEMORY_BYTES };
            let share = if shares { "on" } else { "off" };
            qemu.args(["-machine", "pc,memory-backend=ram", "-m", &format!("{bytes}B")]);
            qemu.args(["-object", &format!("memory-backend-memfd,id=ram,size={bytes},share={share}")]);
        }
        qemu.args(["-kernel", "vmlinuz", "-initrd", "initramfs", "-append", KERNEL_OPTIONS]);
        qemu.args(["-serial", "file:kernel.log", "-serial", "stdio", "-qmp", "unix:monitor,server=on,wait=off"]);
        for (id, nic) in self.nics.iter().enumerate() {
            nic.add_to(&mut qemu, id, self.is_qemu_10);
        }
        qemu.args(&self.arguments);
        qemu
    }
}
