//! An emulated Debian host that loads `kvm-helper` and runs KVM guests of its own.
//!
//! Nothing is installed or loaded on the real host, and its `/dev/kvm` is not used.
//!
//! ```no_run
//! use vuswitch_kvm_bed::{DebianKernel, EmulatedHost, KernelSeries};
//!
//! # fn main() -> anyhow::Result<()> {
//! let kernel = DebianKernel::fetch(KernelSeries::V6_12, "target/tmp".as_ref())?;
//! let mut machine = EmulatedHost::new(&kernel)?;
//! machine.add_program("/usr/bin/qemu-system-x86_64".as_ref())?;
//! machine.step("version", "load_helper in_place=1; qemu-system-x86_64 --version");
//! assert!(machine.run()?.passed("version")?.contains("QEMU"));
//! # Ok(())
//! # }
//! ```

mod host;
mod kernel;
mod machine;
mod module;
mod packages;
mod transcript;

pub use kernel::{DebianKernel, KernelSeries};
pub use machine::EmulatedHost;
pub use module::helper_source;
pub use packages::download;
pub use transcript::Transcript;
