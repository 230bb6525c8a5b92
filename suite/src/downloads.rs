//! Programs from Debian packages that would start a service if they were installed.

use std::path::PathBuf;
use std::process::Command;
use std::sync::LazyLock;

/// Prometheus's checker, unpacked once for each target folder.
pub fn promtool() -> Command {
    const UNPACK: &str = r#"
        [ -x "$1/promtool" ] && exit
        mkdir -p "$1" && cd "$(mktemp -d "$1/XXXXXX")"
        apt-get -o Acquire::Retries=3 download promtool || apt-get -o Acquire::Retries=3 download prometheus
        dpkg --fsys-tarfile ./*.deb | tar -x ./usr/bin/promtool
        mv usr/bin/promtool .. && rm -r "$PWD""#;
    static PATH: LazyLock<PathBuf> = LazyLock::new(|| {
        let test_binary = std::env::current_exe().expect("the test knows its path");
        let folder = test_binary.ancestors().nth(3).expect("a test lies in TARGET/PROFILE/deps").join("programs");
        let output = Command::new("sh").args(["-ec", UNPACK, "sh"]).arg(&folder).output().expect("sh runs");
        assert!(output.status.success(), "cannot download promtool: {}", String::from_utf8_lossy(&output.stderr));
        folder.join("promtool")
    });
    Command::new(&*PATH)
}
