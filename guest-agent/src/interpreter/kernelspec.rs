//! The Jupyter kernels that an image has installed.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{BufReader, Read};
use std::path::{Path, PathBuf};

use serde::Deserialize;

use crate::sandbox::Variables;

const FILE: &str = "kernel.json";
const MAX_FILE_BYTES: u64 = 1 << 20;

#[derive(Clone, Debug, thiserror::Error)]
#[error("the kernelspec {0} cannot be used: {1}")]
pub struct BadKernelspec(PathBuf, String);

#[derive(Clone, Deserialize)]
pub struct Kernelspec {
    argv: Vec<String>,
    /// The language, in lower case.
    #[serde(default)]
    pub language: String,
    #[serde(default)]
    env: Variables,
    #[serde(default)]
    interrupt_mode: String,
    #[serde(skip)]
    folder: PathBuf,
}

impl Kernelspec {
    fn read(folder: PathBuf) -> Result<Self, BadKernelspec> {
        let path = folder.join(FILE);
        let bad = |reason: &dyn ToString| BadKernelspec(path.clone(), reason.to_string());
        let file = BufReader::new(File::open(&path).map_err(|error| bad(&error))?.take(MAX_FILE_BYTES));
        let spec: Self = serde_json::from_reader(file).map_err(|error| bad(&error))?;
        if spec.argv.is_empty() {
            return Err(bad(&"its argv is empty"));
        }
        Ok(Self { language: spec.language.to_lowercase(), folder, ..spec })
    }

    /// Returns the kernel's command line, which is never empty.
    pub fn arguments(&self, connection_file: &Path) -> Vec<String> {
        let (file, folder) = (connection_file.to_string_lossy(), self.folder.to_string_lossy());
        self.argv
            .iter()
            .map(|word| word.replace("{connection_file}", &file).replace("{resource_dir}", &folder))
            .collect()
    }

    /// The kernel's own variables, with each `${NAME}` that `environment` has filled in.
    pub fn variables(&self, environment: &Variables) -> Variables {
        let fill = |text: String, (name, value): (&String, &String)| text.replace(&format!("${{{name}}}"), value);
        self.env.iter().map(|(name, text)| (name.clone(), environment.iter().fold(text.clone(), fill))).collect()
    }

    pub fn interrupts_by_message(&self) -> bool {
        self.interrupt_mode == "message"
    }
}

/// Lists the kernels by their lower-case names. As in Jupyter, the first folder that has a name wins.
pub fn installed(environment: &Variables) -> BTreeMap<String, Result<Kernelspec, BadKernelspec>> {
    let paths = |name: &str| environment.get(name).into_iter().flat_map(std::env::split_paths);
    let folders = (paths("JUPYTER_PATH").chain(paths("JUPYTER_DATA_DIR")))
        .chain(paths("HOME").map(|home| home.join(".local/share/jupyter")))
        // This stands for the prefix of whichever Python, virtual environment or conda installed the kernel.
        .chain(paths("PATH").filter_map(|bin| Some(bin.parent()?.join("share/jupyter"))))
        .chain(["/usr/local/share/jupyter", "/usr/share/jupyter"].map(PathBuf::from));
    let mut found = BTreeMap::new();
    for entry in folders.filter_map(|folder| fs::read_dir(folder.join("kernels")).ok()).flatten().flatten() {
        if entry.path().join(FILE).is_file() {
            let name = entry.file_name().to_string_lossy().to_lowercase();
            found.entry(name).or_insert_with(|| Kernelspec::read(entry.path()));
        }
    }
    found
}
