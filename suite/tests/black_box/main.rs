//! The daemon, seen from outside through the built-in guest driver.

use std::process::ExitCode;

/// Lists tests that take a guest's `Config`, once with split rings and once with packed ones.
/// After `RUNNER:`, the names are cases to pass to that function.
macro_rules! over_layouts {
    ($runner:ident: $($case:ident),* $(,)?) => {
        [$(over_layouts!(@both $case, |rig, config| $runner(rig, config, $case))),*].concat()
    };
    ($($test:ident),* $(,)?) => {
        [$(over_layouts!(@both $test, $test)),*].concat()
    };
    (@both $name:ident, $body:expr) => {{
        const BODY: fn(&vuswitch_suite::Rig, vuswitch_guest_driver::GuestConfig) = $body;
        let name = |layout| format!("{}::{}::{layout}", module_path!(), stringify!($name));
        let both: [vuswitch_suite::TestCase; 2] = [
            (name("split"), |rig| BODY(rig, crate::support::split())),
            (name("packed"), |rig| BODY(rig, crate::support::packed())),
        ];
        both
    }};
}

/// Lists cases, each of which is a test once it is passed to `RUNNER`.
macro_rules! cases {
    ($runner:ident: $($case:ident),* $(,)?) => {
        vec![$((
            format!("{}::{}", module_path!(), stringify!($case)),
            (|rig| $runner(rig, $case)) as fn(&vuswitch_suite::Rig),
        )),*]
    };
}

mod backlog;
mod bad_files;
mod bad_messages;
mod bad_rings;
mod capture;
mod commands;
mod config;
mod defaults;
mod doctor;
mod features;
mod guards;
mod huge_pages;
mod impairments;
mod layouts;
mod lifecycle;
mod links;
mod memory;
mod metrics;
mod migration;
mod mirrors;
mod mixing;
mod multiqueue;
mod offloads;
mod owners;
mod ownership;
mod packets;
mod policy;
mod privacy;
mod qinq;
mod reserves;
mod restart;
mod saved_ports;
mod scene;
mod scripts;
mod sleep;
mod snooping;
mod sockets;
mod stalls;
mod storms;
mod support;
mod switching;
mod upgrade;
mod without_vmm;
mod workers;

fn main() -> ExitCode {
    let topics = [
        backlog::tests(),
        bad_files::tests(),
        bad_messages::tests(),
        bad_rings::tests(),
        capture::tests(),
        commands::tests(),
        config::tests(),
        defaults::tests(),
        doctor::tests(),
        features::tests(),
        guards::tests(),
        huge_pages::tests(),
        impairments::tests(),
        layouts::tests(),
        lifecycle::tests(),
        links::tests(),
        memory::tests(),
        metrics::tests(),
        migration::tests(),
        mirrors::tests(),
        mixing::tests(),
        multiqueue::tests(),
        offloads::tests(),
        owners::tests(),
        ownership::tests(),
        policy::tests(),
        privacy::tests(),
        qinq::tests(),
        reserves::tests(),
        restart::tests(),
        saved_ports::tests(),
        scripts::tests(),
        sleep::tests(),
        snooping::tests(),
        sockets::tests(),
        stalls::tests(),
        storms::tests(),
        switching::tests(),
        upgrade::tests(),
        without_vmm::tests(),
        workers::tests(),
    ];
    vuswitch_suite::run(topics.concat())
}
