//! The helper's ioctls, and this process's one view of every attached page.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::{fs, io, ptr};

use rustix::fs::{Dev, FileType, fstat, makedev};
use rustix::ioctl::Opcode;
use rustix::mm::{MapFlags, ProtFlags, mmap};
use vuswitch_core::SharedBytesMut;

use crate::uapi::{self, PAGE};

/// The helper's character device.
#[derive(Clone, Copy)]
pub struct HelperDevice(Dev);

impl HelperDevice {
    /// `None` unless the module is loaded.
    pub fn find() -> Option<Self> {
        let text = fs::read_to_string("/sys/class/misc/kvm-helper/dev").ok()?;
        let (major, minor) = text.trim().split_once(':')?;
        Some(Self(makedev(major.parse().ok()?, minor.parse().ok()?)))
    }

    /// A front end may send any file, and to another driver the helper's ioctls could mean anything.
    pub fn area(self, file: BorrowedFd<'_>) -> Option<AreaFile> {
        let status = fstat(file).ok()?;
        let is_area = FileType::from_raw_mode(status.st_mode) == FileType::CharacterDevice && status.st_rdev == self.0;
        is_area.then(|| file.try_clone_to_owned().ok().map(AreaFile))?
    }
}

/// A descriptor that is known to be the helper's.
pub struct AreaFile(OwnedFd);

impl AreaFile {
    pub fn info(&self) -> io::Result<uapi::Info> {
        let mut info = uapi::Info::default();
        // SAFETY: the request writes one `Info`.
        unsafe { ioctl(self.0.as_fd(), uapi::GET_INFO, &raw mut info) }?;
        if info.version != uapi::VERSION || rustix::param::page_size() != PAGE {
            return Err(io::Error::other(format!("it needs kvm-helper version {} and 4 KiB pages", uapi::VERSION)));
        }
        Ok(info)
    }
}

/// It is never unmapped.
pub struct HelperView {
    file: OwnedFd,
    start: usize,
}

impl HelperView {
    pub fn new(any_area: &AreaFile) -> io::Result<Self> {
        // SAFETY: the request takes no argument, and returns a new descriptor.
        let file =
            unsafe { OwnedFd::from_raw_fd(ioctl(any_area.0.as_fd(), uapi::CREATE_VIEW, ptr::null_mut::<()>())?) };
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel chooses the address, so nothing is replaced.
        let start = unsafe { mmap(ptr::null_mut(), uapi::VIEW_PAGES * PAGE, access, MapFlags::SHARED, &file, 0) }?;
        Ok(Self { file, start: start.expose_provenance() })
    }

    /// Returns the identity of the page in each slot.
    pub fn attach(&self, area: &AreaFile, slots: u32) -> io::Result<Vec<u32>> {
        let mut table = vec![0u32; slots as usize];
        let identities = table.as_mut_ptr().expose_provenance() as u64;
        let mut request = uapi::Attach { area_fd: area.0.as_raw_fd(), slots, identities };
        // SAFETY: the request reads one `Attach`, and writes `slots` words to the table.
        unsafe { ioctl(self.file.as_fd(), uapi::ATTACH, &raw mut request) }?;
        Ok(table)
    }

    pub fn detach(&self, area: &AreaFile) {
        let mut request = uapi::Detach { area_fd: area.0.as_raw_fd(), reserved: 0 };
        // SAFETY: the request reads one `Detach`. It fails only for an area that is not attached.
        let _ = unsafe { ioctl(self.file.as_fd(), uapi::DETACH, &raw mut request) };
    }

    /// Sets each pair's result. If the whole call fails, nothing moves and the results stay as they are.
    pub fn swap(&self, areas: [&AreaFile; 2], pairs: &mut [uapi::Pair]) {
        let mut request = uapi::Swap {
            area_fd: areas.map(|area| area.0.as_raw_fd()),
            count: pairs.len() as u32,
            flags: 0,
            pairs: pairs.as_mut_ptr().expose_provenance() as u64,
        };
        // SAFETY: the request reads one `Swap`, and reads and writes `count` pairs.
        let _ = unsafe { ioctl(self.file.as_fd(), uapi::SWAP, &raw mut request) };
    }

    /// # Safety
    /// The page must stay in an attached area for as long as the result is used.
    pub unsafe fn page(&self, identity: u32) -> SharedBytesMut<'_> {
        let address = self.start + identity as usize % uapi::VIEW_PAGES * PAGE;
        // SAFETY: the page is within the mapping, which is never unmapped, and no reference points into it. The
        // caller keeps it present.
        unsafe { SharedBytesMut::new(ptr::with_exposed_provenance_mut(address), PAGE) }
    }
}

/// # Safety
/// `file` must be the helper's, and `argument` valid for all that `request` does with it.
unsafe fn ioctl<T>(file: BorrowedFd<'_>, request: Opcode, argument: *mut T) -> io::Result<i32> {
    // SAFETY: the caller vouches for the argument.
    match unsafe { libc::ioctl(file.as_raw_fd(), request as _, argument) } {
        ..0 => Err(io::Error::last_os_error()),
        result => Ok(result),
    }
}
