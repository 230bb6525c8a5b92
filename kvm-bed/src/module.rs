//! Building `kvm-helper` for a fetched kernel.

use std::path::{Path, PathBuf};

use anyhow::Result;

use crate::{DebianKernel, host};

/// The module's source directory.
pub fn helper_source() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../kvm-helper")
}

/// Returns a directory with `helper.ko`, and `helper-without-flush.ko` as the stress test's control.
pub(crate) fn build(kernel: &DebianKernel) -> Result<PathBuf> {
    const BUILD: &str = r#"
        (cd "$1" && cp --parents $3 "$OLDPWD")
        unset MAKEFLAGS
        make -j2 KDIR="$2" check
        cp kvm-helper.ko helper.ko
        make KDIR="$2" KCFLAGS="-Werror " CFLAGS_in_place.o=-DKH_TEST_OMIT_FLUSH
        cp kvm-helper.ko helper-without-flush.ko"#;
    const SOURCES: &str = "Makefile Kbuild *.c *.h uapi/*.h";

    let source = helper_source();
    let key = host::script(&source, "sha256sum $1", &[SOURCES])? + BUILD;
    let dir = kernel.dir.join("helper");
    host::cached(&dir, &key, || {
        host::script(&dir, BUILD, &[&source.to_string_lossy(), &kernel.headers().to_string_lossy(), SOURCES]).map(drop)
    })?;
    Ok(dir)
}
