//! Appends lines to the audit log from a thread of its own, so that no request waits for a disk.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};
use serde::Serialize;
use tracing::{error, info};

use crate::support::log_throttle::LogThrottle;
use crate::telemetry::metrics::METRICS;

/// How many bytes may wait to be written. Further lines are dropped, and counted as lost.
const MAX_BACKLOG: usize = 16 * 1024 * 1024;
/// How long the writer sleeps after a write, so that lines are written in batches.
const BATCH_INTERVAL: Duration = Duration::from_millis(10);
const FLUSH_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Debug, thiserror::Error)]
#[error("can't write the audit log to {path}: {source}; name another file in server.audit_log")]
pub struct AuditLogError {
    path: PathBuf,
    source: io::Error,
}

/// The handle to the writer thread. Once it is dropped, the thread writes what is left and ends.
pub struct AuditLog {
    pub path: PathBuf,
    shared: Arc<Shared>,
}

/// The state that the handle and the writer thread share.
#[derive(Default)]
struct Shared {
    backlog: Mutex<Backlog>,
    /// Signalled when lines arrive, when a batch has been written, and when the log is closed.
    changed: Condvar,
    log_throttle: LogThrottle,
}

/// The lines that wait for the writer thread.
#[derive(Default)]
struct Backlog {
    lines: Vec<u8>,
    is_writing: bool,
    is_closed: bool,
}

impl AuditLog {
    /// Opens the file and starts the writer thread. The path `-` means standard output.
    pub fn open(path: &Path) -> Result<Self, AuditLogError> {
        let failed = |source| AuditLogError {
            path: path.to_owned(),
            source,
        };
        let output = LogFile::open(path).map_err(failed)?;
        let shared = Arc::new(Shared::default());
        let writer = shared.clone();
        thread::Builder::new()
            .name("audit".into())
            .spawn(move || writer.write_all_to(output))
            .map_err(failed)?;
        Ok(Self {
            path: path.to_owned(),
            shared,
        })
    }

    pub fn append(&self, line: &impl Serialize) {
        let mut backlog = self.shared.backlog.lock();
        let before = backlog.lines.len();
        if before > MAX_BACKLOG || serde_json::to_writer(&mut backlog.lines, line).is_err() {
            backlog.lines.truncate(before);
            drop(backlog);
            return self
                .shared
                .count_lost(1, &self.path, &"it is written too slowly");
        }
        backlog.lines.push(b'\n');
        if before == 0 {
            self.shared.changed.notify_all();
        }
    }

    /// Blocks until the lines so far are written, for [`FLUSH_TIMEOUT`] at most.
    pub fn flush(&self) {
        let is_busy = |backlog: &mut Backlog| backlog.is_writing || !backlog.lines.is_empty();
        let mut backlog = self.shared.backlog.lock();
        self.shared
            .changed
            .wait_while_for(&mut backlog, is_busy, FLUSH_TIMEOUT);
    }
}

impl Drop for AuditLog {
    fn drop(&mut self) {
        self.shared.backlog.lock().is_closed = true;
        self.shared.changed.notify_all();
    }
}

impl Shared {
    /// The writer thread's loop.
    fn write_all_to(&self, mut output: LogFile) {
        let mut lines = Vec::new();
        let mut is_failing = false;
        while self.take(&mut lines) {
            let mut rest = &lines[..];
            match output.append(&mut rest) {
                Ok(()) if std::mem::take(&mut is_failing) => {
                    info!("the audit log is being written again");
                }
                Ok(()) => {}
                Err(error) => {
                    is_failing = true;
                    let lost = memchr::memchr_iter(b'\n', rest).count();
                    self.count_lost(lost, &output.path, &error);
                }
            }
            lines.clear();
            thread::sleep(BATCH_INTERVAL);
        }
    }

    /// Waits for lines, and swaps them into the empty `lines`. Returns false once the log is closed
    /// and nothing is left.
    fn take(&self, lines: &mut Vec<u8>) -> bool {
        let mut backlog = self.backlog.lock();
        backlog.is_writing = false;
        self.changed.notify_all();
        self.changed.wait_while(&mut backlog, |backlog| {
            backlog.lines.is_empty() && !backlog.is_closed
        });
        std::mem::swap(&mut backlog.lines, lines);
        backlog.is_writing = !lines.is_empty();
        backlog.is_writing
    }

    fn count_lost(&self, lines: usize, path: &Path, cause: &dyn std::fmt::Display) {
        METRICS.audit_lines_lost.inc_by(lines as u64);
        if self.log_throttle.allow(cause.to_string()) {
            error!(
                "the audit log {} is losing lines: {cause}. Requests go on; \
                 courtesy_audit_lines_lost_total counts the loss",
                path.display()
            );
        }
    }
}

/// The open log file.
struct LogFile {
    path: PathBuf,
    file: File,
    /// Whether the file's last line was cut short, by a crash or a full disk.
    is_mid_line: bool,
}

impl LogFile {
    fn open(path: &Path) -> io::Result<Self> {
        let file = if path == "-" {
            io::stdout().as_fd().try_clone_to_owned()?.into()
        } else {
            fs::create_dir_all(path.parent().unwrap_or(path))?;
            File::options()
                .append(true)
                .create(true)
                .mode(0o640)
                .open(path)?
        };
        let last_byte = || {
            let mut byte = [0];
            let last = file.metadata().ok()?.len().checked_sub(1)?;
            File::open(path)
                .ok()?
                .read_exact_at(&mut byte, last)
                .ok()
                .map(|()| byte)
        };
        Ok(Self {
            path: path.to_owned(),
            is_mid_line: last_byte().is_some_and(|byte| byte != *b"\n"),
            file,
        })
    }

    /// Writes `lines`. After an error, `lines` is the part that was not written.
    fn append(&mut self, lines: &mut &[u8]) -> io::Result<()> {
        // If no new file can be made, the old one is better than none.
        if self.has_moved()
            && let Ok(new) = Self::open(&self.path)
        {
            *self = new;
        }
        if self.is_mid_line {
            self.file.write_all(b"\n")?;
            self.is_mid_line = false;
        }
        while !lines.is_empty() {
            match self.file.write(lines) {
                Ok(0) => return Err(io::ErrorKind::WriteZero.into()),
                Ok(written) => {
                    self.is_mid_line = lines[written - 1] != b'\n';
                    *lines = &lines[written..];
                }
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    /// Whether the path has stopped naming the open file. logrotate renames the file, and need not
    /// tell us.
    fn has_moved(&self) -> bool {
        let identity =
            |file: io::Result<fs::Metadata>| file.ok().map(|file| (file.dev(), file.ino()));
        self.path != Path::new("-")
            && identity(fs::metadata(&self.path)) != identity(self.file.metadata())
    }
}
