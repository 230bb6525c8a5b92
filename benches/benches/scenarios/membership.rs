//! What `qinq`, `snooping` and `mirror` cost a pair of guests.

use std::time::Duration;

use vuswitch_benches::daemon::{GuestPair, join, rates, start};
use vuswitch_benches::paired;
use vuswitch_guest_driver::GuestConfig;

/// Returns a measurement of the millions of frames a second from `a` to `b`. The guest on `m` reads nothing.
fn rate_with(ports: [&str; 3], len: usize) -> impl FnMut() -> f64 + use<> {
    let switch = start("copy", &ports.map(str::to_owned));
    let idle = join(&switch, "m", &GuestConfig::default());
    let mut flows = [GuestPair::new(&switch, ["a", "b"], len)];
    move || {
        let _running = (&switch, &idle);
        rates(&mut flows, Duration::from_millis(100))[0] / 1e6
    }
}

pub fn keys() {
    for (what, ports) in [
        ("qinq", ["a,qinq=100", "b,qinq=100", "m"]),
        ("snooping", ["a,snooping=on", "b,snooping=on", "m"]),
        ("a mirror that is stuck", ["a", "b", "m,mirror=a+b"]),
    ] {
        for len in [64, 1500] {
            let it = paired(11, rate_with(ports, len), rate_with(["a", "b", "m"], len));
            println!("  {what}, {len} B: {:.2} Mpps, {:.2} x the plain {:.2}", it.ours, it.ratio, it.baseline);
        }
    }
}
