//! Whole situations, each of which prints its figures. They need CPUs 0 and 1, otherwise idle.
//!
//! `cargo bench -p vuswitch-benches --bench scenarios [WORD...]` runs those whose names have a word.

mod costs;
mod emulated;
mod fairness;
mod gateway;
mod growth;
mod guards;
mod links;
mod linux;
mod membership;
mod paravirtual;
mod scale;
mod setters;
mod tcp;
mod tunnels;

macro_rules! scenarios {
    ($($scenario:path),* $(,)?) => { [$((stringify!($scenario), $scenario as fn())),*] };
}

fn main() {
    let all = scenarios![
        costs::large_frames,
        costs::many_addresses,
        costs::broadcast,
        costs::two_workers,
        emulated::instructions,
        emulated::round_trips,
        emulated::perftest,
        fairness::equal_senders,
        fairness::request_and_reply,
        fairness::send_rate,
        gateway::rates,
        gateway::connections,
        gateway::lossy_links,
        gateway::ping_beside_bulk,
        gateway::idle_connections,
        growth::start,
        growth::reload,
        growth::upgrade,
        growth::port_set,
        growth::doctor,
        growth::check,
        growth::behind_scrapes,
        growth::large_table,
        guards::small_frames,
        guards::large_frames,
        membership::keys,
        links::delay,
        links::loss,
        links::rate_limits,
        links::cost,
        linux::bulk_tcp,
        linux::requests,
        paravirtual::lanes,
        paravirtual::rdma,
        scale::idle,
        scale::idle_neighbours,
        scale::many_ports,
        scale::upgrade,
        setters::busy_guests,
        setters::one_frame,
        setters::high_priority,
        setters::idle_setter,
        tcp::receive_rate,
        tunnels::vxlan,
        tunnels::namespace_ports,
    ];
    let words: Vec<_> = std::env::args().skip(1).filter(|word| !word.starts_with('-')).collect();
    let chosen: Vec<_> =
        all.iter().filter(|(name, _)| words.is_empty() || words.iter().any(|it| name.contains(it))).collect();
    assert!(!chosen.is_empty(), "no scenario matches; there are {:?}", all.map(|(name, _)| name));
    // Before any scenario is bound to one core.
    vuswitch_suite::binary();
    for (name, scenario) in chosen {
        println!("{name}");
        scenario();
    }
}
