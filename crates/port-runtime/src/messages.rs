//! Messages with descriptors on a stream socket, whatever their header. Nothing here waits.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

use rustix::cmsg_space;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendAncillaryBuffer, SendAncillaryMessage,
    SendFlags, recvmsg, sendmsg,
};

/// Sends a message, whose parts are a header and a body. `AGAIN`: not all of it fitted.
pub fn send_message(socket: impl AsFd, parts: [&[u8]; 2], descriptors: &[BorrowedFd<'_>]) -> Result<(), Errno> {
    let mut space = vec![MaybeUninit::uninit(); cmsg_space!(ScmRights(descriptors.len()))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if !descriptors.is_empty() {
        control.push(SendAncillaryMessage::ScmRights(descriptors));
    }
    let sent = sendmsg(socket, &parts.map(IoSlice::new), &mut control, SendFlags::DONTWAIT | SendFlags::NOSIGNAL)?;
    if sent == parts[0].len() + parts[1].len() { Ok(()) } else { Err(Errno::AGAIN) }
}

/// Waits for one byte, which must come with a descriptor.
pub fn receive_descriptor(socket: &UnixStream, patience: Duration) -> io::Result<OwnedFd> {
    let timeout = Timespec::try_from(patience).ok();
    rustix::io::retry_on_intr(|| poll(&mut [PollFd::new(socket, PollFlags::IN)], timeout.as_ref()))?;
    let mut reader = MessageReader::new(socket.try_clone()?, 1);
    reader.receive(|_| io::Result::Ok(1))?;
    reader.descriptors.pop().ok_or_else(|| io::Error::other("no descriptor came"))
}

pub enum Received<M> {
    Message(M),
    NothingYet,
    Closed,
}

pub struct MessageReader {
    pub socket: Arc<UnixStream>,
    /// The part of a message that has come so far.
    pub bytes: Vec<u8>,
    /// Those of that message, or else of the last.
    pub descriptors: Vec<OwnedFd>,
    /// More came with it than a message may have, or than this process may open.
    pub has_excess_descriptors: bool,
    most_descriptors: usize,
}

impl MessageReader {
    /// If `most_descriptors` is 0, none ever enters this process.
    pub fn new(socket: UnixStream, most_descriptors: usize) -> Self {
        let socket = Arc::new(socket);
        Self { socket, bytes: Vec::new(), descriptors: Vec::new(), has_excess_descriptors: false, most_descriptors }
    }

    /// Reads no further than the end of one message, so that descriptors stay with their own.
    ///
    /// `length_of` is given the start of a message. It says how long the whole is, or else how long the header is.
    pub fn receive<E: From<io::Error>>(
        &mut self,
        length_of: impl Fn(&[u8]) -> Result<usize, E>,
    ) -> Result<Received<Vec<u8>>, E> {
        if self.bytes.is_empty() {
            self.descriptors.clear();
            self.has_excess_descriptors = false;
        }
        loop {
            let len = length_of(&self.bytes)?;
            if self.bytes.len() >= len {
                return Ok(Received::Message(std::mem::take(&mut self.bytes)));
            }
            match self.read_up_to(len) {
                Ok(0) | Err(Errno::CONNRESET) => return Ok(Received::Closed),
                Ok(_) => {}
                Err(Errno::AGAIN | Errno::INTR) => return Ok(Received::NothingYet),
                Err(error) => return Err(io::Error::from(error).into()),
            }
        }
    }

    fn read_up_to(&mut self, len: usize) -> Result<usize, Errno> {
        let allowed = self.most_descriptors.saturating_sub(self.descriptors.len());
        let mut space = vec![MaybeUninit::uninit(); cmsg_space!(ScmRights(allowed))];
        let mut control = if allowed > 0 { RecvAncillaryBuffer::new(&mut space) } else { Default::default() };
        let have = self.bytes.len();
        self.bytes.resize(len, 0);
        let flags = RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
        let outcome = recvmsg(&self.socket, &mut [IoSliceMut::new(&mut self.bytes[have..])], &mut control, flags);
        self.bytes.truncate(have + outcome.as_ref().map_or(0, |read| read.bytes));
        for message in control.drain() {
            if let RecvAncillaryMessage::ScmRights(descriptors) = message {
                self.descriptors.extend(descriptors);
            }
        }
        let read = outcome?;
        // The buffer's padding can hold a few more than were allowed.
        self.has_excess_descriptors |=
            read.flags.contains(ReturnFlags::CTRUNC) || self.descriptors.len() > self.most_descriptors;
        Ok(read.bytes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The first byte is the length of the whole.
    fn receive(reader: &mut MessageReader) -> Option<Vec<u8>> {
        match reader.receive(|start| io::Result::Ok(start.first().map_or(1, |&len| len.into()))).unwrap() {
            Received::Message(bytes) => Some(bytes),
            _ => None,
        }
    }

    #[test]
    fn a_message_that_comes_in_pieces_keeps_its_descriptors_and_takes_none_of_the_next() {
        let (ours, theirs) = UnixStream::pair().unwrap();
        let mut reader = MessageReader::new(ours, 4);
        send_message(&theirs, [&[3], &[7]], &[theirs.as_fd()]).unwrap();
        assert_eq!(receive(&mut reader), None);
        send_message(&theirs, [&[8], &[]], &[]).unwrap();
        send_message(&theirs, [&[2], &[9]], &[theirs.as_fd(); 2]).unwrap();
        assert_eq!((receive(&mut reader), reader.descriptors.len()), (Some(vec![3, 7, 8]), 1));
        assert_eq!((receive(&mut reader), reader.descriptors.len()), (Some(vec![2, 9]), 2));
    }

    #[test]
    fn a_reader_that_allows_no_descriptors_gets_none_and_says_so() {
        let (ours, theirs) = UnixStream::pair().unwrap();
        let mut reader = MessageReader::new(ours, 0);
        send_message(&theirs, [&[1], &[]], &[theirs.as_fd()]).unwrap();
        assert_eq!(receive(&mut reader), Some(vec![1]));
        assert!(reader.descriptors.is_empty() && reader.has_excess_descriptors);
    }
}
