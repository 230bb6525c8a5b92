//! `vuswitch top` in a real terminal.

use std::fs;
use std::process::Command;

use rustix::process::{Pid, kill_process};
use vuswitch_suite::{Rig, Signal, TestCase, TestSwitch, binary, eventually_some, tests};

use crate::support::{attempt, succeed};

/// It lingers so that the screen can be read, but not for ever, in case the test is killed.
const SCRIPT: &str = r#"
    before=$(stty -g)
    sh -c 'echo $$ >pid; exec "$0" top --control control' "$0"
    echo "status $?"
    [ "$before" = "$(stty -g)" ] && echo restored
    sleep 60"#;

pub fn all() -> Vec<TestCase> {
    tests![top_follows_the_switch_and_restores_the_terminal_however_it_ends, top_without_a_terminal_points_to_json]
}

/// A tmux server of the test's own.
struct TmuxServer(tempfile::TempDir);

impl TmuxServer {
    fn with_top(switch: &TestSwitch) -> Self {
        let terminal = Self(tempfile::tempdir().unwrap());
        let mut tmux = terminal.tmux();
        tmux.args(["new-session", "-d", "-x", "80", "-y", "12", "sh", "-c", SCRIPT]).arg(binary());
        succeed(tmux.current_dir(switch.folder()));
        terminal.wait_for(&["RX pps", "waiting", "WORKER"]);
        terminal
    }

    fn tmux(&self) -> Command {
        let mut tmux = Command::new("tmux");
        tmux.args(["-f", "/dev/null", "-S"]).arg(self.0.path().join("tmux")).env_remove("TMUX");
        tmux
    }

    #[track_caller]
    fn wait_for(&self, parts: &[&str]) -> String {
        let screen = || succeed(self.tmux().args(["capture-pane", "-p", "-J"]));
        let is_complete = |screen: &String| parts.iter().all(|part| screen.contains(part));
        eventually_some(&format!("the screen shows {parts:?}"), || Some(screen()).filter(is_complete))
    }
}

impl Drop for TmuxServer {
    fn drop(&mut self) {
        // An error means that it is gone already.
        let _ = attempt(self.tmux().arg("kill-server"));
    }
}

fn top_follows_the_switch_and_restores_the_terminal_however_it_ends(rig: &Rig) {
    let mut switch = rig.switch(&["a"]);
    let terminal = TmuxServer::with_top(&switch);
    switch.succeed(&["port", "add", switch.socket("newcomer").to_str().unwrap()]);
    terminal.wait_for(&["newcomer"]);
    succeed(terminal.tmux().args(["send-keys", "q"]));
    assert!(!terminal.wait_for(&["status 0", "restored"]).contains("WORKER"));

    let terminal = TmuxServer::with_top(&switch);
    let pid = fs::read_to_string(switch.folder().join("pid")).unwrap().trim().parse().unwrap();
    kill_process(Pid::from_raw(pid).unwrap(), Signal::TERM).unwrap();
    terminal.wait_for(&["status 0", "restored"]);

    let terminal = TmuxServer::with_top(&switch);
    switch.kill();
    terminal.wait_for(&["the switch went away", "status 1", "restored"]);
}

fn top_without_a_terminal_points_to_json(rig: &Rig) {
    let complaint = rig.switch(&[]).refuse(&["top"]);
    assert!(complaint.contains("needs a terminal") && complaint.contains("--json"), "{complaint}");
}
