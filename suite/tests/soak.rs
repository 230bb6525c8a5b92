//! The soak, for a few seconds unless `cargo xtask soak` asks for more.

use std::time::Duration;

use vuswitch_suite::soak::{self, memory_grew};

fn setting(variable: &str, default: u64) -> u64 {
    std::env::var(variable).map_or(default, |text| text.parse().expect("the setting is a number"))
}

#[test]
fn the_switch_survives_a_soak() {
    let (seconds, seed) = (setting("VUSWITCH_SOAK_SECONDS", 4), setting("VUSWITCH_SOAK_SEED", 1));
    println!("soaking for {seconds} s with seed {seed}");
    println!("{}", soak::run(Duration::from_secs(seconds), seed));
}

#[test]
fn a_slow_leak_counts_as_growth_and_noise_a_step_or_warming_up_does_not() {
    let grew = |kib: fn(u64) -> u64| memory_grew(&(0..300).map(kib).collect::<Vec<_>>());
    assert!(grew(|round| 5000 + round));
    assert!(!grew(|round| 5000 + 2000 * (round % 7)));
    assert!(!grew(|round| 5000 + 100 * round.min(50)));
    assert!(!grew(|round| if round < 150 { 5000 } else { 6000 }));
    assert!(!memory_grew(&[5000, 5500, 6000, 6500]) && memory_grew(&[5000, 15_000, 25_000, 35_000]));
}
