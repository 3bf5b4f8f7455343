//! The cache: an index in SQLite, and a file for each body, in `cache` in the state folder.

mod flight;
mod index;
mod key;
mod transfer;

use std::fs::{self, DirBuilder};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use http::HeaderMap;
use tracing::error;

pub use self::flight::Flight;
use self::flight::Flights;
pub use self::index::CacheEntry;
use self::index::CacheIndex;
pub use self::key::CacheKey;
use self::transfer::EntryWriter;
use crate::rules::http_cache::CachedHead;
use crate::store::{Database, DatabaseError};
use crate::support::files::StateFolderError;
use crate::support::log_throttle::LogThrottle;
use crate::telemetry::metrics::METRICS;

#[derive(Debug, thiserror::Error)]
pub enum CacheError {
    #[error(transparent)]
    Folder(#[from] StateFolderError),
    #[error(transparent)]
    Index(#[from] DatabaseError),
}

pub struct Cache {
    pub flights: Flights,
    database: Database,
    bodies: Arc<Path>,
    /// Where bodies are until they are whole, and how many bytes are there.
    incoming: Box<Path>,
    arriving: AtomicU64,
    log_throttle: LogThrottle,
}

/// The entry that comes nearest to a request.
pub enum CacheMatch {
    Entry(CacheEntry),
    WithOtherCookies(CacheEntry),
    OtherVariant,
    Nothing,
}

impl Cache {
    pub fn open(state_dir: &Path, max_size: u64) -> Result<Self, CacheError> {
        let folder = state_dir.join("cache");
        let [bodies, incoming] = ["bodies", "incoming"].map(|name| folder.join(name));
        let create = |path| {
            DirBuilder::new()
                .recursive(true)
                .mode(0o700)
                .create(path)
                .map_err(StateFolderError::at(path))
        };
        create(&folder)?;
        let (database, size) =
            Database::open(&folder.join("index.db"), &index::FORMAT, |connection| {
                let index = CacheIndex {
                    connection,
                    bodies: &bodies,
                };
                let transaction = connection.unchecked_transaction()?;
                index.shrink_to(max_size)?;
                transaction.commit().and_then(|()| index.size())
            })?;
        // What a kill cut short, and the bodies of an index that was lost.
        for unlisted in [Some(&incoming), (size == 0).then_some(&bodies)]
            .into_iter()
            .flatten()
        {
            fs::remove_dir_all(unlisted).ok();
        }
        create(&incoming)?;
        Ok(Self {
            flights: Flights::default(),
            database,
            bodies: bodies.into(),
            incoming: incoming.into(),
            arriving: AtomicU64::new(0),
            log_throttle: LogThrottle::default(),
        })
    }

    pub async fn find(
        &self,
        key: CacheKey,
        request: &HeaderMap,
        ignores_cookies: bool,
    ) -> CacheMatch {
        let request = request.clone();
        let find = move |index: CacheIndex<'_>| {
            let mut entries = index.entries(key)?;
            let has_any = !entries.is_empty();
            entries.retain(|entry| entry.variant == key::variant(&entry.head.headers, &request));
            if let Some(entry) = entries
                .iter()
                .find(|entry| ignores_cookies || entry.cookies == key.cookies)
            {
                return index
                    .touch(&entry.file)
                    .map(|()| CacheMatch::Entry(entry.clone()));
            }
            let miss = if has_any {
                CacheMatch::OtherVariant
            } else {
                CacheMatch::Nothing
            };
            Ok(entries
                .into_iter()
                .next()
                .map_or(miss, CacheMatch::WithOtherCookies))
        };
        self.query(find).await.unwrap_or(CacheMatch::Nothing)
    }

    /// Begins an entry. The `flight` ends when it is stored or given up.
    pub fn begin(
        self: &Arc<Self>,
        key: CacheKey,
        request: &HeaderMap,
        head: CachedHead,
        max_size: u64,
        flight: Option<Flight>,
    ) -> EntryWriter {
        let file = format!("{:016x}{:x}", fastrand::u64(..), head.received.as_nanos());
        let entry = CacheEntry {
            file,
            cookies: key.cookies,
            variant: key::variant(&head.headers, request),
            head,
            length: 0,
        };
        EntryWriter::new(self.clone(), key, entry, max_size, flight)
    }

    /// Stores a head that the site has confirmed in answer to `request`.
    pub async fn update(&self, mut entry: CacheEntry, request: &HeaderMap) {
        entry.variant = key::variant(&entry.head.headers, request);
        self.query(move |index| index.update(&entry)).await;
    }

    pub async fn remove(&self, entry: CacheEntry) {
        self.query(move |index| index.remove_where("file = ?", [entry.file]))
            .await;
    }

    /// Drops every client's entries for a URL.
    pub async fn invalidate(&self, key: CacheKey) {
        self.query(move |index| index.remove_where("url = ?", [key.url]))
            .await;
    }

    async fn query<T: Send + 'static>(
        &self,
        work: impl FnOnce(CacheIndex<'_>) -> rusqlite::Result<T> + Send + 'static,
    ) -> Option<T> {
        let bodies = self.bodies.clone();
        self.database
            .query(move |connection| {
                work(CacheIndex {
                    connection,
                    bodies: &bodies,
                })
            })
            .await
    }

    /// A page that can't be stored is still delivered.
    fn log_failure<T>(&self, result: io::Result<T>) -> Option<T> {
        let complain = |error: &io::Error| {
            METRICS.store_errors.inc();
            if self.log_throttle.allow(error.kind()) {
                error!(
                    "pages go uncached: {}: {error}. Check the free space, or lower cache.max_size",
                    self.incoming.display()
                );
            }
        };
        result.inspect_err(complain).ok()
    }
}
