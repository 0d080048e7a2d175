//! Named results, each perhaps with a target.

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
    target: Option<Target>,
}

#[derive(Default, Serialize)]
pub struct Figures(Vec<Figure>);

impl Figures {
    /// Tells of it at once, as a run takes long.
    pub fn add(&mut self, name: impl Into<String>, value: f64, target: impl Into<Option<Target>>) {
        let figure = Figure { name: name.into(), value, target: target.into() };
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
        format!("  {:72}{:>10.2}{target}", self.name, self.value)
    }
}

pub fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}
