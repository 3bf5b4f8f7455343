//! Counts the connections that don't come to the proxy: those to the job's services, and those that
//! go around.

use std::collections::HashSet;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;
use std::{io, thread};

use parking_lot::Mutex;

use super::failed_dials::FailedDials;
use super::scope::{Destination, Scope, canonical, is_proxy_port};
use crate::rules::target::Host;
use crate::support::net::job_sockets::{self, JobSockets, SocketId, State};
use crate::support::system::work_clock;
use crate::telemetry::RunUpdate;

/// The least time between two looks at the job's sockets. On macOS, each starts a program.
const MIN_PAUSE: Duration =
    Duration::from_millis(if cfg!(target_os = "macos") { 1000 } else { 50 });
/// A pause is also this many times as long as the work before it, which leaves a large job its CPU.
const PAUSE_FACTOR: u32 = 50;

#[derive(Default)]
pub struct DirectConnections {
    /// The counts that no update has had yet.
    counts: Mutex<RunUpdate>,
    /// The job's open sockets that have been dealt with, so that none counts twice.
    known: Mutex<HashSet<SocketId>>,
    pub failed_dials: FailedDials,
}

impl DirectConnections {
    /// Counts a connection to `address`. `name` is the host that it names, if that is known.
    pub fn count(
        &self,
        scope: &Scope,
        address: SocketAddr,
        kind: Destination,
        name: Option<&Host>,
    ) {
        let dialled = Host::from(address.ip());
        let host = name.unwrap_or(&dialled);
        // Where the first message was not seen, the port has to tell.
        let is_service = kind == Destination::Service
            || (kind == Destination::MaybeProxy && !is_proxy_port(address));
        match kind {
            Destination::Infrastructure => {}
            _ if scope.is_name_server(address) => {}
            _ if is_service || scope.is_passthrough(host) => {
                self.counts.lock().count_service(host.as_str(), 1);
            }
            _ => (self.counts.lock()).count_way_around(&address.to_string(), 1),
        }
    }

    /// Counts the failed dials as having gone around. Call it once the command has ended.
    pub fn count_failed_dials(&self, scope: &Scope) {
        for (address, dials) in self.failed_dials.take() {
            (0..dials).for_each(|_| self.count(scope, address, Destination::NoSite, None));
        }
    }

    pub fn move_to(&self, update: &mut RunUpdate) {
        update.add_connections(&std::mem::take(&mut self.counts.lock()));
    }

    /// Notes that `socket` has been dealt with, and returns whether that is news.
    pub fn remember(&self, socket: SocketId) -> bool {
        self.known.lock().insert(socket)
    }

    #[cfg(target_os = "linux")]
    pub fn knows(&self, socket: SocketId) -> bool {
        self.known.lock().contains(&socket)
    }

    #[cfg(target_os = "linux")]
    pub fn forget(&self, socket: SocketId) {
        self.known.lock().remove(&socket);
    }

    /// Starts a thread that looks at the job's sockets now and then, and counts those that capture
    /// has not seen. It misses a connection that opens and closes between two looks.
    pub fn watch(self: &Arc<Self>, scope: Arc<Scope>) -> io::Result<()> {
        let this = self.clone();
        let watch = move || {
            let mut work = Duration::ZERO;
            let mut new_udp = HashSet::new();
            loop {
                thread::sleep(MIN_PAUSE.max(work * PAUSE_FACTOR));
                let start = work_clock();
                // Where the system shows no sockets, there is nothing to count.
                new_udp = this.scan(&scope, &new_udp).unwrap_or_default();
                work = work_clock().saturating_sub(start);
            }
        };
        thread::Builder::new().name("sockets".into()).spawn(watch)?;
        Ok(())
    }

    /// Returns the UDP sockets that it sees for the first time. One counts only if it is among the
    /// `earlier_udp`, since browsers and resolvers connect one for a moment to learn their route.
    fn scan(
        &self,
        scope: &Scope,
        earlier_udp: &HashSet<SocketId>,
    ) -> io::Result<HashSet<SocketId>> {
        let known_before = self.known.lock().clone();
        let JobSockets { open, described } = job_sockets::list(&known_before)?;
        (self.known.lock()).retain(|it| open.contains(it) || !known_before.contains(it));
        let listening: HashSet<u16> = (described.iter())
            .filter_map(|(_, state)| match state {
                State::Listening { port } => Some(*port),
                _ => None,
            })
            .collect();
        let mut new_udp = HashSet::new();
        for (socket, state) in described {
            let dialled = match state {
                State::Udp(_) if !earlier_udp.contains(&socket) => {
                    new_udp.insert(socket);
                    continue;
                }
                State::Udp(remote) => remote,
                State::Connected { local_port, remote } if !listening.contains(&local_port) => {
                    Some(remote)
                }
                _ => None,
            };
            if self.remember(socket)
                && let Some(remote) = dialled.map(canonical)
            {
                let kind = scope.judge(remote, || listening.contains(&remote.port()));
                self.count(scope, remote, kind, None);
            }
        }
        Ok(new_udp)
    }
}
