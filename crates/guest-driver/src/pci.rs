//! The PCI transport (virtio 1.2, section 4.1), for root in a Linux guest without an IOMMU.
//!
//! Rings and buffers both lie in the shared-memory device's BAR, whose guest addresses sysfs gives.
//! The driver polls, so it needs no interrupt and no kernel driver.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use crate::{DriverBytes, DriverRegion, DriverRing, DriverRx, DriverTx, Mac, QueueConfig, feature, violation};

const COMMAND: u64 = 4;
const MEMORY_SPACE: u16 = 1 << 1;
const BUS_MASTER: u16 = 1 << 2;
const NO_INTERRUPT: u16 = 1 << 10;
const FIRST_CAPABILITY: usize = 0x34;
const VENDOR_CAPABILITY: u8 = 9;

/// Kinds of virtio capability.
const COMMON: u8 = 1;
const NOTIFY: u8 = 2;
const DEVICE: u8 = 4;

/// Offsets in the common configuration.
const OFFERED_SELECT: usize = 0;
const OFFERED: usize = 4;
const CHOSEN_SELECT: usize = 8;
const CHOSEN: usize = 12;
const STATUS: usize = 20;
const QUEUE_SELECT: usize = 22;
const QUEUE_SIZE: usize = 24;
const QUEUE_ENABLE: usize = 28;
const QUEUE_NOTIFY_OFFSET: usize = 30;
const QUEUE_ADDRESSES: usize = 32;

const FOUND: u8 = 1 | 2;
const DRIVER_OK: u8 = 4;
const FEATURES_OK: u8 = 8;

const HAS_MAC: u64 = 1 << 5;
const FEATURES: u64 = feature::VERSION_1 | feature::MRG_RXBUF | HAS_MAC;
const RESET_TIMEOUT: Duration = Duration::from_secs(20);

/// A PCI function, as its folder in sysfs.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct PciFunction(pub PathBuf);

impl PciFunction {
    /// QEMU's `ivshmem-plain` devices, by address.
    pub fn areas() -> io::Result<Vec<Self>> {
        Self::find(&["0x1110"])
    }

    /// The virtio-net devices, by address.
    pub fn nics() -> io::Result<Vec<Self>> {
        Self::find(&["0x1000", "0x1041"])
    }

    fn find(devices: &[&str]) -> io::Result<Vec<Self>> {
        let mut found = Vec::new();
        for entry in fs::read_dir("/sys/bus/pci/devices")? {
            let folder = entry?.path();
            let read = |name| fs::read_to_string(folder.join(name));
            if read("vendor")?.trim() == "0x1af4" && devices.contains(&read("device")?.trim()) {
                found.push(Self(folder));
            }
        }
        found.sort();
        Ok(found)
    }

    /// Maps the memory of an `ivshmem-plain` device.
    pub fn map_area(&self) -> io::Result<DriverBytes> {
        self.enable()?;
        // Uncached: the write-combining mapping that sysfs also has would reorder the rings' stores.
        self.map(2)
    }

    /// Takes the function from its kernel driver, and turns it on.
    fn enable(&self) -> io::Result<()> {
        if let (true, Some(address)) = (self.0.join("driver").exists(), self.0.file_name()) {
            fs::write(self.0.join("driver/unbind"), address.as_encoded_bytes())?;
        }
        let (config, mut command) = (open(&self.0.join("config"))?, [0; 2]);
        config.read_exact_at(&mut command, COMMAND)?;
        let command = u16::from_le_bytes(command) | MEMORY_SPACE | BUS_MASTER | NO_INTERRUPT;
        config.write_all_at(&command.to_le_bytes(), COMMAND)
    }

    fn map(&self, bar: u8) -> io::Result<DriverBytes> {
        let resources = fs::read_to_string(self.0.join("resource"))?;
        let start = resources.lines().nth(bar.into()).and_then(|line| line.split(' ').next()?.strip_prefix("0x"));
        let start = start.and_then(|digits| u64::from_str_radix(digits, 16).ok());
        let start = start.ok_or_else(|| violation(format!("{} has no BAR {bar}", self.0.display())))?;
        let file = open(&self.0.join(format!("resource{bar}")))?;
        let len = file.metadata()?.len() as usize;
        Ok(DriverRegion::map(file.into(), 0, start, len)?.span())
    }

    /// The registers that a virtio capability names, and the word that follows the capability.
    fn registers(&self, kind: u8) -> io::Result<(DriverBytes, usize)> {
        let mut config = fs::read(self.0.join("config"))?;
        config.resize(512, 0);
        let word = |at: usize| u32::from_le_bytes(std::array::from_fn(|index| config[at + index])) as usize;
        let list =
            std::iter::successors(Some(usize::from(config[FIRST_CAPABILITY])), |&at| Some(config[at + 1].into()));
        let mut list = list.take(64).take_while(|&at| at != 0);
        let at = list.find(|&at| config[at] == VENDOR_CAPABILITY && config[at + 3] == kind);
        let at = at.ok_or_else(|| violation(format!("{} is not a modern virtio device", self.0.display())))?;
        Ok((self.map(config[at + 4])?.part(word(at + 8), word(at + 12)), word(at + 16)))
    }
}

fn open(path: &Path) -> io::Result<File> {
    let file = File::options().read(true).write(true).open(path);
    file.map_err(|error| io::Error::new(error.kind(), format!("{}: {error}", path.display())))
}

/// A running NIC with one pair of queues. Dropping it resets the device.
pub struct PciNic {
    pub mac: Mac,
    pub rx: DriverRx,
    pub tx: DriverTx,
    common: DriverBytes,
}

impl PciNic {
    /// Takes the NIC from the kernel, and its rings and buffers from the front of `area`.
    pub fn start(
        function: &PciFunction,
        rx: &QueueConfig,
        tx: &QueueConfig,
        area: &mut DriverBytes,
    ) -> io::Result<Self> {
        let [rings_len, buffers_len] =
            [QueueConfig::ring_memory, QueueConfig::buffer_memory].map(|len| len(rx) + len(tx));
        if area.size() < rings_len + buffers_len {
            let message = format!("the area is too small: each NIC needs {} KiB", (rings_len + buffers_len) >> 10);
            return Err(io::Error::new(ErrorKind::InvalidInput, message));
        }
        function.enable()?;
        let (common, device) = (function.registers(COMMON)?.0, function.registers(DEVICE)?.0);
        negotiate(&common)?;
        let (mut rings, mut buffers) = (area.take(rings_len), area.take(buffers_len));
        let mut nic = Self {
            mac: std::array::from_fn(|index| device.load8(index)),
            rx: DriverRx::new(rx, FEATURES, &mut rings, &mut buffers),
            tx: DriverTx::new(tx, FEATURES, &mut rings, &mut buffers),
            common,
        };
        let doorbells = function.registers(NOTIFY)?;
        start_ring(&nic.common, &doorbells, 0, &mut nic.rx.ring)?;
        start_ring(&nic.common, &doorbells, 1, &mut nic.tx.ring)?;
        nic.common.store8(STATUS, FOUND | FEATURES_OK | DRIVER_OK);
        nic.rx.refill();
        Ok(nic)
    }
}

impl Drop for PciNic {
    fn drop(&mut self) {
        self.common.store8(STATUS, 0);
    }
}

fn negotiate(common: &DriverBytes) -> io::Result<()> {
    common.store8(STATUS, 0);
    let start = Instant::now();
    while common.load8(STATUS) != 0 {
        if start.elapsed() > RESET_TIMEOUT {
            return Err(violation("the NIC does not finish its reset".into()));
        }
    }
    common.store8(STATUS, FOUND);
    for (half, wanted) in [(0, FEATURES as u32), (1, (FEATURES >> 32) as u32)] {
        common.store32(OFFERED_SELECT, half);
        if let missing @ 1.. = u64::from(wanted & !common.load32(OFFERED)) << (32 * half) {
            return Err(io::Error::new(ErrorKind::Unsupported, format!("the NIC lacks the features {missing:#x}")));
        }
        common.store32(CHOSEN_SELECT, half);
        common.store32(CHOSEN, wanted);
    }
    common.store8(STATUS, FOUND | FEATURES_OK);
    match common.load8(STATUS) & FEATURES_OK {
        0 => Err(violation("the NIC refuses features that it offers".into())),
        _ => Ok(()),
    }
}

fn start_ring(
    common: &DriverBytes,
    (doorbells, stride): &(DriverBytes, usize),
    index: u16,
    ring: &mut DriverRing,
) -> io::Result<()> {
    common.store16(QUEUE_SELECT, index);
    let most = common.load16(QUEUE_SIZE);
    if most < ring.size() {
        return Err(io::Error::new(ErrorKind::InvalidInput, format!("the NIC's rings hold only {most} descriptors")));
    }
    common.store16(QUEUE_SIZE, ring.size());
    for (number, area) in [ring.descriptor_area(), ring.driver_area(), ring.device_area()].into_iter().enumerate() {
        common.store32(QUEUE_ADDRESSES + 8 * number, area.guest_address() as u32);
        common.store32(QUEUE_ADDRESSES + 8 * number + 4, (area.guest_address() >> 32) as u32);
    }
    let doorbell = doorbells.part(usize::from(common.load16(QUEUE_NOTIFY_OFFSET)) * stride, 2);
    ring.set_doorbell(move || doorbell.store16(0, index));
    common.store16(QUEUE_ENABLE, 1);
    Ok(())
}
