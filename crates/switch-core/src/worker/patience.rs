//! How long an empty queue is polled before the worker waits for its kick.
//!
//! Polling saves a kick and a wake-up, so it is worth only a few times their cost. Each queue learns how soon its
//! frames come after its last ones, and how soon after its guest is interrupted, and is polled no longer than that.

use std::time::Duration;

use crate::Tick;

/// How long workers poll a queue that is empty.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Polling {
    /// As long as the queue's frames have lately taken to come, and at most 40 µs.
    #[default]
    Adaptive,
    /// This long after each frame from its guest, and after each interrupt to it.
    For(Duration),
    /// They never sleep while a guest is connected.
    Always,
}

/// A few times what a kick and a wake-up cost.
const LONGEST: Duration = Duration::from_micros(40);
/// Less than this is not worth a look.
const SHORTEST: Duration = Duration::from_micros(1);

/// What may lead to a queue's next frame.
#[derive(Clone, Copy, Default)]
pub(super) enum Stimulus {
    #[default]
    Frame,
    Interrupt,
}

#[derive(Default)]
pub(super) struct Patience {
    last: Stimulus,
    since: Tick,
    /// By `Stimulus`.
    learned: [Duration; 2],
}

impl Patience {
    #[inline]
    pub fn start(&mut self, stimulus: Stimulus, now: Tick) {
        self.last = stimulus;
        self.since = now;
    }

    /// For a frame that has come after the queue was found empty, whether it was polled or has kicked.
    #[inline]
    pub fn reward(&mut self, now: Tick) {
        let waited = now - self.since;
        if waited <= LONGEST {
            let learned = &mut self.learned[self.last as usize];
            *learned = (*learned - *learned / 16).max(LONGEST.min(waited * 2));
        }
    }

    /// For a queue that was polled in vain.
    pub fn disappoint(&mut self) {
        let learned = &mut self.learned[self.last as usize];
        *learned = if *learned < SHORTEST { Duration::ZERO } else { *learned / 2 };
    }

    #[inline]
    pub fn is_over(&self, polling: Polling, now: Tick) -> bool {
        match polling {
            Polling::Adaptive => now - self.since >= self.learned[self.last as usize],
            Polling::For(time) => now - self.since >= time,
            Polling::Always => false,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Plays frames that come so many microseconds after their stimuli, and returns how long each was polled for.
    fn polled_for(polling: Polling, frames: impl IntoIterator<Item = (Stimulus, u64)>) -> Vec<u64> {
        let mut patience = Patience::default();
        let at = |micros| Tick(micros * 1000);
        let play = |(stimulus, wait)| {
            patience.start(stimulus, at(0));
            let end = (0..wait).find(|&micros| patience.is_over(polling, at(micros)));
            if end.is_some() {
                patience.disappoint();
            }
            patience.reward(at(wait));
            end.unwrap_or(wait)
        };
        frames.into_iter().map(play).collect()
    }

    #[test]
    fn answers_that_come_soon_are_polled_for_and_requests_that_come_late_are_not() {
        let exchange = [(Stimulus::Interrupt, 12), (Stimulus::Frame, 100)];
        assert_eq!(polled_for(Polling::Adaptive, exchange.repeat(3)), [0, 0, 12, 0, 12, 0]);
    }

    #[test]
    fn a_queue_that_slows_down_soon_costs_no_polling() {
        let frames = [30, 30].into_iter().chain([1000; 9]).map(|wait| (Stimulus::Frame, wait));
        assert_eq!(polled_for(Polling::Adaptive, frames), [0, 30, 40, 20, 10, 5, 3, 2, 1, 0, 0]);
    }

    #[test]
    fn a_time_that_was_given_holds_whatever_the_pace() {
        let frames = [5, 1000, 1000, 150].map(|wait| (Stimulus::Frame, wait));
        assert_eq!(polled_for(Polling::For(Duration::from_micros(200)), frames), [5, 200, 200, 150]);
        assert_eq!(polled_for(Polling::Always, frames), [5, 1000, 1000, 150]);
    }
}
