//! DPDK's virtio driver as a front end: dpdk-testpmd plays files of frames into two ports, and records what arrives.

use std::fs::File;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use pcap_file::pcap::{PcapPacket, PcapReader, PcapWriter};
use tempfile::TempDir;

use crate::qemu::{ChildConsole, UnixUser, show_on_failure};

/// The frames of each queue of one port.
pub type PortFrames = Vec<Vec<Vec<u8>>>;

pub struct Testpmd {
    program: ChildConsole,
    folder: TempDir,
    pairs: usize,
}

impl Testpmd {
    /// Returns once both ports are set up, with a queue pair for each list of frames. `options` are virtio-user's.
    pub fn start(sockets: [PathBuf; 2], options: &str, frames: &[PortFrames; 2]) -> Self {
        let folder = TempDir::with_prefix("vuswitch-testpmd-").expect("a temporary folder");
        let pairs = frames[0].len();
        let cpus = rustix::thread::sched_getaffinity(None).expect("a thread may read its affinity");
        let cpus: Vec<_> =
            (0..rustix::thread::CpuSet::MAX_CPU).filter(|&n| cpus.is_set(n)).map(|n| n.to_string()).collect();

        let mut command = Command::new("stdbuf");
        command.args(["-oL", "dpdk-testpmd", "--lcores", &format!("(0,1)@({})", cpus.join(","))]);
        command.args(["--no-huge", "-m", "256", "--single-file-segments", "--no-shconf", "--no-pci", "--no-telemetry"]);
        command.arg("--log-level=pmd.net.virtio.init:debug");
        // testpmd forwards between neighbours: each port and its files.
        for (port, (socket, queues)) in sockets.iter().zip(frames).enumerate() {
            let mut files = format!("--vdev=net_pcap{port}");
            for (queue, frames) in queues.iter().enumerate() {
                write_frames(folder.path().join(format!("send-{port}-{queue}")), frames);
                files += &format!(",rx_pcap=send-{port}-{queue},tx_pcap=received-{port}-{queue}");
            }
            command.arg(files);
            command.arg(format!("--vdev=net_virtio_user{port},path={},queues={pairs},{options}", socket.display()));
        }
        command.args(["--", "-i", "--no-flush-rx", "--no-mlockall", "--total-num-mbufs=8192"]);
        command.args([format!("--rxq={pairs}"), format!("--txq={pairs}")]);
        command.current_dir(&folder).env("RUNTIME_DIRECTORY", folder.path());
        command.stderr(File::create(folder.path().join("log")).expect("the log opens"));

        let testpmd = Self { program: ChildConsole::spawn(&mut command, UnixUser::current()), folder, pairs };
        // Wait for room in a full ring, rather than drop.
        testpmd.program.say("set fwd io retry\nset burst tx delay 100 retry 1000000");
        testpmd.program.read_until("with retry");
        testpmd
    }

    /// The virtio features that the driver accepted.
    pub fn features(&self) -> u64 {
        let log = std::fs::read_to_string(self.folder.path().join("log")).expect("the log is text");
        let (_, rest) = log.rsplit_once("features after negotiate = ").expect("the driver logs its features");
        u64::from_str_radix(rest.lines().next().unwrap_or_default(), 16).expect("they are hexadecimal")
    }

    pub fn send(&self) {
        self.program.say("start");
    }

    /// What a port has received so far.
    pub fn received(&self, port: usize) -> PortFrames {
        (0..self.pairs).map(|queue| read_frames(self.folder.path().join(format!("received-{port}-{queue}")))).collect()
    }
}

impl Drop for Testpmd {
    fn drop(&mut self) {
        show_on_failure("testpmd's log", &self.folder.path().join("log"));
    }
}

fn write_frames(path: PathBuf, frames: &[Vec<u8>]) {
    let mut file = PcapWriter::new(File::create(path).expect("the folder is ours")).expect("the disk has room");
    for frame in frames {
        let packet = PcapPacket::new(Duration::ZERO, frame.len() as u32, frame).expect("the frame is whole");
        file.write_packet(&packet).expect("the disk has room");
    }
}

/// The file is still being written, so it may end anywhere.
fn read_frames(path: PathBuf) -> Vec<Vec<u8>> {
    let mut frames = Vec::new();
    if let Ok(mut file) = PcapReader::new(File::open(path).expect("testpmd made the file")) {
        while let Some(Ok(packet)) = file.next_raw_packet() {
            frames.push(packet.data.into_owned());
        }
    }
    frames
}
