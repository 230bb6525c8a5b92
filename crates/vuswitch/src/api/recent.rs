//! Tells drops that are news from those that are history.

use std::time::Duration;

use vuswitch_core::{Drops, PortReport, Traffic};

pub const AGEING_PERIOD: Duration = Duration::from_secs(60);

/// News is at most two periods old, and came after the port's keys last changed and its guest connected.
#[derive(Default)]
pub struct RecentDrops {
    marks: [Traffic; 2],
}

pub fn both_ways(report: &PortReport) -> Traffic {
    let mut both = report.ingress;
    both.add(&report.egress);
    both
}

impl RecentDrops {
    pub fn start_over(&mut self, report: &PortReport) {
        self.marks = [both_ways(report); 2];
    }

    /// Call once a period.
    pub fn age(&mut self, report: &PortReport) {
        self.marks = [self.marks[1], both_ways(report)];
    }

    pub fn drops(&self, report: &PortReport) -> Drops {
        let [mut before_connection, egress] = report.before_connection;
        before_connection.add(&egress);
        let of_connection = both_ways(report).since(&before_connection).drops;
        let mut drops = Drops::default();
        for (reason, frames) in both_ways(report).since(&self.marks[0]).drops.iter() {
            drops.add(reason, frames.min(of_connection.get(reason)));
        }
        drops
    }
}
