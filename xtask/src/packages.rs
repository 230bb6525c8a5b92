//! Installs the distribution's packages that a task needs.

use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::shell::{RunCommand, command};

/// A Debian package, and a file of it that shows its presence on other distributions.
#[derive(Clone, Copy)]
pub struct Package {
    name: &'static str,
    file: &'static str,
}

const fn package(name: &'static str, file: &'static str) -> Package {
    Package { name, file }
}

impl Package {
    fn is_installed(&self) -> bool {
        if !exists("dpkg-query") {
            return exists(self.file);
        }
        let states = command("dpkg-query --show --showformat=${db:Status-Status}\\n").arg(self.name).read();
        states.is_ok_and(|states| states.lines().any(|state| state == "installed"))
    }
}

pub const C_COMPILER: Package = package("gcc", "cc");
pub const CXX_COMPILER: Package = package("g++", "c++");
pub const DPKG_DEV: Package = package("dpkg-dev", "dpkg-shlibdeps");
pub const SPARSE: Package = package("sparse", "sparse");
/// It depends on all of DPDK's drivers.
pub const TESTPMD: Package = package("dpdk-dev", "dpdk-testpmd");
pub const OPEN_VSWITCH: Package =
    package("openvswitch-switch-dpdk", "/usr/lib/openvswitch-switch-dpdk/ovs-vswitchd-dpdk");
pub const IPROUTE: Package = package("iproute2", "ip");
pub const VERBS_HEADERS: Package = package("libibverbs-dev", "/usr/include/infiniband/verbs.h");
const QEMU: Package = package("qemu-system-x86", "qemu-system-x86_64");
const CPIO: Package = package("cpio", "cpio");
pub const FOR_GUESTS: &[Package] = &[QEMU, CPIO];
pub const FOR_TESTS: &[Package] = &[
    C_COMPILER,
    DPKG_DEV,
    SPARSE,
    TESTPMD,
    QEMU,
    package("busybox-static", "busybox"),
    package("bind9-dnsutils", "dig"),
    CPIO,
    package("curl", "curl"),
    package("dnsmasq-base", "/usr/sbin/dnsmasq"),
    package("dropbear-bin", "/usr/sbin/dropbear"),
    package("isc-dhcp-client", "/usr/sbin/dhclient"),
    package("openssh-client", "ssh"),
    package("traceroute", "traceroute"),
    package("dkms", "/usr/sbin/dkms"),
    package("ethtool", "ethtool"),
    package("git", "git"),
    package("frr", "/usr/lib/frr/bgpd"),
    IPROUTE,
    package("iperf3", "iperf3"),
    package("iputils-arping", "arping"),
    package("iputils-ping", "ping"),
    package("ibverbs-providers", "/etc/libibverbs.d/rxe.driver"),
    package("ibverbs-utils", "ibv_rc_pingpong"),
    VERBS_HEADERS,
    package("perftest", "ib_write_bw"),
    package("rdmacm-utils", "rping"),
    package("socat", "socat"),
    package("nmap", "nmap"),
    // It has the server too, without a service.
    package("redis-tools", "redis-check-rdb"),
    package("libc6-dev", "/usr/include/stdio.h"),
    package("libelf1", "/usr/lib64/libelf.so.1"),
    package("libvirt-clients", "virsh"),
    package("libvirt-daemon", "/usr/sbin/libvirtd"),
    package("libxml2-utils", "xmllint"),
    package("groff-base", "groff"),
    package("systemd", "systemd-analyze"),
    package("tmux", "tmux"),
    package("make", "make"),
    package("tshark", "tshark"),
    package("xz-utils", "xz"),
];

pub fn install(packages: &[Package]) -> Result<()> {
    let missing: Vec<_> = packages.iter().filter(|package| !package.is_installed()).map(|p| p.name).collect();
    if missing.is_empty() {
        return Ok(());
    }
    let names = missing.join(" ");
    ensure!(exists("apt-get"), "install your distribution's equivalents of these Debian packages: {names}");
    refresh_lists()
        .and_then(|()| apt("install --yes --no-install-recommends").args(&missing).run())
        .with_context(|| format!("install these packages as root, and try again: {names}"))
}

/// Tests download a guest's kernel, which takes package lists that name the current one. A fresh container has
/// none, and an image's may be stale.
pub fn require_lists() -> Result<()> {
    ensure!(
        exists("apt-get"),
        "the tests build their guests from Debian's packages (linux-image-cloud-amd64, busybox-static, ethtool), \
         which takes apt: run them in a Debian container"
    );
    let usable = std::env::var_os("CI").is_none() && command("apt-cache show linux-image-cloud-amd64").succeeds();
    if usable { Ok(()) } else { refresh_lists() }
}

/// Adds a component to the Rust toolchain, unless its cargo subcommand works already.
pub fn rust_component(component: &str, subcommand: &str) -> Result<()> {
    if command("cargo").args([subcommand, "--version"]).succeeds() {
        return Ok(());
    }
    command("rustup component add").arg(component).run()
}

fn refresh_lists() -> Result<()> {
    apt("update").run()
}

fn apt(action: &str) -> Command {
    let sudo = if rustix::process::geteuid().is_root() { "" } else { "sudo" };
    // Offline, systemd starts none of the packages' services.
    let variables = "DEBIAN_FRONTEND=noninteractive SYSTEMD_OFFLINE=1";
    command(&format!("{sudo} env {variables} apt-get -q -o DPkg::Lock::Timeout=600 {action}"))
}

/// `file` is an absolute path, or a program's name.
fn exists(file: &str) -> bool {
    let path = std::env::var_os("PATH").unwrap_or_default();
    std::env::split_paths(&path).any(|folder| folder.join(file).is_file())
}
