//! Streams bodies to the cache's files and from them, without holding a whole body in memory.

use std::io;
use std::path::PathBuf;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use http_body_util::BodyExt;
use hyper::body::{Body as _, Frame};
use tokio::fs::{self, File};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::timeout;

use super::flight::Flight;
use super::index::{self, CacheEntry, CacheIndex};
use super::{Cache, CacheKey};
use crate::support::http::body::{self, Body, BodyError};
use crate::upstream::Unframed;

/// How many bytes of a stored body are read at a time.
const CHUNK_SIZE: usize = 64 * 1024;
/// The time limit for each file operation.
const DISK_TIMEOUT: Duration = Duration::from_secs(10);

/// If the leader's client leaves a chunk unread for this long, the flight ends, so that identical
/// requests aren't held up by a slow reader.
const SLOW_READER_TIMEOUT: Duration = Duration::from_secs(1);

async fn with_timeout<T>(step: impl Future<Output = io::Result<T>>) -> io::Result<T> {
    timeout(DISK_TIMEOUT, step).await?
}

/// Writes an entry's body to a temporary file. Dropping it before it is finished discards the
/// entry.
pub struct EntryWriter {
    cache: Arc<Cache>,
    key: CacheKey,
    entry: CacheEntry,
    /// The size limit of the whole cache.
    max_size: u64,
    /// The temporary file, in the cache's `incoming` folder.
    path: PathBuf,
    /// Created on first use.
    file: Option<File>,
    flight: Option<Flight>,
}

impl EntryWriter {
    /// `entry` must have a length of zero, which grows as the body is written.
    pub fn new(
        cache: Arc<Cache>,
        key: CacheKey,
        entry: CacheEntry,
        max_size: u64,
        flight: Option<Flight>,
    ) -> Self {
        Self {
            path: cache.incoming.join(&entry.file),
            cache,
            key,
            entry,
            max_size,
            file: None,
            flight,
        }
    }

    /// Whether `length` more bytes may be written. All the bodies that are still being received may
    /// together take half of the cache's size.
    pub fn has_room_for(&self, length: u64) -> bool {
        let incoming_bytes = self.cache.incoming_bytes.load(Ordering::Relaxed);
        incoming_bytes.saturating_add(length) <= self.max_size / 2
    }

    /// Returns a body that yields the same frames as `body`, and stores them as they pass.
    ///
    /// The end of the body is held back until the entry would survive a kill. So a page that a
    /// client has received in full never has to be fetched again after a crash. `unframed` is set
    /// if the body ends only with its connection; such a body is not stored if it may be truncated.
    pub async fn tee(self, mut body: Body, unframed: Option<Unframed>) -> Body {
        if body.is_end_stream() {
            self.finish().await;
            return body;
        }
        let (feed, copy) = body::channel();
        tokio::spawn(async move {
            // Becomes None once the entry is finished or abandoned. The body is forwarded anyway.
            let mut writer = Some(self);
            while let Some(frame) = feed.unless_dropped(body.frame()).await? {
                writer = match (writer, frame.as_ref().map(Frame::data_ref)) {
                    (Some(writer), Ok(Some(data))) => writer.write(data).await,
                    (writer, Ok(None)) => writer,
                    _ => None,
                };
                let is_last = body.is_end_stream() || frame.as_ref().is_ok_and(Frame::is_trailers);
                if let Some(writer) = writer.take_if(|_| is_last) {
                    writer.finish().await;
                }
                let mut sending = pin!(feed.send(frame));
                if let Ok(sent) = timeout(SLOW_READER_TIMEOUT, &mut sending).await {
                    sent?;
                } else {
                    writer.as_mut().map(|writer| writer.flight.take());
                    sending.await?;
                }
            }
            if let Some(writer) = writer.filter(|_| !unframed.is_some_and(|body| body.may_be_cut()))
            {
                writer.finish().await;
            }
            feed.end().await
        });
        copy
    }

    /// Appends `data`. Returns None, which abandons the entry, if it doesn't fit or the write
    /// fails.
    async fn write(mut self, data: &Bytes) -> Option<Self> {
        let length = data.len() as u64;
        if !self.has_room_for(length) {
            return None;
        }
        self.cache
            .incoming_bytes
            .fetch_add(length, Ordering::Relaxed);
        self.entry.length += length;
        let written = with_timeout(async { self.file().await?.write_all(data).await }).await;
        self.cache.log_failure(written).map(|()| self)
    }

    /// Adds the entry to the index, and then moves its file into place. In that order, a kill can't
    /// leave a file that the index doesn't list.
    async fn finish(mut self) {
        let flushed = with_timeout(async { self.file().await?.flush().await }).await;
        if self.cache.log_failure(flushed).is_none() {
            return;
        }
        let key = self.key;
        let entry = self.entry.clone();
        let max_size = self.max_size;
        let insert = move |index: CacheIndex<'_>| index.insert(key, &entry, max_size);
        if self.cache.query(insert).await.is_none() {
            return;
        }
        let path = index::body_path(&self.cache.bodies, &self.entry.file);
        let moved = async {
            fs::create_dir_all(path.parent().unwrap_or(&path)).await?;
            fs::rename(&self.path, &path).await
        };
        self.cache.log_failure(with_timeout(moved).await);
    }

    async fn file(&mut self) -> io::Result<&mut File> {
        let file = match self.file.take() {
            Some(file) => file,
            None => File::create_new(&self.path).await?,
        };
        Ok(self.file.insert(file))
    }
}

impl Drop for EntryWriter {
    fn drop(&mut self) {
        self.cache
            .incoming_bytes
            .fetch_sub(self.entry.length, Ordering::Relaxed);
        // If the entry was finished, the file has been moved and this does nothing.
        std::fs::remove_file(&self.path).ok();
    }
}

impl Cache {
    /// Streams an entry's body. None if its file has been evicted since the lookup, or has the
    /// wrong length.
    pub async fn body(&self, entry: &CacheEntry) -> Option<Body> {
        let mut file = with_timeout(File::open(index::body_path(&self.bodies, &entry.file)))
            .await
            .ok()?;
        let mut left = with_timeout(file.metadata()).await.ok()?.len();
        if left != entry.length {
            return None;
        }
        let (feed, body) = body::channel();
        tokio::spawn(async move {
            while left > 0 {
                let size = usize::try_from(left).map_or(CHUNK_SIZE, |left| left.min(CHUNK_SIZE));
                let mut chunk = BytesMut::zeroed(size);
                left -= chunk.len() as u64;
                let read = with_timeout(file.read_exact(&mut chunk)).await;
                feed.send(
                    read.map(|_| Frame::data(chunk.freeze()))
                        .map_err(BodyError::Unreadable),
                )
                .await?;
            }
            feed.end().await
        });
        Some(body)
    }
}
