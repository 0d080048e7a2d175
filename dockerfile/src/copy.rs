//! Reads COPY and ADD.

use super::expand::Scope;
use super::lines::{self, Instruction};
use super::{Action, Problem, Source, Target, unsupported};

/// Returns one action for each source, because a build step has only one source.
pub fn actions(copy: &Instruction, scope: &Scope, escape: char) -> Result<Vec<Action>, Problem> {
    let mut target = Target::default();
    for (name, value) in &copy.flags {
        let refuse = |remedy| Err(unsupported(format!("{} --{name}", copy.keyword), remedy));
        match name.as_str() {
            "chown" => target.owner = scope.value(value, escape)?.for_node()?,
            "chmod" => {
                let mode = u32::from_str_radix(&scope.known(value, escape)?, 8).ok().filter(|mode| *mode <= 0o7777);
                target.mode = format!("{:04o}", mode.ok_or(Problem::Expected("an octal mode, like --chmod=755"))?);
            }
            // `--link` changes how Docker caches the layer, but not what it copies.
            "link" => {}
            "from" => return refuse("build that image with Docker, and `aenv pull` it"),
            _ => return refuse("only --chown, --chmod and --link are"),
        }
    }
    let words = lines::json(&copy.rest).unwrap_or_else(|| {
        let rest = copy.heredocs.iter().fold(copy.rest.clone(), |rest, one| rest.replacen(&one.marker, "<<", 1));
        lines::words(&rest, escape).into_iter().map(str::to_owned).collect()
    });
    let Some((destination, sources @ [_, ..])) = words.split_last().filter(|(last, _)| *last != "<<") else {
        return Err(Problem::Expected("at least one source, and then a destination"));
    };
    target.path = scope.value(destination, escape)?.for_node()?;
    if target.path.is_empty() {
        return Err(Problem::Expected("a destination that is not empty"));
    }
    if sources.len() > 1 && !target.path.ends_with('/') {
        target.path.push('/');
    }
    let mut heredocs = copy.heredocs.iter();
    let action = |word: &String| {
        let source = match (word == "<<").then(|| heredocs.next()).flatten() {
            Some(one) if one.quoted => Source::Heredoc { name: one.name.clone(), text: one.body.clone() },
            Some(one) => Source::Heredoc { name: one.name.clone(), text: scope.heredoc(&one.body)? },
            None => match scope.known(word, escape)? {
                url if url.contains("://") || url.starts_with("git@") => {
                    let what = format!("{} of a URL", copy.keyword);
                    return Err(unsupported(what, "download it into the context, and COPY it"));
                }
                pattern => Source::Context { pattern, unpack: copy.keyword == "ADD" },
            },
        };
        Ok(Action::Copy(source, target.clone()))
    };
    sources.iter().map(action).collect()
}
