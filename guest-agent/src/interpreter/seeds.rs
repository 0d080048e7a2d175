//! Gives a kernel a new seed once its guest has been restored as another sandbox, unless a cell has chosen one.
//!
//! This is for the kernels that get their settings as code. Python's launcher and Node's kernel reseed themselves.

use super::variables::Dialect;

pub struct Seeds {
    /// The sandbox's branch when the kernel was last seeded.
    branch: u64,
    is_chosen: bool,
}

impl Seeds {
    pub fn new(branch: u64) -> Self {
        Self { branch, is_chosen: false }
    }

    /// Returns the code to run before `cell`, which is usually empty.
    pub fn before(&mut self, cell: &str, dialect: Dialect, branch: u64) -> String {
        let is_due = std::mem::replace(&mut self.branch, branch) != branch && !self.is_chosen;
        self.is_chosen |= chooses_seed(cell, dialect);
        let mut seed = [0; 4];
        if !is_due || rustix::rand::getrandom(&mut seed, rustix::rand::GetRandomFlags::INSECURE).is_err() {
            return String::new();
        }
        let seed = u32::from_ne_bytes(seed) >> 1;
        match dialect {
            Dialect::Shell => format!("RANDOM={seed}\n"),
            Dialect::R => format!("set.seed({seed})\n"),
            Dialect::Python => {
                "[m.seed() for m in map(__import__('sys').modules.get, ['random', 'numpy.random']) if m];\n".into()
            }
            // `Math.random` has no way to seed it, and its class is closed to plain reflection.
            Dialect::Java => format!(
                r#"try {{
    Math.random();
    var access = sun.misc.Unsafe.class.getDeclaredField("theUnsafe");
    access.setAccessible(true);
    var unsafe = (sun.misc.Unsafe) access.get(null);
    var field = Class.forName("java.lang.Math$RandomNumberGeneratorHolder").getDeclaredField("randomNumberGenerator");
    var generator = unsafe.getObject(unsafe.staticFieldBase(field), unsafe.staticFieldOffset(field));
    ((java.util.Random) generator).setSeed({seed});
}} finally {{}}
"#
            ),
        }
    }
}

/// None of these languages reports whether it was seeded explicitly, so this looks at the cell's text.
fn chooses_seed(cell: &str, dialect: Dialect) -> bool {
    let seeding = match dialect {
        Dialect::Shell => "RANDOM=",
        Dialect::R => "set.seed(",
        Dialect::Python => "seed(",
        Dialect::Java => return false,
    };
    let is_in_a_name = |at: usize| cell[..at].ends_with(|last: char| last == '_' || last.is_alphanumeric());
    cell.match_indices(seeding).any(|(at, _)| !is_in_a_name(at))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_kernel_is_reseeded_once_for_each_branch_until_a_cell_gives_a_seed() {
        let mut seeds = Seeds::new(1);
        let cells = [("MY_RANDOM=1", 1, false), ("", 2, true), ("", 2, false), ("RANDOM=7", 3, true), ("", 4, false)];
        for (cell, branch, expected) in cells {
            assert_eq!(seeds.before(cell, Dialect::Shell, branch).starts_with("RANDOM="), expected, "{branch}");
        }
    }
}
