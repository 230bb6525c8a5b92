//! Forwards frames inside a Linux guest, from user space, with every buffer in the guest's swap area.
//!
//! usage: forward NEXT_HOP_MAC [NIC_PCI_ADDRESS]
//!
//! Each frame that is addressed to the NIC goes out again, to the next hop. Run it as root. It takes the
//! NIC from the kernel, and needs an `ivshmem-plain` device of 2 MiB.

use std::error::Error;
use std::process::ExitCode;
use std::time::Duration;

use vuswitch_guest_driver::pci::{PciFunction, PciNic};
use vuswitch_guest_driver::{DriverHeader, Mac, PAGE, QueueConfig};

const USAGE: &str = "usage: forward NEXT_HOP_MAC [NIC_PCI_ADDRESS], such as: forward 02:00:00:00:00:0b 0000:00:02.0";
const BURST: usize = 32;
const NAP: Duration = Duration::from_micros(100);

fn parse_mac(text: &str) -> Option<Mac> {
    text.split(':').map(|byte| u8::from_str_radix(byte, 16).ok()).collect::<Option<Vec<_>>>()?.try_into().ok()
}

fn forward() -> Result<(), Box<dyn Error>> {
    let mut arguments = std::env::args().skip(1);
    let next_hop = arguments.next().and_then(|text| parse_mac(&text)).ok_or(USAGE)?;
    let mut nics = PciFunction::nics()?;
    if let Some(address) = arguments.next() {
        nics.retain(|nic| nic.0.ends_with(&address));
    }
    let [function] = &nics[..] else { return Err(format!("{} virtio NICs match, not 1\n{USAGE}", nics.len()).into()) };
    let mut area = PciFunction::areas()?.first().ok_or("the guest has no ivshmem-plain device")?.map_area()?;
    let mut nic =
        PciNic::start(function, &QueueConfig::paged(256, PAGE), &QueueConfig::paged(64, 3 * PAGE), &mut area)?;
    println!("forwarding");

    let mut frame = Vec::new();
    loop {
        let mut count = 0;
        while count < BURST && nic.tx.reclaim()? < nic.tx.buffers() && nic.rx.pop(&mut frame)?.is_some() {
            count += 1;
            if frame.starts_with(&nic.mac) && (14..=nic.tx.max_frame_len()).contains(&frame.len()) {
                frame[..12].copy_from_slice([next_hop, nic.mac].as_flattened());
                // A sent buffer comes back with other contents, so all of it is written each time.
                nic.tx.push(DriverHeader::default(), &frame)?;
            }
        }
        nic.tx.ring.publish();
        nic.rx.refill();
        if count == 0 {
            std::thread::sleep(NAP);
        }
    }
}

fn main() -> ExitCode {
    forward().inspect_err(|error| eprintln!("forward: {error}")).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
