//! Runs the manual's recipes as they are written, and the demonstration of `cargo xtask guests`.

use std::collections::HashMap;
use std::fs;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use vuswitch_suite::qemu::{ChildConsole, LinuxGuest, QemuMachine, UnixUser};
use vuswitch_suite::{Rig, TestCase, binary, eventually_some, tests};

use crate::gateway::world::GatewayWorld;
use crate::host::{isolate, sh};

pub fn all() -> Vec<TestCase> {
    tests![hosting, lab, sandbox, two_guests_talk_and_leave_a_shell]
}

/// In place of QEMU, this leaves its flags for the test, which boots its own image with them.
const PRELUDE: &str = r#"
    exec 2>&1
    qemu-system-x86_64() { printf '%s\n' "$@" >flags.new; mv flags.new flags; }
    vuswitch() { if [ "$1 $2" = "port show" ]; then command vuswitch "$@" --accel tcg; else command vuswitch "$@"; fi; }"#;

fn hosting(rig: &Rig) {
    follow(rig, "hosting");
}

fn lab(rig: &Rig) {
    follow(rig, "lab");
}

fn sandbox(rig: &Rig) {
    follow(rig, "sandbox");
}

/// Each command of a page's consoles: its prompt, its text, and its output.
fn steps(page: &str) -> Vec<(&str, &str, String)> {
    let mut steps: Vec<(_, _, String)> = Vec::new();
    for line in blocks(page, "console").flat_map(str::lines) {
        match line.split_once(' ').filter(|(prompt, _)| *prompt == "$" || prompt.ends_with('#')) {
            Some((prompt, command)) => steps.push((prompt.trim_end_matches('#'), command, String::new())),
            None => steps.last_mut().unwrap().2 += &format!("{line}\n"),
        }
    }
    steps
}

fn blocks<'p>(page: &'p str, language: &str) -> impl Iterator<Item = &'p str> {
    page.split("```").skip(1).step_by(2).filter_map(move |block| block.strip_prefix(language)?.strip_prefix('\n'))
}

/// White space does not count, and `…` stands for anything.
fn fits(output: &str, pattern: &str) -> bool {
    let [output, pattern] = [output, pattern].map(|text| Vec::from_iter(text.split_whitespace()).join(" "));
    let mut parts = pattern.split('…');
    let (Some(rest), last) = (output.strip_prefix(parts.next().unwrap()), parts.next_back()) else { return false };
    let rest = parts.try_fold(rest, |rest, part| Some(rest.split_once(part)?.1));
    rest.is_some_and(|rest| last.map_or(rest.is_empty(), |last| rest.ends_with(last)))
}

fn launch(folder: &Path) -> (String, LinuxGuest) {
    let flags = eventually_some("QEMU is called", || fs::read_to_string(folder.join("flags")).ok());
    fs::remove_file(folder.join("flags")).unwrap();
    let flags = Vec::from_iter(flags.lines());
    let ["-accel", "kvm", "-drive", drive, printed @ ..] = &flags[..] else { panic!("{flags:?}") };
    let machine = QemuMachine::described_by(printed).arguments(&["-global", "virtio-net-pci.romfile="]);
    (drive.split(['=', '.']).nth(1).unwrap().to_owned(), machine.launch())
}

fn follow(rig: &Rig, name: &str) {
    let page = fs::read_to_string(format!("{}/../docs/recipes/{name}.md", env!("CARGO_MANIFEST_DIR"))).unwrap();
    let world = GatewayWorld::around(rig.unstarted_switch(&[]));
    let folder = world.switch.folder();
    fs::write(folder.join("index.html"), "<h1>Example Domain</h1>\n").unwrap();
    let _servers = (world.name_server(), world.outside(|| world.serve(80, "busybox httpd -f")));
    for file in blocks(&page, "toml") {
        fs::write(folder.join(file.lines().next().unwrap().trim_start_matches("# ")), file).unwrap();
    }
    sh(&format!("mkdir {0}/bin; ln -s {1} {0}/bin/vuswitch", folder.display(), binary().display()));
    let mut shell = Command::new("bash");
    shell.env("PATH", format!("{}/bin:/usr/bin:/bin", folder.display())).env("XDG_RUNTIME_DIR", folder);
    let host = ChildConsole::spawn(shell.current_dir(folder).process_group(0), UnixUser::current());
    host.say(PRELUDE);

    let (mut booting, mut guests) = (Vec::new(), HashMap::new());
    let steps = steps(&page);
    assert!(steps.len() > 8);
    for (prompt, command, expected) in steps {
        let output = if prompt == "$" {
            host.say(&format!("{command}\necho @status $?"));
            host.read_until("@status").0
        } else {
            for (name, guest) in booting.drain(..) {
                LinuxGuest::await_boot(&guest);
                if page.contains("by DHCP") {
                    guest.take_lease();
                }
                guests.insert(name, guest);
            }
            guests[prompt].try_run(command).unwrap_or_else(|output| output)
        };
        assert!(fits(&output, &expected), "{prompt}: {command}\nprinted:\n{output}\nand not:\n{expected}");
        booting.extend(command.contains("qemu-system").then(|| launch(folder)));
    }
}

fn two_guests_talk_and_leave_a_shell(_: &Rig) {
    isolate();
    let demonstration = ChildConsole::spawn(&mut Command::new(env!("CARGO_BIN_EXE_guests")), UnixUser::current());
    assert!(demonstration.read_until("This is a shell").0.contains(" 0% packet loss"));
    demonstration.say("echo I am $(hostname), and $((6 * 7)) is the answer; exit");
    demonstration.read_until("I am a, and 42");
    demonstration.read_until("have ended");
}
