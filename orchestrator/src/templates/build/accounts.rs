//! When a build makes the accounts that its USER steps name.
//!
//! E2B makes one at once. Docker never does, so a Dockerfile may name an account before it adds it. Both kinds of
//! template build if an account is made when a step first needs it, or else after the last step.

use aenv_proto::guest::ImageSettings;

use super::{Action, CopyStep};

/// The agent adds these to every image.
const ALWAYS_THERE: [&str; 2] = ["root", "user"];
const ACCOUNT_TOOLS: [&str; 2] = ["useradd", "adduser"];

/// The accounts that have been named, and that the image may lack.
#[derive(Clone, Default)]
pub struct NamedAccounts(Vec<String>);

fn without_group(spec: &str) -> &str {
    spec.split(':').next().unwrap_or_default()
}

fn words(command: &str) -> impl Iterator<Item = &str> {
    command.split(|c: char| !c.is_ascii_alphanumeric() && !"._-".contains(c))
}

impl NamedAccounts {
    /// `spec` is that of a USER step. A uid needs no account.
    pub fn note(&mut self, spec: &str) {
        let name = without_group(spec);
        let is_a_name = !name.bytes().all(|byte| byte.is_ascii_digit());
        if is_a_name && !ALWAYS_THERE.contains(&name) && !self.0.iter().any(|known| known == name) {
            self.0.push(name.to_owned());
        }
    }

    /// Takes out those that must exist before this step.
    pub fn needed_by(&mut self, action: &Action, settings: &ImageSettings) -> Vec<String> {
        let is_needed = |name: &mut String| {
            let is = |spec: Option<&String>| spec.is_some_and(|spec| without_group(spec) == name);
            match action {
                Action::Run(run) => {
                    let mentions = |wanted: &str| words(&run.text()).any(|word| word == wanted);
                    is(run.user.as_ref().or(settings.user.as_ref()))
                        || mentions(name) && !ACCOUNT_TOOLS.into_iter().any(mentions)
                }
                Action::Copy(CopyStep { files: copy, .. }) => {
                    let goes_to_a_home = settings.workdir.is_none() && !copy.destination.starts_with('/');
                    let is_owner = copy.owner.iter().flat_map(|owner| owner.split(':')).any(|part| part == name);
                    is_owner || goes_to_a_home && is(settings.user.as_ref())
                }
                _ => is(settings.user.as_ref()),
            }
        };
        self.0.extract_if(.., is_needed).collect()
    }

    pub fn rest(self) -> Vec<String> {
        self.0
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::templates::RunStep;

    #[test]
    fn an_account_is_made_for_the_first_step_that_needs_it() {
        let is_made_for = |command: &str, user: Option<&str>| {
            let mut named = NamedAccounts::default();
            ["app:staff", "app", "root", "user", "1000:app"].into_iter().for_each(|spec| named.note(spec));
            let run = Action::Run(RunStep::of_script(command.to_owned(), user.map(str::to_owned)));
            let made = named
                .needed_by(&run, &ImageSettings { user: Some("app:staff".to_owned()), ..ImageSettings::default() });
            assert_eq!([made.clone(), named.rest()].concat(), ["app"]);
            !made.is_empty()
        };
        assert!(is_made_for("id", None));
        assert!(is_made_for("chown -R app:app /srv", Some("root")));
        assert!(!is_made_for("apt-get install app-tools", Some("root")));
        assert!(!is_made_for("/usr/sbin/useradd -u 1500 app && chown app /srv", Some("root")));
    }
}
