use std::time::{Duration, Instant};

use ratatui::Terminal;
use ratatui::backend::TestBackend;
use serde_json::{from_value, json};

use super::history::{RateHistory, SwitchSample};
use super::view;

/// Samples two seconds apart, in which each port has sent these numbers of frames.
fn history(ports: usize, totals: &[u64]) -> RateHistory {
    let start = Instant::now();
    let mut samples = totals.iter().zip(0..).map(|(&frames, step)| {
        let port = |number| {
            json!({
                "name": format!("p{number}"), "state": "up", "rx_frames": frames, "rx_bytes": frames * 100,
                "socket": "/a", "settings": {}, "strategy": "copy", "workers": [],
                "direct_frames": 0, "backlog_frames": 0, "swapped": {}, "copied": {},
                "tx_frames": 0, "tx_bytes": 0, "drops": { "runt": step * 2, "over_mtu": step * 8 },
                "stats": [
                    { "name": "mirrored", "labels": { "to": "b" }, "value": frames / 1_000_000 * 2 },
                    { "name": "idle", "labels": {}, "value": 7 },
                ],
            })
        };
        let worker = json!({
            "worker": 0, "cpu": 3, "busy_seconds": step, "polling_seconds": step as f64 / 2.0, "asleep_seconds": 0,
            "queues": [],
        });
        SwitchSample {
            ports: from_value((0..ports).map(port).collect()).unwrap(),
            workers: vec![from_value(worker).unwrap()],
            taken: start + Duration::from_secs(2 * step),
        }
    });
    let mut history = RateHistory::new(samples.next().unwrap());
    for sample in samples {
        history.add(sample);
    }
    history
}

/// The lines that have text, with single spaces.
fn screen(history: &RateHistory, width: u16, height: u16, mut first_port: usize) -> Vec<String> {
    let mut terminal = Terminal::new(TestBackend::new(width, height)).unwrap();
    let frame = terminal.draw(|frame| view::draw(frame, history, &mut first_port, false)).unwrap();
    let lines = (0..height).map(|y| (0..width).map(|x| frame.buffer[(x, y)].symbol()).collect::<String>());
    lines.map(|line| line.split_whitespace().collect::<Vec<_>>().join(" ")).filter(|line| !line.is_empty()).collect()
}

#[test]
fn rates_drops_stats_and_load_come_from_the_counters_growth() {
    let expected = [
        "PORT STATE RX pps TX pps RX bit/s TX bit/s DROP/s MOSTLY TREND",
        "p0 up 2.0M 0 1.6G 0 5 over_mtu ▂█",
        "STAT RATE/s TREND",
        "p0 mirrored to=b 4 ▂█",
        "WORKER CPU BUSY POLLING TREND",
        "0 3 50% 25% ▄▄",
        "q quits RX is from the port, TX is to it",
    ];
    assert_eq!(screen(&history(1, &[0, 1_000_000, 5_000_000]), 80, 24, 0), expected);
}

#[test]
fn a_small_terminal_keeps_the_rates_and_scrolls_no_further_than_the_last_port() {
    let lines = screen(&history(9, &[0, 2000]), 34, 6, 100);
    assert_eq!(lines[..3], ["PORT RX pps TX pps DROP/s TREND", "p7 1.0k 0 5 █", "p8 1.0k 0 5 █"]);
    assert_eq!(lines[5], "q quits ↑↓ ports 8-9 of 9");
}

#[test]
fn counters_that_start_again_show_no_rate() {
    assert_eq!(screen(&history(1, &[5000, 10]), 34, 6, 0)[1], "p0 0 0 5");
}

#[test]
fn every_size_of_terminal_shows_something() {
    let history = history(3, &[0, 10, 20]);
    for (width, height) in (0..90).step_by(3).flat_map(|width| (0..6).map(move |height| (width, height))) {
        assert_eq!(screen(&history, width, height, 1).is_empty(), width == 0 || height == 0);
    }
}
