//! Selects and runs the lints and tests, and ends each run with a summary of all that did not pass.
//!
//! Three scripts start this program in the repository's root: `.ci/check`, `integration-tests/run.sh`, and on a test
//! node `integration-tests/suite.sh`. Every process of a run appends to one file of [`results`], from which the
//! outermost process makes the [`summary`].

mod expected;
mod group;
mod jobs;
mod lints;
mod output;
mod plan;
mod results;
mod selection;
mod suite;
mod summary;
mod unit;

use std::process::ExitCode;

use results::Results;
use summary::Summary;

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

fn main() -> ExitCode {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    match run(&arguments.iter().map(String::as_str).collect::<Vec<_>>()) {
        Ok(true) => ExitCode::SUCCESS,
        Ok(false) => ExitCode::FAILURE,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}

/// Returns whether the run succeeded.
fn run(arguments: &[&str]) -> Result<bool> {
    let root = std::env::current_dir()?;
    match arguments {
        ["check", names @ ..] => run_plan(&plan::check(names)?, &root.join("target/check-results")),
        ["test", names @ ..] => run_plan(&plan::test(names)?, &root.join("target/test-results")),
        ["suite", names @ ..] => {
            let parts = selection::parts(names)?;
            if let Some((results, parent)) = group::inherited() {
                return suite::run(&results, Some(&parent), &parts);
            }
            // The suite runs as root, which should leave no folder in the checkout.
            let folder = xshell::Shell::new()?.create_temp_dir()?;
            let results = Results::create(folder.path())?;
            suite::run(&results, None, &parts)?;
            summarize(&results)
        }
        _ => Err("usage: xtask check|test|suite [NAME...]".into()),
    }
}

fn run_plan(plan: &plan::Plan, folder: &std::path::Path) -> Result<bool> {
    let results = Results::create(folder)?;
    jobs::run(plan, &results)?;
    println!("\nEach group's log and each test's result are in {}.", folder.display());
    summarize(&results)
}

fn summarize(results: &Results) -> Result<bool> {
    let records = results.read()?;
    let summary = Summary::new(&records);
    print!("{summary}");
    Ok(summary.is_success())
}
