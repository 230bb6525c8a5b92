//! The systemd unit, the completions and the man page.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::process::{Command, Stdio};

use vuswitch_suite::{Rig, TestCase, binary, tests};

use crate::support::{attempt, dist, succeed};

pub fn all() -> Vec<TestCase> {
    tests![
        systemd_accepts_the_unit_and_finds_it_well_confined,
        the_units_filter_allows_what_workers_setters_and_upgrades_call,
        log_lines_carry_their_priority_only_to_the_journal,
        checking_megabytes_of_mistakes_takes_little_memory,
        bash_completes_a_subcommand_a_key_and_a_port,
        the_man_page_formats_cleanly_and_covers_nested_commands,
        a_closed_pipe_ends_the_generators_quietly,
    ]
}

fn unit() -> String {
    fs::read_to_string(dist("vuswitch.service")).unwrap()
}

fn systemd_accepts_the_unit_and_finds_it_well_confined(_: &Rig) {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("vuswitch.service");
    let installed = unit().replace("/usr/local/bin/vuswitch", binary().to_str().unwrap());
    fs::write(&file, installed).unwrap();
    let verdict = Command::new("systemd-analyze").args(["verify", "--man=no"]).arg(&file).output().unwrap();
    // An unknown key is only a warning.
    let warnings = String::from_utf8_lossy(&verdict.stderr);
    assert!(verdict.status.success() && !warnings.contains("vuswitch.service"), "{warnings}");
    succeed(Command::new("systemd-analyze").args(["security", "--offline=yes", "--threshold=25"]).arg(&file));
}

fn the_units_filter_allows_what_workers_setters_and_upgrades_call(_: &Rig) {
    let unit = unit();
    let filters = unit.lines().filter_map(|line| line.strip_prefix("SystemCallFilter="));
    let mut allowed: Vec<_> = filters.flat_map(str::split_whitespace).map(str::to_owned).collect();
    while let Some(position) = allowed.iter().position(|name| name.starts_with('@')) {
        let listing = succeed(Command::new("systemd-analyze").arg("syscall-filter").arg(allowed.remove(position)));
        allowed.extend(listing.lines().skip(1).map(|line| line.trim().to_owned()));
    }
    let needed = "io_uring_setup io_uring_enter io_uring_register io_setup io_submit sched_setaffinity memfd_create \
                  lchown seccomp landlock_restrict_self prctl capset execve close_range signalfd4 flock";
    for call in needed.split(' ') {
        assert!(allowed.iter().any(|name| name == call), "the unit forbids {call}");
    }
}

fn log_lines_carry_their_priority_only_to_the_journal(rig: &Rig) {
    for is_journal in [true, false] {
        let mut switch = rig.unstarted_switch(&[]);
        let log = fs::File::create(switch.folder().join("log")).unwrap().metadata().unwrap();
        let inode = if is_journal { log.ino() } else { 1 };
        switch.env("JOURNAL_STREAM", &format!("{}:{inode}", log.dev())).start();
        switch.refuse(&["reload"]);
        assert_eq!(switch.wait_for_log(&["INFO"]).starts_with("<6>"), is_journal);
        assert_eq!(switch.wait_for_log(&["WARN"]).starts_with("<4>"), is_journal);
    }
}

fn checking_megabytes_of_mistakes_takes_little_memory(_: &Rig) {
    let file = tempfile::NamedTempFile::new().unwrap();
    let long_line = format!("=\na = {{ {} }}", (0..80_000).map(|key| format!("k{key} = 1,")).collect::<String>());
    let late_damage = format!("a = 1\n{}{}", "# a comment\n".repeat(10_000), "=\n".repeat(1_900_000));
    let unknown_keys = (0..380_000).map(|key| format!("k{key}=1\n")).collect();
    for text in ["=\n".repeat(2 << 20), "a = x\n".repeat(600_000), long_line, late_damage, unknown_keys] {
        fs::write(file.path(), text).unwrap();
        let mut check = Command::new("sh");
        check.args(["-c", r#"ulimit -d 131072; exec "$0" check "$1""#]).arg(binary()).arg(file.path());
        let complaint = attempt(&mut check).unwrap_err();
        assert!(complaint.contains("line 1:") && complaint.lines().count() < 60, "{complaint}");
    }
}

fn bash_completes_a_subcommand_a_key_and_a_port(rig: &Rig) {
    let switch = rig.switch(&["web", "db", "x,name=w$(echo eb2)"]);
    let script = r#"
        eval "$("$0" completions bash)"
        COMP_WORDS=(vuswitch port sh) COMP_CWORD=2
        _vuswitch vuswitch sh port
        echo "${COMPREPLY[@]}"
        COMP_WORDS=(vuswitch port set a send) COMP_CWORD=4
        _vuswitch vuswitch send a
        echo "${COMPREPLY[@]}"
        vuswitch() { "$0" "$@"; }
        COMP_WORDS=(vuswitch doctor --control "$1" w) COMP_CWORD=4
        _vuswitch vuswitch w doctor
        echo "${COMPREPLY[@]}""#;
    let mut bash = Command::new("bash");
    bash.args(["-c", script]).arg(binary()).arg(switch.control());
    assert_eq!(succeed(&mut bash), "show\nsend-rate=\nweb\n");
}

fn the_man_page_formats_cleanly_and_covers_nested_commands(_: &Rig) {
    let script = r#"for page in command config; do "$0" man $page | groff -man -Tutf8 -P-cbou -ww 2>&1; done"#;
    let page = succeed(Command::new("sh").args(["-c", script]).arg(binary()));
    for part in ["vuswitch port show", "libvirt", "EXIT STATUS", "VUSWITCH_CONTROL", "workers = N|auto", "send-rate = "]
    {
        assert!(page.contains(part), "{part} in {page}");
    }
    assert!(!page.contains("troff:"), "{page}");
}

fn a_closed_pipe_ends_the_generators_quietly(_: &Rig) {
    for arguments in [&["man"][..], &["completions", "zsh"]] {
        let (_, writer) = std::io::pipe().unwrap();
        let output = Command::new(binary()).args(arguments).stdout(writer).stderr(Stdio::piped()).output().unwrap();
        assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
    }
}
