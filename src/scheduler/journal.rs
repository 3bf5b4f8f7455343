//! What of a host goes to disk, and when. Most requests write nothing.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::rules::pace::history::{BRIEF_GAP, History};
use crate::rules::pace::state::HostState;
use crate::rules::pace_key::Unit;
use crate::store::{Commit, Disk};
use crate::support::clock::{Moment, Shift};
use crate::support::duration::DAY;

/// A row of the store, with its moments on the wall clock.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct Row {
    #[serde(rename = "history")]
    history: History,
    #[serde(rename = "has_page_out")]
    has_page_out: bool,
}

/// All that a crash must not lose. A row is written whenever this changes.
#[derive(Debug, Default, PartialEq, Eq)]
struct Essentials {
    paused_until: Moment,
    breaker_open_until: Moment,
    lesson_expires: Moment,
    /// The last end, and whether a page is out since.
    long_gap: Option<(Moment, bool)>,
}

#[derive(Default)]
pub struct Journal {
    written: Essentials,
    commit: Option<Commit>,
}

impl Journal {
    pub fn keep_up(&mut self, disk: &Disk, unit: &Unit, state: &HostState) {
        let history = &state.history;
        let essentials = Essentials {
            paused_until: history.pause.until,
            breaker_open_until: state.breaker().open_until(),
            lesson_expires: history.lesson_expires(),
            long_gap: (history.running_gap() > BRIEF_GAP)
                .then(|| (history.last_end, state.has_page_out())),
        };
        if essentials != self.written {
            (self.written, self.commit) = (essentials, Some(write(disk, unit, state)));
        }
    }

    /// The last write, while it is on its way.
    pub fn pending(&mut self) -> Option<Commit> {
        self.commit.take_if(|commit| commit.has_settled());
        self.commit.clone()
    }

    /// Reads a row, which then counts as written.
    pub fn restore(&mut self, value: &[u8]) -> Option<History> {
        let row: Row = serde_json::from_slice(value).ok()?;
        let mut history = row.history.shifted(-Shift::to_wall());
        if row.has_page_out {
            (history.last_start, history.last_end) = (Moment::now(), Moment::now());
        }
        self.written.paused_until = history.pause.until;
        self.written.breaker_open_until = history.conduct.breaker.open_until();
        self.written.lesson_expires = history.lesson_expires();
        Some(history)
    }
}

pub fn write(disk: &Disk, unit: &Unit, state: &HostState) -> Commit {
    let row = Row {
        history: state.history.clone().shifted(Shift::to_wall()),
        has_page_out: state.has_page_out(),
    };
    // When a page that is out will end is unknown.
    let unfinished = if row.has_page_out {
        DAY
    } else {
        Duration::ZERO
    };
    let keep = state.history.keep_for(Moment::now()) + unfinished;
    disk.save_host(
        unit.to_string(),
        serde_json::to_vec(&row).unwrap_or_default(),
        keep,
    )
}
