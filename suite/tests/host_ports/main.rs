//! Host ports against Linux's own stack, QEMU, Redis and FRR. Each test has a network namespace of its own, which
//! takes root.

mod direct;
mod evpn;
mod gateway;
mod guards;
mod guests;
mod host;
mod impairments;
mod multicast;
mod netns;
mod operation;
#[allow(dead_code)]
#[path = "../black_box/packets.rs"]
mod packets;
mod recipes;
mod stream;
#[allow(dead_code)]
#[path = "../black_box/support.rs"]
mod support;
mod tap;
mod vsock;
mod vxlan;
mod xdp;

use std::process::ExitCode;

use vuswitch_suite::{qemu, run_where};

/// The tests in which a guest's strategy can make a difference. The others run under copy alone.
const UNDER_EVERY_STRATEGY: [&str; 7] = [
    "guests::a_guest_",
    "tap::frames_",
    "tap::offloads_",
    "xdp::frames_",
    "stream::frames_",
    "direct::a_wire_",
    "vxlan::frames_",
];

fn main() -> ExitCode {
    if !std::env::args().any(|argument| argument == "--list") {
        // They are downloaded, which no test's namespace allows.
        qemu::prepare_image();
        qemu::prepare_full_image();
    }
    let modules = [
        vsock::all,
        recipes::all,
        guests::all,
        evpn::all,
        tap::all,
        direct::all,
        xdp::all,
        stream::all,
        gateway::all,
        netns::all,
        vxlan::all,
        multicast::all,
        operation::all,
        impairments::all,
        guards::all,
    ];
    run_where(modules.iter().flat_map(|tests| tests()).collect(), |strategy, test| {
        strategy == "copy" || UNDER_EVERY_STRATEGY.iter().any(|start| test.starts_with(start))
    })
}
