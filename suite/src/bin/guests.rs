//! `cargo xtask guests`: two small Linux guests on a switch with a gateway, and a shell in one.

use std::io;
use std::os::unix::net::UnixStream;
use std::thread;

use rustix::termios::{OptionalActions, tcgetattr, tcsetattr};
use vuswitch_suite::qemu::{self, QemuMachine, TestNic, boot};
use vuswitch_suite::{Rig, binary};

fn main() -> io::Result<()> {
    println!("Building the switch, and the guests' image from Debian's kernel and BusyBox.");
    binary();
    qemu::prepare_image();
    let switch = Rig { strategy: "copy".to_owned() }.switch(&["a", "b", "nat"]);

    println!("Booting two guests under emulation.");
    let machine = |name, number| {
        QemuMachine::new([TestNic::new(switch.socket(name), number)])
            .arguments(&["-serial", "unix:shell,server=on,wait=off"])
    };
    let [a, b] = boot([machine("a", 1), machine("b", 2)]);
    for (name, guest) in [("a", &a), ("b", &b)] {
        guest.run(&format!("hostname {name}; ifconfig lo up"));
        guest.take_lease();
    }
    println!("\n$ vuswitch leases\n{}", switch.succeed(&["leases"]));
    println!("a# ping -c 3 b.internal\n{}", a.run_until_it_succeeds("ping -c 3 b.internal"));
    println!("\n$ vuswitch ports\n{}", switch.succeed(&["ports"]));
    println!("In another terminal, try: {} --control {} top", binary().display(), switch.control().display());
    println!("This is a shell in guest a. Type exit to end the guests and the switch.\n");

    let shell = UnixStream::connect(a.folder().join("shell"))?;
    a.run("(PS1='a# ' setsid sh -c 'exec sh -i </dev/ttyS2 >/dev/ttyS2 2>&1'; poweroff -f) & sleep 1");
    relay(shell)?;
    println!("\nThe guests and the switch have ended.");
    Ok(())
}

/// Joins this terminal to the guest's, until the guest is off.
fn relay(mut shell: UnixStream) -> io::Result<()> {
    let terminal = tcgetattr(io::stdin()).ok();
    if let Some(mut raw) = terminal.clone() {
        raw.make_raw();
        tcsetattr(io::stdin(), OptionalActions::Now, &raw)?;
    }
    let mut input = shell.try_clone()?;
    thread::spawn(move || io::copy(&mut io::Read::chain(io::stdin(), &b"\nexit\n"[..]), &mut input));
    // Standard output would hold back a prompt, which ends no line.
    let mut output = std::fs::File::from(std::os::fd::AsFd::as_fd(&io::stdout()).try_clone_to_owned()?);
    // A guest that is switched off may reset the socket.
    let _ = io::copy(&mut shell, &mut output);
    Ok(terminal.map_or(Ok(()), |before| tcsetattr(io::stdin(), OptionalActions::Now, &before))?)
}
