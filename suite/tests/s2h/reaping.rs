//! Setters that have ended leave no zombie.

use std::path::Path;

use rustix::process::{Pid, WaitOptions, waitpid};
use vuswitch_suite::eventually;

use crate::{join_alone, switch};

#[test]
fn a_setter_that_is_dying_during_an_upgrade_is_reaped_by_the_new_binary() {
    let switch = switch(&["a"]);
    let (guest, setter) = join_alone(&switch, "a");
    // Its parent cannot reap a process until its tracer has, which makes the moment last.
    // SAFETY: this request takes no pointers.
    let seized = unsafe { libc::ptrace(libc::PTRACE_SEIZE, setter, 0usize, 0usize) };
    assert_eq!(seized, 0, "this test needs CAP_SYS_PTRACE");
    drop(guest);
    eventually("the setter ends", || switch.children().is_empty());

    switch.succeed(&["upgrade"]);
    waitpid(Pid::from_raw(setter as i32), WaitOptions::empty()).unwrap();
    eventually("the switch reaps it", || !Path::new(&format!("/proc/{setter}")).exists());
}
