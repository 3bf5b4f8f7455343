//! Scripted scrapers and a scripted site around a real gate, on tokio's paused clock.

use std::sync::Arc;
use std::time::Duration;

use http::StatusCode;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, timeout};

use crate::rules::pace::retry::{AttemptEnd, Replay};
use crate::rules::pace::{DenialCause, Outcome, Purpose, QueueRequest, RobotsTiming, UrlKey};
use crate::rules::policy::SitePolicy;
use crate::rules::target::Target;
use crate::scheduler::{HostScheduler, Ticket};

pub const OK: Outcome = Outcome::Success(StatusCode::OK);

pub fn throttled(status: u16, retry_after_ms: Option<u64>) -> Outcome {
    Outcome::Throttled {
        status: StatusCode::from_u16(status).unwrap(),
        retry_after: retry_after_ms.map(Duration::from_millis),
    }
}

/// One request. All times are milliseconds.
#[derive(Debug, Clone, Default)]
pub struct Script {
    pub client: u8,
    pub url: u64,
    pub arrives: u64,
    /// How long robots.txt takes to judge it.
    pub judged_after: u64,
    pub gives_up_after: Option<u64>,
    pub dial: u64,
    pub latency: u64,
    pub streams: u64,
    /// The site's answers to its attempts; 200 once they run out.
    pub answers: Vec<Outcome>,
}

/// A line of the site's access log.
#[derive(Debug, Clone, Copy)]
pub struct Hit {
    pub request: usize,
    pub sent: u64,
    pub answered: u64,
    pub ended: u64,
    pub outcome: Outcome,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Ending {
    Answered(Outcome),
    Refused(DenialCause),
    Left,
}

#[derive(Debug, Default)]
pub struct SiteLog {
    pub hits: Vec<Hit>,
    /// For each script: how it ended, and when.
    pub endings: Vec<(Ending, u64)>,
    /// For each script: how long it spent waiting for turns.
    pub held: Vec<u64>,
}

impl SiteLog {
    /// `(request, sent)` in the order that the site saw.
    pub fn order(&self) -> Vec<(usize, u64)> {
        self.hits
            .iter()
            .map(|hit| (hit.request, hit.sent))
            .collect()
    }
}

struct World {
    scheduler: Arc<HostScheduler>,
    policy: Arc<SitePolicy>,
    start: Instant,
    record: Mutex<SiteLog>,
}

pub fn run(policy: SitePolicy, scripts: &[Script]) -> SiteLog {
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    let runtime = runtime.enable_time().start_paused(true).build().unwrap();
    runtime.block_on(async {
        sleep(Duration::from_hours(1)).await;
        let world = Arc::new(World {
            scheduler: Arc::new(HostScheduler::new(
                (&target().origin.host).into(),
                Arc::default(),
            )),
            policy: Arc::new(policy),
            start: Instant::now(),
            record: Mutex::default(),
        });
        world.record.lock().held = vec![0; scripts.len()];
        let scrapers = (scripts.iter().cloned().enumerate())
            .map(|(index, script)| tokio::spawn(scrape(world.clone(), index, script)));
        for scraper in scrapers.collect::<Vec<_>>() {
            let ending = scraper.await.unwrap();
            world.record.lock().endings.push(ending);
        }
        sleep(Duration::from_hours(1)).await;
        world.scheduler.inspect(|inner| {
            assert!(
                inner.queue.is_empty()
                    && inner.grants.decided.is_empty()
                    && inner.grants.wakers.is_empty()
            );
            assert!(
                inner.state.idle_from().is_some(),
                "a lease was never given back"
            );
        });
        assert_eq!(
            Arc::strong_count(&world.scheduler),
            1,
            "the timer outlived the queue"
        );
        std::mem::take(&mut *world.record.lock())
    })
}

fn target() -> Target {
    Target::parse("https://shop.test/").unwrap()
}

async fn scrape(world: Arc<World>, index: usize, script: Script) -> (Ending, u64) {
    pause(script.arrives).await;
    let time_limit = Duration::from_millis(script.gives_up_after.unwrap_or(1_000_000_000));
    let ending = timeout(time_limit, request(&world, index, &script)).await;
    (ending.unwrap_or(Ending::Left), world.now())
}

async fn request(world: &Arc<World>, index: usize, script: &Script) -> Ending {
    let timing = RobotsTiming {
        gap: world.policy.pace.delay,
        ..RobotsTiming::default()
    };
    let request = QueueRequest {
        fairness_key: script.client.to_string().into(),
        origin: &target().origin,
        purpose: Purpose::Page(UrlKey(script.url)),
        policy: world.policy.clone(),
        max_wait: world.policy.pace.max_wait,
        timing: (script.judged_after == 0).then_some(timing),
    };
    let mut ticket = match Ticket::join(world.scheduler.clone(), request) {
        Ok(ticket) => ticket,
        Err(denial) => return Ending::Refused(denial.cause),
    };
    let mut held_since = world.now();
    if script.judged_after > 0 {
        pause(script.judged_after).await;
        ticket.set_timing(Some(timing));
    }
    let mut answers = script.answers.iter().copied();
    let mut last = None;
    loop {
        let turn = ticket.turn().await;
        world.record.lock().held[index] += world.now() - held_since;
        let lease = match turn {
            Ok(lease) => lease,
            Err(denial) => return last.unwrap_or(Ending::Refused(denial.cause)),
        };
        lease.dial().await;
        pause(script.dial).await;
        if lease.confirm() {
            let outcome = answers.next().unwrap_or(OK);
            let (latency, streams) = (
                script.latency,
                if outcome == OK { script.streams } else { 0 },
            );
            let (sent, answered) = (world.now(), world.now() + latency);
            let ended = answered + streams;
            world.record.lock().hits.push(Hit {
                request: index,
                sent,
                answered,
                ended,
                outcome,
            });
            lease.written();
            // Like a real attempt, it outlives its client.
            let attempt = tokio::spawn(async move {
                pause(latency).await;
                lease.report(outcome.into());
                pause(streams).await;
                lease
            });
            let _lease = attempt.await.unwrap();
            if ticket
                .retry(AttemptEnd::Answered(outcome), Replay::GET)
                .is_none()
            {
                return Ending::Answered(outcome);
            }
            last = Some(Ending::Answered(outcome));
        } else {
            ticket.retry(AttemptEnd::Interrupted, Replay::GET);
        }
        held_since = world.now();
    }
}

async fn pause(millis: u64) {
    if millis > 0 {
        sleep(Duration::from_millis(millis)).await;
    }
}

impl World {
    fn now(&self) -> u64 {
        self.start.elapsed().as_millis().try_into().unwrap()
    }
}
