//! Debian's kernels and their headers, unpacked into a cache.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::host;

/// In loading order. QEMU emulates AMD's virtualisation only.
pub(crate) const KVM_MODULES: [&str; 4] = ["irqbypass", "kvm", "ccp", "kvm-amd"];

/// In loading order: what shared folders, TAP devices and a virtio NIC take. Only Linux 6.1 has exactly these.
const DRIVERS: [&str; 15] = [
    "virtio_ring",
    "virtio",
    "virtio_pci_modern_dev",
    "virtio_pci_legacy_dev",
    "virtio_pci",
    "netfs",
    "fscache",
    "9pnet",
    "9pnet_virtio",
    "9p",
    "overlay",
    "tun",
    "failover",
    "net_failover",
    "virtio_net",
];

/// A kernel series that the helper supports.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KernelSeries {
    V6_1,
    V6_12,
}

impl KernelSeries {
    pub const ALL: [KernelSeries; 2] = [KernelSeries::V6_1, KernelSeries::V6_12];

    pub(crate) fn drivers(self) -> &'static [&'static str] {
        if self == KernelSeries::V6_1 { &DRIVERS } else { &[] }
    }

    fn number(self) -> &'static str {
        match self {
            KernelSeries::V6_1 => "6.1",
            KernelSeries::V6_12 => "6.12",
        }
    }

    /// The newest release that apt knows, as `uname -r` would print it.
    fn newest_release(self) -> Result<String> {
        let number = self.number();
        let pattern = format!(r"^linux-headers-{}\.[0-9]+(-[0-9]+|\+[a-z0-9+]+)-amd64$", number.replace('.', r"\."));
        host::run(Command::new("apt-cache").args(["search", "--names-only", &pattern]))?
            .lines()
            .filter_map(|line| line.split(' ').next()?.strip_prefix("linux-headers-"))
            .max_by_key(|release| numbers_in(release))
            .map(str::to_owned)
            .with_context(|| format!("apt knows no Linux {number}; on Debian 12, run apt-get update"))
    }
}

fn numbers_in(release: &str) -> Vec<u32> {
    release.split(|c: char| !c.is_ascii_digit()).filter_map(|digits| digits.parse().ok()).collect()
}

/// A kernel image with its KVM modules and a tree to build modules against.
pub struct DebianKernel {
    pub(crate) cache: PathBuf,
    pub(crate) dir: PathBuf,
    pub(crate) release: String,
    pub(crate) series: KernelSeries,
}

impl DebianKernel {
    /// Downloads the newest kernel of the series, unless it is already under `scratch`.
    /// A test passes `CARGO_TARGET_TMPDIR`.
    pub fn fetch(series: KernelSeries, scratch: &Path) -> Result<DebianKernel> {
        let cache = std::path::absolute(scratch.join("kvm-bed"))?;
        fs::create_dir_all(&cache)?;
        let kernel =
            DebianKernel { dir: cache.join(series.number()), release: series.newest_release()?, cache, series };
        // The unpacked tree holds its own path.
        let key = format!("{} {KVM_MODULES:?} {:?} {}", kernel.release, series.drivers(), kernel.dir.display());
        host::cached(&kernel.dir, &key, || {
            kernel.unpack_headers()?;
            kernel.unpack_image()
        })
        .with_context(|| format!("cannot fetch Linux {}; apt-get update may help", kernel.release))?;
        Ok(kernel)
    }

    /// The file that boots.
    pub fn image(&self) -> PathBuf {
        self.dir.join(format!("vmlinuz-{}", self.release))
    }

    /// As `uname -r` would print it.
    pub fn release(&self) -> &str {
        &self.release
    }

    /// Holds all that was unpacked.
    pub fn folder(&self) -> &Path {
        &self.dir
    }

    /// The tree to build modules against.
    pub fn headers(&self) -> PathBuf {
        self.dir.join(format!("usr/src/linux-headers-{}", self.release))
    }

    fn unpack_headers(&self) -> Result<()> {
        let headers = format!("linux-headers-{}", self.release);
        let depends = host::run(Command::new("apt-cache").args(["depends", &headers]))?;
        let mut packages: Vec<&str> = depends
            .lines()
            .filter_map(|line| line.trim().strip_prefix("Depends: "))
            .filter(|name| name.starts_with("linux-headers-") || name.starts_with("linux-kbuild-"))
            .collect();
        ensure!(packages.len() == 2, "{headers} should need common headers and kbuild, not {packages:?}");
        packages.push(&headers);
        let unpack = r#"apt-get download "$@"; for deb in *.deb; do dpkg -x "$deb" .; rm "$deb"; done"#;
        host::script(&self.dir, unpack, &packages)?;

        let makefile = self.headers().join("Makefile");
        let moved = fs::read_to_string(&makefile)?.replace("/usr/src/", &format!("{}/usr/src/", self.dir.display()));
        Ok(fs::write(makefile, moved)?)
    }

    /// Takes only the few files needed: the whole package is 400 MB.
    fn unpack_image(&self) -> Result<()> {
        let unpack = r#"
            apt-get download "$1"; shift
            dpkg-deb --fsys-tarfile *.deb | tar -x --wildcards --transform 's,.*/,,' './boot/vmlinuz-*' "$@"
            rm *.deb
            find . -maxdepth 1 -name '*.ko.xz' -exec unxz {} +"#;
        let mut arguments = vec![format!("linux-image-{}", self.release)];
        arguments.extend(KVM_MODULES.iter().chain(self.series.drivers()).map(|name| format!("*/{name}.ko*")));
        host::script(&self.dir, unpack, &arguments.iter().map(String::as_str).collect::<Vec<_>>())?;
        Ok(())
    }
}

#[test]
fn releases_are_ordered_by_number_and_not_as_text() {
    assert!(numbers_in("6.12.100+deb12-amd64") > numbers_in("6.12.99+deb12-amd64"));
    assert!(numbers_in("6.1.0-10-amd64") > numbers_in("6.1.0-9-amd64"));
}
