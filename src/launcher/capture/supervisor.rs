//! Decides each system call that the filter has suspended. It blocks, so it has a thread of its own.

use std::io;
use std::net::{Shutdown, SocketAddr};
use std::os::fd::AsFd;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use rustix::io::Errno;
use socket2::Socket;
use tokio::runtime::Handle;
use tokio::sync::Semaphore;
use tracing::{debug, error, warn};

use super::bridge::{Bridge, Connection};
use super::caller::{Call, Caller};
use super::descriptor::Descriptor;
use super::handshake::Handshake;
use super::scope::{Destination, FTP_PORTS, canonical};
use super::sys::{Notifications, Reply};
use super::{restart, setuid};
use crate::support::log_throttle::LogThrottle;
use crate::support::net::{job_sockets, open_files};
use crate::support::system;

/// The descriptors that one captured connection takes: two in the bridge, and one in the proxy.
const FILES_A_CONNECTION: usize = 3;
/// How long a timer's start waits for its process to be traced.
const TRACE_TIMEOUT: Duration = Duration::from_secs(2);

pub struct Supervisor {
    notifications: Notifications,
    bridge: Arc<Bridge>,
    /// The main thread's, where the bridge's tasks run and children are reaped.
    runtime: Handle,
    connection_permits: Arc<Semaphore>,
    log_throttle: LogThrottle,
}

impl Supervisor {
    pub fn new(bridge: Bridge, notifications: Notifications, runtime: Handle) -> Self {
        Self {
            notifications,
            bridge: bridge.into(),
            runtime,
            connection_permits: Semaphore::new(max_connections()).into(),
            log_throttle: LogThrottle::default(),
        }
    }

    /// Answers calls until no captured process is left.
    pub fn run(self) {
        loop {
            let answered = match self.notifications.receive() {
                Ok(Some(call)) => {
                    (self.notifications).reply(call.id, self.answer(&Caller::of(&call)))
                }
                Ok(None) => return,
                Err(errno) => Err(errno),
            };
            match answered {
                // `ENOENT` means that a signal has interrupted or killed the caller meanwhile.
                Ok(()) | Err(Errno::NOENT | Errno::INTR) => {}
                Err(errno) => {
                    return error!("capture has failed, so the scraper can't connect: {errno}");
                }
            }
        }
    }

    fn answer(&self, caller: &Caller) -> Reply {
        let answered = match caller.call {
            Call::Exec => {
                self.warn_if_setuid(caller);
                Ok(Reply::Continue)
            }
            Call::SetTimer => {
                self.trace_if_timer_is_fast(caller);
                Ok(Reply::Continue)
            }
            Call::Connect => self.connect(caller),
            Call::SendTo | Call::SendMsg | Call::SendMmsg => self.send(caller),
        };
        // A call that can't be judged fails, so that nothing goes unseen.
        answered.unwrap_or_else(|error| {
            if self.notifications.is_pending(caller.id) && self.log_throttle.allow(error.kind()) {
                let name = caller.name();
                warn!("a connection of {name} can't be captured, so it has failed: {error}");
            }
            Reply::Fail(Errno::from_io_error(&error).unwrap_or(Errno::CONNREFUSED))
        })
    }

    fn warn_if_setuid(&self, caller: &Caller) {
        if let Ok(program) = caller.program()
            && setuid::is_needed_by(&program)
            && let Some(name) = program.file_name()
            && self.log_throttle.allow(name)
        {
            warn!(
                "{} needs setuid, which no program gets under capture; if it fails, pass --no-capture",
                name.display()
            );
        }
    }

    fn trace_if_timer_is_fast(&self, caller: &Caller) {
        let interval = caller.timer_interval().unwrap_or_default();
        if !interval.is_zero() && interval <= restart::FAST_INTERVAL {
            let (thread, (sender, traced)) = (caller.thread, mpsc::channel());
            self.runtime.spawn(async move {
                restart::trace(thread);
                sender.send(()).ok();
            });
            traced.recv_timeout(TRACE_TIMEOUT).ok();
        }
    }

    /// The IP addresses that the call names, as far as they can be read.
    fn destinations(&self, caller: &Caller) -> io::Result<Vec<SocketAddr>> {
        match caller.destinations() {
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
                // A browser's sandboxed processes hide too, and talk to each other by `sendmsg`.
                if caller.call == Call::Connect && self.log_throttle.allow(caller.name()) {
                    let name = caller.name();
                    warn!(
                        "the kernel hides {name} from capture, so it connects as it likes, unseen"
                    );
                }
                Ok(Vec::new())
            }
            // The kernel fails the call by itself.
            Err(error) if Errno::from_io_error(&error) == Some(Errno::FAULT) => Ok(Vec::new()),
            result => result,
        }
    }

    fn judge(&self, address: SocketAddr) -> Destination {
        let is_jobs_port = || job_sockets::listens_on(address.port()).unwrap_or(false);
        self.bridge.scope.judge(canonical(address), is_jobs_port)
    }

    /// Whether nothing but a captured connection may reach `address`.
    fn is_guarded(&self, address: SocketAddr) -> bool {
        self.bridge.scope.always_intercepts(address)
            && self.judge(address) == Destination::MaybeSite
    }

    fn send(&self, caller: &Caller) -> io::Result<Reply> {
        let is_guarded = (self.destinations(caller)?.into_iter()).any(|it| self.is_guarded(it));
        Ok(match is_guarded.then(|| caller.descriptor()).flatten() {
            // This is the error of a firewall, after which QUIC clients fall back to TCP.
            Some(descriptor) if !descriptor.is_tcp => Reply::Fail(Errno::PERM),
            // This is the error of a kernel that has Fast Open turned off.
            Some(_) if caller.asks_for_fast_open() => Reply::Fail(Errno::OPNOTSUPP),
            // Otherwise TCP ignores the address in a send.
            _ => Reply::Continue,
        })
    }

    fn connect(&self, caller: &Caller) -> io::Result<Reply> {
        let (Some(&address), Some(descriptor)) =
            (self.destinations(caller)?.first(), caller.descriptor())
        else {
            return Ok(Reply::Continue);
        };
        let Bridge { scope, direct, .. } = &*self.bridge;
        if !descriptor.is_tcp {
            // Programs connect a UDP socket to learn their own address, and resolvers do it to sort
            // their answers. So the call goes ahead, but the socket can never send. Linux shuts an
            // unconnected socket down even though it reports an error.
            if self.is_guarded(address)
                && let Some(socket) = self.borrow_or_replace_socket(caller, &descriptor, true)?
            {
                socket.shutdown(Shutdown::Write).ok();
            }
            return Ok(Reply::Continue);
        }
        let is_first_call = direct.remember(descriptor.id);
        let kind = match self.judge(address) {
            Destination::MaybeSite if caller.is_selenium_manager() => Destination::Service,
            kind => kind,
        };
        if matches!(kind, Destination::MaybeSite | Destination::MaybeProxy)
            && let Some(socket) =
                self.borrow_or_replace_socket(caller, &descriptor, is_first_call)?
        {
            let id = rustix::fs::fstat(&socket)?.st_ino.try_into().unwrap_or(0);
            direct.remember(id);
            let reply = self.redirect(caller, &socket, address, kind);
            if !matches!(reply, Ok(Reply::Continue | Reply::Fail(Errno::INPROGRESS))) {
                // The scraper may try again with the same socket.
                direct.forget(id);
            }
            match reply {
                Err(error) if !self.is_guarded(address) => {
                    if self.log_throttle.allow(error.to_string()) {
                        let name = caller.name();
                        warn!(
                            "a connection of {name} can't be captured, so it goes direct: {error}"
                        );
                    }
                    direct.remember(id);
                }
                reply => return reply,
            }
        }
        if FTP_PORTS.contains(&address.port()) {
            scope.learned.insert(canonical(address), kind);
        }
        if is_first_call {
            direct.count(scope, canonical(address), kind, None);
        }
        Ok(Reply::Continue)
    }

    /// Our own descriptor for the caller's socket. Where that can't be had, an `is_unused` socket is
    /// replaced with one of ours. None if the connection can't be brought in without harm.
    fn borrow_or_replace_socket(
        &self,
        caller: &Caller,
        descriptor: &Descriptor,
        is_unused: bool,
    ) -> io::Result<Option<Socket>> {
        if !descriptor.is_in_our_network() {
            return Ok(None);
        }
        if let Ok(socket) = descriptor.borrow() {
            // Had the caller died, its id might have been reused, and the socket be a stranger's.
            return Ok(self.notifications.is_pending(caller.id).then_some(socket));
        }
        let substitute = is_unused.then(|| descriptor.substitute()).transpose()?;
        let Some((socket, closes_on_exec)) = substitute.flatten() else {
            return Ok(None);
        };
        (self.notifications).replace(
            caller.id,
            descriptor.number,
            socket.as_fd(),
            closes_on_exec,
        )?;
        Ok(Some(socket))
    }

    /// Connects `socket` to the bridge, in place of `address`.
    fn redirect(
        &self,
        caller: &Caller,
        socket: &Socket,
        address: SocketAddr,
        kind: Destination,
    ) -> io::Result<Reply> {
        let Ok(permit) = self.connection_permits.clone().try_acquire_owned() else {
            return Err(io::Error::other(format!(
                "{} are open, which is the most; open fewer, or raise the limit on open files",
                max_connections()
            )));
        };
        let destination = canonical(address);
        if !self.is_guarded(address) && socket.device()?.is_some() {
            return Err(io::Error::other("it is bound to an interface"));
        }
        let source = socket.local_addr()?.as_socket();
        let source = source.map(|it| it.ip().to_canonical());
        let source = source.filter(|it| !it.is_unspecified());
        let start = || {
            let Some(handshake) = Handshake::start(socket, address.ip())? else {
                return Ok(None);
            };
            let server = self.bridge.dial_first(destination, kind, source);
            let server = server.inspect_err(|_| {
                // This leaves the socket as a failed `connect` does.
                socket.shutdown(Shutdown::Both).ok();
                socket.take_error().ok();
            })?;
            io::Result::Ok(Some((handshake, server)))
        };
        let (handshake, server) = match start() {
            Ok(Some(started)) => started,
            Ok(None) => return Ok(Reply::Continue),
            Err(error) if system::is_out_of_files(&error) => return Err(error),
            // The scraper's own call would have failed so.
            Err(error) => return Ok(Reply::Fail(Errno::from_io_error(&error).ok_or(error)?)),
        };
        debug!("captured a connection to {destination}");
        let connection = Connection {
            handshake,
            server,
            destination,
            kind,
            source,
            is_from_python: caller.is_python(),
        };
        let bridge = self.bridge.clone();
        self.runtime.spawn(async move {
            bridge.serve(connection).await;
            drop(permit);
        });
        Ok(if socket.nonblocking()? {
            Reply::Fail(Errno::INPROGRESS)
        } else {
            // The kernel finds a handshake in progress, and waits for that whatever the address.
            Reply::Continue
        })
    }
}

fn max_connections() -> usize {
    open_files::for_clients().div_ceil(FILES_A_CONNECTION)
}
