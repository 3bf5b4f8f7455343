use parking_lot::Condvar;
use tokio::task::{JoinHandle, yield_now};
use tokio::time::{advance, pause, resume};

use parking_lot::Mutex;

use super::*;
use crate::support::duration::HOUR;

/// A stand-in for the system's resolver. Names that start with `dead` fail, and the others resolve.
#[derive(Default)]
struct NameServer {
    asked: Mutex<Vec<String>>,
    /// While this is set, the lookups of dead names hang.
    is_silent: Mutex<bool>,
    changed: Condvar,
}

impl NameServer {
    fn answer(&self, name: &str) -> io::Result<Vec<IpAddr>> {
        self.asked.lock().push(name.into());
        if !name.starts_with("dead") {
            return Ok(vec![[127, 0, 0, 1].into()]);
        }
        self.changed
            .wait_while(&mut self.is_silent.lock(), |is_silent| *is_silent);
        Err(io::ErrorKind::NotFound.into())
    }

    fn set_silent(&self, is_silent: bool) {
        *self.is_silent.lock() = is_silent;
        self.changed.notify_all();
    }

    fn lookups(&self) -> usize {
        self.asked.lock().len()
    }

    async fn wait_for_lookups(&self, count: usize) {
        let reached = async {
            while self.lookups() < count {
                yield_now().await;
            }
        };
        timeout(MINUTE, reached).await.unwrap();
    }
}

async fn start(threads: usize) -> (Arc<Resolver>, Arc<NameServer>) {
    // The runtime's clock may start behind the one that moments are counted from.
    skip(HOUR).await;
    let server = Arc::new(NameServer::default());
    let shared = server.clone();
    (
        Resolver::new(threads, Box::new(move |name| shared.answer(name))),
        server,
    )
}

/// The clock can't stay paused, since it would run ahead whenever a lookup's thread is awaited.
async fn skip(time: Duration) {
    pause();
    advance(time).await;
    resume();
}

fn ask(resolver: &Arc<Resolver>, name: &str) -> JoinHandle<LookupResult> {
    let resolver = resolver.clone();
    let host = Host::parse(name).unwrap();
    tokio::spawn(async move { resolver.resolve(&host).await })
}

async fn has_failed(asking: JoinHandle<LookupResult>) -> bool {
    matches!(asking.await.unwrap(), Err(LookupError::Failed(_)))
}

#[tokio::test]
async fn one_lookup_serves_all_who_wait_even_if_the_first_has_left() {
    let (resolver, server) = start(4).await;
    server.set_silent(true);
    let [first, second, third] = [(); 3].map(|()| ask(&resolver, "dead.test"));
    server.wait_for_lookups(1).await;
    first.abort();
    server.set_silent(false);
    assert!(has_failed(second).await && has_failed(third).await);
    assert_eq!(server.lookups(), 1);
}

#[tokio::test]
async fn each_kind_of_result_is_remembered_for_its_own_time() {
    for (name, ttl) in [("dead.test", FAILURE_TTL), ("shop.test", SUCCESS_TTL)] {
        let (resolver, server) = start(4).await;
        for (wait, lookups) in [(Duration::ZERO, 1), (ttl / 5, 1), (ttl * 4 / 5, 2)] {
            skip(wait).await;
            assert_eq!(has_failed(ask(&resolver, name)).await, name == "dead.test");
            assert_eq!(server.lookups(), lookups, "{name} after {wait:?}");
        }
    }
}

#[tokio::test]
async fn without_a_free_thread_a_known_name_keeps_its_addresses_and_a_new_one_is_refused() {
    let (resolver, server) = start(1).await;
    let addresses = ask(&resolver, "shop.test").await.unwrap().unwrap();
    skip(SUCCESS_TTL).await;
    server.set_silent(true);
    let hanging = ask(&resolver, "dead.test");
    server.wait_for_lookups(2).await;

    pause();
    assert_eq!(ask(&resolver, "shop.test").await.unwrap(), Ok(addresses));
    assert_eq!(
        ask(&resolver, "new.test").await.unwrap(),
        Err(LookupError::Busy)
    );
    // The lookup times out, but its thread is still taken.
    assert!(has_failed(hanging).await);
    advance(MAX_RESULT_AGE).await;
    assert_eq!(
        ask(&resolver, "shop.test").await.unwrap(),
        Err(LookupError::Busy)
    );
    assert_eq!(server.lookups(), 2);

    resume();
    server.set_silent(false);
    assert!(ask(&resolver, "new.test").await.unwrap().is_ok());
}

#[tokio::test]
async fn names_that_have_failed_get_only_a_quarter_of_the_threads() {
    let (resolver, server) = start(4).await;
    for name in ["dead1.test", "dead2.test"] {
        assert!(has_failed(ask(&resolver, name)).await);
    }
    skip(FAILURE_TTL).await;
    server.set_silent(true);
    let _hanging = ask(&resolver, "dead1.test");
    server.wait_for_lookups(3).await;
    assert!(has_failed(ask(&resolver, "dead2.test")).await);
    assert!(ask(&resolver, "shop.test").await.unwrap().is_ok());
    assert_eq!(server.asked.lock()[2..], ["dead1.test", "shop.test"]);
    server.set_silent(false);
}

#[tokio::test(start_paused = true)]
async fn past_the_limit_on_waiting_names_another_is_refused_at_once() {
    let resolver = Resolver::new(0, Box::new(|_| Ok(Vec::new())));
    for index in 0..MAX_PENDING {
        ask(&resolver, &format!("{index}.shop.test"));
    }
    tokio::time::sleep(THREAD_TIMEOUT / 5).await;
    let one_more = timeout(THREAD_TIMEOUT / 5, ask(&resolver, "shop.test")).await;
    assert_eq!(one_more.unwrap().unwrap(), Err(LookupError::Busy));
    tokio::time::sleep(THREAD_TIMEOUT).await;
    assert_eq!(resolver.pending.count(), 0);
}

#[tokio::test]
async fn the_results_that_are_remembered_are_bounded_by_their_addresses() {
    let addresses = vec![IpAddr::from([127, 0, 0, 1]); 1000 * ADDRESSES_A_RESULT - 1];
    let resolver = Resolver::new(1, Box::new(move |_| Ok(addresses.clone())));
    for index in 0..MAX_RESULTS / 1000 + 10 {
        ask(&resolver, &format!("{index}.shop.test"))
            .await
            .unwrap()
            .unwrap();
    }
    assert_eq!(resolver.past.keys().len(), MAX_RESULTS / 1000);
}
