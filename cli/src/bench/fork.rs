//! Measures what a fork costs. Each round has a new parent, and all of its children get their first command at once.

use std::time::Instant;

use futures_util::future::try_join_all;
use serde::Serialize;

use super::scratch::Scratch;
use super::{Plan, Summary, command};
use crate::error::{Error, Result};

/// All times are measured from the fork request.
#[derive(Serialize)]
pub struct Forks {
    pub template: String,
    pub answer: Summary,
    pub answer_per_child: Summary,
    /// The time until a child's first result, with one sample for each child.
    pub first_result: Summary,
    /// The time until the last child's first result, divided by the number of children.
    pub first_result_per_child: Summary,
}

pub async fn run(scratch: &Scratch<'_>, plan: &Plan<'_>) -> Result<Forks> {
    let count = plan.sizes.children;
    let (mut answers, mut results, mut lasts) = (Vec::new(), Vec::new(), Vec::new());
    for _ in 0..plan.sizes.heavy_rounds {
        let parent = scratch.start(plan.fork_template).await?;
        let started = Instant::now();
        let children = scratch.fork(&parent, count).await?;
        answers.push(started.elapsed());
        let first_results = children.iter().map(async |child| {
            command(&scratch.api.envd(child)).await?;
            Ok::<_, Error>(started.elapsed())
        });
        results.extend(try_join_all(first_results).await?);
        lasts.push(started.elapsed());
        scratch.clear().await?;
    }
    let [answer_per_child, first_result_per_child] =
        [&answers, &lasts].map(|times| Summary::of(times.iter().map(|time| *time / count)));
    Ok(Forks {
        template: plan.fork_template.to_owned(),
        answer: Summary::of(answers),
        answer_per_child,
        first_result: Summary::of(results),
        first_result_per_child,
    })
}
