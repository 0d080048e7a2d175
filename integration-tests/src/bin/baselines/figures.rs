//! Named results, each perhaps with a target.

use std::time::Duration;

use serde::Serialize;

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Target {
    AtMost(f64),
    AtLeast(f64),
}

#[derive(Serialize)]
struct Figure {
    name: String,
    value: f64,
    /// The median of all possible samples is in this range with a confidence of at least 95%.
    interval: Option<[f64; 2]>,
    target: Option<Target>,
}

#[derive(Default, Serialize)]
pub struct Figures(Vec<Figure>);

impl Figures {
    /// Tells of it at once, as a run takes long.
    pub fn add(&mut self, name: impl Into<String>, value: f64, target: impl Into<Option<Target>>) {
        self.push(Figure { name: name.into(), value, interval: None, target: target.into() });
    }

    /// Adds the median of the ratios between samples that were taken in turns.
    pub fn add_ratio(&mut self, name: impl Into<String>, of: &[Duration], to: &[Duration], target: Option<Target>) {
        let mut ratios = Vec::from_iter(of.iter().zip(to).map(|(one, other)| one.div_duration_f64(*other)));
        ratios.sort_by(f64::total_cmp);
        let interval = rank_of_interval(ratios.len()).map(|rank| [ratios[rank], ratios[ratios.len() - 1 - rank]]);
        self.push(Figure { name: name.into(), value: median(ratios), interval, target });
    }

    fn push(&mut self, figure: Figure) {
        eprintln!("{}", figure.line());
        self.0.push(figure);
    }

    pub fn print(&self) {
        self.0.iter().for_each(|figure| println!("{}", figure.line()));
    }
}

impl Figure {
    fn line(&self) -> String {
        let verdict = |is_met| if is_met { "" } else { ", MISSED" };
        let target = match self.target {
            Some(Target::AtMost(most)) => format!("  at most {most}{}", verdict(self.value <= most)),
            Some(Target::AtLeast(least)) => format!("  at least {least}{}", verdict(self.value >= least)),
            None => String::new(),
        };
        let interval = self.interval.map(|[low, high]| format!(" ({low:.2} to {high:.2})")).unwrap_or_default();
        format!("  {:72}{:>10.2}{interval}{target}", self.name, self.value)
    }
}

/// How many sorted samples the interval leaves out at each end. Each sample is below the true median with a chance of
/// one half, so their number is binomial. Fewer than six samples give no interval.
fn rank_of_interval(count: usize) -> Option<usize> {
    let (mut chance, mut sum) = (0.5_f64.powi(count as i32), 0.0);
    let is_unlikely = |below: &usize| {
        sum += chance;
        chance *= (count - below) as f64 / (below + 1) as f64;
        sum <= 0.025
    };
    (0..count).take_while(is_unlikely).last()
}

pub fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}
