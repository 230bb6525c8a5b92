//! A race's results, as Markdown.

use std::fmt;

use super::options::{GuestKind, PROBE_SIZE, RaceOptions};

/// The floor's rate with blast, in Mpps, is about 20 to 25 on cores that share no cache and over 50 on cores that do.
const NEAR_FROM: f64 = 40.0;

pub struct RaceResults<'a> {
    options: &'a RaceOptions,
    /// Mpps by size, contender and round.
    pub rates: Vec<Vec<Vec<f64>>>,
    /// The floor's Mpps before each turn of the field.
    pub probes: Vec<f64>,
}

impl<'a> RaceResults<'a> {
    pub fn new(options: &'a RaceOptions) -> Self {
        let rates = vec![vec![Vec::new(); options.contenders.len()]; options.sizes.len()];
        Self { options, rates, probes: Vec::new() }
    }

    /// The median rates, as SVG.
    pub fn plot(&self) -> anyhow::Result<String> {
        let RaceOptions { contenders, sizes, guest, .. } = self.options;
        let in_gigabits = |(&size, row): (&u16, &Vec<Vec<f64>>)| {
            row.iter().map(|rates| median(rates.clone()) * f64::from(size) * 8e-3).collect()
        };
        let medians: Vec<_> = sizes.iter().zip(&self.rates).map(in_gigabits).collect();
        let guest = clap::ValueEnum::to_possible_value(guest).expect("every guest has a name");
        let title = format!("Gigabits a second through one core (guest: {})", guest.get_name());
        super::plot::draw(&title, contenders, sizes, &medians)
    }
}

impl fmt::Display for RaceResults<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let RaceOptions { contenders, sizes, rounds, guest, window, virtio, .. } = self.options;
        writeln!(f, "| frame | contender | Mpps | Gbit/s | range | ÷ {} |", contenders[0])?;
        writeln!(f, "|---:|---|---:|---:|---:|---:|")?;
        for (size, row) in sizes.iter().zip(&self.rates) {
            for (name, rates) in contenders.iter().zip(row) {
                let rate = median(rates.clone());
                let ratio = paired_ratio(rates, &row[0]);
                let gigabits = rate * f64::from(*size) * 8e-3;
                writeln!(f, "| {size} B | `{name}` | {rate:.3} | {gigabits:.1} | {} | {ratio:.2} |", range(rates))?;
            }
        }
        match guest {
            GuestKind::Kernel => write!(f, "\nGuest: kernel, window {window}.")?,
            GuestKind::KernelTouch => write!(f, "\nGuest: kernel-touch, window {window}.")?,
            GuestKind::Blast => write!(f, "\nGuest: blast, window {window}.")?,
            GuestKind::Paged => write!(f, "\nGuest: paged, batches of {window}.")?,
            GuestKind::Testpmd => write!(f, "\nGuest: testpmd, `{virtio}`.")?,
        }
        if let Some(race) = self.options.host.and_then(|race| clap::ValueEnum::to_possible_value(&race)) {
            write!(f, " Each frame leaves by one {} port and returns by another.", race.get_name())?;
        }
        writeln!(f, " Rounds: {rounds}. A ratio is the median of the rounds' own ratios.")?;
        let distance = distance(&self.probes);
        let floor = range(&self.probes);
        writeln!(f, "Cores: {distance}; with blast, the floor passed {floor} Mpps at {PROBE_SIZE} B.")
    }
}

fn distance(probes: &[f64]) -> String {
    match probes.iter().filter(|&&rate| rate >= NEAR_FROM).count() {
        0 => "far".to_owned(),
        near if near == probes.len() => "near".to_owned(),
        near => format!("near in {near} of {} turns, otherwise far", probes.len()),
    }
}

/// Each round is compared with itself, which cancels the machine's changes of pace.
pub fn paired_ratio(ours: &[f64], theirs: &[f64]) -> f64 {
    median(ours.iter().zip(theirs).map(|(ours, theirs)| ours / theirs).filter(|ratio| ratio.is_finite()).collect())
}

pub fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    match values.len() {
        0 => f64::NAN,
        count => f64::midpoint(values[(count - 1) / 2], values[count / 2]),
    }
}

pub fn range(values: &[f64]) -> String {
    let extreme = |pick: fn(f64, f64) -> f64| values.iter().copied().reduce(pick).unwrap_or(f64::NAN);
    format!("{:.2} to {:.2}", extreme(f64::min), extreme(f64::max))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_ratio_compares_each_round_with_itself() {
        // The ratio of the two medians would be 3.
        assert_eq!(paired_ratio(&[2.0, 6.0, 20.0], &[1.0, 2.0, 10.0]), 2.0);
    }

    #[test]
    fn a_round_in_which_the_baseline_moved_nothing_gives_no_ratio() {
        assert_eq!(paired_ratio(&[2.0, 4.0, 9.0], &[1.0, 1.0, 0.0]), 3.0);
        assert!(paired_ratio(&[2.0], &[0.0]).is_nan());
    }

    #[test]
    fn cores_that_moved_during_the_race_are_reported_as_both() {
        assert_eq!(distance(&[55.0, 70.0]), "near");
        assert_eq!(distance(&[20.0, 26.0]), "far");
        assert_eq!(distance(&[20.0, 60.0, 61.0]), "near in 2 of 3 turns, otherwise far");
    }
}
