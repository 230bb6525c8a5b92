//! Plain vsock under QEMU, with Linux's driver and socat.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::thread;

use rustix::net::{AddressFamily, SocketAddrUnix, SocketType, connect, socket};
use serde_json::json;
use vuswitch_suite::qemu::{GUEST_PATIENCE, LinuxGuest, QemuMachine, boot};
use vuswitch_suite::{Rig, TestCase, tests, within};

use crate::host::upgrade;

pub fn all() -> Vec<TestCase> {
    tests![streams_and_messages_flow_with_the_host_and_with_siblings_through_a_pause_and_an_upgrade]
}

/// Calls the guest until it listens.
fn call(path: &Path, kind: SocketType, port: u32) -> UnixStream {
    within(GUEST_PATIENCE, "the guest accepts", || {
        let socket = socket(AddressFamily::UNIX, kind, None).unwrap();
        connect(&socket, &SocketAddrUnix::new(path).unwrap()).unwrap();
        let mut stream = UnixStream::from(socket);
        stream.set_read_timeout(Some(GUEST_PATIENCE)).unwrap();
        stream.write_all(format!("CONNECT {port}\n").as_bytes()).unwrap();
        let mut line = String::new();
        let at_once = if kind == SocketType::STREAM { 1 } else { 64 };
        BufReader::with_capacity(at_once, &stream).read_line(&mut line).ok()?;
        line.starts_with("OK ").then_some(stream)
    })
}

fn reaches(guest: &LinuxGuest, cid: u32) -> bool {
    guest.try_run(&format!("echo hello | socat - VSOCK-CONNECT:{cid}:7")).is_ok_and(|answer| answer == "hello")
}

fn streams_and_messages_flow_with_the_host_and_with_siblings_through_a_pause_and_an_upgrade(rig: &Rig) {
    let switch = rig.switch(&[]);
    let file = |name: &str| switch.folder().join(name);
    let machine = |name: &str, keys: &str, properties| {
        let spec = format!("vsock:{},{keys},host={}", file(&format!("{name}.vsock")).display(), file(name).display());
        switch.succeed(&["port", "add", &spec]);
        QemuMachine::new([]).with_vsock(&file(&format!("{name}.vsock")), properties)
    };
    let [a, b] = boot([machine("a", "cid=3", ""), machine("b", "cid=4", ",packed=on")]);
    let bytes: Vec<u8> = std::iter::repeat_with(|| fastrand::u8(..)).take(6 << 20).collect();

    for (name, guest) in [("a", &a), ("b", &b)] {
        guest.run("modprobe vmw_vsock_virtio_transport");
        guest.start("echo", "socat -t 100 VSOCK-LISTEN:7,fork EXEC:cat");
        guest.start("messages", "socat -b 70000 VSOCK-LISTEN:8,type=5 PIPE");
        let stream = call(&file(name), SocketType::STREAM, 7);
        thread::scope(|scope| {
            scope.spawn(|| (&stream).write_all(&bytes).and_then(|()| stream.shutdown(Shutdown::Write)).unwrap());
            let mut echoed = vec![0; 1 << 20];
            (&stream).read_exact(&mut echoed).unwrap();
            guest.monitor("stop", json!({}));
            switch.wait_for_state(name, "connected");
            upgrade(&switch);
            guest.monitor("cont", json!({}));
            (&stream).take(1 << 20).read_to_end(&mut echoed).unwrap();
            upgrade(&switch);
            (&stream).read_to_end(&mut echoed).unwrap();
            assert!(echoed == bytes, "{} bytes came back", echoed.len());
        });

        let mut messages = call(&file(&format!("{name}_seqpacket")), SocketType::SEQPACKET, 8);
        for len in [1, 3000, 4096] {
            messages.write_all(&bytes[..len]).unwrap();
            let mut answer = vec![0; 70_000];
            let answered = messages.read(&mut answer).unwrap();
            assert_eq!(answer[..answered], bytes[..len]);
        }

        let listener = UnixListener::bind(file(&format!("{name}_52"))).unwrap();
        guest.start("upload", "head -c 5000000 /dev/zero | socat -u - VSOCK-CONNECT:2:52");
        assert_eq!(std::io::copy(&mut listener.accept().unwrap().0, &mut std::io::sink()).unwrap(), 5_000_000);
        guest.finish("upload");
        assert!(guest.try_run("socat - VSOCK-CONNECT:2:53").unwrap_err().contains("reset by peer"));
    }

    let set = |keys: [&str; 2]| {
        ["a", "b"].into_iter().zip(keys).for_each(|(name, keys)| drop(switch.succeed(&["port", "set", name, keys])))
    };
    assert!(!reaches(&a, 4));
    for (keys, is_reached) in [
        (["network=x", "network=y"], false),
        (["isolated=on", "network=x"], true),
        (["isolated=on", "isolated=on"], false),
        (["isolated=off", "isolated=on"], true),
    ] {
        set(keys);
        assert_eq!([reaches(&a, 4), reaches(&b, 3)], [is_reached; 2], "{keys:?}");
    }
    b.start("sibling", "socat -u VSOCK-LISTEN:9 - | md5sum");
    let sum = a.run("head -c 8000000 /dev/urandom | tee /tmp/sent | md5sum");
    a.start("sibling", "socat -u /tmp/sent VSOCK-CONNECT:4:9,retry=100");
    upgrade(&switch);
    assert_eq!(b.finish("sibling"), sum);

    let mut stream = call(&file("b"), SocketType::STREAM, 7);
    b.run("killall socat; sleep 0.2");
    b.reboot();
    b.run("modprobe vmw_vsock_virtio_transport");
    assert_eq!(stream.read(&mut [0]).unwrap_or(0), 0);
    b.start("echo", "socat VSOCK-LISTEN:7,fork EXEC:cat");
    call(&file("b"), SocketType::STREAM, 7);
    assert_eq!(switch.log_lines(&["stopped"]), [""; 0]);
}
