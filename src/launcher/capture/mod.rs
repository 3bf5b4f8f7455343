//! Connection capture: sends a scraper's connections through the proxy, whatever its own settings.
//!
//! A seccomp [`filter`] suspends each `connect`, and the [`supervisor`] looks at it. If the
//! destination is in [`scope`], it has the scraper's socket shake hands with one of ours instead
//! ([`handshake`]). The [`bridge`] then carries that connection to the proxy or to its destination,
//! by its protocol. Whatever does not reach the proxy is counted in [`direct`].

mod alpn_probe;
mod bridge;
mod caller;
mod descriptor;
mod direct;
mod failed_dials;
mod filter;
mod handshake;
mod mode;
mod restart;
mod scope;
mod setuid;
mod supervisor;
mod sys;

use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::mpsc;
use std::{fs, io, panic, process, thread};

use rustix::io::Errno;
use rustix::thread::{CapabilitySet, set_no_new_privs};
use tokio::runtime::Handle;

use self::bridge::Bridge;
use self::handshake::Handshake;
pub use self::mode::Capture;
use self::restart::resume;
use self::supervisor::Supervisor;
use self::sys::Notifications;

/// Why capture can't start.
#[derive(Debug, thiserror::Error)]
pub enum CaptureError {
    #[error(
        "can't capture, because another program already supervises this one with seccomp; \
         run it outside any other `courtesy run` or sandbox, and on WSL turn mirrored networking off"
    )]
    AlreadySupervised,
    #[error(
        "can't capture, because the kernel refuses the seccomp filter: {0}; \
         it needs Linux 5.9 or later, and a sandbox that allows seccomp"
    )]
    Filter(io::Error),
    #[error(
        "can't capture, because kernel.yama.ptrace_scope is {0}, which keeps Courtesy from \
         the scraper's sockets; it needs 0 or 1"
    )]
    PtraceScope(u8),
    #[error("can't capture without a /proc that shows this process; mount one")]
    NoProc,
    #[error(
        "won't capture, because the job may start {0}, which needs setuid; \
         if it doesn't, pass --capture"
    )]
    Setuid(PathBuf),
    #[error(
        "can't capture, because a trial connection on loopback failed: {0}; check the firewall"
    )]
    Loopback(io::Error),
    #[error("can't capture: {0}")]
    Io(#[from] io::Error),
}

/// Calls `spawn`, and captures the process that it starts and all of that one's descendants. On an
/// error, `spawn` has not been called.
fn intercept<T: Send>(
    capture: &Capture,
    command: &[OsString],
    spawn: impl FnOnce() -> T + Send,
) -> Result<T, CaptureError> {
    check_access()?;
    Handshake::try_out().map_err(CaptureError::Loopback)?;
    let is_strict = capture.scope.is_strict;
    let breaks_setuid = setuid::is_lost_under_filter();
    if breaks_setuid
        && !is_strict
        && let Some(program) = setuid::foreseen_for(command)
    {
        return Err(CaptureError::Setuid(program));
    }
    // The supervisor comes first, since `spawn` makes calls that it has to answer.
    let (sender, receiver) = mpsc::channel();
    let (bridge, runtime) = (Bridge::of(capture), Handle::current());
    let supervise = move || {
        if let Ok(notifications) = receiver.recv() {
            Supervisor::new(bridge, notifications, runtime).run();
        }
    };
    (thread::Builder::new().name("capture".into())).spawn(supervise)?;
    // A filter binds the thread that installs it, and whatever that thread starts. So it is
    // installed on a thread that does nothing else, and the proxy's own connections stay free.
    let filtered = || {
        let program = filter::program(is_strict, breaks_setuid);
        sender.send(install(&program)?).ok();
        Ok(spawn())
    };
    thread::scope(|scope| scope.spawn(filtered).join())
        .unwrap_or_else(|payload| panic::resume_unwind(payload))
}

/// Checks that the supervisor will be allowed to inspect the scraper, before that is started.
fn check_access() -> Result<(), CaptureError> {
    let own_id = process::id().to_string();
    if !fs::read_link("/proc/self").is_ok_and(|link| link == own_id) {
        return Err(CaptureError::NoProc);
    }
    let ptrace_scope = fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope").unwrap_or_default();
    match ptrace_scope.trim().parse() {
        Ok(2) if has_capability(CapabilitySet::SYS_PTRACE) => Ok(()),
        Ok(level @ 2..) => Err(CaptureError::PtraceScope(level)),
        _ => Ok(()),
    }
}

fn has_capability(capability: CapabilitySet) -> bool {
    rustix::thread::capabilities(None).is_ok_and(|held| held.effective.contains(capability))
}

/// Installs the filter on the calling thread.
fn install(program: &[libc::sock_filter]) -> Result<Notifications, CaptureError> {
    let installed = match Notifications::install(program) {
        // The kernel takes a filter from an unprivileged thread only if it gives up setuid programs.
        Err(Errno::ACCESS) => set_no_new_privs(true).and_then(|()| Notifications::install(program)),
        result => result,
    };
    installed.map_err(|errno| match errno {
        Errno::BUSY => CaptureError::AlreadySupervised,
        _ => CaptureError::Filter(errno.into()),
    })
}
