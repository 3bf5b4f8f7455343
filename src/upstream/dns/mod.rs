//! Looks up host names with the system's resolver, so that every name that other programs on the
//! machine can find is found here too.
//!
//! That resolver blocks, and can't be cancelled. So each lookup has a thread of its own, and one
//! that hangs holds up neither another name nor the disk, whose work runs on tokio's threads.
//!
//! The asynchronous resolvers know nothing of NSS or of macOS's scoped resolvers.

#[cfg(test)]
mod tests;

use std::net::{IpAddr, ToSocketAddrs};
use std::sync::{Arc, LazyLock};
use std::time::Duration;
use std::{io, thread};

use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot};
use tokio::time::timeout;

use super::Failure;
use crate::rules::target::Host;
use crate::support::clock;
use crate::support::duration::MINUTE;
use crate::support::lru::LruCache;
use crate::support::net::open_files;
use crate::support::single_flight::Flights;
use crate::support::system;
use crate::support::time::Moment;

/// How many lookups may run at once. Each has a thread and a socket.
const MAX_THREADS: usize = 2000;
/// The stack of each. macOS gives its threads this much, and only the part in use takes memory.
const STACK_SIZE: usize = 512 * 1024;
/// How long the first lookup of a name may wait for a thread.
const THREAD_TIMEOUT: Duration = Duration::from_secs(5);
/// How many names may have a lookup that is running or waiting for a thread.
const MAX_PENDING: usize = 50_000;
/// After this long a lookup counts as failed, although its thread runs on.
const LOOKUP_TIMEOUT: Duration = MINUTE;

/// How long a name's addresses are used without asking again. The system's resolver tells no TTL.
const SUCCESS_TTL: Duration = Duration::from_secs(30);
/// The same for a failure. It is short, so that a request's retries outlast it.
const FAILURE_TTL: Duration = Duration::from_secs(5);
/// How long a result may stand in for a lookup for which no thread is free.
const MAX_RESULT_AGE: Duration = Duration::from_mins(5);
/// How many results are remembered. One with many addresses counts as several.
const MAX_RESULTS: usize = 50_000;
const ADDRESSES_A_RESULT: usize = 16;

/// The blocking call that looks a name up. Tests use their own in place of the system's.
pub type LookUp = Box<dyn Fn(&str) -> io::Result<Vec<IpAddr>> + Send + Sync>;

type LookupResult = Result<Arc<[IpAddr]>, LookupError>;

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum LookupError {
    /// The name did not resolve, for this reason.
    Failed(Arc<str>),
    OutOfFiles,
    /// No thread was free.
    Busy,
}

#[derive(Clone)]
struct PastLookup {
    result: LookupResult,
    ended: Moment,
}

pub struct Resolver {
    look_up: LookUp,
    /// A permit for each thread.
    threads: Arc<Semaphore>,
    /// A name whose last lookup failed needs one of these as well. There are a quarter as many, so
    /// that dead names can't take all the threads again and again.
    retry_threads: Arc<Semaphore>,
    pending: Flights<Host, LookupResult>,
    past: LruCache<Host, PastLookup>,
}

impl Resolver {
    /// The process's one resolver, whose limits hold across reloads.
    pub fn system() -> Arc<Self> {
        static SYSTEM: LazyLock<Arc<Resolver>> = LazyLock::new(|| {
            let look_up = |name: &str| {
                let addresses = (name, 0).to_socket_addrs()?;
                Ok(addresses.map(|address| address.ip()).collect())
            };
            Resolver::new(MAX_THREADS.min(open_files::limit() / 4), Box::new(look_up))
        });
        SYSTEM.clone()
    }

    pub fn new(threads: usize, look_up: LookUp) -> Arc<Self> {
        let weigh = |past: &PastLookup| {
            let count = past.result.as_ref().map_or(0, |addresses| addresses.len());
            1 + count / ADDRESSES_A_RESULT
        };
        Arc::new(Self {
            look_up,
            threads: Semaphore::new(threads).into(),
            retry_threads: Semaphore::new(threads.div_ceil(4)).into(),
            pending: Flights::default(),
            past: LruCache::weighted(MAX_RESULTS, weigh),
        })
    }

    /// The addresses of `host`. All who ask for one name share one lookup, which goes on even if
    /// they leave.
    pub async fn resolve(self: &Arc<Self>, host: &Host) -> LookupResult {
        if let Some(past) = self.past.get(host).filter(PastLookup::is_fresh) {
            return past.result;
        }
        let mut follower = match self.pending.lead(host.clone()) {
            Err(follower) => follower,
            Ok(_) if self.pending.count() > MAX_PENDING => return Err(LookupError::Busy),
            Ok(flight) => {
                let follower = flight.follow();
                let (resolver, host) = (self.clone(), host.clone());
                tokio::spawn(async move { flight.publish(resolver.refresh(host).await) });
                follower
            }
        };
        follower.finished().await.unwrap_or(Err(LookupError::Busy))
    }

    /// Looks `host` up and remembers the result, unless another lookup has just done so.
    async fn refresh(self: &Arc<Self>, host: Host) -> LookupResult {
        let last = match self.past.get(&host) {
            Some(past) if past.is_fresh() => return past.result,
            past => (past.filter(|past| past.age() < MAX_RESULT_AGE)).map(|past| past.result),
        };
        match self.run(&host, last.as_ref()).await {
            Err(ours @ (LookupError::Busy | LookupError::OutOfFiles)) => last.unwrap_or(Err(ours)),
            result => {
                let past = PastLookup {
                    result: result.clone(),
                    ended: clock::now(),
                };
                self.past.insert(host, past);
                result
            }
        }
    }

    /// Runs one lookup on a new thread.
    async fn run(self: &Arc<Self>, host: &Host, last: Option<&LookupResult>) -> LookupResult {
        let permits = self.permits(last).await.ok_or(LookupError::Busy)?;
        let (sender, receiver) = oneshot::channel();
        let resolver = self.clone();
        let host = host.clone();
        let thread = thread::Builder::new()
            .name("dns".into())
            .stack_size(STACK_SIZE);
        let spawned = thread.spawn(move || {
            let result = (resolver.look_up)(host.as_str());
            drop(permits);
            sender.send(result).ok();
        });
        // The system may allow fewer threads than we do.
        spawned.map_err(|_| LookupError::Busy)?;
        match timeout(LOOKUP_TIMEOUT, receiver).await {
            Ok(Ok(Ok(addresses))) => Ok(addresses.into()),
            Ok(Ok(Err(error))) if system::is_out_of_files(&error) => Err(LookupError::OutOfFiles),
            Ok(Ok(Err(error))) => Err(LookupError::Failed(error.to_string().into())),
            Ok(Err(_)) | Err(_) => Err(LookupError::Failed("the resolver gave no answer".into())),
        }
    }

    /// The permits for a thread. Only a name that has no `last` result to fall back on waits.
    async fn permits(&self, last: Option<&LookupResult>) -> Option<Vec<OwnedSemaphorePermit>> {
        let at_once = |permits: &Arc<Semaphore>| permits.clone().try_acquire_owned().ok();
        Some(match last {
            Some(Ok(_)) => vec![at_once(&self.threads)?],
            Some(Err(_)) => vec![at_once(&self.retry_threads)?, at_once(&self.threads)?],
            None => {
                let permit = timeout(THREAD_TIMEOUT, self.threads.clone().acquire_owned()).await;
                vec![permit.ok()?.ok()?]
            }
        })
    }
}

impl PastLookup {
    fn age(&self) -> Duration {
        clock::now() - self.ended
    }

    fn is_fresh(&self) -> bool {
        self.age()
            < if self.result.is_ok() {
                SUCCESS_TTL
            } else {
                FAILURE_TTL
            }
    }
}

impl From<LookupError> for Failure {
    fn from(error: LookupError) -> Self {
        match error {
            LookupError::Failed(reason) => Self::Dns(io::Error::other(&*reason)),
            LookupError::OutOfFiles => Self::OutOfFiles,
            LookupError::Busy => Self::TooManyLookups,
        }
    }
}
