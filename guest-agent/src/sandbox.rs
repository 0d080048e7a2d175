//! What the host has told the agent about this sandbox.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use aenv_proto::guest::{Identity, ImageSettings};

use crate::accounts::User;
use crate::init::HOSTNAME;

pub type Variables = BTreeMap<String, String>;

const DEFAULT_USER: &str = "user";
const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

#[derive(Clone, Default)]
pub struct Settings {
    trust_variables: Variables,
    image: ImageSettings,
    sandbox_variables: Variables,
    pub access_token: Option<String>,
    pub open_interpreter: bool,
    /// A counter that increases each time the guest is restored as a new sandbox or by a rollback, but not when it
    /// resumes.
    pub branch: u64,
    /// A counter that increases with every change, so that a process from a snapshot can tell that its settings are out
    /// of date.
    pub generation: u64,
}

impl Settings {
    pub fn default_user(&self) -> &str {
        self.image.user.as_deref().filter(|user| !user.is_empty()).unwrap_or(DEFAULT_USER)
    }

    pub fn workdir(&self) -> Option<&str> {
        self.image.workdir.as_deref().filter(|workdir| !workdir.is_empty())
    }

    pub fn volumes(&self) -> impl Iterator<Item = &String> {
        self.image.volumes.iter()
    }

    pub fn has_interpreter(&self) -> bool {
        self.image.interpreter
    }

    /// Returns the agent's variables, overridden by the image's, which the sandbox's override in turn.
    pub fn variables(&self) -> Variables {
        let mut variables = Variables::from([("E2B_SANDBOX".into(), "true".into())]);
        variables.extend(self.trust_variables.clone());
        variables.extend(self.image.env.clone());
        variables.extend(self.sandbox_variables.clone());
        variables
    }

    /// The whole environment of a process that runs as `user`.
    pub fn environment(&self, user: &User) -> Variables {
        let User { home, name, .. } = user;
        let own = [("PATH", DEFAULT_PATH), ("HOSTNAME", HOSTNAME), ("HOME", home), ("USER", name), ("LOGNAME", name)];
        own.into_iter().map(|(name, value)| (name.to_owned(), value.to_owned())).chain(self.variables()).collect()
    }
}

/// A request reads the settings once, so it never sees half of a change.
#[derive(Default)]
pub struct Sandbox(Mutex<Arc<Settings>>);

impl Sandbox {
    pub fn settings(&self) -> Arc<Settings> {
        lock(&self.0).clone()
    }

    pub fn set_image(&self, image: ImageSettings) {
        self.change(|settings| settings.image = image);
    }

    pub fn set_identity(&self, identity: Identity) {
        self.change(|settings| {
            settings.access_token = identity.access_token;
            settings.open_interpreter = identity.open_interpreter;
            settings.sandbox_variables = identity.env;
            settings.branch += 1;
        });
    }

    pub fn set_trust(&self, variables: Variables) {
        self.change(|settings| settings.trust_variables = variables);
    }

    fn change(&self, edit: impl FnOnce(&mut Settings)) {
        let mut current = lock(&self.0);
        let settings = Arc::make_mut(&mut current);
        edit(settings);
        settings.generation += 1;
    }
}

/// Locks a mutex and ignores poisoning. Every critical section leaves its data consistent, so a panic fails only its
/// own request.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

#[derive(Debug, thiserror::Error)]
#[error("the variable {0:?} cannot be set: a name must be non-empty and free of `=` and NUL, and a value free of NUL")]
pub struct InvalidVariable(String);

pub fn check_variables(variables: &Variables) -> Result<(), InvalidVariable> {
    match variables.iter().find(|(name, value)| name.is_empty() || name.contains(['=', '\0']) || value.contains('\0')) {
        Some((name, _)) => Err(InvalidVariable(name.clone())),
        None => Ok(()),
    }
}
