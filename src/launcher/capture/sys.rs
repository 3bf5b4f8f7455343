//! The system calls that capture needs and rustix lacks, behind safe functions. See
//! `seccomp_unotify(2)`.
//!
//! This is the only unsafe code in Courtesy. The well-kept crates that offer these calls all link
//! to the C library libseccomp.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};

use libc::{seccomp_notif, seccomp_notif_resp, sock_filter, sock_fprog};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::{Errno, Result};

/// What happens to a suspended system call.
#[derive(Clone, Copy)]
pub enum Reply {
    /// The kernel carries it out.
    Continue,
    /// It returns 0 without being carried out.
    Succeed,
    /// It returns this error without being carried out.
    Fail(Errno),
}

/// The descriptor through which the kernel reports the calls that a filter has suspended. Once it
/// is closed, such calls fail with `ENOSYS`.
pub struct Notifications(OwnedFd);

impl Notifications {
    /// Installs the filter `program` on the calling thread, for good.
    pub fn install(program: &[sock_filter]) -> Result<Self> {
        let program = sock_fprog {
            len: program.len().try_into().map_err(|_| Errno::INVAL)?,
            filter: program.as_ptr().cast_mut(),
        };
        let install = |flags: libc::c_ulong| {
            let operation = libc::SECCOMP_SET_MODE_FILTER;
            let flags = libc::SECCOMP_FILTER_FLAG_NEW_LISTENER | flags;
            // SAFETY: `program` points to `len` instructions, which the kernel only copies.
            check(unsafe { libc::syscall(libc::SYS_seccomp, operation, flags, &raw const program) })
        };
        // With this flag, new in Linux 5.19, a signal doesn't interrupt a call that we are handling.
        let descriptor = match install(libc::SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV) {
            Err(Errno::INVAL) => install(0),
            result => result,
        }?;
        let descriptor = RawFd::try_from(descriptor).map_err(|_| Errno::BADF)?;
        // SAFETY: the call has just opened this descriptor, and nothing else owns it.
        Ok(Self(unsafe { OwnedFd::from_raw_fd(descriptor) }))
    }

    /// Waits for the next suspended call. Returns `None` once no process is left under the filter.
    pub fn receive(&self) -> Result<Option<seccomp_notif>> {
        let mut polled = [PollFd::new(&self.0, PollFlags::IN)];
        poll(&mut polled, None)?;
        if polled[0].revents().contains(PollFlags::HUP) {
            return Ok(None);
        }
        // SAFETY: the struct holds only integers, for which all zeroes are valid.
        let mut call: seccomp_notif = unsafe { std::mem::zeroed() };
        let request = libc::SECCOMP_IOCTL_NOTIF_RECV;
        // SAFETY: this request writes one `seccomp_notif`.
        check(unsafe { libc::ioctl(self.0.as_raw_fd(), request, &raw mut call) })?;
        Ok(Some(call))
    }

    /// Whether the call `id` is still suspended. If so, its thread's id has not been reused.
    pub fn is_pending(&self, id: u64) -> bool {
        let request = libc::SECCOMP_IOCTL_NOTIF_ID_VALID;
        // SAFETY: this request reads one `u64`.
        unsafe { libc::ioctl(self.0.as_raw_fd(), request, &raw const id) == 0 }
    }

    /// Resumes the call `id`.
    pub fn reply(&self, id: u64, reply: Reply) -> Result<()> {
        let (error, flags) = match reply {
            Reply::Continue => (0, libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE),
            Reply::Succeed => (0, 0),
            Reply::Fail(errno) => (-errno.raw_os_error(), 0),
        };
        let response = seccomp_notif_resp {
            id,
            val: 0,
            error,
            flags: flags.try_into().map_err(|_| Errno::INVAL)?,
        };
        let request = libc::SECCOMP_IOCTL_NOTIF_SEND;
        // SAFETY: this request reads one `seccomp_notif_resp`.
        check(unsafe { libc::ioctl(self.0.as_raw_fd(), request, &raw const response) }).map(drop)
    }
}

/// Clears `TCP_FASTOPEN_CONNECT`, with which `connect` would put off the handshake until a write.
pub fn disable_fast_open(socket: BorrowedFd<'_>) -> Result<()> {
    let off: i32 = 0;
    let value = (&raw const off).cast();
    let option = libc::TCP_FASTOPEN_CONNECT;
    // SAFETY: `value` points to the four bytes that the kernel is told to read.
    check(unsafe { libc::setsockopt(socket.as_raw_fd(), libc::IPPROTO_TCP, option, value, 4) })
        .map(drop)
}

/// Turns C's negative result into the thread's `errno`.
fn check(result: impl Into<i64>) -> Result<i64> {
    match result.into() {
        ..0 => Err(Errno::from_io_error(&io::Error::last_os_error()).unwrap_or(Errno::IO)),
        value => Ok(value),
    }
}
