//! The file in which all processes of a run record what happened.
//!
//! Each line has four fields between tabs: the outcome, the group, the test's name and a detail.
//! `integration-tests/sdk/outcomes.py` writes the same lines for pytest.

use std::fs::{self, OpenOptions};
use std::io::Write;
use std::path::{Path, PathBuf};

use crate::Result;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Outcome {
    Passed,
    Failed,
    /// The test itself declined to run, wholly or in part. The detail is its reason.
    Skipped,
    /// The run left the test out on purpose. The detail says why.
    Deselected,
    /// The test is known to fail, and it did.
    ExpectedFailure,
    /// This machine lacks the named program, so nothing that needs the program was tested.
    Missing,
    /// A group ended. The name is its duration in seconds.
    GroupPassed,
    GroupFailed,
}

const WORDS: [(Outcome, &str); 8] = [
    (Outcome::Passed, "passed"),
    (Outcome::Failed, "failed"),
    (Outcome::Skipped, "skipped"),
    (Outcome::Deselected, "deselected"),
    (Outcome::ExpectedFailure, "xfailed"),
    (Outcome::Missing, "missing"),
    (Outcome::GroupPassed, "group-passed"),
    (Outcome::GroupFailed, "group-failed"),
];

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Record {
    pub outcome: Outcome,
    /// A group inside another has a name such as `lab/python`.
    pub group: String,
    pub name: String,
    pub detail: String,
}

impl Record {
    pub fn new(outcome: Outcome, group: &str, name: &str, detail: &str) -> Self {
        Self { outcome, group: group.into(), name: name.into(), detail: detail.into() }
    }

    /// Whether this record belongs to `group` or to a group inside it.
    pub fn is_within(&self, group: &str) -> bool {
        self.group.strip_prefix(group).is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
    }

    fn to_line(&self) -> String {
        let (_, word) = WORDS.iter().find(|(outcome, _)| *outcome == self.outcome).expect("each outcome has a word");
        [*word, &self.group, &self.name, &self.detail].map(|field| field.replace(['\t', '\n'], " ")).join("\t") + "\n"
    }

    fn from_line(line: &str) -> Option<Self> {
        let [word, group, name, detail] = line.split('\t').collect::<Vec<_>>()[..] else { return None };
        let (outcome, _) = WORDS.iter().find(|(_, known)| *known == word)?;
        Some(Self::new(*outcome, group, name, detail))
    }
}

#[derive(Clone)]
pub struct Results {
    pub file: PathBuf,
}

impl Results {
    /// Empties `folder`, which then holds the results and the logs.
    pub fn create(folder: &Path) -> Result<Self> {
        let shell = xshell::Shell::new()?;
        let file = folder.join("results.tsv");
        shell.remove_path(folder)?;
        shell.write_file(&file, "")?;
        Ok(Self { file })
    }

    pub fn append(&self, record: &Record) -> Result {
        // A single appending write does not mix with those of other processes.
        Ok(OpenOptions::new().append(true).open(&self.file)?.write_all(record.to_line().as_bytes())?)
    }

    /// A line that cannot be read counts as a failure, because it may have been one.
    pub fn read(&self) -> Result<Vec<Record>> {
        let damaged = |line| Record::new(Outcome::Failed, "results", "a line cannot be read", line);
        let bytes = fs::read(&self.file)?;
        let text = String::from_utf8_lossy(&bytes);
        Ok(text.lines().map(|line| Record::from_line(line).unwrap_or_else(|| damaged(line))).collect())
    }

    pub fn log_of(&self, group: &str) -> PathBuf {
        self.file.with_file_name(format!("{}.log", group.replace('/', ".")))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_record_stays_one_line_whatever_its_detail_holds() {
        for (outcome, _) in WORDS {
            let line = Record::new(outcome, "lab/python", "a", "b\tc\nd").to_line();
            let read = Record::from_line(line.strip_suffix('\n').unwrap());
            assert_eq!(read, Some(Record::new(outcome, "lab/python", "a", "b c d")));
        }
        assert_eq!(Record::from_line("passed\tunit"), None);
    }

    #[test]
    fn a_group_contains_only_the_groups_below_it() {
        let is_within = |group| Record::new(Outcome::Passed, group, "", "").is_within("unit");
        assert_eq!(["unit", "unit/store", "unit-as-root"].map(is_within), [true, true, false]);
    }
}
