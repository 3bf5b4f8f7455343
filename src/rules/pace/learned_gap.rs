//! The gap that a site's 429s have taught us. Pure: time is an argument.
//!
//! A 429 widens the gap, and its pace is remembered as one that fails. Successes narrow the gap
//! toward that pace and stop short of it. Only after a long quiet run is that memory doubted, slowly
//! at first, in case the site has eased its limit. `tests/limits.rs` judges the constants.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::support::duration::{DAY, MINUTE};
use crate::support::time::Moment;

const MAX_GAP: Duration = MINUTE;
/// What a gap of nothing widens to, and below which it is nothing again.
const MIN_WIDENED_GAP: Duration = Duration::from_millis(100);
const MIN_GAP: Duration = Duration::from_millis(1);
/// A lesson lasts this long after the last 429, however few requests there are.
const LIFETIME: Duration = DAY;
const MIN_WIDENING: f64 = 1.25;
const MAX_WIDENING: f64 = 3.0;
const WIDENING_EXPONENT: f64 = 0.75;
/// A 429 that follows another says less about the pace than the first did.
const REPEATED_429_FACTOR: f64 = 1.1;
const SAFETY_FACTOR: f64 = 1.05;
/// The part of the way to the pace that failed which one success goes.
const NARROWING_RATE: f64 = 0.02;
/// Successes before that pace is doubted: more where a 429 costs many turns.
const MIN_SUCCESSES_BEFORE_DECAY: u32 = 90;
const MAX_SUCCESSES_BEFORE_DECAY: u32 = 200;
const SUCCESSES_PER_LOST_TURN: u32 = 6;
const DECAY_STEP: f64 = 0.0003;
const MAX_DECAY: f64 = 0.05;

/// Part of a stored format.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct LearnedGap {
    #[serde(rename = "gap")]
    gap: Duration,
    #[serde(rename = "failed_gap")]
    failed_gap: Duration,
    /// The first and the last 429 of the latest run of them.
    #[serde(rename = "began")]
    first_429: Moment,
    #[serde(rename = "renewed")]
    last_429: Moment,
    /// Since then.
    #[serde(rename = "successes")]
    successes: u32,
    #[serde(rename = "trust")]
    successes_before_decay: u32,
}

impl LearnedGap {
    /// The gap after a request at `last`.
    pub fn gap(&self, last: Moment) -> Duration {
        if last < self.expires() {
            self.gap
        } else {
            Duration::ZERO
        }
    }

    pub fn expires(&self) -> Moment {
        if self.gap.is_zero() {
            Moment::EPOCH
        } else {
            self.last_429 + LIFETIME
        }
    }

    /// Takes in a 429 that was drawn at `gap`, and that closes the host for `pause`.
    pub fn widen(&mut self, now: Moment, gap: Duration, pause: Duration) {
        let is_active = now < self.expires();
        let scaled = |gap: Duration, factor| {
            gap.min(MAX_GAP)
                .mul_f64(factor)
                .clamp(MIN_WIDENED_GAP, MAX_GAP)
        };
        if is_active && self.successes == 0 {
            // The site is still counting the requests that drew the last one.
            self.gap = scaled(self.gap, MIN_WIDENING);
            self.failed_gap = self.failed_gap.min(MAX_GAP).mul_f64(REPEATED_429_FACTOR);
        } else {
            let mut factor = MAX_WIDENING;
            if is_active {
                // From one 429 to the next, the site gave about what it allows, less what the pause wasted.
                let achieved_gap = (now - self.first_429) / self.successes;
                factor = achieved_gap
                    .div_duration_f64(gap.max(MIN_GAP))
                    .powf(WIDENING_EXPONENT)
                    .clamp(MIN_WIDENING, MAX_WIDENING);
            }
            self.gap = scaled(gap, factor);
            self.failed_gap = gap;
            self.first_429 = now;
            self.successes = 0;
            let lost_turns =
                u32::try_from(pause.as_millis() / self.gap.as_millis()).unwrap_or(u32::MAX);
            self.successes_before_decay = lost_turns
                .saturating_mul(SUCCESSES_PER_LOST_TURN)
                .saturating_add(MIN_SUCCESSES_BEFORE_DECAY)
                .min(MAX_SUCCESSES_BEFORE_DECAY);
        }
        self.last_429 = now;
    }

    /// Takes in a success. `floor` is the gap that the host would have anyway.
    pub fn narrow(&mut self, base_gap: Duration) {
        if self.gap.is_zero() {
            return;
        }
        self.successes = self.successes.saturating_add(1);
        let surplus_successes = self.successes.saturating_sub(self.successes_before_decay);
        let decay = (DECAY_STEP * f64::from(surplus_successes)).min(MAX_DECAY);
        let decayed = |gap: Duration| gap.min(MAX_GAP).mul_f64(1.0 - decay);
        self.gap = decayed(self.gap);
        self.failed_gap = decayed(self.failed_gap);
        let target = self.failed_gap.mul_f64(SAFETY_FACTOR);
        let excess = self.gap.saturating_sub(target);
        self.gap = self.gap.saturating_sub(excess.mul_f64(NARROWING_RATE));
        if self.gap <= base_gap.max(MIN_GAP) {
            self.forget();
        }
    }

    pub fn forget(&mut self) {
        self.gap = Duration::ZERO;
    }

    /// Of two accounts of a lesson, the one that has seen more has the greater progress.
    pub fn progress(&self) -> (Moment, u32, bool) {
        (self.last_429, self.successes, self.gap.is_zero())
    }

    pub fn moments(&mut self) -> [&mut Moment; 2] {
        [&mut self.first_429, &mut self.last_429]
    }
}
