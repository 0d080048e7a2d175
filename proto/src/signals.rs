//! How the `status` of a command's end names the signal that caused it. The words are those of E2B's agent.

const NAMES: [(i32, &str); 12] = [
    (1, "hangup"),
    (2, "interrupt"),
    (3, "quit"),
    (4, "illegal instruction"),
    (6, "aborted"),
    (7, "bus error"),
    (8, "floating point exception"),
    (9, "killed"),
    (11, "segmentation fault"),
    (13, "broken pipe"),
    (14, "alarm clock"),
    (15, "terminated"),
];

pub fn status(signal: i32) -> String {
    match NAMES.iter().find(|(number, _)| *number == signal) {
        Some((_, name)) => format!("signal: {name}"),
        None => format!("signal: signal {signal}"),
    }
}

pub fn signal_in(status: &str) -> Option<i32> {
    (1..=64).find(|signal| self::status(*signal) == status)
}
