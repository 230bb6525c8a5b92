//! What each vhost-user request does.
//!
//! QEMU repeats many requests for each queue pair, on running rings, so every handler is idempotent.

use std::sync::Arc;

use vhost::vhost_user::message::{
    FrontendReq as Request, VhostUserLog, VhostUserMemory, VhostUserMemoryRegion,
    VhostUserProtocolFeatures as Protocol, VhostUserSingleMemoryRegion, VhostUserVringAddr, VhostUserVringAddrFlags,
    VhostUserVringState,
};
use vm_memory::ByteValued;
use vuswitch_core::MacAddr;
use vuswitch_virtio_net::Features;
use vuswitch_virtqueue::{MAX_RING_SIZE, RingBase, RingError};

use crate::MAX_REGIONS;
use crate::call::{CallFd, is_eventfd};
use crate::config_space;
use crate::device::VirtioDevice;
use crate::error::MessageError;
use crate::message::VhostMessage;
use crate::rings::Rings;
use vuswitch_port_runtime::MAX_QUEUE_PAIRS;

const SMALLEST_MTU: u16 = 68;
/// In the body of the requests that carry an eventfd.
const RING_NUMBER: u64 = 0xff;
const NO_DESCRIPTOR: u64 = 0x100;

/// The body of the answer, for requests that have one.
type ReplyBody = Result<Option<Vec<u8>>, MessageError>;

fn answer(body: impl ByteValued) -> ReplyBody {
    Ok(Some(body.as_slice().to_vec()))
}

pub(crate) struct RequestHandler<D> {
    pub rings: Rings<D>,
    has_warned_of_disk: bool,
}

impl<D: VirtioDevice> RequestHandler<D> {
    pub fn new(device: D) -> Self {
        Self { rings: Rings::new(device), has_warned_of_disk: false }
    }

    pub fn acknowledges(&self) -> bool {
        self.rings.state.protocol_features & Protocol::REPLY_ACK.bits() != 0
    }

    pub fn handle(&mut self, request: Request, message: &mut VhostMessage) -> ReplyBody {
        // QEMU begins with `GET_FEATURES`.
        let may_lack_vmm = *self.rings.state.began_with_set_owner.get_or_insert(request == Request::SET_OWNER);
        match request {
            Request::GET_FEATURES => return answer(self.rings.device.features().0),
            Request::GET_PROTOCOL_FEATURES => return answer(self.rings.device.protocol_features(may_lack_vmm).bits()),
            // QEMU reads this as pairs and Cloud Hypervisor as rings, so rings satisfy both.
            Request::GET_QUEUE_NUM => return answer(2 * MAX_QUEUE_PAIRS as u64),
            Request::GET_MAX_MEM_SLOTS => return answer(MAX_REGIONS as u64),
            Request::GET_STATUS => return answer(self.rings.state.status),
            Request::GET_VRING_BASE => return self.hand_over_ring(message.parse()?),
            Request::SET_LOG_BASE => return self.set_log(message),
            Request::GET_CONFIG => {
                self.rings.state.has_read_config = true;
                return config_space::read(message, self.rings.device.config_space()).map(Some);
            }

            // Faults are reported in the log, and the log's eventfd is optional.
            Request::SET_OWNER | Request::SET_VRING_ERR | Request::SET_LOG_FD => {}
            // No field of the configuration is writable.
            Request::SET_CONFIG => {}
            Request::SET_BACKEND_REQ_FD => self.rings.backend_channel = Some(message.take_descriptor()?),
            Request::SET_FEATURES => self.set_features(Features(message.parse()?))?,
            Request::SET_PROTOCOL_FEATURES => self.set_protocol_features(message.parse()?)?,
            Request::SET_STATUS => self.set_status(message.parse()?),
            Request::RESET_OWNER | Request::RESET_DEVICE => {
                self.set_status(0);
                self.rings.state.rings.iter_mut().for_each(|ring| ring.is_enabled = false);
            }
            Request::SET_MEM_TABLE | Request::ADD_MEM_REG | Request::REM_MEM_REG => {
                self.change_memory(request, message)?
            }
            Request::SET_VRING_NUM => self.set_ring_size(message.parse()?)?,
            Request::SET_VRING_ADDR => self.set_ring_addresses(message.parse()?)?,
            Request::SET_VRING_BASE => self.set_ring_base(message.parse()?)?,
            Request::SET_VRING_KICK | Request::SET_VRING_CALL => self.set_ring_eventfd(request, message)?,
            Request::SET_VRING_ENABLE => self.enable_ring(message.parse()?)?,
            Request::SEND_RARP => self.announce(message.parse()?)?,
            Request::NET_SET_MTU => {
                let asked: u64 = message.parse()?;
                let mtu = u16::try_from(asked).ok().filter(|&mtu| mtu >= SMALLEST_MTU);
                self.rings.device.core_mut().announce_mtu(mtu.ok_or(MessageError::BadValue(asked))?)?;
            }
            _ => return Err(MessageError::Unsupported),
        }
        Ok(None)
    }

    fn set_features(&mut self, features: Features) -> Result<(), MessageError> {
        if let excess @ 1.. = (features & !(self.rings.device.features() | self.rings.device.front_ends_features())).0 {
            return Err(MessageError::NotOffered(excess));
        }
        match Features(std::mem::replace(&mut self.rings.state.features, features).0 ^ features.0) {
            Features(0) => {}
            Features::LOG_ALL => self.rings.refresh(),
            _ => self.rings.restart(),
        }
        Ok(())
    }

    fn set_protocol_features(&mut self, features: u64) -> Result<(), MessageError> {
        match features & !self.rings.device.protocol_features(true).bits() {
            0 => self.rings.state.protocol_features = features,
            excess => return Err(MessageError::NotOffered(excess)),
        }
        Ok(())
    }

    fn set_status(&mut self, status: u64) {
        self.rings.state.status = status;
        if status == 0 {
            self.rings.reset();
        }
    }

    /// The new memory is mapped first, so that queues pause only to change over.
    fn change_memory(&mut self, request: Request, message: &mut VhostMessage) -> Result<(), MessageError> {
        // Unmapping can be slow, so it must happen here and not when a queue is replaced.
        let old = self.rings.memory.current.clone();
        if request == Request::SET_MEM_TABLE {
            let count = message.parse_at::<VhostUserMemory>(0)?.num_regions as usize;
            let files = message.take_descriptors(count)?;
            let offsets = (size_of::<VhostUserMemory>()..).step_by(size_of::<VhostUserMemoryRegion>()).take(count);
            let regions = offsets.map(|offset| message.parse_at::<VhostUserMemoryRegion>(offset).map(Into::into));
            self.rings.memory.set(regions.collect::<Result<Vec<_>, _>>()?.into_iter().zip(files))?;
        } else {
            let region = (*message.parse::<VhostUserSingleMemoryRegion>()?).into();
            match request {
                Request::ADD_MEM_REG => self.rings.memory.add(region, message.take_descriptor()?)?,
                _ => self.rings.memory.remove(region),
            }
        }
        self.rings.device.core_mut().identify_guest(self.rings.memory.guest_id());
        // QEMU reshapes a region by removing and adding it. A fault in between is over with the second step.
        if self.rings.device.core().is_faulted() {
            self.rings.restart()
        } else {
            self.rings.refresh()
        }
        drop(old);
        if !self.rings.memory.is_all_in_ram() && !std::mem::replace(&mut self.has_warned_of_disk, true) {
            self.rings.device.core().log().warn(format_args!(
                "the guest's memory is backed by a disk file, where a page fault stalls everything that shares \
                 its worker; use a memfd, tmpfs or huge pages"
            ));
        }
        Ok(())
    }

    fn set_log(&mut self, message: &mut VhostMessage) -> ReplyBody {
        let log @ VhostUserLog { mmap_size, mmap_offset } = message.parse()?;
        self.rings.log = Some(self.rings.memory.map_log(message.take_descriptor()?, mmap_offset, mmap_size)?);
        self.rings.refresh();
        // QEMU takes any reply, but Cloud Hypervisor's `vhost` crate may wait for one of exactly this size.
        answer(log)
    }

    fn set_ring_size(
        &mut self,
        VhostUserVringState { index, num: size }: VhostUserVringState,
    ) -> Result<(), MessageError> {
        let index = self.rings.index(index)?;
        if !(1..=MAX_RING_SIZE).contains(&size) {
            return Err(RingError::BadSize(size).into());
        }
        if self.rings.state.rings[index].size != size {
            let was_running = self.rings.is_running(index);
            self.rings.change(index, |ring, _| {
                ring.size = size;
                ring.is_started &= !was_running;
            });
        }
        Ok(())
    }

    fn set_ring_addresses(&mut self, body: VhostUserVringAddr) -> Result<(), MessageError> {
        let index = self.rings.index(body.index)?;
        let is_logged = body.flags & VhostUserVringAddrFlags::VHOST_VRING_F_LOG.bits() != 0;
        self.rings.change(index, |ring, _| {
            ring.addresses = Some([body.descriptor, body.available, body.used]);
            ring.log_address = is_logged.then_some(body.log);
        });
        Ok(())
    }

    /// A packed ring's base has the used position in its upper half. With nothing in flight it is the same.
    fn set_ring_base(&mut self, body: VhostUserVringState) -> Result<(), MessageError> {
        let index = self.rings.index(body.index)?;
        self.rings.change(index, |ring, _| ring.base = Some(RingBase::Claimed(body.num as u16)));
        Ok(())
    }

    fn hand_over_ring(&mut self, body: VhostUserVringState) -> ReplyBody {
        let index = self.rings.index(body.index)?;
        let position = u32::from(self.rings.hand_over(index));
        let is_packed = self.rings.state.features.contains(Features::RING_PACKED);
        answer(VhostUserVringState::new(body.index, if is_packed { position | position << 16 } else { position }))
    }

    fn set_ring_eventfd(&mut self, request: Request, message: &mut VhostMessage) -> Result<(), MessageError> {
        let body: u64 = message.parse()?;
        let index = self.rings.index((body & RING_NUMBER) as u32)?;
        let descriptor = if body & NO_DESCRIPTOR == 0 { Some(message.take_descriptor()?) } else { None };
        if request == Request::SET_VRING_CALL {
            return self.rings.set_call(index, descriptor.map(CallFd::new).transpose()?);
        }
        let kick = Arc::new(descriptor.ok_or(MessageError::NoKick)?);
        if !is_eventfd(&kick) {
            return Err(MessageError::NotAnEventfd);
        }
        self.rings.change(index, |ring, handles| {
            ring.is_started = true;
            handles.kick = Some(kick);
        });
        Ok(())
    }

    /// QEMU may send this before the features, or for a ring that it has not set up.
    fn enable_ring(&mut self, body: VhostUserVringState) -> Result<(), MessageError> {
        let index = self.rings.index(body.index)?;
        let is_enabled = match body.num {
            0 | 1 => body.num == 1,
            other => return Err(MessageError::BadValue(other.into())),
        };
        if self.rings.state.rings[index].is_enabled != is_enabled {
            // What the guest sent before it gave up a queue must not stay behind in it.
            self.rings.device.core_mut().flush(index as u16);
            self.rings.change(index, |ring, _| ring.is_enabled = is_enabled);
        }
        Ok(())
    }

    /// Broadcasts a reverse ARP request from a guest that has migrated here, so that switches learn its place.
    fn announce(&mut self, body: u64) -> Result<(), MessageError> {
        const REVERSE_REQUEST: [u8; 10] = [0x80, 0x35, 0, 1, 0x08, 0, 6, 4, 0, 3];
        const SHORTEST_FRAME: usize = 60;
        let mac = &body.to_ne_bytes()[..6];
        let no_ip = &[0; 4][..];
        let mut frame = [&MacAddr::BROADCAST.0, mac, &REVERSE_REQUEST, mac, no_ip, mac, no_ip].concat();
        frame.resize(SHORTEST_FRAME, 0);
        Ok(self.rings.device.inject(frame)?)
    }
}
