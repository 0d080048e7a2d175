//! Where the node spent its time during each group of measures, according to its own metrics.

use std::collections::BTreeMap;

use prometheus_parse::{Scrape, Value};
use serde::Serialize;

use super::Group;
use crate::api::Api;
use crate::error::{Error, Result};

/// The mean times of one operation during one group, including those that only set a measure up.
#[derive(Serialize)]
pub struct Breakdown {
    pub group: Group,
    pub operation: &'static str,
    pub mean_ms: f64,
    /// The longest comes first. In a fork, the stages of a start are the mean of its children's.
    pub stages: Vec<Stage>,
}

#[derive(Serialize)]
pub struct Stage {
    pub name: String,
    pub mean_ms: f64,
}

/// This stays empty through a gateway, and with a key that may not read the metrics.
#[derive(Default, Serialize)]
pub struct Breakdowns(pub Vec<Breakdown>);

/// Seconds and counts by operation and stage. The whole operation has an empty stage.
#[derive(Default)]
struct Totals(BTreeMap<(String, String), [f64; 2]>);

impl Breakdowns {
    pub async fn record<T, E: From<Error>>(
        &mut self,
        api: &Api,
        group: Group,
        measures: impl Future<Output = std::result::Result<T, E>>,
    ) -> std::result::Result<T, E> {
        let before = Totals::read(api).await?;
        let measured = measures.await?;
        let during = Totals::read(api).await?.since(&before);
        self.0.extend(group.operations().iter().filter_map(|operation| during.breakdown(group, operation)));
        Ok(measured)
    }
}

impl Totals {
    async fn read(api: &Api) -> Result<Self> {
        Self::parse(&api.node_metrics().await?.unwrap_or_default())
    }

    fn parse(metrics: &str) -> Result<Self> {
        let mut totals = Self::default();
        for sample in Scrape::parse(metrics.lines().map(|line| Ok(line.to_owned())))?.samples {
            let column = match sample.metric.as_str() {
                "aenv_operation_seconds_sum" | "aenv_stage_seconds_sum" => 0,
                "aenv_operation_seconds_count" | "aenv_stage_seconds_count" => 1,
                _ => continue,
            };
            let [operation, stage] =
                ["operation", "stage"].map(|name| sample.labels.get(name).unwrap_or("").to_owned());
            if let Value::Untyped(value) = sample.value {
                totals.0.entry((operation, stage)).or_default()[column] = value;
            }
        }
        Ok(totals)
    }

    fn since(mut self, before: &Self) -> Self {
        for (key, [seconds, count]) in &mut self.0 {
            let [old_seconds, old_count] = before.0.get(key).copied().unwrap_or_default();
            (*seconds, *count) = (*seconds - old_seconds, *count - old_count);
        }
        self
    }

    fn breakdown(&self, group: Group, operation: &'static str) -> Option<Breakdown> {
        let own = self.0.iter().filter(|((name, _), [_, count])| name == operation && *count > 0.0);
        let mut stages =
            own.map(|((_, name), [seconds, count])| Stage { name: name.clone(), mean_ms: 1e3 * seconds / count });
        let mean_ms = stages.next().filter(|whole| whole.name.is_empty())?.mean_ms;
        let mut stages = Vec::from_iter(stages);
        stages.sort_by(|one, other| other.mean_ms.total_cmp(&one.mean_ms));
        Some(Breakdown { group, operation, mean_ms, stages })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn metrics(count: u32, [whole, vmm, guest]: [f64; 3]) -> Totals {
        let lines = |name, stage, sum| {
            let labels = format!("{{operation=\"create\"{stage}}}");
            format!("# TYPE {name} histogram\n{name}_sum{labels} {sum}\n{name}_count{labels} {count}\n")
        };
        let all = [
            lines("aenv_operation_seconds", "", whole),
            lines("aenv_stage_seconds", ",stage=\"vmm\"", vmm),
            lines("aenv_stage_seconds", ",stage=\"guest\"", guest),
        ];
        Totals::parse(&all.concat()).unwrap()
    }

    #[test]
    fn only_what_happened_in_between_counts_and_the_longest_stage_comes_first() {
        let during = metrics(5, [11.0, 3.75, 6.25]).since(&metrics(1, [10.0, 3.0, 6.0]));
        let Breakdown { mean_ms, stages, .. } = during.breakdown(Group::Create, "create").unwrap();
        let stages = Vec::from_iter(stages.iter().map(|stage| (stage.name.as_str(), stage.mean_ms)));
        assert_eq!((mean_ms, stages), (250.0, vec![("vmm", 187.5), ("guest", 62.5)]));
        assert!(during.breakdown(Group::Create, "kill").is_none());
    }
}
