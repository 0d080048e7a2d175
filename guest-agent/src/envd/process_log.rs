//! The log of recent events of the guest's processes.

use std::collections::VecDeque;
use std::sync::Mutex;

use aenv_proto::guest::LogLine;

use crate::sandbox::lock;

const MAX_LINES: usize = 1000;
const MAX_FIELD_CHARS: usize = 512;

static LINES: Mutex<VecDeque<LogLine>> = Mutex::new(VecDeque::new());

/// Returns the lines, oldest first.
pub fn log() -> Vec<LogLine> {
    lock(&LINES).iter().cloned().collect()
}

pub fn reset_to(lines: Vec<LogLine>) {
    *lock(&LINES) = lines.into();
}

pub fn note(is_warning: bool, message: &str, fields: &[(&str, &str)]) {
    let line = LogLine {
        unix_nanos: jiff::Timestamp::now().as_nanosecond().try_into().unwrap_or_default(),
        is_warning,
        message: message.into(),
        fields: fields.iter().map(|&(name, value)| (name.into(), shorten(value))).collect(),
    };
    let mut lines = lock(&LINES);
    if lines.len() == MAX_LINES {
        lines.pop_front();
    }
    lines.push_back(line);
}

fn shorten(text: &str) -> String {
    match text.char_indices().nth(MAX_FIELD_CHARS) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text.into(),
    }
}
