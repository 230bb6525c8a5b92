//! What kind of guest to be.

use std::fs::File;
use std::io;
use std::sync::atomic::{AtomicU32, Ordering};

use crate::protocol::protocol_feature;
use crate::{DriverRegion, Mac, PAGE, QueueConfig, feature};

/// Where the frame buffers lie in the guest's physical memory.
pub(crate) const BUFFERS_AT: u64 = 1 << 30;
/// Each open of this is a swap area.
pub const AREA_DEVICE: &str = "/dev/kvm-helper";

/// A guest's NIC. The default is a modern one with mergeable buffers and one pair of split rings.
#[derive(Clone, Debug)]
pub struct GuestConfig {
    /// The features to negotiate. It is an error if the device lacks one.
    pub features: u64,
    /// More features, to negotiate where the device offers them.
    pub optional_features: u64,
    /// The protocol features to negotiate where the device offers them.
    pub protocol_features: u64,
    /// How many queue pairs to set up and enable.
    pub pairs: usize,
    pub rx: QueueConfig,
    pub tx: QueueConfig,
    /// Whether the guest keeps its receive rings full by itself.
    pub refill: bool,
    /// Whether the memory that the guest allocates is in huge pages.
    pub huge_pages: bool,
    /// Memory for the frame buffers, at a guest address of 1 GiB or more. By default it is allocated.
    pub buffer_region: Option<DriverRegion>,
    /// By default, an address that no other guest of this process has.
    pub mac: Option<Mac>,
}

impl Default for GuestConfig {
    fn default() -> Self {
        Self {
            features: feature::VERSION_1 | feature::MRG_RXBUF,
            optional_features: feature::PROTOCOL_FEATURES,
            protocol_features: protocol_feature::ALL,
            pairs: 1,
            rx: QueueConfig::default(),
            tx: QueueConfig::default(),
            refill: true,
            huge_pages: false,
            buffer_region: None,
            mac: None,
        }
    }
}

impl GuestConfig {
    /// Also negotiates `features`.
    pub fn with(self, features: u64) -> Self {
        Self { features: self.features | features, ..self }
    }

    /// Does not negotiate `features`.
    pub fn without(self, features: u64) -> Self {
        Self { features: self.features & !features, optional_features: self.optional_features & !features, ..self }
    }

    /// Makes the transmit buffers long enough for frames of `frame_len` bytes.
    pub fn sending(mut self, frame_len: usize) -> Self {
        self.tx.buffer_len = frame_len + crate::DriverHeader::MAX_LEN;
        self
    }

    /// Gives each buffer pages of its own, and sends frames of up to `frame_len` bytes.
    pub fn paged(self, frame_len: usize) -> Self {
        let tx = QueueConfig::paged(self.tx.size, frame_len + crate::DriverHeader::MAX_LEN);
        Self { rx: QueueConfig::paged(self.rx.size, PAGE), tx, ..self }
    }

    /// Puts the buffers, as they are shaped now, in a new swap area.
    pub fn in_swap_area(self) -> io::Result<Self> {
        let device = File::options().read(true).write(true).open(AREA_DEVICE)?;
        Ok(Self { buffer_region: Some(DriverRegion::map(device.into(), 0, BUFFERS_AT, self.buffer_memory())?), ..self })
    }

    pub(crate) fn buffer_memory(&self) -> usize {
        self.pairs * (self.rx.buffer_memory() + self.tx.buffer_memory())
    }

    pub(crate) fn mac_or_unique(&self) -> Mac {
        static NEXT: AtomicU32 = AtomicU32::new(1);
        self.mac.unwrap_or_else(|| {
            let [a, b, c, d] = NEXT.fetch_add(1, Ordering::Relaxed).to_be_bytes();
            [0x02, 0x76, a, b, c, d]
        })
    }
}
