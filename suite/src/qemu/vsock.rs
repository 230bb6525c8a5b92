//! A guest that has a vsock device, real programs and `vuswitch-guest`.

use std::path::{Path, PathBuf};

use super::{LinuxGuest, QemuMachine, image};

/// For the host: the program whose cases the guests run.
pub fn socket_cases() -> PathBuf {
    image::full_folder().join("socket-cases")
}

impl QemuMachine {
    /// `properties` are those of QEMU's `vhost-user-vsock-pci`, each with a comma before it. QEMU listens unless the
    /// switch does.
    pub fn with_vsock(self, socket: &Path, properties: &str) -> Self {
        let role = if socket.exists() { "" } else { ",server=on" };
        let chardev = format!("socket,id=vsock,path={}{role}", socket.display());
        // Without KVM, QEMU 7.2 crashes when a vhost-user device uses MSI-X.
        let device = format!("vhost-user-vsock-pci,chardev=vsock,vectors=0{properties}");
        self.with_tools().arguments(&["-chardev", &chardev, "-device", &device])
    }
}

impl LinuxGuest {
    /// Starts a line of shell, whose output goes to `/tmp/NAME`. `/tmp/NAME.status` appears when it has ended.
    #[track_caller]
    pub fn start(&self, name: &str, command: &str) {
        self.run(&format!("rm -f /tmp/{name}.status; ({command}; echo $? >/tmp/{name}.status) >/tmp/{name} 2>&1 &"));
    }

    /// Waits for what `start` has started, which must succeed, and returns its output.
    #[track_caller]
    pub fn finish(&self, name: &str) -> String {
        self.run(&format!(
            "until [ -s /tmp/{name}.status ]; do usleep 50000; done; cat /tmp/{name}; exit $(cat /tmp/{name}.status)"
        ))
    }

    #[track_caller]
    pub fn await_listener(&self, port: u16) {
        self.run(&format!(
            "until grep -qs ':{port:04X} 0*:0000 0A' /proc/net/tcp /proc/net/tcp6; do usleep 50000; done"
        ));
    }

    /// Gives the guest that address, and starts its agent.
    #[track_caller]
    pub fn start_agent(&self, address: &str) {
        self.run(&format!(
            "ifconfig lo up; ifconfig eth0 {address} netmask 255.255.255.0 up || ip address add {address}/32 dev lo"
        ));
        self.run("ip route replace default via 10.0.2.2; modprobe vmw_vsock_virtio_transport");
        self.start("agent", "vuswitch-guest agent");
        self.await_agent();
    }

    #[track_caller]
    pub fn await_agent(&self) {
        self.run("until vuswitch-guest status >/dev/null 2>&1; do usleep 100000; done");
    }

    /// Puts soft RoCE on the guest's NIC.
    #[track_caller]
    pub fn start_rdma(&self) {
        self.run(
            "modprobe crc32_generic; modprobe rdma_rxe && modprobe rdma_ucm && rdma link add r0 type rxe netdev eth0",
        );
    }
}
