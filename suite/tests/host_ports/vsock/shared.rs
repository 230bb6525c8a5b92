//! `shared:` ports.

use std::io::IoSliceMut;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;

use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, recvmsg};
use vuswitch_suite::qemu::{QemuMachine, boot};
use vuswitch_suite::{PATIENCE, Rig, Signal, TestCase, TestSwitch, slow, tests};

use crate::host::upgrade;

pub fn all() -> Vec<TestCase> {
    let quick = tests![members_get_sealed_memory_and_each_others_doorbells_and_strangers_nothing_of_the_last];
    [quick, slow(tests![a_pipe_between_two_guests_finishes_while_the_daemon_is_stopped])].concat()
}

fn shared_switch(rig: &Rig) -> TestSwitch {
    let switch = rig.switch(&[]);
    switch.succeed(&["port", "add", &format!("shared:{},size=4M", switch.socket("pair").display())]);
    switch
}

fn hear(member: &UnixStream) -> (i64, Option<OwnedFd>) {
    let mut number = [0; 8];
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    assert_eq!(
        recvmsg(member, &mut [IoSliceMut::new(&mut number)], &mut control, RecvFlags::CMSG_CLOEXEC).unwrap().bytes,
        8
    );
    let descriptor = control
        .drain()
        .find_map(|it| if let RecvAncillaryMessage::ScmRights(mut all) = it { all.next() } else { None });
    (i64::from_le_bytes(number), descriptor)
}

fn members_get_sealed_memory_and_each_others_doorbells_and_strangers_nothing_of_the_last(rig: &Rig) {
    let switch = shared_switch(rig);
    let join = |id: i64| {
        let member = UnixStream::connect(switch.socket("pair")).unwrap();
        member.set_read_timeout(Some(PATIENCE)).unwrap();
        assert_eq!([hear(&member).0, hear(&member).0], [0, id]);
        let memory = hear(&member).1.unwrap();
        let doorbells: Vec<_> = (0..=id).map(|_| hear(&member).1.unwrap()).collect();
        (member, memory, doorbells)
    };
    let first_byte = |memory: &OwnedFd| {
        let mut byte = [9];
        rustix::io::pread(memory, &mut byte, 0).map(|_| byte[0]).unwrap()
    };
    let (first, memory, own) = join(0);
    rustix::io::pwrite(&memory, &[7], 0).unwrap();
    assert!(rustix::fs::ftruncate(&memory, 0).is_err() && rustix::fs::fstat(&memory).unwrap().st_size == 4 << 20);
    upgrade(&switch);
    let (second, memory, doorbells) = join(1);
    assert_eq!((first_byte(&memory), hear(&first).0), (7, 1));
    rustix::io::write(&doorbells[0], &1u64.to_ne_bytes()).unwrap();
    assert_eq!(rustix::io::read(&own[0], &mut [0; 8]), Ok(8));

    drop(second);
    assert!(matches!(hear(&first), (1, None)));
    drop(first);
    switch.wait_for_log(&["member 0 has left"]);
    assert_eq!(first_byte(&join(0).1), 0);
    assert!(switch.refuse(&["port", "set", "pair", "size=3M"]).contains("power of two"));
}

fn a_pipe_between_two_guests_finishes_while_the_daemon_is_stopped(rig: &Rig) {
    let switch = shared_switch(rig);
    let flags = switch.succeed(&["port", "show", "pair", "--for", "qemu"]).replace(['\\', '\''], " ");
    let [a, b] =
        boot([(); 2].map(|()| QemuMachine::new([]).with_tools().arguments(&Vec::from_iter(flags.split_whitespace()))));
    let sum = a.run("head -c 12000000 /dev/urandom | tee /tmp/file | md5sum");
    let listen = || {
        b.start("pipe", "vuswitch-guest pipe --listen 2>/tmp/said | md5sum");
        b.run_until_it_succeeds("grep -o '[0-9]*$' /tmp/said && rm /tmp/said")
    };
    let member = listen();
    switch.signal(Signal::STOP);
    a.run(&format!("vuswitch-guest pipe {member} </tmp/file"));
    assert_eq!(b.finish("pipe"), sum);

    b.start("pipe", "! vuswitch-guest pipe --listen >/tmp/part");
    a.start("pipe", &format!("(echo start; sleep 1000) | vuswitch-guest pipe {}", member));
    b.run_until_it_succeeds("grep start /tmp/part");
    a.run("killall -9 vuswitch-guest");
    assert!(b.finish("pipe").contains("the other end has gone"));
}
