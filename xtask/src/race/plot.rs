//! A race's results, as a bar chart in SVG.

use anyhow::Result;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

const SIZE: (u32, u32) = (820, 380);
/// The background is left clear, so text has the grey that contrasts equally with white and with near black.
const INK: RGBColor = RGBColor(0x76, 0x7d, 0x86);
/// From Okabe and Ito's palette, which colour-blind readers can tell apart.
const COLOURS: [RGBColor; 6] = [
    RGBColor(0xe6, 0x9f, 0x00),
    RGBColor(0xcc, 0x79, 0xa7),
    RGBColor(0x00, 0x72, 0xb2),
    RGBColor(0x00, 0x9e, 0x73),
    RGBColor(0x56, 0xb4, 0xe9),
    RGBColor(0xd5, 0x5e, 0x00),
];
/// How much of a frame size's share of the axis its bars fill.
const GROUP_WIDTH: f64 = 0.8;

/// `rates` is by size and contender. Each size has its own scale, since rates differ a hundredfold between sizes.
pub fn draw(title: &str, contenders: &[String], sizes: &[u16], rates: &[Vec<f64>]) -> Result<String> {
    let mut svg = String::new();
    let page = SVGBackend::with_string(&mut svg, SIZE).into_drawing_area();
    let text = |size: u32, across, down| ("sans-serif", size).into_font().color(&INK).pos(Pos::new(across, down));
    let chart = (ChartBuilder::on(&page).margin(12).margin_top(76).margin_bottom(34))
        .build_cartesian_2d(0.0..sizes.len() as f64, 0.0..1.08)?;
    let at = |x: f64, y: f64| chart.backend_coord(&(x, y));
    page.draw_text(title, &text(21, HPos::Left, VPos::Top), (12, 8))?;

    let mut legend_x = 12;
    let bar_width = GROUP_WIDTH / contenders.len() as f64;
    let figure_size = if contenders.len() * sizes.len() > 18 { 12 } else { 17 };
    for (column, name) in contenders.iter().enumerate() {
        // The floor is a yardstick and no switch, so it stays in the background.
        let fill = if name == "floor" { INK.mix(0.45).filled() } else { COLOURS[column % COLOURS.len()].filled() };
        let label = label_of(name);
        page.draw(&Rectangle::new([(legend_x, 42), (legend_x + 14, 56)], fill))?;
        page.draw_text(&label, &text(18, HPos::Left, VPos::Center), (legend_x + 20, 49))?;
        legend_x += 44 + 8 * label.chars().count() as i32;

        for (row, rate) in rates.iter().map(|row| row[column]).enumerate() {
            let left = row as f64 + (1.0 - GROUP_WIDTH) / 2.0 + column as f64 * bar_width;
            let height = rate / rates[row].iter().copied().fold(f64::EPSILON, f64::max);
            page.draw(&Rectangle::new([at(left + 0.04 * bar_width, height), at(left + 0.96 * bar_width, 0.0)], fill))?;
            let (x, y) = at(left + bar_width / 2.0, height);
            let figure = if rate < 10.0 { format!("{rate:.2}") } else { format!("{rate:.1}") };
            page.draw_text(&figure, &text(figure_size, HPos::Center, VPos::Bottom), (x, y - 3))?;
        }
    }
    page.draw(&PathElement::new([at(0.0, 0.0), at(sizes.len() as f64, 0.0)], INK))?;
    for (row, size) in sizes.iter().enumerate() {
        let (x, y) = at(row as f64 + 0.5, 0.0);
        page.draw_text(&format!("{size}-byte frames"), &text(18, HPos::Center, VPos::Top), (x, y + 10))?;
    }
    page.present()?;
    drop((chart, page));
    Ok(svg)
}

fn label_of(contender: &str) -> String {
    match contender {
        "dpdk" => "DPDK".to_owned(),
        "ovs" => "Open vSwitch".to_owned(),
        "floor" => "floor (a bare copy loop)".to_owned(),
        strategy => format!("vuswitch {strategy}"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn heights_of_bars(svg: &str, colour: &str) -> Vec<f64> {
        let height = |line: &str| line.split("height=\"").nth(1)?.split('"').next()?.parse().ok();
        let rectangles = svg.lines().filter(|line| line.starts_with("<rect") && line.contains(colour));
        // The first is the legend's.
        rectangles.skip(1).filter_map(height).collect()
    }

    #[test]
    fn each_rate_is_a_labelled_bar_in_proportion_to_the_others_of_its_size() {
        let contenders = ["dpdk", "copy"].map(String::from);
        let svg = draw("Mpps", &contenders, &[64, 1514], &[vec![10.0, 20.0], vec![2.5, 10.0]]).unwrap();
        let heights = [heights_of_bars(&svg, "#E69F00"), heights_of_bars(&svg, "#CC79A7")].concat();
        let in_eighths: Vec<_> = heights.iter().map(|height| (8.0 * height / heights[2]).round()).collect();
        assert_eq!(in_eighths, [4.0, 2.0, 8.0, 8.0]);
        for words in ["DPDK", "vuswitch copy", "1514-byte frames", "20.0", "2.50"] {
            assert!(svg.lines().any(|line| line == words), "{words} is missing from {svg}");
        }
    }
}
