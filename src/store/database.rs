//! A SQLite file with a format version, and the one thread that works on it.

use std::cell::Cell;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::time::Duration;

use rusqlite::{Connection, ErrorCode, ffi};
use tokio::sync::oneshot;
use tokio::time::timeout;
use tokio_util::sync::{CancellationToken, DropGuard};
use tracing::{error, warn};

use crate::support::clock;
use crate::support::log_throttle::LogThrottle;
use crate::telemetry::metrics::METRICS;

const MAX_WAITING_JOBS: usize = 16_384;
const MAX_BATCH: usize = 512;
/// How long a request waits for the disk before it goes on without it.
const DISK_TIMEOUT: Duration = Duration::from_secs(2);
/// Checking a larger file would hold up the start. Damage in one shows when it is read.
const MAX_CHECKED_SIZE: u64 = 256 * 1024 * 1024;

#[derive(Debug, thiserror::Error)]
pub enum DatabaseError {
    #[error(
        "{path} is in format {found}, from a newer Courtesy, and is left as it is; upgrade, or use another --state-dir"
    )]
    Newer { path: PathBuf, found: u32 },
    #[error(
        "can't open {path}: {cause}; check its permissions and the free space, or use another --state-dir"
    )]
    Unusable { path: PathBuf, cause: String },
}

pub struct Format {
    pub version: u32,
    pub tables: &'static str,
}

/// What a write must outlast.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Durability {
    ProcessCrash,
    PowerLoss,
}

type Work = Box<dyn FnOnce(&Connection) -> rusqlite::Result<()> + Send>;

struct Job {
    work: Work,
    durability: Durability,
    done: DropGuard,
}

/// A write that is on its way.
#[derive(Debug, Clone)]
pub struct Commit(CancellationToken);

impl Commit {
    pub fn has_settled(&self) -> bool {
        self.0.is_cancelled()
    }

    /// Returns when the write has landed or failed, or the disk has had time enough.
    pub async fn settled(&self) {
        timeout(DISK_TIMEOUT, self.0.cancelled()).await.ok();
    }
}

pub struct Database {
    jobs: SyncSender<Job>,
    is_healthy: Arc<AtomicBool>,
}

impl Database {
    /// Opens the file and runs `first` on it. A corrupt one is set aside, and a new one begun.
    pub fn open<T>(
        path: &Path,
        format: &Format,
        first: impl Fn(&Connection) -> rusqlite::Result<T>,
    ) -> Result<(Self, T), DatabaseError> {
        let unusable = |cause: &dyn ToString| DatabaseError::Unusable {
            path: path.to_owned(),
            cause: cause.to_string(),
        };
        let found = stated_version(path).map_err(|error| unusable(&error))?;
        if found > format.version {
            return Err(DatabaseError::Newer {
                path: path.to_owned(),
                found,
            });
        }
        let open =
            || connect(path, format).and_then(|connection| Ok((first(&connection)?, connection)));
        let (value, connection) = match open() {
            Err(error) if is_corrupt(&error) => {
                let aside = set_aside(path).map_err(|error| unusable(&error))?;
                warn!(
                    "{} is corrupt ({error}). It is set aside as {}, and what it held is forgotten",
                    path.display(),
                    aside.display()
                );
                open()
            }
            opened => opened,
        }
        .map_err(|error| unusable(&error))?;

        let (jobs, inbox) = mpsc::sync_channel(MAX_WAITING_JOBS);
        let (thread, name) = (
            std::thread::Builder::new().name("database".into()),
            path.to_owned(),
        );
        let database = Self {
            jobs,
            is_healthy: Arc::new(true.into()),
        };
        let is_healthy = database.is_healthy.clone();
        thread
            .spawn(move || work(&connection, &inbox, &name, &is_healthy))
            .map_err(|error| unusable(&error))?;
        Ok((database, value))
    }

    /// Whether the last write worked.
    pub fn is_healthy(&self) -> bool {
        self.is_healthy.load(Ordering::Relaxed)
    }

    /// A failure is logged and counted.
    pub fn write(
        &self,
        durability: Durability,
        work: impl FnOnce(&Connection) -> rusqlite::Result<()> + Send + 'static,
    ) -> Commit {
        let commit = Commit(CancellationToken::new());
        let job = Job {
            work: Box::new(work),
            durability,
            done: commit.0.clone().drop_guard(),
        };
        if self.jobs.try_send(job).is_err() {
            METRICS.store_errors.inc();
        }
        commit
    }

    /// The result of `work`, once what it wrote has landed. None if it failed or took too long.
    pub async fn query<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Connection) -> rusqlite::Result<T> + Send + 'static,
    ) -> Option<T> {
        let (sender, mut answer) = oneshot::channel();
        let work =
            move |connection: &Connection| work(connection).map(|value| drop(sender.send(value)));
        self.write(Durability::ProcessCrash, work).settled().await;
        answer.try_recv().ok()
    }
}

/// Read from the header, because SQLite may write to a file that it merely opens.
fn stated_version(path: &Path) -> io::Result<u32> {
    const USER_VERSION: usize = 60;
    let file = File::options()
        .read(true)
        .append(true)
        .create(true)
        .mode(0o600)
        .open(path)?;
    let mut header = [0; USER_VERSION + 4];
    let is_sqlite =
        file.read_exact_at(&mut header, 0).is_ok() && header.starts_with(b"SQLite format 3\0");
    Ok(header
        .last_chunk()
        .filter(|_| is_sqlite)
        .map_or(0, |bytes| u32::from_be_bytes(*bytes)))
}

fn connect(path: &Path, format: &Format) -> rusqlite::Result<Connection> {
    let connection = Connection::open(path)?;
    if fs::metadata(path).is_ok_and(|file| file.len() <= MAX_CHECKED_SIZE) {
        let verdict: String =
            connection.query_row("PRAGMA quick_check(1)", [], |row| row.get(0))?;
        if verdict != "ok" {
            let code = ffi::Error::new(ffi::SQLITE_CORRUPT);
            return Err(rusqlite::Error::SqliteFailure(
                code,
                Some(verdict.replace('\n', " ")),
            ));
        }
    }
    // Before the log is switched on, so that the version is in the file's own header.
    if connection.query_row("PRAGMA user_version", [], |row| row.get::<_, u32>(0))? == 0 {
        let Format { version, tables } = format;
        connection.execute_batch(&format!(
            "BEGIN; {tables} PRAGMA user_version = {version}; COMMIT;"
        ))?;
    }
    connection.execute_batch("PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;")?;
    Ok(connection)
}

fn is_corrupt(error: &rusqlite::Error) -> bool {
    matches!(
        error.sqlite_error_code(),
        Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase)
    )
}

fn set_aside(path: &Path) -> io::Result<PathBuf> {
    let with = |path: &Path, suffix: &str| {
        PathBuf::from([path.as_os_str(), suffix.as_ref()].join("".as_ref()))
    };
    let aside = with(
        path,
        &format!(".corrupt-{}", clock::since_epoch().as_millis()),
    );
    fs::rename(path, &aside)?;
    for companion in ["-wal", "-shm"] {
        // There only after a crash.
        fs::rename(with(path, companion), with(&aside, companion)).ok();
    }
    stated_version(path).map(|_| aside)
}

/// Does the jobs that are waiting in one transaction, so that a slow disk is paid for once.
fn work(connection: &Connection, inbox: &Receiver<Job>, path: &Path, is_healthy: &AtomicBool) {
    let (log_throttle, has_failed) = (LogThrottle::default(), Cell::new(false));
    let check = |result: rusqlite::Result<()>| {
        if let Err(error) = result {
            METRICS.store_errors.inc();
            has_failed.set(true);
            if log_throttle.allow(error.sqlite_error().map(|error| error.extended_code)) {
                error!(
                    "{}: {error}. Courtesy goes on, but a restart would forget what it can't store",
                    path.display()
                );
            }
        }
    };
    let run = |sql| connection.prepare_cached(sql)?.execute([]).map(drop);
    while let Ok(first) = inbox.recv() {
        let batch: Vec<Job> = std::iter::once(first)
            .chain(inbox.try_iter().take(MAX_BATCH))
            .collect();
        let must_sync = batch
            .iter()
            .any(|job| job.durability == Durability::PowerLoss);
        if must_sync {
            check(connection.execute_batch("PRAGMA synchronous = FULL"));
        }
        let changes = connection.total_changes();
        check(run("BEGIN"));
        let mut done = Vec::new();
        for job in batch {
            check((job.work)(connection));
            done.push(job.done);
        }
        if !connection.is_autocommit() {
            check(run("COMMIT").inspect_err(|_| drop(run("ROLLBACK"))));
        }
        if must_sync {
            check(connection.execute_batch("PRAGMA synchronous = NORMAL"));
        }
        // A read proves little: a full disk still allows it.
        if has_failed.get() || connection.total_changes() > changes {
            is_healthy.store(!has_failed.take(), Ordering::Relaxed);
        }
    }
}
