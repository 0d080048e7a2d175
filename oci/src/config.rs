//! What an image says about how it runs.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Config {
    pub env: BTreeMap<String, String>,
    pub user: Option<String>,
    pub workdir: Option<String>,
    pub labels: BTreeMap<String, String>,
    pub entrypoint: Vec<String>,
    pub health_check: Option<HealthCheck>,
    /// The program and arguments that take a command as text. If this is empty, they are `/bin/sh -c`.
    pub shell: Vec<String>,
    pub volumes: BTreeSet<String>,
    /// The instructions that ONBUILD has left for the builds on this image.
    pub triggers: Vec<String>,
}

/// A stored build has this in its record.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct HealthCheck {
    pub program: Vec<String>,
    pub interval: Duration,
    pub timeout: Duration,
    pub start_period: Duration,
    pub retries: u32,
}

impl HealthCheck {
    /// The times are the interval, the timeout and the start period. As in Docker, zero stands for the default.
    pub fn new(program: Vec<String>, [interval, timeout, start_period]: [Duration; 3], retries: u32) -> Self {
        let or_default = |time: Duration| if time.is_zero() { Duration::from_secs(30) } else { time };
        let retries = if retries == 0 { 3 } else { retries };
        Self { program, interval: or_default(interval), timeout: or_default(timeout), start_period, retries }
    }

    /// About how long Docker takes to call a container unhealthy whose check fails at once.
    pub fn patience(&self) -> Duration {
        self.start_period.saturating_add(self.interval.saturating_mul(self.retries))
    }
}

impl Config {
    /// Returns the program and the arguments that run a command which is given as text.
    pub fn in_shell(&self, text: String) -> Vec<String> {
        let default = ["/bin/sh", "-c"].map(str::to_owned);
        [if self.shell.is_empty() { &default[..] } else { &self.shell }, &[text]].concat()
    }

    /// Writes the member `config` of an image's configuration.
    pub(crate) fn to_json(&self) -> Value {
        let health_check = self.health_check.as_ref().map(|check| {
            let [interval, timeout, start_period] =
                [check.interval, check.timeout, check.start_period].map(|time| time.as_nanos() as u64);
            let test = [&["CMD".to_owned()], &check.program[..]].concat();
            json!({
                "Test": test, "Retries": check.retries,
                "Interval": interval, "Timeout": timeout, "StartPeriod": start_period,
            })
        });
        json!({
            "Env": Vec::from_iter(self.env.iter().map(|(name, value)| format!("{name}={value}"))),
            "User": self.user.as_deref().unwrap_or_default(),
            "WorkingDir": self.workdir.as_deref().unwrap_or_default(),
            "Labels": self.labels,
            "Entrypoint": self.entrypoint,
            "Healthcheck": health_check,
            "Volumes": BTreeMap::from_iter(self.volumes.iter().map(|path| (path, json!({})))),
        })
    }
}

/// The member `config` of an image's configuration.
#[derive(Deserialize, Default)]
#[serde(rename_all = "PascalCase")]
pub struct Runtime {
    env: Option<Vec<String>>,
    user: Option<String>,
    working_dir: Option<String>,
    labels: Option<BTreeMap<String, String>>,
    entrypoint: Option<Words>,
    healthcheck: Option<StoredCheck>,
    shell: Option<Words>,
    volumes: Option<BTreeMap<String, IgnoredAny>>,
    on_build: Option<Vec<String>>,
}

/// Docker also takes a single word for a list.
#[derive(Deserialize)]
#[serde(untagged)]
enum Words {
    One(String),
    Many(Vec<String>),
}

/// The times are in nanoseconds.
#[derive(Deserialize, Default)]
#[serde(rename_all = "PascalCase", default)]
struct StoredCheck {
    test: Option<Vec<String>>,
    interval: u64,
    timeout: u64,
    start_period: u64,
    retries: u32,
}

/// A list whose only word is empty is Docker's way to take an inherited one away.
fn words(given: Option<Words>) -> Vec<String> {
    let words = match given {
        None => Vec::new(),
        Some(Words::One(word)) => vec![word],
        Some(Words::Many(words)) => words,
    };
    if words == [""] { Vec::new() } else { words }
}

impl From<Runtime> for Config {
    fn from(runtime: Runtime) -> Self {
        let variables = runtime.env.iter().flatten().filter_map(|entry| entry.split_once('='));
        let config = Self {
            env: variables.map(|(name, value)| (name.to_owned(), value.to_owned())).collect(),
            user: runtime.user.filter(|user| !user.is_empty()),
            workdir: runtime.working_dir.filter(|dir| !dir.is_empty()),
            labels: runtime.labels.unwrap_or_default(),
            entrypoint: words(runtime.entrypoint),
            health_check: None,
            shell: words(runtime.shell),
            volumes: runtime.volumes.unwrap_or_default().into_keys().collect(),
            triggers: runtime.on_build.unwrap_or_default(),
        };
        let StoredCheck { test, interval, timeout, start_period, retries } = runtime.healthcheck.unwrap_or_default();
        let program = match test.as_deref() {
            Some([kind, program @ ..]) if kind == "CMD" && !program.is_empty() => Some(program.to_vec()),
            Some([kind, text]) if kind == "CMD-SHELL" => Some(config.in_shell(text.clone())),
            _ => None,
        };
        let times = [interval, timeout, start_period].map(Duration::from_nanos);
        Self { health_check: program.map(|program| HealthCheck::new(program, times, retries)), ..config }
    }
}

#[test]
fn what_starts_a_container_is_read_as_docker_writes_it_and_survives_a_push() {
    let read = |value| Config::from(serde_json::from_value::<Runtime>(value).unwrap());
    let check = json!({"Test": ["CMD-SHELL", "a || b"], "Interval": 2_000_000_000, "StartInterval": 1});
    let config = read(json!({"Entrypoint": "/init", "Healthcheck": check, "Volumes": {"/data": {}}, "Shell": null}));
    let check = config.health_check.as_ref().unwrap();
    assert_eq!((&config.entrypoint, check.patience()), (&vec!["/init".to_owned()], Duration::from_secs(6)));
    assert_eq!(check.program, ["/bin/sh", "-c", "a || b"]);
    assert_eq!(read(config.to_json()), config);
    assert_eq!(read(json!({"Entrypoint": [""], "Healthcheck": {"Test": ["NONE"]}})), Config::default());
}
