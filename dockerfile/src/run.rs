//! Converts a RUN instruction into one shell command.

use super::expand::Scope;
use super::lines::{self, Instruction};
use super::value::quote;
use super::{Problem, unsupported};

/// Wraps the command so that it runs in the `shell` that the Dockerfile expects. The node itself runs steps with bash,
/// which behaves differently, for example in `echo`.
pub fn command(run: &Instruction, scope: &Scope, shell: &[String]) -> Result<String, Problem> {
    for (name, value) in &run.flags {
        let remedy = match (name.as_str(), value.as_str()) {
            ("network", "default") | ("security", "sandbox") => continue,
            ("mount", _) => "drop a cache mount, and COPY the files of any other",
            _ => "remove it",
        };
        return Err(unsupported(format!("RUN --{name}"), remedy));
    }
    let in_shell = |script: String| exec(&[shell, &[script]].concat());
    let command = match (lines::json(&run.rest), &run.heredocs[..]) {
        (Some(words), _) => exec(&words)?,
        (None, [only]) if only.marker == run.rest && only.body.starts_with("#!") => format!(
            r#"_f=$(mktemp) && trap 'rm -f "$_f"' EXIT && printf %s {} >"$_f" && chmod +x "$_f" && "$_f""#,
            quote(&only.body)
        ),
        (None, [only]) if only.marker == run.rest => in_shell(only.body.clone())?,
        (None, heredocs) => {
            in_shell(heredocs.iter().fold(run.rest.clone(), |text, one| text + "\n" + &one.body + &one.name))?
        }
    };
    // ARGs are exported for this command only, because an ENV step would keep them in the template.
    let args = scope.args.iter().filter(|(name, _)| is_shell_name(name));
    let args: Vec<String> = args.map(|(name, value)| format!("{name}={}", value.for_shell())).collect();
    Ok(if args.is_empty() { command } else { format!("export {}; {command}", args.join(" ")) })
}

fn exec(words: &[String]) -> Result<String, Problem> {
    let joined = shlex::try_join(words.iter().map(String::as_str)).ok().filter(|joined| !joined.is_empty());
    Ok(format!("exec {}", joined.ok_or(Problem::Expected("a program and its arguments, without NUL characters"))?))
}

fn is_shell_name(name: &str) -> bool {
    !name.starts_with(|c: char| c.is_ascii_digit()) && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
}
