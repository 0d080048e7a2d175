//! Shows progress on standard error. A terminal gets bars, and any other output gets a line for each change of phase.

use std::collections::HashMap;
use std::io::{self, Write};
use std::time::Duration;

use aenv_cli::table::bytes;
use indicatif::{MultiProgress, ProgressBar, ProgressFinish, ProgressStyle};

const BAR: &str = "{prefix:12} {msg:11} [{bar:24}] {bytes}/{total_bytes}";

#[derive(Default)]
pub struct Display {
    all: MultiProgress,
    /// Each item's phase and bar. A bar is removed when its work is done, so that an image of many layers fits the
    /// screen.
    bars: HashMap<String, (String, ProgressBar)>,
}

impl Display {
    pub fn line(&self, text: &str) {
        // The error is ignored, so that a reader that closes the pipe does not fail the build.
        let _ = self.all.suspend(|| writeln!(io::stderr(), "{text}"));
    }

    pub fn show(&mut self, name: &str, phase: &str, done: u64, total: u64) -> ProgressBar {
        let (shown, bar) = self.bars.entry(name.to_owned()).or_insert_with(|| (String::new(), ProgressBar::hidden()));
        let (changed, over) = (shown != phase, matches!(phase, "done" | "cached"));
        if changed {
            bar.finish_and_clear();
            self.all.remove(bar);
            phase.clone_into(shown);
            if !over && phase != "waiting" {
                let style = ProgressStyle::with_template(BAR).expect("the template is valid").progress_chars("=> ");
                let new = ProgressBar::hidden().with_style(style).with_finish(ProgressFinish::AndClear);
                *bar = self.all.add(new.with_prefix(name.to_owned()).with_message(phase.to_owned()));
            }
        }
        bar.update(|state| {
            state.set_len(total);
            state.set_pos(done);
        });
        let bar = bar.clone();
        // The build log already reports the end of the upload to the store.
        let worth_a_line = if over { name != "store" } else { self.all.is_hidden() && phase != "waiting" };
        if changed && worth_a_line {
            self.line(&format!("{name:12} {phase:11} {}", bytes(total)));
        }
        bar
    }
}

/// Shows a spinner during a call that reports no progress. The spinner appears only on a terminal.
pub async fn spin<T>(message: String, work: impl Future<Output = T>) -> T {
    let mut work = std::pin::pin!(work);
    if let Ok(quick) = tokio::time::timeout(Duration::from_secs(1), &mut work).await {
        return quick;
    }
    let spinner = ProgressBar::new_spinner().with_message(message).with_finish(ProgressFinish::AndClear);
    spinner.enable_steady_tick(Duration::from_millis(100));
    work.await
}
