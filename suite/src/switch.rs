//! A daemon in a temporary folder.

use std::fs::{self, File};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Output, Stdio};
use std::thread;

use rustix::process::{
    Pid, Signal, WaitId, WaitIdOptions, kill_process, kill_process_group, set_parent_process_death_signal, waitid,
};
use serde::de::DeserializeOwned;
use tempfile::TempDir;

use crate::qemu::UnixUser;
use crate::{ProcessGroupUsage, TestFdbRow, TestPortRow, binary, eventually, eventually_some, process};

/// A daemon under test.
///
/// Dropping it kills its whole process group, and prints its log if the test has failed. It also
/// dies with the thread that started it, so an interrupted run leaves nothing behind.
pub struct TestSwitch {
    folder: TempDir,
    strategy: String,
    ports: Vec<String>,
    environment: Vec<(String, String)>,
    flags: Vec<String>,
    /// Who runs a copy of the binary, in place of the tests' own user.
    user: Option<UnixUser>,
    daemon: Option<Child>,
}

impl TestSwitch {
    pub(crate) fn new(strategy: &str, ports: &[&str]) -> Self {
        Self {
            folder: TempDir::with_prefix("vuswitch-").expect("a temporary folder"),
            strategy: strategy.to_owned(),
            ports: ports.iter().map(|&port| port.to_owned()).collect(),
            environment: Vec::new(),
            flags: Vec::new(),
            user: None,
            daemon: None,
        }
    }

    /// Sets an environment variable for later starts.
    pub fn env(&mut self, name: &str, value: &str) -> &mut Self {
        self.environment.push((name.to_owned(), value.to_owned()));
        self
    }

    /// Sets further arguments of `vuswitch run`, for later starts.
    pub fn flags(&mut self, flags: &[&str]) -> &mut Self {
        self.flags = flags.iter().map(|&flag| flag.to_owned()).collect();
        self
    }

    /// Has another user run the daemon, from a copy that they can reach.
    pub fn run_by(&mut self, user: UnixUser) -> &mut Self {
        // In a process of its own, or a child that another test starts could inherit the copy open for writing.
        let copied = Command::new("install").arg(binary()).arg(self.folder().join("vuswitch")).status();
        assert!(copied.expect("install runs").success());
        user.take_over(self.folder());
        self.user = Some(user);
        self
    }

    /// The folder that holds the sockets and the log. Tests may put files there.
    pub fn folder(&self) -> &Path {
        self.folder.path()
    }

    /// The socket of the port called `name`.
    pub fn socket(&self, name: &str) -> PathBuf {
        self.folder().join(format!("{name}.sock"))
    }

    /// The control socket.
    pub fn control(&self) -> PathBuf {
        self.folder().join("control")
    }

    /// Starts the daemon and waits until its control socket answers.
    #[track_caller]
    pub fn start(&mut self) {
        self.spawn();
        eventually("the control socket answers", || {
            assert!(self.is_running(), "the daemon ended as it started");
            UnixStream::connect(self.control()).is_ok()
        });
    }

    /// Starts the daemon without waiting, for a start that should fail.
    pub fn spawn(&mut self) {
        assert!(self.daemon.is_none(), "the daemon has been started already");
        let log = File::options().create(true).append(true).open(self.folder().join("log"));
        let mut command = Command::new(self.user.map_or(binary().to_owned(), |_| self.folder().join("vuswitch")));
        if let Some(UnixUser { uid, gid }) = self.user {
            command.uid(uid).gid(gid);
        }
        command.args(["run", "--strategy", &self.strategy, "--control"]).arg(self.control()).args(&self.flags);
        for port in &self.ports {
            let (name, keys) = port.split_at(port.find(',').unwrap_or(port.len()));
            command.arg("--port").arg(match name.split_once(':') {
                Some(("stream", name)) => format!("stream:{}{keys}", self.socket(name).display()),
                None if name != "nat" => format!("{}{keys}", self.socket(name).display()),
                _ => port.clone(),
            });
        }
        command.envs(self.environment.iter().cloned()).process_group(0);
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(log.expect("the log opens"));
        let prepare = || {
            // The daemon has to choose its sockets' permissions itself.
            rustix::process::umask(rustix::fs::Mode::empty());
            Ok(set_parent_process_death_signal(Some(Signal::KILL))?)
        };
        // SAFETY: the closure makes two system calls, and neither allocates nor takes a lock.
        unsafe { command.pre_exec(prepare) };
        self.daemon = Some(command.spawn().expect("the daemon's binary runs"));
    }

    /// The daemon's process id, which is also its group's.
    pub fn pid(&self) -> Pid {
        Pid::from_child(self.daemon.as_ref().expect("the daemon has been started"))
    }

    /// Whether the daemon has yet to end. It is not reaped, so its id cannot pass to a stranger.
    pub fn is_running(&self) -> bool {
        let peek = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
        waitid(WaitId::Pid(self.pid()), peek).expect("the daemon is our child").is_none()
    }

    /// Signals the daemon alone.
    pub fn signal(&self, signal: Signal) {
        kill_process(self.pid(), signal).expect("the daemon takes signals");
    }

    /// Waits for the daemon and its children to end by themselves.
    #[track_caller]
    pub fn wait_for_exit(&mut self) -> ExitStatus {
        eventually("the daemon and its children end", || !self.is_running() && process::members(self.pid()).is_empty());
        self.daemon.take().expect("it was started").wait().expect("the daemon is our child")
    }

    /// Kills the daemon and its children as a crash would, leaving their files.
    pub fn kill(&mut self) {
        kill_process_group(self.pid(), Signal::KILL).expect("the daemon's group exists");
        self.wait_for_exit();
    }

    /// Kills the daemon and starts it again. The log carries on.
    pub fn restart(&mut self) {
        self.kill();
        self.start();
    }

    /// Runs `vuswitch ARGUMENTS` against this daemon.
    pub fn command(&self, arguments: &[&str]) -> Output {
        let mut command = Command::new(binary());
        command.arg("--control").arg(self.control()).args(arguments);
        command.output().expect("the daemon's binary runs")
    }

    /// Runs a command that must succeed, and returns what it printed.
    #[track_caller]
    pub fn succeed(&self, arguments: &[&str]) -> String {
        let output = self.command(arguments);
        assert!(output.status.success(), "{arguments:?} failed: {}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8_lossy(&output.stdout).into_owned()
    }

    /// Runs a command that must fail, and returns its complaint.
    #[track_caller]
    pub fn refuse(&self, arguments: &[&str]) -> String {
        let output = self.command(arguments);
        assert!(matches!(output.status.code(), Some(1 | 2)), "{arguments:?} ended with {}", output.status);
        String::from_utf8_lossy(&output.stderr).into_owned()
    }

    /// Runs `vuswitch SUBCOMMAND --json`, which must succeed.
    #[track_caller]
    pub fn json<T: DeserializeOwned>(&self, subcommand: &str) -> T {
        serde_json::from_str(&self.succeed(&[subcommand, "--json"])).expect("the JSON has the documented fields")
    }

    /// `vuswitch ports`.
    pub fn ports(&self) -> Vec<TestPortRow> {
        self.json("ports")
    }

    /// One row of `vuswitch ports`.
    pub fn port(&self, name: &str) -> TestPortRow {
        self.ports().into_iter().find(|port| port.name == name).expect("the port is listed")
    }

    /// `vuswitch fdb`.
    pub fn fdb(&self) -> Vec<TestFdbRow> {
        self.json("fdb")
    }

    /// Waits until a port's row satisfies `holds`, and returns that row.
    #[track_caller]
    pub fn wait_for_port(&self, name: &str, what: &str, holds: impl Fn(&TestPortRow) -> bool) -> TestPortRow {
        eventually_some(&format!("port {name} {what}"), || Some(self.port(name)).filter(&holds))
    }

    /// Waits until a port is in `state`, and returns its row.
    #[track_caller]
    pub fn wait_for_state(&self, name: &str, state: &str) -> TestPortRow {
        self.wait_for_port(name, &format!("is {state}"), |port| port.state == state)
    }

    /// Everything logged so far.
    pub fn log(&self) -> String {
        let bytes = fs::read(self.folder().join("log")).unwrap_or_default();
        String::from_utf8_lossy(&bytes).into_owned()
    }

    /// The lines logged so far that contain all of `words`.
    pub fn log_lines(&self, words: &[&str]) -> Vec<String> {
        let matches = |line: &&str| words.iter().all(|word| line.contains(word));
        self.log().lines().filter(matches).map(str::to_owned).collect()
    }

    /// Waits for a line that contains all of `words`, and returns it.
    #[track_caller]
    pub fn wait_for_log(&self, words: &[&str]) -> String {
        eventually_some(&format!("a log line with {words:?}"), || self.log_lines(words).pop())
    }

    /// What the daemon and its children hold.
    pub fn resources(&self) -> ProcessGroupUsage {
        ProcessGroupUsage::of_group(self.pid())
    }

    /// The process ids of the daemon's living children.
    pub fn children(&self) -> Vec<u32> {
        let daemon = self.pid().as_raw_pid().unsigned_abs();
        process::members(self.pid()).into_iter().filter(|&pid| pid != daemon).collect()
    }

    /// Whether every thread of the daemon and its children is blocked at this moment.
    pub fn is_asleep(&self) -> bool {
        process::all_asleep(self.pid())
    }
}

impl Drop for TestSwitch {
    fn drop(&mut self) {
        if thread::panicking() {
            let log = self.log();
            let lines: Vec<_> = log.lines().collect();
            let tail = lines[lines.len().saturating_sub(40)..].join("\n");
            eprintln!("--- the end of the daemon's log ---\n{tail}\n---");
        }
        if let Some(mut daemon) = self.daemon.take() {
            // Errors mean that it is gone already.
            let _ = kill_process_group(Pid::from_child(&daemon), Signal::KILL);
            let _ = daemon.wait();
        }
    }
}
