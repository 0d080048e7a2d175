//! What the host has told the agent about this sandbox.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use aenv_proto::guest::Prepare;

pub type Variables = BTreeMap<String, String>;

#[derive(Clone, Default)]
pub struct Settings {
    image: Prepare,
    sandbox_variables: Variables,
    pub access_token: Option<String>,
    /// Rises with every change, so that a process kept in a snapshot can tell when it must catch up.
    pub generation: u64,
}

/// A request reads the settings once, so it never sees half of a change.
#[derive(Default)]
pub struct Sandbox(Mutex<Arc<Settings>>);

impl Sandbox {
    pub fn set_image(&self, image: Prepare) {
        self.change(|settings| settings.image = image);
    }

    pub fn set_identity(&self, access_token: Option<String>, variables: Variables) {
        self.change(|settings| {
            settings.access_token = access_token;
            settings.sandbox_variables = variables;
        });
    }

    fn change(&self, edit: impl FnOnce(&mut Settings)) {
        let mut current = lock(&self.0);
        let settings = Arc::make_mut(&mut current);
        edit(settings);
        settings.generation += 1;
    }
}

/// A panic costs one request. Every critical section leaves its data whole, so the others carry on.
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
