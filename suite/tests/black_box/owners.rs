//! Ports that only one user may connect to.

use std::fs::{self, Permissions};
use std::io::{self, Read};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{UnixListener, UnixStream};

use rustix::process::{Uid, geteuid};
use vuswitch_guest_driver::Guest;
use vuswitch_suite::qemu::UnixUser;
use vuswitch_suite::{PATIENCE, Rig, TestCase, TestSwitch, tests};

use crate::doctor;
use crate::support::*;

pub fn tests() -> Vec<TestCase> {
    tests![
        a_switch_without_privileges_lets_in_the_owner_and_nobody_else,
        a_new_owner_ends_another_users_connection_even_after_an_upgrade,
        the_switch_hangs_up_on_another_users_listener,
    ]
}

const OWNER: u32 = 54_321;
const STRANGER: u32 = 54_322;

fn dial_as(switch: &TestSwitch, user: u32) -> io::Result<UnixStream> {
    let path = switch.socket("a");
    let connect = move || {
        let user = Uid::from_raw(user);
        rustix::thread::set_thread_res_uid(user, user, user).expect("this test runs as root");
        UnixStream::connect(path)
    };
    std::thread::spawn(connect).join().unwrap()
}

#[track_caller]
fn expect_hang_up(mut connection: UnixStream) {
    connection.set_read_timeout(Some(PATIENCE)).unwrap();
    assert_eq!(connection.read(&mut [0]).unwrap(), 0);
}

fn a_switch_without_privileges_lets_in_the_owner_and_nobody_else(rig: &Rig) {
    let mut switch = rig.unstarted_switch(&[&format!("a,owner={OWNER}")]);
    switch.run_by(UnixUser::unprivileged()).start();
    fs::set_permissions(switch.folder(), Permissions::from_mode(0o755)).unwrap();
    assert_eq!(dial_as(&switch, STRANGER).unwrap_err().kind(), io::ErrorKind::PermissionDenied);
    // The socket's permissions do not stop root.
    expect_hang_up(dial(&switch, "a"));
    doctor::expect(&switch, &["a wrong_user"]);

    let guest = Guest::over(dial_as(&switch, OWNER).unwrap(), split()).unwrap();
    switch.wait_for_state("a", "up");
    drop(guest);
    switch.succeed(&["port", "set", "a", "owner=none"]);
    assert_eq!(dial_as(&switch, OWNER).unwrap_err().kind(), io::ErrorKind::PermissionDenied);
    switch.wait_for_state("a", "waiting");
    join(&switch, "a", split());
}

fn a_new_owner_ends_another_users_connection_even_after_an_upgrade(rig: &Rig) {
    let (switch, [mut a, mut b]) = network(rig, [split(), split()]);
    switch.succeed(&["port", "set", "a", &format!("owner={}", geteuid().as_raw())]);
    switch.succeed(&["upgrade"]);
    converse(&mut a, &mut b);
    assert!(switch.refuse(&["port", "set", "a", "owner=no-such-user"]).contains("no such user"));
    switch.succeed(&["port", "set", "a", &format!("owner={OWNER}")]);
    switch.wait_for_state("a", "waiting");
    switch.succeed(&["upgrade"]);
    expect_hang_up(dial(&switch, "a"));
}

fn the_switch_hangs_up_on_another_users_listener(rig: &Rig) {
    let switch = rig.switch(&[&format!("a,socket=connect,owner={OWNER}")]);
    let listener = UnixListener::bind(switch.socket("a")).unwrap();
    expect_hang_up(listener.accept().unwrap().0);
    doctor::expect(&switch, &["a wrong_user"]);
}
