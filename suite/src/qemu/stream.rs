//! A TCP transfer between two guests, checked by hash.

use super::{GUEST_PATIENCE, LinuxGuest};
use crate::within;

/// One connection that carries a file again and again, until it is finished. A guest receives one at a time.
pub struct TcpTransfer<'a> {
    pub sender: &'a LinuxGuest,
    pub receiver: &'a LinuxGuest,
}

impl<'a> TcpTransfer<'a> {
    /// Returns once the first copy has arrived at `address`, which is the receiver's.
    #[track_caller]
    pub fn start(sender: &'a LinuxGuest, receiver: &'a LinuxGuest, address: &str) -> Self {
        receiver.run("stream listen");
        sender.run(&format!("stream connect {address}"));
        receiver.run_until_it_succeeds("test -s /tmp/received");
        Self { sender, receiver }
    }

    /// Waits for more data than the receiver can have had in its buffers.
    #[track_caller]
    pub fn await_progress(&self) {
        let copies = || self.receiver.run("wc -l </tmp/received").parse::<u32>().expect("wc prints a number");
        let before = copies();
        within(GUEST_PATIENCE, "the transfer goes on", || (copies() >= before + 2).then_some(()));
    }

    /// Ends the transfer, and compares the hashes of all that was sent and received.
    #[track_caller]
    pub fn finish(self) {
        self.sender.run("touch /tmp/stop");
        let [received, sent] = [(self.receiver, "received"), (self.sender, "sent")].map(|(guest, list)| {
            guest.run_until_it_succeeds(&format!("grep -q end /tmp/{list} && uniq -c /tmp/{list}"))
        });
        assert_eq!(sent.lines().count(), 2, "the sender lists one hash and the end:\n{sent}");
        assert_eq!(received, sent, "the copies differ in number or hash");
    }
}
