//! A VMM whose guests join a switch in another process, which never maps their memory.
//!
//! ```sh
//! vuswitch run --strategy s2h --port a.sock,setter=external --port b.sock,setter=external &
//! embedded-setter a.sock b.sock
//! ```

use std::time::Duration;

use anyhow::{Result, bail, ensure};
use vuswitch::Setter;
use vuswitch_guest_driver::{Guest, GuestConfig, traffic};

fn main() -> Result<()> {
    let ports: Vec<_> = std::env::args_os().skip(1).collect();
    let [a, b] = &ports[..] else { bail!("name the sockets of two ports that have setter=external") };

    // A VMM gives each connection to its vhost-user-net device. Here a built-in guest stands in for both.
    let (_setter, connection) = Setter::start(a)?;
    let mut a = Guest::over(connection, GuestConfig::default())?;
    let (_setter, connection) = Setter::start(b)?;
    let mut b = Guest::over(connection, GuestConfig::default())?;

    let report = traffic::exchange(&mut a, &mut b, 1514, Duration::from_millis(300))?;
    ensure!(report.lost + report.corrupt + report.foreign == 0, "not every frame arrived intact: {report:?}");
    println!("{} frames arrived intact", report.frames);
    Ok(())
}
