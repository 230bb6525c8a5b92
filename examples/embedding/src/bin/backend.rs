//! A switch on the `vhost-user-backend` crate's daemon: `backend a.sock b.sock`.
//!
//! It serves one front end after another on each socket, and prints a port's counters when one leaves.

use std::path::{Path, PathBuf};
use std::thread;

use anyhow::{Result, anyhow};
use vhost_user_backend::VhostUserDaemon;
use vm_memory::{GuestMemoryAtomic, GuestMemoryMmap};
use vuswitch::{Backend, Switch};

fn main() -> Result<()> {
    vuswitch::survive_shrinking_memory();
    let switch = Switch::new()?;
    let serve_in_thread = |socket: PathBuf| {
        let backend = Backend::new(&switch, &socket.to_string_lossy(), 4)?;
        Ok(thread::spawn(move || serve(&backend, &socket)))
    };
    let threads: Result<Vec<_>> = std::env::args_os().skip(1).map(PathBuf::from).map(serve_in_thread).collect();
    threads?.into_iter().try_for_each(|thread| thread.join().map_err(|_| anyhow!("a daemon panicked"))?)
}

fn serve(backend: &Backend, socket: &Path) -> Result<()> {
    loop {
        let memory = GuestMemoryAtomic::new(GuestMemoryMmap::new());
        let mut daemon = VhostUserDaemon::new("port".into(), backend.clone(), memory).map_err(|it| anyhow!("{it}"))?;
        daemon.serve(socket).map_err(|error| anyhow!("{socket:?}: {error}"))?;
        println!("{socket:?}: {:?}", backend.report());
    }
}
