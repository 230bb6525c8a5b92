//! The router alone, on a host in memory.

mod datagrams;
mod dhcp;
mod lab;
mod peer;
mod scenario;
mod tcp;

#[test]
fn nothing_that_a_guest_sends_stops_the_router_or_reaches_what_is_closed() {
    const RUNS: usize = 400;
    let mut random = fastrand::Rng::with_seed(1);
    let mut choices = [0; 1024];
    let opened = (0..RUNS).map(|_| {
        random.fill(&mut choices);
        scenario::withstand(&choices)
    });
    assert!(opened.sum::<usize>() > RUNS, "the scenario gets nowhere");
}
