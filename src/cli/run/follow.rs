//! Starts the scraper, and follows it to its end.

use std::io::{self, IsTerminal};
use std::time::Duration;

use jiff::Timestamp;
use serde_json::json;
use tokio_util::sync::CancellationToken;
use tracing::Level;

use super::progress::Progress;
use super::source::UpdateSource;
use super::status_line::StatusLine;
use super::tracker::Tracker;
use super::{Arguments, Front};
use crate::app::Error;
use crate::cli::{say, say_at, summary};
use crate::config::Settings;
use crate::launcher::{Capture, Gateway};
use crate::store::{self, RunFacts};
use crate::support::clock;
use crate::telemetry::log;

/// Without a terminal, progress is printed after this long. Each wait is twice the one before, up to
/// [`LONGEST_SILENCE`].
const FIRST_LINE_AFTER: Duration = Duration::from_secs(15);
const LONGEST_SILENCE: Duration = Duration::from_mins(5);

/// Runs the scraper through `gateway`, prints the summary, and returns the exit code.
pub async fn crawl(
    arguments: &Arguments,
    gateway: &Gateway,
    settings: &Settings,
    source: UpdateSource<'_>,
    front: &Front,
) -> Result<u8, Error> {
    let Arguments {
        scraper, outputs, ..
    } = arguments;
    let (started, state_dir) = (Timestamp::now(), settings.server.state_dir()?);
    let mut progress = Progress::new(arguments.expected()?, clock::now());
    let mut child = scraper.start(gateway, settings).await?;
    let capture = child.capture.clone();
    let facts = RunFacts {
        started,
        command: scraper.name(),
        was_captured: capture.is_on(),
        ..RunFacts::default()
    };
    let keep = settings.server.keep_runs;
    let mut run = FollowedRun {
        tracker: Tracker::start(facts, &state_dir, keep, outputs.clone()).await,
        capture: &capture,
        source,
    };

    if log::is_json() {
        let id = &run.tracker.record.facts.id;
        log::print_event(Level::INFO, "the run has begun", json!({ "run": id }));
    }

    let status_line = StatusLine::default();
    let has_terminal = io::stderr().is_terminal() && !log::is_json();
    let (mut last_line, mut silence) = (clock::now(), FIRST_LINE_AFTER);
    let show_progress = |tracker: &Tracker| {
        let now = clock::now();
        let text = progress.describe(now, tracker.done, tracker.pages, &tracker.record.total);
        if has_terminal {
            status_line.show(&format!("courtesy: {text}"));
        } else if now >= last_line + silence && !log::is_backed_up() {
            say(&text);
            (last_line, silence) = (now, LONGEST_SILENCE.min(silence * 2));
        }
    };
    let exited = child.wait(|| {
        status_line.clear_for_suspension();
        store::hold_transactions()
    });
    let code = run.until(exited, show_progress).await?;
    let is_outlived = child.is_outlived().await;
    drop(status_line);

    run.finish(code, is_outlived).await;
    let written = run.tracker.write_outputs().await;
    for line in summary::lines(&run.tracker.record) {
        say(&line);
    }
    let mut own_code = outputs.exit_code(code, &run.tracker.record);
    if let Err(error) = written {
        say_at(Level::ERROR, &error);
        own_code = own_code.max(1);
    }
    if is_outlived {
        front.release(own_code)?;
        run.until(child.wait_for_descendants(), |_| ()).await;
        run.finish(code, false).await;
    }
    run.tracker.close().await;
    Ok(own_code)
}

struct FollowedRun<'a> {
    source: UpdateSource<'a>,
    capture: &'a Capture,
    tracker: Tracker,
}

impl FollowedRun<'_> {
    /// Takes in updates until `end`, and calls `after_each` after each. One that is being written then
    /// is finished.
    async fn until<T>(
        &mut self,
        end: impl Future<Output = T>,
        mut after_each: impl FnMut(&Tracker),
    ) -> T {
        let ended = CancellationToken::new();
        let wait = async {
            let _cancels = ended.drop_guard_ref();
            end.await
        };
        let follow = async {
            while let Some(update) = ended.run_until_cancelled(self.source.next()).await {
                self.tracker.add(self.capture.complete(update)).await;
                after_each(&self.tracker);
            }
        };
        tokio::join!(wait, follow).0
    }

    /// Brings the record up to date. With `goes_on`, the proxy still has processes to serve.
    async fn finish(&mut self, code: u8, goes_on: bool) {
        let updates = if goes_on {
            self.source.flush().await
        } else {
            self.source.close().await
        };
        self.capture.count_failed_dials();
        for update in updates {
            self.tracker.add(self.capture.complete(update)).await;
        }
        self.tracker.finish(code, goes_on).await;
    }
}
