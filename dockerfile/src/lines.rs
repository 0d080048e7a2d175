//! Splits a Dockerfile into instructions, and handles directives, comments, continued lines and here-documents.
//!
//! The `parse-dockerfile` crate sees a here-document only at the start of a RUN, and so misreads `RUN cat <<EOF`.

use super::{Problem, Refusal};

#[derive(Clone)]
pub struct Instruction {
    pub line: usize,
    /// All of it on one line, without the bodies of its here-documents.
    pub written: String,
    /// Whether it comes after ONBUILD, and so is for the stages that are built on its own.
    pub is_trigger: bool,
    /// The keyword in upper case.
    pub keyword: String,
    /// The leading `--name=value` words, without their dashes.
    pub flags: Vec<(String, String)>,
    pub rest: String,
    pub heredocs: Vec<Heredoc>,
}

#[derive(Clone)]
pub struct Heredoc {
    /// The marker as it is written in the instruction, such as `<<-"EOF"`.
    pub marker: String,
    pub name: String,
    pub quoted: bool,
    pub body: String,
}

/// Returns the escape character and the instructions. `text` must not start with a byte order mark.
pub fn split(text: &str) -> Result<(char, Vec<Instruction>), Refusal> {
    let lines: Vec<&str> = text.lines().collect();
    let escape = escape_directive(&lines)?;
    let (mut instructions, mut next) = (Vec::new(), 0);
    let is_code = |line: &str| !line.trim().is_empty() && !line.trim_start().starts_with('#');
    while let Some(skipped) = lines[next..].iter().position(|line| is_code(line)) {
        next += skipped;
        let (line, mut joined) = (next + 1, String::new());
        while let Some(part) = lines.get(next) {
            next += 1;
            if !is_code(part) {
                continue;
            }
            let continued = part.trim_end().strip_suffix(escape).filter(|start| !start.ends_with(escape));
            joined += continued.unwrap_or(part);
            if continued.is_none() {
                break;
            }
        }
        let mut instruction = match instruction(line, joined.trim(), escape) {
            outer if outer.keyword == "ONBUILD" => {
                Instruction { is_trigger: true, ..instruction(line, &outer.rest, escape) }
            }
            plain => plain,
        };
        if matches!(&*instruction.keyword, "RUN" | "COPY" | "ADD") && json(&instruction.rest).is_none() {
            next += read_heredocs(&mut instruction, &lines[next..]).map_err(|problem| Refusal { line, problem })?;
        }
        instructions.push(instruction);
    }
    Ok((escape, instructions))
}

fn escape_directive(lines: &[&str]) -> Result<char, Refusal> {
    let directives = lines.iter().map_while(|line| line.trim_start().strip_prefix('#')?.split_once('='));
    for (line, (name, value)) in (1..).zip(directives) {
        match (&*name.trim().to_ascii_lowercase(), value.trim()) {
            ("escape", "`") => return Ok('`'),
            ("escape", "\\") => break,
            ("escape", _) => return Err(Refusal { line, problem: Problem::Expected("escape=\\ or escape=`") }),
            ("syntax" | "check", _) => {}
            _ => break,
        }
    }
    Ok('\\')
}

fn instruction(line: usize, text: &str, escape: char) -> Instruction {
    let (keyword, rest) = text.split_once(char::is_whitespace).unwrap_or((text, ""));
    let (mut flags, mut rest) = (Vec::new(), rest.trim_start());
    while rest.starts_with("--") {
        let word = words(rest, escape)[0];
        rest = rest[word.len()..].trim_start();
        if word == "--" {
            break;
        }
        let (name, value) = word[2..].split_once('=').unwrap_or((&word[2..], ""));
        flags.push((name.to_owned(), value.to_owned()));
    }
    let written = format!("{}{}", keyword.to_ascii_uppercase(), &text[keyword.len()..]);
    let (keyword, rest) = (keyword.to_ascii_uppercase(), rest.to_owned());
    Instruction { line, written, is_trigger: false, keyword, flags, rest, heredocs: Vec::new() }
}

/// Reads the instruction's here-documents, and returns how many of the `following` lines they take.
fn read_heredocs(instruction: &mut Instruction, following: &[&str]) -> Result<usize, Problem> {
    let (words, mut taken) = (words(&instruction.rest, '\\'), 0);
    for (at, word) in words.iter().enumerate() {
        let Some(after) = word.trim_start_matches(|c: char| c.is_ascii_digit()).strip_prefix("<<") else { continue };
        let (strip_tabs, attached) = after.strip_prefix('-').map_or((false, after), |after| (true, after));
        let written = if attached.is_empty() { words.get(at + 1).copied().unwrap_or_default() } else { attached };
        let name = written.replace(['"', '\'', '\\'], "");
        if name.is_empty() || name.contains('<') {
            continue;
        }
        let lines = following[taken..].iter().map(|line| if strip_tabs { line.trim_start_matches('\t') } else { line });
        let Some(length) = lines.clone().position(|line| line == name) else {
            // A `<<` that stands alone may be a shift, as in `$(( 1 << 20 ))`.
            if attached.is_empty() {
                continue;
            }
            return Err(Problem::OpenHeredoc(name));
        };
        let body = lines.take(length).flat_map(|line| [line, "\n"]).collect();
        let marker = if attached.is_empty() { format!("{word} {written}") } else { (*word).to_owned() };
        instruction.heredocs.push(Heredoc { marker, quoted: name != written, name, body });
        taken += length + 1;
    }
    Ok(taken)
}

/// Splits at white space that is not quoted or escaped. The words keep their quotes and escapes.
pub fn words(text: &str, escape: char) -> Vec<&str> {
    let (mut quote, mut escaped) = (None, false);
    let separates = |c: char| {
        match (c, quote) {
            _ if escaped => escaped = false,
            _ if c == escape && quote != Some('\'') => escaped = true,
            ('"' | '\'', None) => quote = Some(c),
            _ if quote == Some(c) => quote = None,
            _ => return quote.is_none() && c.is_whitespace(),
        }
        false
    };
    text.split(separates).filter(|word| !word.is_empty()).collect()
}

/// Parses the exec form. Text that is not a JSON array of strings, like `[ -f x ] && y`, is in the shell form and gives
/// `None`.
pub fn json(text: &str) -> Option<Vec<String>> {
    serde_json::from_str(text).ok()
}

pub fn json_or_words(text: &str, escape: char) -> Vec<String> {
    json(text).unwrap_or_else(|| words(text, escape).into_iter().map(str::to_owned).collect())
}
