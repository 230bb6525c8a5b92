//! Unmodified Debian guests under stock QEMU, driven through a serial port and QMP.

mod child;
mod guest;
pub(crate) mod image;
mod machine;
mod monitor;
mod nic;
mod stream;
mod vsock;

pub use child::{ChildConsole, GUEST_PATIENCE, UnixUser, show_on_failure};
pub use guest::LinuxGuest;
pub(crate) use guest::VmmKind;
pub use machine::{MEMORY_BYTES, QemuMachine};
pub use nic::TestNic;
pub use stream::TcpTransfer;
pub use vsock::socket_cases;

/// Builds the guests' image now, and not when the first of them starts.
pub fn prepare_image() {
    image::folder();
}

/// The same for the guests that have tools.
pub fn prepare_full_image() {
    image::full_folder();
    crate::binary::guest_tools();
}

/// Boots machines side by side, and brings up the first NIC of each.
pub fn boot<const N: usize>(machines: [QemuMachine; N]) -> [LinuxGuest; N] {
    let guests = machines.map(QemuMachine::launch);
    for guest in &guests {
        guest.await_boot();
    }
    guests
}
