//! One request at a time, with a rest before each: how long the answer takes, and what the switch spends on it.

use anyhow::Result;

use super::contender::Contender;
use super::host;
use super::options::RaceOptions;
use super::report::{median, paired_ratio};

pub fn race(field: &mut [Contender], options: &RaceOptions) -> Result<()> {
    let _spinners = host::keep_cores_awake()?;
    println!("| rest | contender | there and back | ÷ {} | share of a core |", options.contenders[0]);
    println!("|---:|---|---:|---:|---:|");
    for &gap in &options.gaps {
        let mut trips = vec![Vec::new(); field.len()];
        let mut shares = trips.clone();
        for _ in 0..options.rounds {
            for (column, contender) in field.iter_mut().enumerate() {
                let (trip, share) = contender.sample_requests(gap)?;
                trips[column].push(trip);
                shares[column].push(share);
            }
        }
        for (column, name) in options.contenders.iter().enumerate() {
            let trip = median(trips[column].clone());
            let ratio = paired_ratio(&trips[column], &trips[0]);
            let percent = median(shares[column].clone()) * 100.0;
            println!("| {gap} µs | `{name}` | {trip:.1} µs | {ratio:.2} | {percent:.1}% |");
        }
    }
    Ok(())
}
