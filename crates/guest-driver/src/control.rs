//! What a VMM tells the back end about a guest.

use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;

use crate::guest::negotiate;
use crate::protocol::{STATUS_RUNNING, halves, protocol_feature, request, words};
use crate::{DirtyBitmap, DriverBytes, DriverRegion, DriverRing, Guest, feature, violation};

/// The flag of `SET_VRING_ADDR` that asks for the ring's own writes to be logged.
const LOG_RING: u32 = 1;

impl Guest {
    /// Sends the features, the memory and every ring, each at its [`base`](crate::FrontEndVring::base).
    pub fn start(&mut self) -> io::Result<()> {
        self.send_features()?;
        self.send_memory_table()?;
        self.send_log()?;
        (0..self.vrings.len()).try_for_each(|index| self.start_ring(index))?;
        if self.connection.has(protocol_feature::STATUS) {
            self.connection.set(request::SET_STATUS, STATUS_RUNNING)?;
        }
        self.connection.sync()
    }

    /// Stops every ring, and keeps its position for the next start.
    pub fn stop(&mut self) -> io::Result<()> {
        (0..self.vrings.len()).try_for_each(|index| self.stop_ring(index).map(drop))
    }

    /// Stops, and starts again with empty rings, as when the guest reloads its driver.
    pub fn reset(&mut self) -> io::Result<()> {
        self.stop()?;
        self.renew_rings()?;
        self.start()
    }

    /// Starts over a new socket with the rings as they are, as QEMU does after the back end's
    /// restart or a migration. A packed ring keeps the base of its last start or stop.
    pub fn reconnect(&mut self, stream: UnixStream) -> io::Result<()> {
        (self.connection, _) = negotiate(stream, &self.config.clone().with(self.features))?;
        for index in 0..self.vrings.len() {
            self.vrings[index].base = self.ring(index).base_in_memory().unwrap_or(self.vrings[index].base);
        }
        self.start()
    }

    /// `SET_FEATURES`.
    pub fn send_features(&self) -> io::Result<()> {
        let logging = if self.log.is_some() { feature::LOG_ALL } else { 0 };
        self.connection.set(request::SET_FEATURES, self.features | logging)
    }

    /// `SET_MEM_TABLE`, with all of [`regions`](Guest::regions).
    pub fn send_memory_table(&self) -> io::Result<()> {
        let mut body = halves(self.regions.len() as u32, 0);
        body.extend(self.regions.iter().flat_map(|region| words(&region.table_entry())));
        let files: Vec<_> = self.regions.iter().map(DriverRegion::file).collect();
        self.connection.tell(request::SET_MEM_TABLE, &body, &files)
    }

    /// Adds memory: as a slot where those were negotiated, or else with a new table.
    pub fn plug(&mut self, region: &DriverRegion) -> io::Result<()> {
        self.regions.push(region.clone());
        self.memory_changed(request::ADD_MEM_REG, region)
    }

    /// Removes memory that was plugged in.
    pub fn unplug(&mut self, region: &DriverRegion) -> io::Result<()> {
        self.regions.retain(|other| other.table_entry() != region.table_entry());
        self.memory_changed(request::REM_MEM_REG, region)
    }

    fn memory_changed(&self, request: u32, region: &DriverRegion) -> io::Result<()> {
        if self.connection.has(protocol_feature::CONFIGURE_MEM_SLOTS) {
            let body = [words(&[0]), words(&region.table_entry())].concat();
            self.connection.tell(
                request,
                &body,
                (request == request::ADD_MEM_REG).then(|| region.file()).as_slice(),
            )?;
        } else {
            self.send_memory_table()?;
        }
        self.connection.sync()
    }

    /// Describes one ring and starts it.
    pub fn start_ring(&mut self, index: usize) -> io::Result<()> {
        self.describe_ring(index)?;
        self.launch_ring(index)
    }

    /// Sends a ring's size, base and addresses.
    pub fn describe_ring(&mut self, index: usize) -> io::Result<()> {
        let size = self.ring(index).size();
        self.connection.tell(request::SET_VRING_NUM, &halves(index as u32, size.into()), &[])?;
        self.connection.tell(request::SET_VRING_BASE, &halves(index as u32, self.vrings[index].base), &[])?;
        self.send_ring_addresses(index)
    }

    /// Sends a ring's eventfds, which starts it, and whether it is enabled.
    pub fn launch_ring(&mut self, index: usize) -> io::Result<()> {
        let (vring, body) = (&self.vrings[index], words(&[index as u64]));
        self.connection.tell(request::SET_VRING_CALL, &body, &[vring.call.as_fd()])?;
        self.connection.tell(request::SET_VRING_KICK, &body, &[vring.kick.as_fd()])?;
        if self.features & feature::PROTOCOL_FEATURES != 0 {
            self.enable_ring(index, self.vrings[index].enabled)?;
        }
        // A back end may wait for the first kick, and QEMU sends one.
        self.ring(index).kick();
        Ok(())
    }

    fn send_ring_addresses(&mut self, index: usize) -> io::Result<()> {
        let flags = if self.log.is_some() { LOG_RING } else { 0 };
        let ring: &DriverRing = self.ring(index);
        let areas = [ring.descriptor_area(), ring.device_area(), ring.driver_area()].map(DriverBytes::host_address);
        let body = [halves(index as u32, flags), words(&areas), words(&[ring.device_area().guest_address()])].concat();
        self.connection.tell(request::SET_VRING_ADDR, &body, &[])
    }

    /// Stops one ring. Returns its position, and keeps that for the next start.
    pub fn stop_ring(&mut self, index: usize) -> io::Result<u32> {
        let reply = self.connection.ask(request::GET_VRING_BASE, &halves(index as u32, 0), &[])?;
        let base = reply.strip_prefix(&(index as u32).to_ne_bytes()).and_then(|base| base.try_into().ok());
        let base = base.ok_or_else(|| violation(format!("the base of ring {index} came back as {reply:x?}")))?;
        self.vrings[index].base = u32::from_ne_bytes(base);
        Ok(self.vrings[index].base)
    }

    /// `SET_VRING_ENABLE`.
    pub fn enable_ring(&mut self, index: usize, enabled: bool) -> io::Result<()> {
        self.vrings[index].enabled = enabled;
        self.connection.tell(request::SET_VRING_ENABLE, &halves(index as u32, enabled.into()), &[])
    }

    /// Enables the first `count` pairs and disables the rest, as `ethtool -L` does.
    pub fn use_pairs(&mut self, count: usize) -> io::Result<()> {
        (0..self.vrings.len()).try_for_each(|index| self.enable_ring(index, index < 2 * count))?;
        self.connection.sync()
    }

    /// The first guest address above all memory.
    pub fn memory_end(&self) -> u64 {
        self.regions.iter().map(DriverRegion::table_entry).map(|[start, len, ..]| start + len).max().unwrap_or(0)
    }

    /// Starts, moves or ends logging, on running rings.
    pub fn set_log(&mut self, log: Option<&DirtyBitmap>) -> io::Result<()> {
        self.log = log.cloned();
        self.send_log()?;
        self.send_features()?;
        (0..self.vrings.len()).try_for_each(|index| self.send_ring_addresses(index))?;
        self.connection.sync()
    }

    fn send_log(&self) -> io::Result<()> {
        let Some(log) = &self.log else { return Ok(()) };
        self.connection.ask(request::SET_LOG_BASE, &words(&[log.len as u64, 0]), &[log.region.file()]).map(drop)
    }

    /// Asks the back end to announce the guest's address.
    pub fn send_rarp(&self) -> io::Result<()> {
        self.connection.tell(request::SEND_RARP, &[&self.mac[..], &[0; 2]].concat(), &[])
    }
}
