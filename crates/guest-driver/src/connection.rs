//! The front end's side of a vhost-user socket.

use std::io::{self, ErrorKind, IoSlice, Read};
use std::mem::MaybeUninit;
use std::os::fd::BorrowedFd;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};

use crate::protocol::{message, message_flag, protocol_feature, request, words};
use crate::{feature, violation};

/// How long the back end may take to read or answer a message.
const TIMEOUT: Duration = Duration::from_secs(20);
const MAX_REPLY: u32 = 4096;

/// A socket to a back end. It checks replies, and nothing of what it is asked to send.
#[derive(Debug)]
pub struct FrontEndSocket {
    stream: UnixStream,
    protocol_features: u64,
}

impl FrontEndSocket {
    /// Wraps a socket that was connected or accepted. Nothing is sent.
    pub fn new(stream: UnixStream) -> io::Result<Self> {
        stream.set_nonblocking(false)?;
        stream.set_read_timeout(Some(TIMEOUT))?;
        stream.set_write_timeout(Some(TIMEOUT))?;
        Ok(Self { stream, protocol_features: 0 })
    }

    /// The socket itself.
    pub fn stream(&self) -> &UnixStream {
        &self.stream
    }

    /// Takes ownership, and negotiates those of the `wanted` protocol features that are offered,
    /// unless that is `None`. Returns the virtio features on offer.
    pub fn greet(&mut self, wanted: Option<u64>) -> io::Result<u64> {
        let offered = self.get(request::GET_FEATURES)?;
        if let Some(wanted) = wanted.filter(|_| offered & feature::PROTOCOL_FEATURES != 0) {
            let agreed = wanted & self.get(request::GET_PROTOCOL_FEATURES)?;
            self.set(request::SET_PROTOCOL_FEATURES, agreed)?;
            self.protocol_features = agreed;
        }
        self.tell(request::SET_OWNER, &[], &[])?;
        Ok(offered)
    }

    /// Whether a protocol feature was negotiated.
    pub fn has(&self, protocol_feature: u64) -> bool {
        self.protocol_features & protocol_feature != 0
    }

    /// Sends any bytes, with any descriptors.
    pub fn send_raw(&self, mut bytes: &[u8], files: &[BorrowedFd<'_>]) -> io::Result<()> {
        let rights = SendAncillaryMessage::ScmRights(files);
        let mut space = vec![MaybeUninit::uninit(); rights.size()];
        let mut control = SendAncillaryBuffer::new(&mut space);
        assert!(files.is_empty() || control.push(rights), "the buffer was sized for these descriptors");
        while !bytes.is_empty() {
            let send = || sendmsg(&self.stream, &[IoSlice::new(bytes)], &mut control, SendFlags::NOSIGNAL);
            bytes = &bytes[rustix::io::retry_on_intr(send)?..];
            control.clear();
        }
        Ok(())
    }

    /// Reads the reply to `request`, and returns its body.
    pub fn reply(&self, request: u32) -> io::Result<Vec<u8>> {
        let read = |bytes: &mut [u8]| {
            (&self.stream).read_exact(bytes).map_err(|error| {
                io::Error::new(error.kind(), format!("the back end did not answer request {request}: {error}"))
            })
        };
        let mut header = [[0; 4]; 3];
        read(header.as_flattened_mut())?;
        let [answers, flags, len] = header.map(u32::from_ne_bytes);
        if answers != request || flags != message_flag::VERSION | message_flag::REPLY || len > MAX_REPLY {
            return Err(violation(format!("request {request} got reply {answers}, flags {flags:#x}, {len} bytes")));
        }
        let mut body = vec![0; len as usize];
        read(&mut body)?;
        Ok(body)
    }

    /// Sends a request that always has a reply, and returns the reply's body.
    pub fn ask(&self, request: u32, body: &[u8], files: &[BorrowedFd<'_>]) -> io::Result<Vec<u8>> {
        self.send_raw(&message(request, message_flag::VERSION, body), files)?;
        self.reply(request)
    }

    /// Sends a request that has no reply of its own. Under `REPLY_ACK`, waits for its success.
    pub fn tell(&self, request: u32, body: &[u8], files: &[BorrowedFd<'_>]) -> io::Result<()> {
        if !self.has(protocol_feature::REPLY_ACK) {
            return self.send_raw(&message(request, message_flag::VERSION, body), files);
        }
        self.send_raw(&message(request, message_flag::VERSION | message_flag::NEED_REPLY, body), files)?;
        match word(&self.reply(request)?)? {
            0 => Ok(()),
            _ => Err(io::Error::other(format!("the back end refused request {request}"))),
        }
    }

    /// Asks for a number.
    pub fn get(&self, request: u32) -> io::Result<u64> {
        word(&self.ask(request, &[], &[])?)
    }

    /// Sets a number.
    pub fn set(&self, request: u32, value: u64) -> io::Result<()> {
        self.tell(request, &words(&[value]), &[])
    }

    /// Returns once the back end has handled every earlier message.
    pub fn sync(&self) -> io::Result<()> {
        self.get(request::GET_FEATURES).map(drop)
    }

    /// Discards replies until the back end hangs up. It is an error if it does not.
    pub fn wait_for_close(&self) -> io::Result<()> {
        match io::copy(&mut &self.stream, &mut io::sink()) {
            Err(error) if error.kind() != ErrorKind::ConnectionReset => Err(error),
            _ => Ok(()),
        }
    }
}

impl Drop for FrontEndSocket {
    fn drop(&mut self) {
        // A child that another thread has just forked holds the socket open until it execs.
        let _ = self.stream.shutdown(std::net::Shutdown::Both);
    }
}

fn word(body: &[u8]) -> io::Result<u64> {
    body.try_into().map(u64::from_ne_bytes).map_err(|_| violation(format!("a reply of {} bytes, not 8", body.len())))
}
