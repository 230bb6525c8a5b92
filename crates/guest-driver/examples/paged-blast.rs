//! Two guests with one frame to a page, in swap areas, for `cargo xtask race`.
//!
//! usage: paged-blast SOCKET_A SOCKET_B, then lines "SIZE MILLISECONDS BATCH" on stdin.
//! Each line is answered with "MPPS LOST WRONG".

use std::error::Error;
use std::time::{Duration, Instant};

use vuswitch_guest_driver::traffic::TrafficFlow;
use vuswitch_guest_driver::{Guest, GuestConfig};

const LONGEST_FRAME: usize = 9014;
const PATIENCE: Duration = Duration::from_secs(10);

/// Keeps one batch under way in each direction.
fn measure(guests: &mut [Guest; 2], size: usize, time: Duration, batch: usize) -> std::io::Result<String> {
    let [a, b] = guests;
    let mut there = TrafficFlow::new(a.mac, b.mac, size);
    let mut back = TrafficFlow::new(b.mac, a.mac, size);
    let start = Instant::now();
    while start.elapsed() < time + PATIENCE {
        there.receive(b.rx())?;
        back.receive(a.rx())?;
        if start.elapsed() < time {
            for (flow, guest) in [(&mut there, &mut *a), (&mut back, &mut *b)] {
                if flow.under_way() == 0 {
                    flow.send(guest.tx(), batch)?;
                }
            }
        } else if there.under_way() + back.under_way() == 0 {
            break;
        }
    }
    there.give_up();
    back.give_up();
    let report = there.report() + back.report();
    let rate = report.frames as f64 / start.elapsed().as_secs_f64() / 1e6;
    Ok(format!("{rate} {} {}", report.lost, report.corrupt + report.foreign))
}

fn main() -> Result<(), Box<dyn Error>> {
    let connect = |index| -> Result<Guest, Box<dyn Error>> {
        let socket = std::env::args_os().nth(index).ok_or("usage: paged-blast SOCKET_A SOCKET_B")?;
        let config = GuestConfig::default().paged(LONGEST_FRAME).in_swap_area();
        Ok(Guest::connect(socket, config.map_err(|error| format!("no swap area ({error}); load kvm-helper"))?)?)
    };
    let mut guests = [connect(1)?, connect(2)?];
    println!("ready");
    for line in std::io::stdin().lines() {
        match line?.split_whitespace().map(str::parse).collect::<Result<Vec<usize>, _>>()?[..] {
            [] => {}
            [size @ 60..=LONGEST_FRAME, time, batch] => {
                println!("{}", measure(&mut guests, size, Duration::from_millis(time as u64), batch)?);
            }
            _ => return Err("write SIZE MILLISECONDS BATCH, with a size from 60 to 9014".into()),
        }
    }
    Ok(())
}
