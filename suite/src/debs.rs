//! The Debian packages, and a throw-away system to install them in.

use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use tempfile::TempDir;

use crate::binary;

/// The packages of the binary under test.
pub struct Debs {
    pub vuswitch: PathBuf,
    pub helper: PathBuf,
}

impl Debs {
    pub fn build(revision: u32, folder: &Path) -> Self {
        let [vuswitch, helper] = build(revision, folder, None);
        Self { vuswitch, helper }
    }

    /// The package for guests.
    pub fn build_guest(folder: &Path) -> PathBuf {
        let [_, _, guest] = build(1, folder, crate::binary::guest_tools()[0].parent());
        guest
    }
}

fn build<const N: usize>(revision: u32, folder: &Path, guest_tools: Option<&Path>) -> [PathBuf; N] {
    let mut script = Command::new(Path::new(env!("CARGO_MANIFEST_DIR")).join("../dist/build-debs"));
    script.arg(binary()).args(["/dev/null", &revision.to_string()]).arg(folder).args(guest_tools);
    let paths = output_of(script.env("DPKG_DEB_COMPRESSOR_TYPE", "none"));
    Vec::from_iter(paths.lines().map(PathBuf::from)).try_into().expect("each package has a line")
}

/// `/proc` is still the outer one when the shell reads its id there.
const SET_UP: &str = r#"
    read -r pid _ </proc/self/stat
    mount -t tmpfs tmpfs "$1" && cd "$1" && shift
    mkdir changes work root
    mount -t overlay overlay -o lowerdir=/,upperdir=changes,workdir=work root
    mount -t proc proc root/proc
    for name in dev run sys tmp; do mount -t tmpfs tmpfs root/$name; done
    for name in null zero urandom; do touch root/dev/$name && mount --bind /dev/$name root/dev/$name; done
    ln -s /proc/self/fd root/dev/fd
    for folder; do mkdir -p "root$folder" && mount --bind "$folder" "root$folder"; done
    exec chroot root sh -c "echo $pid; read -r _""#;

/// A copy-on-write view of this system, with its own processes, network and `/run`. It takes root.
///
/// Dropping it ends its processes and forgets its changes.
pub struct PrivateRoot {
    namespaces: Child,
    init: String,
    _mount_point: TempDir,
}

impl PrivateRoot {
    /// The `shared` folders are the same inside and out.
    pub fn new(shared: &[&Path]) -> Self {
        let mount_point = TempDir::with_prefix("vuswitch-root-").expect("a temporary folder");
        let mut unshare = Command::new("unshare");
        unshare.args(["--mount", "--net", "--pid", "--kill-child", "sh", "-ec", SET_UP, "sh"]);
        unshare.arg(mount_point.path()).args(shared).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut namespaces = unshare.spawn().expect("unshare runs");
        let mut init = String::new();
        BufReader::new(namespaces.stdout.take().expect("it is piped")).read_line(&mut init).expect("the pipe reads");
        assert!(!init.is_empty(), "cannot make a private root, which takes root and overlayfs");
        Self { namespaces, init: init.trim().to_owned(), _mount_point: mount_point }
    }

    /// Runs a shell script inside, which must succeed, and returns what it printed.
    #[track_caller]
    pub fn run(&self, script: &str, arguments: &[&Path]) -> String {
        let mut nsenter = Command::new("nsenter");
        nsenter.args(["--target", &self.init, "--mount", "--net", "--pid", "--root", "--wd"]);
        nsenter.env_clear().env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin");
        output_of(nsenter.args(["sh", "-ec", script, "sh"]).args(arguments))
    }
}

impl Drop for PrivateRoot {
    fn drop(&mut self) {
        // This closes the input of the first process, whose end ends all the others.
        let _ = self.namespaces.wait();
    }
}

#[track_caller]
fn output_of(command: &mut Command) -> String {
    let output = command.output().expect("the command runs");
    let [said, complaint] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes).into_owned());
    assert!(output.status.success(), "{command:?} failed:\n{said}{complaint}");
    said
}
