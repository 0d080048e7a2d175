//! Reads each test's result from the output of Rust's and Node's test runners.

use crate::results::{Outcome, Record};

/// A Rust test cannot skip itself, so it prints these words with its reason and then passes.
const SKIP_MARK: &str = "NOT TESTED";

/// With `--nocapture`, a test's own output comes between its name and its result.
pub fn rust(group: &str, output: &str) -> Vec<Record> {
    let mut records = Vec::new();
    let mut running = None;
    let mut is_skipped = false;
    for mut line in output.lines().map(str::trim_end) {
        if let Some((name, rest)) = line.strip_prefix("test ").and_then(|line| line.split_once(" ...")) {
            (running, is_skipped, line) = (Some(name), false, rest.trim_start());
        }
        if let Some(start) = line.find(SKIP_MARK) {
            records.push(Record::new(Outcome::Skipped, group, running.unwrap_or("a Rust test"), &line[start..]));
            is_skipped = true;
            continue;
        }
        let Some(name) = running else { continue };
        let (outcome, detail) = match line {
            "ok" => (Outcome::Passed, ""),
            "FAILED" => (Outcome::Failed, ""),
            "ignored" => (Outcome::Skipped, "ignored without a reason"),
            _ => match line.strip_prefix("ignored, ") {
                Some(reason) => (Outcome::Skipped, reason),
                None => continue,
            },
        };
        if !(is_skipped && outcome == Outcome::Passed) {
            records.push(Record::new(outcome, group, name, detail));
        }
        running = None;
    }
    records
}

/// Reads the Test Anything Protocol, as `node --test` writes it.
pub fn tap(group: &str, output: &str) -> Vec<Record> {
    let read = |line: &str| {
        let (head, text) = line.trim_start().split_once(" - ")?;
        let (verdict, number) = head.rsplit_once(' ')?;
        number.parse::<u32>().ok()?;
        let directive = text.split_once(" # SKIP").or_else(|| text.split_once(" # TODO"));
        match (verdict, directive) {
            ("ok" | "not ok", Some((name, reason))) => Some(Record::new(Outcome::Skipped, group, name, reason.trim())),
            ("ok", None) => Some(Record::new(Outcome::Passed, group, text, "")),
            ("not ok", None) => Some(Record::new(Outcome::Failed, group, text, "")),
            _ => None,
        }
    };
    output.lines().filter_map(read).collect()
}

#[cfg(test)]
mod tests {
    use super::Outcome::{Failed, Passed, Skipped};
    use super::*;

    fn records(rows: &[(Outcome, &str, &str)]) -> Vec<Record> {
        rows.iter().map(|&(outcome, name, detail)| Record::new(outcome, "g", name, detail)).collect()
    }

    #[test]
    fn rust_results_are_found_around_the_output_of_tests() {
        let output = "running 6 tests\n\
            test a::plain ... ok\n\
            test a::talks ... 107 steps were failed\nok\n\
            test a::partial ... NOT TESTED here: no ublk\nok\n\
            test a::broken ... \nthread 'main' panicked\nFAILED\n\
            test a::root ... ignored, needs root\n\
            test a::bare ... ignored\n\
            NOT TESTED: no vectors\n\
            ok\n\
            test result: FAILED. 3 passed; 1 failed\n";
        let expected = [
            (Passed, "a::plain", ""),
            (Passed, "a::talks", ""),
            (Skipped, "a::partial", "NOT TESTED here: no ublk"),
            (Failed, "a::broken", ""),
            (Skipped, "a::root", "needs root"),
            (Skipped, "a::bare", "ignored without a reason"),
            (Skipped, "a Rust test", "NOT TESTED: no vectors"),
        ];
        assert_eq!(rust("g", output), records(&expected));
    }

    #[test]
    fn a_rust_test_that_skips_a_part_can_still_fail() {
        let found = rust("g", "test a ... NOT TESTED: a part\nFAILED\n");
        assert_eq!(found, records(&[(Skipped, "a", "NOT TESTED: a part"), (Failed, "a", "")]));
    }

    #[test]
    fn tap_results_keep_their_reasons() {
        let output = "# Subtest: a - b\nok 1 - a - b\n  ---\nnot ok 2 - c\nok 3 - d # SKIP why\n  error 4 - e\n1..3\n";
        assert_eq!(tap("g", output), records(&[(Passed, "a - b", ""), (Failed, "c", ""), (Skipped, "d", "why")]));
    }
}
