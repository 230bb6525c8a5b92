//! Runs every test once for each strategy.

use std::env;
use std::process::ExitCode;

use libtest_mimic::{Arguments, Trial};

use crate::{TestSwitch, binary};

/// Every strategy that the daemon has.
pub const STRATEGIES: &[&str] = &["copy", "remap", "s2h"];

/// What one run of a test is about.
#[derive(Clone, Debug)]
pub struct Rig {
    pub strategy: String,
}

impl Rig {
    /// Starts a switch. Each port is a spec with a name in place of the path: `"a,mtu=1500"`.
    pub fn switch(&self, ports: &[&str]) -> TestSwitch {
        let mut switch = self.unstarted_switch(ports);
        switch.start();
        switch
    }

    /// Prepares a switch and its folder, for [`TestSwitch::start`].
    pub fn unstarted_switch(&self, ports: &[&str]) -> TestSwitch {
        TestSwitch::new(&self.strategy, ports)
    }
}

/// A test's path and its body. [`tests!`](crate::tests) makes them.
pub type TestCase = (String, fn(&Rig));

/// Lists test functions, each under its module's name and its own.
#[macro_export]
macro_rules! tests {
    ($($test:path),* $(,)?) => {
        vec![$((
            format!("{}::{}", module_path!(), stringify!($test)),
            $test as fn(&$crate::Rig),
        )),*]
    };
}

const SLOW: &str = "::slow";

/// Marks tests as ignored, so that they run only with `cargo xtask test --all` or `--include-ignored`.
pub fn slow(tests: Vec<TestCase>) -> Vec<TestCase> {
    tests.into_iter().map(|(path, body)| (path + SLOW, body)).collect()
}

/// Runs `tests` as `STRATEGY::MODULE::NAME`, taking the usual arguments of a test binary.
pub fn run(tests: Vec<TestCase>) -> ExitCode {
    run_where(tests, |_, _| true)
}

/// Like [`run`], for the pairs of a strategy and a test's `MODULE::NAME` that `applies` accepts.
pub fn run_where(tests: Vec<TestCase>, applies: fn(&str, &str) -> bool) -> ExitCode {
    let arguments = Arguments::from_args();
    if !arguments.list {
        // Build before any test's deadline starts.
        binary();
    }
    let strategies = env::var("VUSWITCH_STRATEGIES").unwrap_or_else(|_| STRATEGIES.join(","));
    let mut trials = Vec::new();
    for strategy in strategies.split(',') {
        for (path, body) in tests.iter().cloned() {
            let name = path.split_once("::").map_or(&*path, |(_crate, rest)| rest);
            if !applies(strategy, name) {
                continue;
            }
            let rig = Rig { strategy: strategy.to_owned() };
            let trial = Trial::test(format!("{strategy}::{name}"), move || {
                // On a thread of its own, so that its namespaces and mounts end with it.
                let outcome = std::thread::spawn(move || body(&rig)).join();
                outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic));
                Ok(())
            });
            trials.push(trial.with_ignored_flag(name.ends_with(SLOW)));
        }
    }
    libtest_mimic::run(&arguments, trials).exit_code()
}
