//! The emulated host: its files, its steps and its one boot.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use tempfile::TempDir;

use crate::kernel::KVM_MODULES;
use crate::{DebianKernel, Transcript, helper_source, host, module};

/// Stall detectors are off because a busy real host trips them; the deadline catches real hangs.
/// Debian zeroes every new page by default, which would hide a module that did not.
/// The second processor starts late, once the kernel has patched itself: see `keep_vm.c`.
const COMMAND_LINE: &str = "console=ttyS0 loglevel=5 panic=-1 oops=panic nosoftlockup rcupdate.rcu_cpu_stall_suppress=1 no_timer_check \
     init_on_alloc=0 maxcpus=1";

/// A two-processor host with busybox and KVM, which runs shell steps in order and powers off.
///
/// A step may call `load_helper` and `load_kvm`, each with the module's parameters, `unload MODULE` and `unload_kvm`.
pub struct EmulatedHost<'k> {
    kernel: &'k DebianKernel,
    dir: TempDir,
    steps: Vec<(String, String)>,
    shared: Vec<PathBuf>,
    deadline: Duration,
}

impl<'k> EmulatedHost<'k> {
    /// Builds the helper for `kernel` if its source changed, with `-Werror` and sparse.
    pub fn new(kernel: &'k DebianKernel) -> Result<Self> {
        let machine = Self::without_helper(kernel)?;
        let built = module::build(kernel)?;
        for name in ["helper", "helper-without-flush"] {
            machine.add_file(&format!("/modules/{name}.ko"), &built.join(format!("{name}.ko")))?;
        }
        Ok(machine)
    }

    /// A machine whose steps do not call `load_helper`.
    pub fn without_helper(kernel: &'k DebianKernel) -> Result<Self> {
        let dir = TempDir::new_in(&kernel.cache)?;
        let (steps, shared) = Default::default();
        let machine = EmulatedHost { kernel, dir, steps, shared, deadline: Duration::from_secs(600) };

        machine.add_with_libraries("/bin/busybox", Path::new("/bin/busybox"))?;
        machine.add_script("/init", include_str!("init.sh"))?;
        machine.add_script("/bin/run_steps", include_str!("run_steps.sh"))?;
        machine.add_script("/bin/load_helper", include_str!("load_helper.sh"))?;
        machine.add_script("/bin/load_kvm", include_str!("load_kvm.sh"))?;
        machine.add_script("/bin/unload", include_str!("unload.sh"))?;
        machine.add_script("/bin/unload_kvm", include_str!("unload_kvm.sh"))?;
        machine.add_c_program("keep_vm", &[concat!(env!("CARGO_MANIFEST_DIR"), "/src/keep_vm.c")])?;
        machine.add_modules("/modules", &KVM_MODULES)?;
        Ok(machine)
    }

    /// A machine with one processor that boots the real host's Debian under systemd, with none of its own services.
    /// The steps run with Debian's programs, and find what `add_file` put in `/opt`. What they change is forgotten.
    /// The helper is loaded, and there is no `/dev/kvm`.
    pub fn with_systemd(kernel: &'k DebianKernel) -> Result<Self> {
        let mut machine = Self::new(kernel)?;
        machine.add_script("/bin/boot_systemd", include_str!("boot_systemd.sh"))?;
        ["/usr", "/etc", "/var/lib/dpkg"].into_iter().try_for_each(|folder| machine.share(folder.as_ref()))?;
        Ok(machine)
    }

    /// Shows a folder of the real host, read-only, at its own path under `/host`. It also loads the drivers in
    /// `/drivers`, among them those of TAP devices and virtio NICs.
    pub fn share(&mut self, folder: &Path) -> Result<()> {
        let drivers = self.kernel.series.drivers();
        ensure!(
            !drivers.is_empty(),
            "Linux {} was fetched without the drivers for shared folders",
            self.kernel.release
        );
        self.add_modules("/drivers", drivers)?;
        self.shared.push(folder.to_owned());
        let list: String = self.shared.iter().map(|folder| format!("{}\n", folder.display())).collect();
        Ok(fs::write(self.staged("/shared")?, list)?)
    }

    fn add_modules(&self, folder: &str, names: &[&str]) -> Result<()> {
        fs::write(self.staged(&format!("{folder}/order"))?, names.join("\n"))?;
        let add = |name| self.add_file(&format!("{folder}/{name}.ko"), &self.kernel.dir.join(format!("{name}.ko")));
        names.iter().try_for_each(add)
    }

    /// Copies `source` to the absolute `path` in the machine.
    pub fn add_file(&self, path: &str, source: &Path) -> Result<()> {
        fs::copy(source, self.staged(path)?).with_context(|| format!("cannot copy {}", source.display()))?;
        Ok(())
    }

    /// Puts a program on the machine's `PATH`, with the shared libraries that it is linked to.
    pub fn add_program(&self, program: &Path) -> Result<()> {
        let name = program.file_name().context("a program needs a file name")?;
        self.add_with_libraries(&format!("/usr/local/bin/{}", name.display()), program)
    }

    /// Compiles C sources into a program on the machine's `PATH`. They may include `<kvm_helper.h>`.
    pub fn add_c_program(&self, name: &str, sources: &[impl AsRef<OsStr>]) -> Result<()> {
        const CHECK: &str =
            r#"sparse -Wsparse-error -multiarch-dir "$(gcc -print-multiarch)" -D_GNU_SOURCE -Iuapi "$1""#;
        for source in sources {
            host::script(&helper_source(), CHECK, &[&source.as_ref().to_string_lossy()])?;
        }
        let mut gcc = Command::new("gcc");
        gcc.args(["-static", "-pthread", "-O1", "-Wall", "-Wextra", "-Werror", "-D_GNU_SOURCE", "-I"]);
        gcc.arg(helper_source().join("uapi")).arg("-o").arg(self.staged(&format!("/usr/local/bin/{name}"))?);
        host::run(gcc.args(sources)).map(drop)
    }

    /// Builds the guests' firmware as `/guest.rom`.
    pub fn add_guest_rom(&self) -> Result<()> {
        const BUILD: &str = r#"sparse -m32 -Wsparse-error -ffreestanding guest.c
            gcc -m32 -O2 -Wall -Wextra -Werror -ffreestanding -fno-pic -fno-stack-protector \
            -mgeneral-regs-only -nostdlib -static -Wl,-T,rom.ld,--oformat=binary,--build-id=none start.S guest.c -o "$1""#;
        let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("rom");
        host::script(&source, BUILD, &[&self.staged("/guest.rom")?.to_string_lossy()]).map(drop)
    }

    /// Adds a script for `sh -e`. Later steps run even if it fails.
    pub fn step(&mut self, name: &str, script: &str) {
        self.steps.push((name.to_owned(), script.to_owned()));
    }

    /// Sets how long the machine may run; the default is ten minutes.
    pub fn deadline(&mut self, deadline: Duration) {
        self.deadline = deadline;
    }

    /// Boots and runs the steps. Machines take turns, as each keeps two processors busy.
    pub fn run(self) -> Result<Transcript> {
        for (index, (_, script)) in self.steps.iter().enumerate() {
            self.add_script(&format!("/steps/{index:04}"), script)?;
        }
        let dir = self.dir.path();
        host::script(dir, "cd root; find . | cpio --quiet -o -H newc -R 0:0 >../initramfs", &[])?;

        let _turn = host::lock(&self.kernel.cache.join("machine.lock"))?;
        // Through `timeout`, QEMU ends even if this process is killed.
        let mut qemu = Command::new("timeout");
        qemu.args(["--foreground", "--signal=KILL", &self.deadline.as_secs().max(1).to_string(), "qemu-system-x86_64"]);
        qemu.args("-accel tcg -cpu max -smp 2 -m 1024 -nodefaults -display none -no-reboot".split(' '));
        qemu.args("-serial file:console -serial file:output -initrd initramfs".split(' '));
        for (number, folder) in self.shared.iter().enumerate() {
            let path = folder.to_string_lossy().replace(',', ",,");
            let access = "security_model=none,readonly=on,multidevs=remap";
            qemu.args(["-virtfs", &format!("local,mount_tag=shared{number},{access},path={path}")]);
        }
        qemu.args(["-append", COMMAND_LINE, "-kernel"]).arg(self.kernel.image()).current_dir(dir);
        let ending = host::run(&mut qemu).err().map(|error| format!("{error:#}"));

        let read = |name| String::from_utf8_lossy(&fs::read(dir.join(name)).unwrap_or_default()).replace('\r', "");
        let names = self.steps.into_iter().map(|(name, _)| name);
        Ok(Transcript::new(&self.kernel.release, names, &read("output"), read("console"), ending))
    }

    fn staged(&self, path: &str) -> Result<PathBuf> {
        let staged = self.dir.path().join("root").join(path.trim_start_matches('/'));
        fs::create_dir_all(staged.parent().context("a file needs a directory")?)?;
        Ok(staged)
    }

    /// Writes an executable file at the absolute `path` in the machine.
    pub fn add_script(&self, path: &str, text: &str) -> Result<()> {
        let staged = self.staged(path)?;
        fs::write(&staged, text)?;
        Ok(fs::set_permissions(staged, fs::Permissions::from_mode(0o755))?)
    }

    fn add_with_libraries(&self, path: &str, program: &Path) -> Result<()> {
        self.add_file(path, program)?;
        // ldd fails on a static program, and then lists nothing.
        let listing = Command::new("ldd").arg(program).output().context("cannot run ldd")?.stdout;
        String::from_utf8_lossy(&listing)
            .split_whitespace()
            .filter(|word| word.starts_with('/'))
            .try_for_each(|library| self.add_file(library, Path::new(library)))
    }
}
