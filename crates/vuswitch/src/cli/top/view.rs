//! Draws the history, in as many columns as fit.

use std::collections::VecDeque;

use ratatui::Frame;
use ratatui::layout::{Constraint, Layout, Rect};
use ratatui::style::Stylize;
use ratatui::text::Line;
use ratatui::widgets::{Row, Table};

use super::history::{PortRates, RateHistory, SwitchSample, WorkerLoad};

const BARS: [char; 9] = [' ', '▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];
const SHORTEST_TREND: u16 = 6;

/// A title, and a rank: a narrow terminal loses the highest ranks first.
type Column = (&'static str, u8);

const PORT_COLUMNS: [Column; 8] = [
    ("PORT", 0),
    ("STATE    ", 1),
    ("RX pps", 0),
    ("TX pps", 0),
    ("RX bit/s", 3),
    ("TX bit/s", 3),
    ("DROP/s", 0),
    ("MOSTLY          ", 2),
];
const STAT_COLUMNS: [Column; 2] = [("STAT", 0), ("RATE/s", 0)];
const WORKER_COLUMNS: [Column; 4] = [("WORKER", 0), ("CPU", 1), ("BUSY", 0), ("POLLING", 1)];

struct TrendRow<'a, const N: usize> {
    cells: [String; N],
    trend: &'a VecDeque<f64>,
    /// The value of a full bar, if it is not the highest in sight.
    full: Option<f64>,
    is_troubled: bool,
}

/// Also brings `first_port` back into range.
pub fn draw(frame: &mut Frame, history: &RateHistory, first_port: &mut usize, is_stale: bool) {
    let SwitchSample { ports, workers, .. } = &history.latest;
    let worker_lines = (workers.len() as u16 + 1).min((frame.area().height / 3).max(2));
    let mut stat_rows = growing_stats(history);
    stat_rows.truncate(usize::from(frame.area().height / 4));
    let stat_lines = if stat_rows.is_empty() { 0 } else { stat_rows.len() as u16 + 1 };
    let below_ports = [stat_lines, worker_lines, 1].map(Constraint::Length);
    let [port_area, stat_area, worker_area, footer] =
        Layout::vertical([Constraint::Fill(1)].into_iter().chain(below_ports)).areas(frame.area());
    let room = usize::from(port_area.height.saturating_sub(1));
    *first_port = (*first_port).min(ports.len().saturating_sub(room));

    let no_rates = PortRates::default();
    let port_entries = ports.iter().skip(*first_port).take(room).map(|port| {
        let it = history.rates.get(&port.name).unwrap_or(&no_rates);
        let [rx, tx, rx_bits, tx_bits, drops] =
            [it.rx_frames, it.tx_frames, it.rx_bits, it.tx_bits, it.drops].map(amount);
        let [rx_bits, tx_bits] = [rx_bits, tx_bits].map(|bits| format!("{bits:>8}"));
        let cells = [port.name.clone(), port.state.clone(), rx, tx, rx_bits, tx_bits, drops, it.commonest_drop.clone()];
        TrendRow { cells, trend: &it.trend, full: None, is_troubled: it.drops > 0.0 || port.state == "faulted" }
    });
    table(frame, port_area, PORT_COLUMNS, port_entries.collect());
    table(frame, stat_area, STAT_COLUMNS, stat_rows);

    let no_load = WorkerLoad::default();
    let worker_entries = workers.iter().map(|worker| {
        let it = history.loads.get(&worker.worker).unwrap_or(&no_load);
        let busy = format!("{:3.0}%", it.busy * 100.0);
        let polling = format!("{:6.0}%", it.polling * 100.0);
        let cells = [worker.worker.to_string(), format!("{:3}", worker.cpu), busy, polling];
        TrendRow { cells, trend: &it.trend, full: Some(1.0), is_troubled: false }
    });
    table(frame, worker_area, WORKER_COLUMNS, worker_entries.collect());

    let status = match ports.len() {
        _ if is_stale => "the switch is not answering".to_owned(),
        0 => "no ports".to_owned(),
        count if count > room => format!("↑↓ ports {}-{} of {count}", *first_port + 1, *first_port + room),
        _ => "RX is from the port, TX is to it".to_owned(),
    };
    frame.render_widget(Line::from(format!("q quits  {status}")).dim(), footer);
}

/// The fastest first.
fn growing_stats(history: &RateHistory) -> Vec<TrendRow<'_, 2>> {
    let mut stats = Vec::new();
    for (port, rates) in &history.rates {
        let latest = rates.stats.iter().filter_map(|(title, trend)| Some((*trend.back()?, title, trend)));
        stats.extend(
            latest.filter(|it| it.0 > 0.0).map(|(rate, title, trend)| (rate, format!("{port} {title}"), trend)),
        );
    }
    stats.sort_by(|a, b| b.0.total_cmp(&a.0).then_with(|| a.1.cmp(&b.1)));
    let row = |(rate, title, trend)| TrendRow { cells: [title, amount(rate)], trend, full: None, is_troubled: false };
    stats.into_iter().map(row).collect()
}

/// The first column grows with its text, and the trend takes what is left.
fn table<const N: usize>(frame: &mut Frame, area: Rect, columns: [Column; N], entries: Vec<TrendRow<N>>) {
    let mut widths = columns.map(|(title, _)| title.len() as u16);
    let longest = entries.iter().map(|entry| Line::raw(&entry.cells[0]).width()).max().unwrap_or(0);
    widths[0] = widths[0].max(longest.min(usize::from(area.width) / N.min(3)) as u16);
    let up_to = |rank: u8| (0..N).filter(move |&column| columns[column].1 <= rank);
    let needs = |rank: u8| up_to(rank).map(|column| widths[column] + 1).sum::<u16>();
    let rank = (1..=3).rev().find(|&rank| needs(rank) + SHORTEST_TREND <= area.width).unwrap_or(0);
    let trend_width = area.width.saturating_sub(needs(rank));

    let rows = entries.iter().map(|entry| {
        let trend = sparkline(entry.trend, trend_width.into(), entry.full);
        let row = Row::new(up_to(rank).map(|column| entry.cells[column].clone()).chain([trend]));
        if entry.is_troubled { row.red() } else { row }
    });
    let header = Row::new(up_to(rank).map(|column| columns[column].0).chain(["TREND"])).reversed();
    let widths = up_to(rank).map(|column| widths[column]).chain(Some(trend_width).filter(|&width| width > 0));
    frame.render_widget(Table::new(rows, widths).header(header), area);
}

/// The newest value is on the right. Anything above zero shows.
fn sparkline(trend: &VecDeque<f64>, width: usize, full: Option<f64>) -> String {
    let values = trend.iter().skip(trend.len().saturating_sub(width));
    let full = full.unwrap_or_else(|| values.clone().fold(f64::MIN_POSITIVE, |most, &value| most.max(value)));
    let bars: String = values.map(|value| BARS[((value / full * 8.0).ceil() as usize).min(8)]).collect();
    format!("{bars:>width$}")
}

/// Six characters.
fn amount(value: f64) -> String {
    let units = [(1e12, 'T'), (1e9, 'G'), (1e6, 'M'), (1e3, 'k')];
    match units.into_iter().find(|(size, _)| value >= size * 0.9995) {
        Some((size, unit)) => format!("{:5.1}{unit}", value / size),
        None => format!("{value:6.0}"),
    }
}
