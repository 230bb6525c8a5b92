//! How much may be on its way to a guest, by Reno's rules.
//!
//! smoltcp's own controllers grow with each acknowledgement, and a guest acknowledges 64 KiB at a time. This one counts
//! bytes (RFC 3465), and works by limiting what is read from the host.
//!
//! smoltcp repairs one loss after three duplicate acknowledgements, which Linux seldom sends, and waits for its timer
//! otherwise. The switch keeps frames in order, so here a single selective acknowledgement proves a loss.

const SEGMENT: usize = 1460;
const INITIAL: usize = 64 << 10;
/// Enough segments that a later one tells of a loss, which spares a timeout.
const LEAST: usize = 16 << 10;

/// Whether one sequence number comes before another.
pub fn is_before(first: u32, second: u32) -> bool {
    (first.wrapping_sub(second) as i32) < 0
}

pub struct SendWindow {
    pub size: usize,
    /// The longest that the guest takes.
    pub segment_size: u16,
    threshold: usize,
    largest: usize,
    sent_to: Option<u32>,
    /// Losses before this number have been answered already.
    recovers_to: Option<u32>,
    /// How many of the next segments may be sent as after a timeout. The first may be smoltcp's own repair.
    forced_timeouts: u8,
}

impl SendWindow {
    pub fn new(largest: usize) -> Self {
        Self {
            size: INITIAL.min(largest),
            segment_size: 536,
            threshold: largest,
            largest,
            sent_to: None,
            recovers_to: None,
            forced_timeouts: 0,
        }
    }

    pub fn acknowledged(&mut self, bytes: usize) {
        let growth = if self.size < self.threshold { bytes } else { SEGMENT * bytes / self.size };
        self.size = self.largest.min(self.size + growth);
    }

    /// The guest has all before `number`, and any bytes beyond a gap end at `beyond_gap`.
    pub fn reported(&mut self, number: u32, beyond_gap: Option<u32>) {
        self.recovers_to.take_if(|&mut recovers_to| !is_before(number, recovers_to));
        // What was sent after a repair shows that the repair was lost too.
        let is_news = |end| self.recovers_to.is_none_or(|recovers_to| is_before(recovers_to, end));
        if beyond_gap.is_some_and(is_news) {
            self.halve();
            self.forced_timeouts = 2;
        }
    }

    /// Whether all that is not acknowledged is to be sent again now.
    pub fn take_timeout(&mut self) -> bool {
        let is_due = self.forced_timeouts > 0;
        self.forced_timeouts -= u8::from(is_due);
        is_due
    }

    pub fn sent(&mut self, number: u32, len: usize) {
        let end = number.wrapping_add(len as u32);
        let sent_to = *self.sent_to.get_or_insert(number);
        // A single byte may be a probe or a keep-alive.
        if len > 1 && is_before(number, sent_to) && self.recovers_to.is_none() {
            self.halve();
        }
        if len > self.segment_size.into() {
            self.forced_timeouts = 0;
        }
        if is_before(sent_to, end) {
            self.sent_to = Some(end);
        }
    }

    fn halve(&mut self) {
        self.threshold = LEAST.max(self.size / 2);
        self.size = self.threshold;
        self.recovers_to = self.sent_to;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_doubles_each_round_and_is_halved_once_for_the_losses_of_one_flight() {
        let mut window = SendWindow::new(1 << 20);
        window.acknowledged(INITIAL);
        assert_eq!(window.size, 2 * INITIAL);
        let start = u32::MAX - 1000;
        window.sent(start, 2 * INITIAL);
        window.sent(start, SEGMENT);
        window.sent(start.wrapping_add(5000), SEGMENT);
        assert_eq!(window.size, INITIAL);
        window.acknowledged(INITIAL);
        assert_eq!(window.size, INITIAL + SEGMENT);
    }
}
