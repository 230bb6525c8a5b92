//! The rig for black-box tests of the daemon.
//!
//! A test is a `fn(&Rig)` that panics on failure. A test binary sets `harness = false` and
//! returns [`run`]`(`[`tests!`]`[...])` from `main`, which runs each test once for each strategy.
//!
//! | variable | meaning |
//! |---|---|
//! | `VUSWITCH` | the binary to test; by default cargo builds it from this workspace |
//! | `VUSWITCH_STRATEGIES` | the strategies to test, joined by commas; by default [`STRATEGIES`] |

mod binary;
mod debs;
mod downloads;
mod process;
pub mod qemu;
mod report;
mod runner;
pub mod soak;
mod switch;
pub mod testpmd;
pub mod uml;
pub mod vsock;
mod wait;

pub use binary::{binary, example, released_binary, with_binary};
pub use debs::{Debs, PrivateRoot};
pub use downloads::{ipxe, promtool, qemu_10, qemu_10_root};
pub use process::ProcessGroupUsage;
pub use report::{TestFdbRow, TestPortRow};
pub use runner::{Rig, STRATEGIES, TestCase, run, run_where, slow};
pub use rustix::process::Signal;
pub use switch::TestSwitch;
pub use wait::{PATIENCE, eventually, eventually_some, within};
