//! The DKMS package, installed by dpkg in a private root. Nothing is loaded.

use std::path::Path;

use anyhow::Result;
use vuswitch_kvm_bed::{DebianKernel, KernelSeries};
use vuswitch_suite::{Debs, PrivateRoot};

#[test]
fn the_package_builds_and_installs_the_module_for_debians_kernel_and_removes_it_again() -> Result<()> {
    let kernel = DebianKernel::fetch(KernelSeries::V6_1, env!("CARGO_TARGET_TMPDIR").as_ref())?;
    let folder = tempfile::tempdir()?;
    let headers = kernel.headers();
    let release = Path::new(kernel.release());
    let deb = Debs::build(1, folder.path()).helper;
    let root = PrivateRoot::new(&[folder.path(), kernel.folder()]);
    let install = r#"
        for kernels in /lib/modules /boot; do mkdir -p $kernels && mount -t tmpfs tmpfs $kernels; done
        mkdir "/lib/modules/$1"
        touch "/boot/vmlinuz-$1" "/boot/config-$1"
        ln -s "$2" "/lib/modules/$1/build"
        dpkg --no-triggers --install "$3" || { cat /var/lib/dkms/kvm-helper/*/build/make.log; exit 1; }"#;
    let said = root.run(install, &[release, &headers, &deb]);

    let status = root.run("dkms status kvm-helper", &[]);
    assert!(status.contains(kernel.release()) && status.contains(": installed"), "{status}\n{said}");
    let module = root.run(r#"modinfo -k "$1" kvm-helper"#, &[release]);
    assert!(module.contains("in_place") && module.contains("/updates/dkms/"), "{module}");
    root.run("grep kvm-helper /lib/udev/rules.d/60-kvm-helper.rules", &[]);

    root.run("dpkg --no-triggers --purge kvm-helper-dkms", &[]);
    assert_eq!(root.run("dkms status kvm-helper; find /lib/modules/ -name 'kvm-helper*'", &[]), "");
    Ok(())
}
