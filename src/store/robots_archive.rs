//! Each version of robots.txt that the audit log names, in `robots-archive.db` in the state folder.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use rusqlite::{Connection, OptionalExtension, params};
use tokio::sync::Semaphore;

use super::database::{self, Database, DatabaseError, Durability, Format};
use crate::runtime::periodic::spawn_periodic;
use crate::support::clock;
use crate::support::duration::{HOUR, MINUTE};
use crate::support::lru::{Expiry, LruCache};
use crate::support::secret::Sha256;
use crate::telemetry::metrics::METRICS;

/// `used` is when a version last judged a request, in seconds since the Unix epoch. `size` is what
/// it counts toward [`MAX_SIZE`].
const FORMAT: Format = Format {
    version: 1,
    tables: "
        CREATE TABLE versions (
            sha256 TEXT PRIMARY KEY, used INTEGER NOT NULL, size INTEGER NOT NULL, file BLOB NOT NULL
        );
        CREATE INDEX versions_by_use ON versions (used, size);",
};
const FILE_NAME: &str = "robots-archive.db";
/// Past this many bytes, the versions that were used longest ago are deleted.
const MAX_SIZE: i64 = 1 << 30;
/// About what a row takes beside its file.
const ROW_SIZE: u32 = 256;
/// The most memory that files may hold while they wait to be written.
const MAX_WAITING_BYTES: usize = 32 * 1024 * 1024;
/// How often the last use of a version is brought up to date, and for how many that is tracked.
const REFRESH_INTERVAL: Duration = HOUR;
const MAX_RECENT: usize = 50_000;

pub struct RobotsArchive {
    database: Database,
    /// The versions that have been written lately.
    recent: LruCache<[u8; 32], ()>,
    /// A permit for each byte of [`MAX_WAITING_BYTES`].
    room: Arc<Semaphore>,
}

impl RobotsArchive {
    pub fn open(folder: &Path) -> Result<Arc<Self>, DatabaseError> {
        let (database, ()) = Database::open(&folder.join(FILE_NAME), &FORMAT, |_| Ok(()))?;
        let archive = Arc::new(Self {
            database,
            recent: LruCache::new(MAX_RECENT).expiring(Expiry::AfterWrite(REFRESH_INTERVAL)),
            room: Semaphore::new(MAX_WAITING_BYTES).into(),
        });
        spawn_periodic(10 * MINUTE, &archive, Self::maintain);
        Ok(archive)
    }

    /// Reads a version without taking over the folder, which another process may own.
    pub fn read(folder: &Path, sha256: &str) -> Result<Option<Vec<u8>>, DatabaseError> {
        let sql = "SELECT file FROM versions WHERE sha256 = ?";
        let select = |connection: &Connection| {
            connection
                .query_row(sql, [sha256], |row| row.get(0))
                .optional()
        };
        Ok(database::read_only(&folder.join(FILE_NAME), &FORMAT, select)?.flatten())
    }

    /// Queues a write of `file`, unless it has been written lately. If there is no room for that,
    /// the file's next use tries again.
    pub fn keep(&self, sha256: Sha256, file: &Bytes) {
        if self.recent.get(&<[u8; 32]>::from(sha256)).is_some() {
            return;
        }
        let size = u32::try_from(file.len())
            .unwrap_or(u32::MAX)
            .saturating_add(ROW_SIZE);
        let Ok(room) = self.room.clone().try_acquire_many_owned(size) else {
            return METRICS.store_errors.inc();
        };
        self.recent.insert(sha256.into(), ());
        let file = file.clone();
        self.database.write(Durability::ProcessCrash, move |connection| {
            let sql = "INSERT INTO versions VALUES (?, ?, ?, ?) ON CONFLICT DO UPDATE SET used = excluded.used";
            let now = clock::since_epoch().as_secs().cast_signed();
            let written = connection.prepare_cached(sql)?.execute(params![sha256.to_string(), now, size, &file[..]]);
            drop(room);
            written.map(drop)
        });
    }

    /// Waits for the writes so far.
    pub async fn flush(&self) {
        self.database.query(|_| Ok(())).await;
    }

    fn maintain(&self) {
        // After a failure, such as a full disk, each version in use is written again.
        if !self.database.is_healthy() {
            self.recent.clear();
        }
        self.database.write(Durability::ProcessCrash, |connection| {
            shrink(connection, MAX_SIZE)
        });
    }
}

fn shrink(connection: &Connection, max_size: i64) -> rusqlite::Result<()> {
    let sql = "DELETE FROM versions WHERE rowid IN (SELECT id FROM (
        SELECT rowid AS id, sum(size) OVER (ORDER BY used DESC ROWS UNBOUNDED PRECEDING) AS total
        FROM versions) WHERE total > ?)";
    connection.execute(sql, [max_size]).map(drop)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn past_its_size_the_archive_loses_the_version_that_was_used_longest_ago() {
        let folder = tempfile::tempdir().unwrap();
        let archive = RobotsArchive::open(folder.path()).unwrap();
        let files = ["new", "old", "mid"];
        for file in files {
            archive.keep(Sha256::of(file), &file.into());
        }
        let age_and_shrink = |connection: &Connection| {
            connection
                .execute_batch("UPDATE versions SET used = 1 WHERE file = CAST('old' AS BLOB)")?;
            shrink(connection, 2 * (i64::from(ROW_SIZE) + 3))
        };
        archive.database.query(age_and_shrink).await.unwrap();
        let read =
            |file| RobotsArchive::read(folder.path(), &Sha256::of(file).to_string()).unwrap();
        assert_eq!(
            files.map(read),
            [Some("new".into()), None, Some("mid".into())]
        );
    }
}
