//! The gap that a site's 429s have taught us. Pure: time is an argument.
//!
//! A 429 widens the gap, and its pace is remembered as one that fails. Successes narrow the gap
//! toward that pace and stop short of it. Only after a long quiet run is that memory doubted, slowly
//! at first, in case the site has eased its limit. `tests/limits.rs` judges the constants.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::support::duration::{DAY, MINUTE};
use crate::support::time::Moment;

const WIDEST: Duration = MINUTE;
/// What a gap of nothing widens to, and below which it is nothing again.
const FIRST_STEP: Duration = Duration::from_millis(100);
const NARROWEST: Duration = Duration::from_millis(1);
/// A lesson lasts this long after the last 429, however few requests there are.
const LIFE: Duration = DAY;
const LEAST_WIDENING: f64 = 1.25;
const MOST_WIDENING: f64 = 3.0;
/// A 429 that follows another says less about the pace than the first did.
const REPEATED_FAILURE: f64 = 1.1;
const CLEARANCE: f64 = 1.05;
/// The part of the way to the pace that failed which one success goes.
const NARROWING: f64 = 0.02;
/// Successes before that pace is doubted: more where a 429 costs many turns.
const LEAST_TRUST: u32 = 90;
const MOST_TRUST: u32 = 200;
const TRUST_A_LOST_TURN: u32 = 6;
const DOUBT_A_SUCCESS: f64 = 0.0003;
const MOST_DOUBT: f64 = 0.05;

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
    began: Moment,
    #[serde(rename = "renewed")]
    renewed: Moment,
    /// Since then.
    #[serde(rename = "successes")]
    successes: u32,
    #[serde(rename = "trust")]
    trust: u32,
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
            self.renewed + LIFE
        }
    }

    /// Takes in a 429 that was drawn at `gap`, and that closes the host for `pause`.
    pub fn widen(&mut self, now: Moment, gap: Duration, pause: Duration) {
        let is_known = now < self.expires();
        let scaled =
            |gap: Duration, factor| gap.min(WIDEST).mul_f64(factor).clamp(FIRST_STEP, WIDEST);
        if is_known && self.successes == 0 {
            // The site is still counting the requests that drew the last one.
            self.gap = scaled(self.gap, LEAST_WIDENING);
            self.failed_gap = self.failed_gap.min(WIDEST).mul_f64(REPEATED_FAILURE);
        } else {
            let mut factor = MOST_WIDENING;
            if is_known {
                // From one 429 to the next, the site gave about what it allows, less what the pause wasted.
                let allowed = (now - self.began) / self.successes;
                factor = allowed
                    .div_duration_f64(gap.max(NARROWEST))
                    .powf(0.75)
                    .clamp(LEAST_WIDENING, MOST_WIDENING);
            }
            (self.gap, self.failed_gap, self.began, self.successes) =
                (scaled(gap, factor), gap, now, 0);
            let lost_turns =
                u32::try_from(pause.as_millis() / self.gap.as_millis()).unwrap_or(u32::MAX);
            self.trust = lost_turns
                .saturating_mul(TRUST_A_LOST_TURN)
                .saturating_add(LEAST_TRUST)
                .min(MOST_TRUST);
        }
        self.renewed = now;
    }

    /// Takes in a success. `floor` is the gap that the host would have anyway.
    pub fn narrow(&mut self, floor: Duration) {
        if self.gap.is_zero() {
            return;
        }
        self.successes = self.successes.saturating_add(1);
        let doubt = (DOUBT_A_SUCCESS * f64::from(self.successes.saturating_sub(self.trust)))
            .min(MOST_DOUBT);
        [self.gap, self.failed_gap] =
            [self.gap, self.failed_gap].map(|gap| gap.min(WIDEST).mul_f64(1.0 - doubt));
        let room = self.gap.saturating_sub(self.failed_gap.mul_f64(CLEARANCE));
        self.gap = self.gap.saturating_sub(room.mul_f64(NARROWING));
        if self.gap <= floor.max(NARROWEST) {
            self.forget();
        }
    }

    pub fn forget(&mut self) {
        self.gap = Duration::ZERO;
    }

    /// Of two accounts of a lesson, the one that has seen more has the greater progress.
    pub fn progress(&self) -> (Moment, u32, bool) {
        (self.renewed, self.successes, self.gap.is_zero())
    }

    pub fn moments(&mut self) -> [&mut Moment; 2] {
        [&mut self.began, &mut self.renewed]
    }
}
