//! Reads COPY and ADD.

use url::Url;

use super::expand::UNKNOWN;
use super::lines::{self, Instruction};
use super::stage::Reader;
use super::{Copy, Problem, Source, pattern, unsupported};

impl Reader<'_> {
    pub fn copy(&self, instruction: &Instruction) -> Result<Copy, Problem> {
        let Instruction { keyword, flags, rest, heredocs, .. } = instruction;
        let (scope, is_add) = (&self.state.scope, keyword == "ADD");
        let (mut copy, mut checksum, mut unpack) = (Copy::default(), None, None);
        for (name, written) in flags {
            let value = || scope.expand(written);
            match name.as_str() {
                "from" if !is_add => copy.from = Some(self.file.source_of(written, self.stage)?),
                "chown" => copy.owner = Some(value()?).filter(|owner| !owner.is_empty()),
                "chmod" => copy.mode = Some(mode(&value()?)?),
                "checksum" if is_add => checksum = known(value()?).map(|digest| digest.parse()).transpose()?,
                "unpack" if is_add => unpack = Some(is_true(&value()?)?),
                // `--link` changes how Docker caches the layer, but not what it copies.
                "link" => {}
                _ if is_add => {
                    let remedy = "only --chown, --chmod, --checksum, --unpack and --link are";
                    return Err(unsupported(format!("ADD --{name}"), remedy));
                }
                _ => return Err(unsupported(format!("COPY --{name}"), "only --from, --chown, --chmod and --link are")),
            }
        }
        let marked = heredocs.iter().fold(rest.clone(), |rest, one| rest.replacen(&one.marker, "<<", 1));
        let words = lines::json_or_words(&marked, scope.escape);
        let Some((destination, sources @ [_, ..])) = words.split_last().filter(|(last, _)| *last != "<<") else {
            return Err(Problem::Expected("at least one source, and then a destination"));
        };
        copy.destination = self.argument(destination)?;
        if sources.len() > 1 && !copy.destination.ends_with('/') {
            copy.destination.push('/');
        }
        let mut heredocs = heredocs.iter();
        for word in sources {
            copy.sources.push(match (word == "<<").then(|| heredocs.next()).flatten() {
                Some(one) if one.quoted => Source::Heredoc { name: one.name.clone(), text: one.body.clone() },
                Some(one) => Source::Heredoc { name: one.name.clone(), text: scope.expand_heredoc(&one.body)? },
                None => match scope.expand(word)? {
                    url if url.contains("://") || url.starts_with("git@") => Source::Url {
                        url: download(&url, is_add)?,
                        checksum: checksum.clone(),
                        unpack: unpack == Some(true),
                    },
                    _ if checksum.is_some() => return Err(Problem::Expected("a URL, as --checksum is given")),
                    pattern => Source::Path { pattern: source(pattern)?, unpack: unpack.unwrap_or(is_add) },
                },
            });
        }
        Ok(copy)
    }
}

/// Returns the text unless it depends on an image that is not known yet.
fn known(text: String) -> Option<String> {
    (!text.contains(UNKNOWN)).then_some(text)
}

/// Checks a path or a pattern. One that depends on an image which is not known yet may be anything in the context.
pub fn source(text: String) -> Result<String, Problem> {
    let text = known(text).unwrap_or_else(|| ".".to_owned());
    text.split('/').filter(|part| pattern::is_pattern(part)).try_for_each(|part| pattern::of_text(part).map(drop))?;
    Ok(text)
}

pub fn mode(text: &str) -> Result<u32, Problem> {
    let mode = u32::from_str_radix(&text.replace(UNKNOWN, "0"), 8).ok().filter(|mode| *mode <= 0o7777);
    mode.ok_or(Problem::Expected("an octal mode, like 755"))
}

/// An option without a value is on.
pub fn is_true(text: &str) -> Result<bool, Problem> {
    match text.to_ascii_lowercase().as_str() {
        "" | "1" | "t" | "true" => Ok(true),
        "0" | "f" | "false" => Ok(false),
        unknown if unknown.contains(UNKNOWN) => Ok(false),
        _ => Err(Problem::Expected("true or false")),
    }
}

fn download(text: &str, is_add: bool) -> Result<Url, Problem> {
    if !is_add {
        return Err(unsupported("COPY of a URL", "as in Docker, use ADD"));
    }
    match Url::parse(&text.replace(UNKNOWN, "1")) {
        Ok(url) if matches!(url.scheme(), "http" | "https") && !url.path().ends_with(".git") => Ok(url),
        Err(_) if !text.starts_with("git@") => Err(Problem::Expected("a valid URL")),
        _ => Err(unsupported("ADD of a Git repository, or of a URL that is not http or https,", "use RUN git clone")),
    }
}
