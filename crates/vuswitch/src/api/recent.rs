//! Tells drops that are news from those that are history.

use std::collections::BTreeMap;
use std::time::Duration;

use vuswitch_core::PortReport;

pub const AGEING_PERIOD: Duration = Duration::from_secs(60);

/// News is at most two periods old, and came after the port's keys last changed and its guest connected.
#[derive(Default)]
pub struct RecentDrops {
    marks: [BTreeMap<String, u64>; 2],
}

impl RecentDrops {
    pub fn start_over(&mut self, report: &PortReport) {
        self.marks = [report.drops(), report.drops()];
    }

    /// Call once a period.
    pub fn age(&mut self, report: &PortReport) {
        self.marks = [std::mem::take(&mut self.marks[1]), report.drops()];
    }

    pub fn count(&self, report: &PortReport, reason: &str) -> u64 {
        let history = self.marks[0].get(reason).max(report.drops_before_connection.get(reason));
        report.drops().get(reason).map_or(0, |frames| frames.saturating_sub(*history.unwrap_or(&0)))
    }
}
