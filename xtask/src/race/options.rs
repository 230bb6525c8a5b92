//! What is raced, with which programs, and on which cores.

use std::ops::RangeInclusive;
use std::path::PathBuf;

pub const GUEST_CPU: usize = 0;
pub const SWITCH_CPU: usize = 1;
pub const DEFAULT_WINDOW: u16 = 128;
pub const PROBE_SIZE: u16 = 64;
pub const DEFAULT_FIELD: [&str; 4] = ["dpdk", "ovs", "copy", "floor"];
/// The contender that is copy with a wire from each guest to its device.
pub const DIRECT: &str = "direct";

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum HostRace {
    /// From a guest to a TAP device, and from another back. The contender `direct` uses direct receive
    Tap,
    /// The same through AF_XDP, on both ends of a veth pair
    Xdp,
    /// Bulk TCP between two namespaces on TAP ports, with no guest
    Tcp,
}

impl HostRace {
    pub fn default_field(self) -> &'static [&'static str] {
        match self {
            Self::Tap => &["ovs", "ovs-tap", "dpdk", "copy", DIRECT],
            Self::Xdp => &["dpdk", "copy"],
            Self::Tcp => &["ovs", "ovs-tap", "copy"],
        }
    }
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum GuestKind {
    /// A driver that behaves as Linux's does: cold pages, offloads, kicks and interrupts
    Kernel,
    /// The same, which also writes and reads every byte
    KernelTouch,
    /// DPDK's own virtio driver
    Testpmd,
    /// A driver so light that the switch is the bottleneck
    Blast,
    /// The built-in driver, with one frame to a page in swap areas; it needs kvm-helper
    Paged,
}

impl GuestKind {
    pub fn is_like_linux(self) -> bool {
        matches!(self, Self::Kernel | Self::KernelTouch)
    }

    /// The frames that it can send, in bytes.
    pub fn sizes(self) -> RangeInclusive<u16> {
        match self {
            Self::Kernel | Self::KernelTouch => 66..=65_226,
            // Its buffers have 2 KiB, and start with a virtio header.
            Self::Blast => 60..=2048 - 12,
            Self::Testpmd | Self::Paged => 60..=9014,
        }
    }
}

#[derive(Clone, clap::Args)]
pub struct RaceOptions {
    /// dpdk, ovs, floor, or a strategy with keys for both ports, such as copy or s2h,tenant=t.
    /// The first is the baseline of every ratio. Where kvm-helper is loaded, races of remap follow the default one
    #[arg(value_name = "CONTENDER", default_values = DEFAULT_FIELD)]
    pub contenders: Vec<String>,
    /// Frame sizes in bytes [default: 66,1514,65226 for the kernel guests, and otherwise 64,512,1514]
    #[arg(long, value_delimiter = ',')]
    pub sizes: Vec<u16>,
    /// In place of rates, measure requests that each follow a rest of so many microseconds
    #[arg(long, value_delimiter = ',', value_name = "MICROSECONDS", conflicts_with_all = ["sizes", "guest", "host", "plot"])]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=50_000))]
    pub gaps: Vec<u32>,
    /// How many slices each contender runs for each size
    #[arg(long, default_value_t = 11, value_parser = clap::value_parser!(u16).range(1..))]
    pub rounds: u16,
    /// What sends and receives the frames
    #[arg(long, value_enum, default_value_t = GuestKind::Kernel)]
    pub guest: GuestKind,
    /// The frames in flight, of which 1 measures latency; or paged's frames in a batch
    #[arg(long, default_value_t = DEFAULT_WINDOW, value_parser = clap::value_parser!(u16).range(1..=256))]
    pub window: u16,
    /// testpmd's virtio-user options, such as packed_vq=1,in_order=0
    #[arg(long, default_value = "queue_size=256")]
    pub virtio: String,
    /// Race host ports, by default against the rivals that have them. ovs has DPDK's TAP driver, and ovs-tap its own
    #[arg(long, value_enum, value_name = "RACE")]
    pub host: Option<HostRace>,
    /// Also draw the rates, as SVG
    #[arg(long, value_name = "FILE")]
    pub plot: Option<PathBuf>,
}

impl RaceOptions {
    pub fn largest_size(&self) -> u16 {
        self.sizes.iter().copied().max().unwrap_or(PROBE_SIZE)
    }

    pub fn mtu(&self) -> u16 {
        if self.guest.is_like_linux() { 1500 } else { (self.largest_size() - 14).max(1500) }
    }
}

/// What was built for this race.
pub struct RacePrograms {
    pub vuswitch: PathBuf,
    pub blast: PathBuf,
    pub floor: PathBuf,
    pub kernel: PathBuf,
    pub cold_floor: PathBuf,
    pub paged_blast: PathBuf,
}
