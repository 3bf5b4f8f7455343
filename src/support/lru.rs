//! A bounded map that threads share, and that forgets its least recently used entries.
//!
//! One lock is enough, since each call holds it for about one lookup. A concurrent cache such as
//! moka would be compiled anew for each of our maps, which comes to a sixth of the program's own code.

use std::borrow::Borrow;
use std::hash::Hash;
use std::time::Duration;

use foldhash::fast::RandomState;
use hashlink::LinkedHashMap;
use parking_lot::Mutex;

use super::clock;
use super::time::Moment;

pub struct LruCache<K, V> {
    contents: Mutex<Contents<K, V>>,
    /// The most that the entries may weigh together.
    capacity: usize,
    weigh: fn(&V) -> usize,
    expiry: Option<Expiry>,
}

/// When an entry stops being valid. Its memory is freed at its next lookup, or to make room.
#[derive(Clone, Copy)]
pub enum Expiry {
    AfterWrite(Duration),
    AfterUse(Duration),
}

struct Contents<K, V> {
    /// The least recently used is first.
    entries: LinkedHashMap<K, Entry<V>, RandomState>,
    weight: usize,
}

struct Entry<V> {
    value: V,
    weight: usize,
    /// When its [`Expiry`] began to run.
    since: Moment,
}

impl<K: Eq + Hash, V: Clone> LruCache<K, V> {
    /// A cache of `capacity` entries.
    pub fn new(capacity: usize) -> Self {
        Self::weighted(capacity, |_| 1)
    }

    /// A cache whose values weigh `capacity` in all. A value is weighed again at each use, so it may grow.
    pub fn weighted(capacity: usize, weigh: fn(&V) -> usize) -> Self {
        let contents = Contents {
            entries: LinkedHashMap::default(),
            weight: 0,
        };
        Self {
            contents: contents.into(),
            capacity,
            weigh,
            expiry: None,
        }
    }

    pub fn expiring(mut self, expiry: Expiry) -> Self {
        self.expiry = Some(expiry);
        self
    }

    pub fn get<Q: Eq + Hash + ?Sized>(&self, key: &Q) -> Option<V>
    where
        K: Borrow<Q>,
    {
        self.change(|contents, now| self.touch(contents, key, now))
    }

    pub fn insert(&self, key: K, value: V) {
        self.update(key, |_| value);
    }

    /// The value of `key`, which `make` provides if there is none. `make` runs under the lock.
    pub fn get_or_insert_with(&self, key: K, make: impl FnOnce() -> V) -> V {
        self.change(|contents, now| {
            self.touch(contents, &key, now).unwrap_or_else(|| {
                let value = make();
                self.put(contents, key, value.clone(), now);
                value
            })
        })
    }

    /// Stores what `replace` makes of the value of `key`. `replace` runs under the lock.
    pub fn update(&self, key: K, replace: impl FnOnce(Option<V>) -> V) {
        self.change(|contents, now| {
            let value = replace(self.touch(contents, &key, now));
            self.put(contents, key, value, now);
        });
    }

    pub fn remove(&self, key: &K) {
        let contents = &mut *self.contents.lock();
        contents.weight -= contents.entries.remove(key).map_or(0, |old| old.weight);
    }

    pub fn clear(&self) {
        let contents = &mut *self.contents.lock();
        contents.entries.clear();
        contents.weight = 0;
    }

    /// The keys, least recently used first. Some may have expired.
    pub fn keys(&self) -> Vec<K>
    where
        K: Clone,
    {
        self.contents.lock().entries.keys().cloned().collect()
    }

    /// Runs `work` under the lock, and then evicts what no longer fits.
    fn change<T>(&self, work: impl FnOnce(&mut Contents<K, V>, Moment) -> T) -> T {
        let now = self.expiry.map_or(Moment::EPOCH, |_| clock::now());
        let contents = &mut *self.contents.lock();
        let result = work(contents, now);
        while contents.weight > self.capacity
            && let Some((_, oldest)) = contents.entries.pop_front()
        {
            contents.weight -= oldest.weight;
        }
        result
    }

    /// Counts a use of `key`, and returns its value unless that has expired.
    fn touch<Q>(&self, contents: &mut Contents<K, V>, key: &Q, now: Moment) -> Option<V>
    where
        K: Borrow<Q>,
        Q: Eq + Hash + ?Sized,
    {
        let entry = contents.entries.to_back(key)?;
        match self.expiry {
            Some(Expiry::AfterWrite(life) | Expiry::AfterUse(life))
                if now - entry.since >= life =>
            {
                contents.weight -= contents.entries.pop_back()?.1.weight;
                return None;
            }
            Some(Expiry::AfterUse(_)) => entry.since = now,
            _ => {}
        }
        let weight = (self.weigh)(&entry.value);
        contents.weight = contents.weight - entry.weight + weight;
        entry.weight = weight;
        Some(entry.value.clone())
    }

    fn put(&self, contents: &mut Contents<K, V>, key: K, value: V, since: Moment) {
        let weight = (self.weigh)(&value);
        let entry = Entry {
            value,
            weight,
            since,
        };
        contents.weight += weight;
        contents.weight -= (contents.entries.insert(key, entry)).map_or(0, |old| old.weight);
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::sleep;

    use super::*;
    use crate::support::duration::{HOUR, MINUTE};

    #[test]
    fn the_least_recently_used_entries_make_room() {
        let cache = LruCache::weighted(10, |weight: &usize| *weight);
        for key in ['a', 'b', 'c', 'b'] {
            cache.insert(key, 3);
        }
        assert_eq!(cache.get(&'a'), Some(3));
        assert_eq!(cache.get_or_insert_with('d', || 4), 4);
        assert_eq!(cache.keys(), ['b', 'a', 'd']);
        cache.update('b', |old| old.unwrap() + 1);
        assert_eq!(cache.keys(), ['d', 'b']);

        cache.remove(&'b');
        cache.insert('e', 6);
        assert_eq!(cache.keys(), ['d', 'e']);
        cache.clear();
        cache.insert('f', 10);
        assert_eq!(cache.keys(), ['f']);
    }

    #[tokio::test(start_paused = true)]
    async fn an_entry_expires_after_its_write_or_its_last_use() {
        // The paused clock may start out behind the process's.
        sleep(HOUR).await;
        for (expiry, expected) in [
            (Expiry::AfterWrite(MINUTE), [0, 0, 2, 2, 4]),
            (Expiry::AfterUse(MINUTE), [0, 0, 0, 0, 4]),
        ] {
            let cache = LruCache::new(1).expiring(expiry);
            for (step, seconds) in [0, 59, 1, 59, 60].into_iter().enumerate() {
                sleep(Duration::from_secs(seconds)).await;
                assert_eq!(cache.get_or_insert_with((), || step), expected[step]);
            }
        }
    }
}
