//! What a race needs of the machine.

use std::fs;

use anyhow::{Context, Result, ensure};

use super::options::{GUEST_CPU, SWITCH_CPU};
use super::process::{ProcessGroup, pinned};

const HUGE_PAGES_KNOB: &str = "/proc/sys/vm/nr_hugepages";
const HUGE_PAGES: u64 = 2048;

pub fn require_cores() -> Result<()> {
    let allowed = rustix::thread::sched_getaffinity(None)?;
    ensure!(
        allowed.is_set(GUEST_CPU) && allowed.is_set(SWITCH_CPU),
        "the race runs on CPUs {GUEST_CPU} and {SWITCH_CPU}, but this process may not use both"
    );
    Ok(())
}

/// DPDK runs best on huge pages, and Open vSwitch needs them. Dropping this restores the setting.
pub struct HugePages {
    restore: Option<u64>,
}

impl HugePages {
    pub fn reserve() -> Result<Self> {
        let setting = fs::read_to_string(HUGE_PAGES_KNOB).context("the race needs a kernel with huge pages")?;
        let before = setting.trim().parse()?;
        if before >= HUGE_PAGES {
            return Ok(Self { restore: None });
        }
        fs::write(HUGE_PAGES_KNOB, HUGE_PAGES.to_string())
            .context("cannot reserve huge pages: run the race as root")?;
        Ok(Self { restore: Some(before) })
    }
}

impl Drop for HugePages {
    fn drop(&mut self) {
        if let Some(before) = self.restore
            && let Err(error) = fs::write(HUGE_PAGES_KNOB, before.to_string())
        {
            eprintln!("cannot set {HUGE_PAGES_KNOB} back to {before}: {error}");
        }
    }
}

/// An idle virtual CPU gets moved by its host, which changes the cost of sharing a cache line severalfold.
pub fn keep_cores_awake() -> Result<Vec<ProcessGroup>> {
    let spin = |cpu| ProcessGroup::spawn(pinned(cpu).args(["chrt", "--idle", "0", "sh", "-c", "while :; do :; done"]));
    [GUEST_CPU, SWITCH_CPU].into_iter().map(spin).collect()
}
