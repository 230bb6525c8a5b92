//! What /proc says about the daemon and its children.

use std::fs;

use rustix::process::Pid;

/// What the processes of one group hold, summed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ProcessGroupUsage {
    pub processes: usize,
    pub threads: usize,
    pub descriptors: usize,
    /// Shared mappings, such as guest memory. The allocator's private ones come and go.
    pub shared_mappings: usize,
}

impl ProcessGroupUsage {
    pub(crate) fn of_group(group: Pid) -> Self {
        let mut sum = Self::default();
        for pid in members(group) {
            let entries = |name| fs::read_dir(format!("/proc/{pid}/{name}")).map_or(0, Iterator::count);
            let maps = fs::read_to_string(format!("/proc/{pid}/maps")).unwrap_or_default();
            let is_shared = |line: &&str| line.split(' ').nth(1).is_some_and(|mode| mode.ends_with('s'));
            sum.processes += 1;
            sum.threads += entries("task");
            sum.descriptors += entries("fd");
            sum.shared_mappings += maps.lines().filter(is_shared).count();
        }
        sum
    }
}

/// The private memory that a process has touched, in KiB, whether resident or swapped out.
pub(crate) fn private_kib(pid: u32) -> u64 {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).expect("the process lives");
    let field = |name| status.lines().find_map(|line| line.strip_prefix(name)?.strip_suffix("kB")?.trim().parse().ok());
    ["RssAnon:", "VmSwap:"].into_iter().map(|name| -> u64 { field(name).expect("the process has memory") }).sum()
}

/// The living processes of `group`.
pub(crate) fn members(group: Pid) -> Vec<u32> {
    members_where(group, |state| state != "Z")
}

/// The processes of `group` that have ended, and that nobody has waited for.
pub(crate) fn zombies(group: Pid) -> Vec<u32> {
    members_where(group, |state| state == "Z")
}

fn members_where(group: Pid, has_state: fn(&str) -> bool) -> Vec<u32> {
    let group = group.as_raw_pid().to_string();
    let is_member =
        |pid: &u32| stat(&format!("/proc/{pid}")).is_some_and(|fields| has_state(&fields[0]) && fields[2] == group);
    let entries = fs::read_dir("/proc").expect("/proc is mounted").flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).filter(is_member).collect()
}

/// Whether every thread of `group` is blocked.
pub(crate) fn all_asleep(group: Pid) -> bool {
    members(group)
        .into_iter()
        .filter_map(|pid| fs::read_dir(format!("/proc/{pid}/task")).ok())
        .flatten()
        .filter_map(|task| stat(task.ok()?.path().to_str()?))
        .all(|fields| fields[0] == "S")
}

/// The fields of `stat` that follow the command's name: state, parent, group and so on.
fn stat(folder: &str) -> Option<Vec<String>> {
    let text = fs::read_to_string(format!("{folder}/stat")).ok()?;
    Some(text.rsplit_once(") ")?.1.split(' ').map(str::to_owned).collect())
}
