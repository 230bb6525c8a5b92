//! Who holds a guest's memory, and what keeps others from a setter.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use vuswitch_guest_driver::Guest;
use vuswitch_suite::eventually;
use vuswitch_suite::qemu::{ChildConsole, UnixUser};

use crate::support::*;
use crate::{external, external_setter, join_alone, switch};

/// The inodes of the guests' memory files that a process maps, and of those that it has open.
fn guest_files(pid: u32) -> [BTreeSet<u64>; 2] {
    let maps = fs::read_to_string(format!("/proc/{pid}/maps")).expect("this test needs CAP_SYS_PTRACE");
    let mapped = maps.lines().filter(|line| line.contains("memfd:guest"));
    let open = fs::read_dir(format!("/proc/{pid}/fd")).unwrap().flatten().map(|entry| entry.path());
    let open = open.filter(|fd| fs::read_link(fd).is_ok_and(|name| name.to_string_lossy().contains("memfd:guest")));
    [
        mapped.map(|line| line.split_whitespace().nth(4).unwrap().parse().unwrap()).collect(),
        open.map(|fd| fs::metadata(fd).unwrap().ino()).collect(),
    ]
}

fn files_of(guests: &[&Guest]) -> [BTreeSet<u64>; 2] {
    let regions = guests.iter().flat_map(|guest| &guest.regions);
    let inodes: BTreeSet<_> = regions.map(|region| rustix::fs::fstat(region.file()).unwrap().st_ino).collect();
    [inodes.clone(), inodes]
}

fn status(task: &str, field: &str) -> String {
    let status = fs::read_to_string(format!("{task}/status")).unwrap();
    status.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':')).unwrap().trim().to_owned()
}

fn tasks(pid: u32) -> Vec<String> {
    fs::read_dir(format!("/proc/{pid}/task")).unwrap().map(|task| task.unwrap().path().display().to_string()).collect()
}

#[test]
fn each_setter_holds_its_own_guests_memory_and_the_switch_only_that_of_copy_ports() {
    let switch = switch(&["a", "b", "c,tenant=t", "d,tenant=t", "e,strategy=copy"]);
    let [(mut a, of_a), (mut b, of_b), (mut c, of_t)] = ["a", "b", "c"].map(|port| join_alone(&switch, port));
    let mut d = join(&switch, "d", split());
    let daemon = switch.pid().as_raw_pid() as u32;
    assert_eq!(guest_files(daemon), files_of(&[]));

    let mut e = join(&switch, "e", split());
    e.reach(&mut a);
    b.reach(&mut e);
    c.reach(&mut d);
    assert_eq!(switch.children().len(), 3);
    assert_eq!(guest_files(daemon), files_of(&[&e]));
    assert_eq!([of_a, of_b, of_t].map(guest_files), [files_of(&[&a]), files_of(&[&b]), files_of(&[&c, &d])]);
}

#[test]
fn a_ports_next_guest_gets_a_new_setter() {
    let switch = switch(&["a"]);
    let (guest, first) = join_alone(&switch, "a");
    drop(guest);
    eventually("the setter is reaped", || !fs::exists(format!("/proc/{first}")).unwrap());
    assert_ne!(join_alone(&switch, "a").1, first);
}

#[test]
fn a_vmm_on_the_socket_for_a_setter_is_turned_away() {
    let switch = switch(&["a,setter=external"]);
    assert!(Guest::connect(switch.socket("a"), split()).is_err());
    switch.wait_for_log(&["port a:", "a VMM belongs on its setter's socket"]);
}

#[test]
fn setters_and_workers_run_in_their_sandboxes() {
    let switch = switch(&["a", &external("b")]);
    assert!(switch.command(&["workers", "add"]).status.success());
    let (_a, child) = join_alone(&switch, "a");
    let (setter, connection) = external_setter(&switch, "b");
    let _b = Guest::over(connection, split()).unwrap();
    for task in [child, setter.id()].into_iter().flat_map(tasks) {
        let fields = ["Seccomp", "NoNewPrivs", "CapPrm"].map(|field| status(&task, field));
        assert_eq!(fields, ["2", "1", "0000000000000000"], "{task}");
    }
    let filters = |task: &str| status(task, "Seccomp_filters").parse::<u32>().unwrap();
    let threads = tasks(switch.pid().as_raw_pid() as u32);
    let workers = threads.iter().filter(|task| status(task, "Name").starts_with("worker"));
    assert_eq!(workers.map(|task| filters(task)).collect::<Vec<_>>(), [filters("/proc/self") + 1; 2]);
    assert_eq!(switch.log_lines(&["is not available"]), [""; 0]);
}

#[test]
fn the_log_names_each_mechanism_that_the_kernel_lacks() {
    use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};
    // The daemon inherits this thread's filter.
    let on_an_old_kernel = std::thread::spawn(|| {
        let missing = [libc::SYS_seccomp, libc::SYS_landlock_create_ruleset].map(|call| (call, Vec::new())).into();
        let (absent, machine) = (SeccompAction::Errno(libc::ENOSYS as u32), std::env::consts::ARCH.try_into().unwrap());
        let filter = SeccompFilter::new(missing, SeccompAction::Allow, absent, machine).unwrap();
        seccompiler::apply_filter(&BpfProgram::try_from(filter).unwrap()).unwrap();
        let switch = switch(&["a", "b"]);
        converse(&mut join(&switch, "a", split()), &mut join(&switch, "b", split()));
        switch.wait_for_log(&["seccomp is not available", "workers"]);
        switch.wait_for_log(&["port a:", "seccomp is not available"]);
        switch.wait_for_log(&["port a:", "Landlock is not available"]);
    });
    on_an_old_kernel.join().unwrap();
}

/// Whether the unprivileged user can list a process's descriptors, read its mappings, and open its memory.
fn shows_in_proc(pid: u32) -> [bool; 3] {
    let UnixUser { uid, gid } = UnixUser::unprivileged();
    [("readlink", "fd/0"), ("cat", "maps"), ("dd count=0", "mem")].map(|(tool, file)| {
        let script = format!("{tool} {}/proc/{pid}/{file}", if file == "mem" { "if=" } else { "" });
        Command::new("sh").args(["-c", &script]).uid(uid).gid(gid).output().unwrap().status.success()
    })
}

fn can_be_traced(pid: u32) -> bool {
    let UnixUser { uid, gid } = UnixUser::unprivileged();
    // SAFETY: seizing stops nothing and reads no memory, and ends with the process that did it.
    let seize = move || match unsafe { libc::ptrace(libc::PTRACE_SEIZE, pid, 0usize, 0usize) } {
        0 => Ok(()),
        _ => Err(std::io::Error::last_os_error()),
    };
    // SAFETY: the closure makes one system call, and neither allocates nor takes a lock.
    unsafe { Command::new("true").uid(uid).gid(gid).stdin(Stdio::null()).pre_exec(seize).status().is_ok() }
}

#[test]
fn a_setter_is_closed_to_proc_and_ptrace_even_for_its_own_user() {
    let switch = switch(&[&external("a")]);
    let (setter, connection) = external_setter(&switch, "a");
    let _guest = Guest::over(connection, split()).unwrap();
    assert_eq!((shows_in_proc(setter.id()), can_be_traced(setter.id())), ([false; 3], false));

    // An ordinary process is open, except as far as Yama protects it.
    let ordinary = ChildConsole::spawn(&mut Command::new("cat"), UnixUser::unprivileged());
    let has_yama = fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope").is_ok_and(|scope| scope.trim() != "0");
    eventually("an ordinary process shows in /proc", || shows_in_proc(ordinary.id()) == [true, true, !has_yama]);
    assert_eq!(can_be_traced(ordinary.id()), !has_yama);
}
