//! The rules of a `.dockerignore` file.

use std::path::{Path, PathBuf};

use glob::Pattern;

use super::clean;
use crate::pattern::{self, BY_COMPONENT, BadPattern};

#[derive(Default)]
pub struct Ignore(Vec<Rule>);

struct Rule {
    pattern: Pattern,
    /// The pattern's components before its first wildcard.
    fixed_start: PathBuf,
    exception: bool,
}

impl Ignore {
    pub fn parse(text: &str) -> Result<Self, BadPattern> {
        let mut rules = Vec::new();
        for line in text.trim_start_matches('\u{feff}').lines().filter(|line| !line.starts_with('#')).map(str::trim) {
            let (exception, path) = line.strip_prefix('!').map_or((false, line), |path| (true, path.trim_start()));
            if let Some(path) = clean(path).filter(|path| !path.is_empty()) {
                let fixed = path.split('/').take_while(|part| !pattern::is_pattern(part) && !part.contains('\\'));
                rules.push(Rule { pattern: pattern::of_path(&path)?, fixed_start: fixed.collect(), exception });
            }
        }
        Ok(Self(rules))
    }

    /// The last rule that matches the path or one of its ancestors decides. The context's root is never excluded.
    pub fn excludes(&self, path: &Path) -> bool {
        let matches = |rule: &&Rule| {
            let mut paths = path.ancestors().filter(|path| !path.as_os_str().is_empty());
            paths.any(|path| rule.pattern.matches_with(&path.to_string_lossy(), BY_COMPONENT))
        };
        self.0.iter().rfind(matches).is_some_and(|rule| !rule.exception)
    }

    /// Returns whether an exception rule may match something inside an excluded folder, so that the caller must walk
    /// it.
    pub fn may_include_below(&self, folder: &Path) -> bool {
        let reaches = |start: &Path| start.starts_with(folder) || folder.starts_with(start);
        self.0.iter().any(|rule| rule.exception && reaches(&rule.fixed_start))
    }
}
