//! Distinguishes a job that a shell started with `&` from the work that the shell waits for.
//!
//! Without job control both share the shell's process group, and the kernel records no difference. POSIX has the shell
//! mark such a job in two ways: it ignores SIGINT and SIGQUIT, and its input is `/dev/null`, opened anew for reading. A
//! job can lose either mark, and foreground work can acquire one. A single mark therefore counts only if the script has
//! an `&`. The same holds for the sign that the shell has moved on to a newer job.

/// What `/proc` says of a process.
#[derive(Clone, Default)]
pub struct Traits {
    pub ignores_interrupts: bool,
    /// The agent gives a command a `/dev/null` that is open for writing too, which does not count.
    pub reads_null: bool,
    /// The process ignores interrupts but a child does not, as while `system()` or `time` waits.
    pub shields_itself: bool,
    /// The parent is a shell, and the process is its newest child or writes into a sibling's input.
    pub may_be_awaited: bool,
    /// The parent is a shell that has gone on to a newer job, and the process is not part of a pipeline.
    pub is_left_behind: bool,
    /// A shell with job control has put it in a process group that does not own the terminal.
    pub is_off_terminal: bool,
}

/// `script` is what the parent runs, if it is a shell or was started as one.
pub fn is_background(child: &Traits, parent: &Traits, script: &str) -> bool {
    let ignores = child.ignores_interrupts && !parent.ignores_interrupts;
    let reads_null = child.reads_null && !parent.reads_null;
    let was_redirected = child.may_be_awaited && redirects_null(script);
    let has_a_sure_mark = ignores && !child.shields_itself || reads_null && !was_redirected || child.is_left_behind;
    child.is_off_terminal || has_a_sure_mark && (ignores && reads_null || starts_a_job(script))
}

/// Returns whether the script has an `&` that is not part of `&&`, `|&` or a redirection.
fn starts_a_job(script: &str) -> bool {
    let is_lone =
        |at: usize| !script[..at].ends_with(['&', '>', '<', '|']) && !script[at + 1..].starts_with(['&', '>']);
    script.match_indices('&').any(|(at, _)| is_lone(at))
}

fn redirects_null(script: &str) -> bool {
    script.split('<').skip(1).any(|rest| rest.trim_start_matches([' ', '"', '\'']).starts_with("/dev/null"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_mark_counts_only_where_the_script_leaves_no_other_reading() {
        let plain = Traits { may_be_awaited: true, ..Traits::default() };
        let ignoring = Traits { ignores_interrupts: true, ..plain.clone() };
        let reading = Traits { reads_null: true, ..plain.clone() };
        let both = Traits { reads_null: true, ..ignoring.clone() };
        for (child, parent, script, expected) in [
            (&plain, &plain, "a & b", false),
            (&both, &plain, ". ./jobs", true),
            (&ignoring, &plain, "a <input & wait", true),
            (&ignoring, &plain, "a 2>&1 |& b && c &>log", false),
            (&ignoring, &ignoring, "trap '' INT QUIT; a & b", false),
            (&Traits { shields_itself: true, ..ignoring.clone() }, &plain, "a & /usr/bin/time b", false),
            (&Traits { shields_itself: true, ..both.clone() }, &plain, "/usr/bin/time b </dev/null", false),
            (&reading, &plain, "node a & wait", true),
            (&reading, &plain, "a & b < /dev/null", false),
            (&Traits { may_be_awaited: false, ..reading.clone() }, &plain, "node a & b </dev/null", true),
            (&reading, &plain, "", false),
            (&Traits { is_left_behind: true, ..Traits::default() }, &plain, "a; b & node c & d", true),
        ] {
            assert_eq!(is_background(child, parent, script), expected, "{script}");
        }
    }
}
