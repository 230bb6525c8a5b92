//! Network namespaces with Linux's own TCP in them. It takes root.

use std::fs::File;
use std::io::{Read, Write};
use std::net::{Shutdown, TcpStream};
use std::os::fd::{AsFd, AsRawFd};
use std::process::Command;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use rustix::thread::{LinkNameSpaceType, UnshareFlags, move_into_link_name_space, unshare_unsafe};

use crate::median;

pub struct BenchNamespace(File);

impl BenchNamespace {
    /// Moves this thread into a new one, which has only loopback.
    pub fn create() -> Self {
        // SAFETY: the table of descriptors stays shared.
        unsafe { unshare_unsafe(UnshareFlags::NEWNET) }.expect("this benchmark runs as root");
        sh("ip link set lo up");
        Self(File::open("/proc/thread-self/ns/net").expect("/proc is mounted"))
    }

    pub fn enter(&self) {
        move_into_link_name_space(self.0.as_fd(), Some(LinkNameSpaceType::Network)).expect("the namespace exists");
    }

    pub fn path(&self) -> String {
        format!("/proc/{}/fd/{}", std::process::id(), self.0.as_raw_fd())
    }
}

pub fn sh(script: &str) -> String {
    let output = Command::new("sh").args(["-ec", script]).output().expect("sh runs");
    assert!(output.status.success(), "`{script}` failed: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8_lossy(&output.stdout).into_owned()
}

/// Has the first of each pair send to the second, and returns all that arrives, in Gbit/s, while `meanwhile` runs.
pub fn bulk_rate(connections: Vec<[TcpStream; 2]>, meanwhile: impl FnOnce()) -> f64 {
    const WARM_UP: Duration = Duration::from_millis(300);
    let received = AtomicU64::new(0);
    thread::scope(|scope| {
        for [sender, receiver] in &connections {
            let received = &received;
            scope.spawn(move || while (&*sender).write_all(&[0; 1 << 17]).is_ok() {});
            scope.spawn(move || {
                let mut buffer = vec![0; 1 << 18];
                while let Ok(len @ 1..) = (&*receiver).read(&mut buffer) {
                    received.fetch_add(len as u64, Relaxed);
                }
            });
        }
        thread::sleep(WARM_UP);
        let before = received.load(Relaxed);
        let start = Instant::now();
        meanwhile();
        let rate = 8e-9 * (received.load(Relaxed) - before) as f64 / start.elapsed().as_secs_f64();
        connections.iter().flatten().for_each(|end| drop(end.shutdown(Shutdown::Both)));
        rate
    })
}

/// Prints each contender's median, and that of the first one's ratio to it over the same rounds.
pub fn compare(title: &str, contenders: &[(&str, &dyn Fn() -> f64)]) {
    const ROUNDS: usize = 5;
    let rounds: Vec<Vec<f64>> =
        (0..ROUNDS).map(|_| contenders.iter().map(|(_, measure)| measure()).collect()).collect();
    println!("  {title}");
    for (index, (name, _)) in contenders.iter().enumerate() {
        let own = median(rounds.iter().map(|round| round[index]).collect());
        println!(
            "    {name:20}{own:9.2}  the first is {:.2} times that",
            median(rounds.iter().map(|round| round[0] / round[index]).collect())
        );
    }
}

/// On a thread of its own, so that its namespaces end with it.
pub fn aside(scenario: fn()) {
    thread::spawn(scenario).join().expect("the scenario works");
}
