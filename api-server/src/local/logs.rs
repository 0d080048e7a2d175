//! Reads a sandbox's log, which has its lifecycle events and what its agent says of its processes.

use aenv_api_types::{Direction, LogEntry, LogLevel, LogQuery, MAX_LOG_ENTRIES, Time};
use aenv_orchestrator::{EventKind, Sandbox};
use jiff::Timestamp;

use crate::control::{Answer, ApiError};

pub async fn read(sandbox: &Sandbox, query: &LogQuery) -> Answer<Vec<LogEntry>> {
    let limit = query.limit.unwrap_or(MAX_LOG_ENTRIES);
    if limit > MAX_LOG_ENTRIES {
        return Err(ApiError::bad_request(format!("limit must be at most {MAX_LOG_ENTRIES}")));
    }
    let of_node = sandbox.history().into_iter().map(|(time, kind, detail)| LogEntry {
        timestamp: Time(time),
        level: match kind {
            EventKind::Failed => LogLevel::Error,
            EventKind::OutOfMemory => LogLevel::Warn,
            _ => LogLevel::Info,
        },
        message: kind.describe().to_owned(),
        fields: (!detail.is_empty()).then(|| ("detail".to_owned(), detail)).into_iter().collect(),
    });
    let of_guest = sandbox.guest_log().await?.into_iter().map(|line| LogEntry {
        timestamp: Time(Timestamp::from_nanosecond(line.unix_nanos.into()).unwrap_or_default()),
        level: if line.is_warning { LogLevel::Warn } else { LogLevel::Info },
        message: line.message,
        fields: line.fields,
    });
    // A guest also remembers its template's warm-up, and what its ancestors ran.
    let born = Time(sandbox.info().started_at - jiff::SignedDuration::from_millis(250));
    let mut entries = Vec::from_iter(of_node.chain(of_guest.filter(|entry| entry.timestamp >= born)));
    entries.sort_by_key(|entry| entry.timestamp);
    let backward = query.direction == Some(Direction::Backward);
    if backward {
        entries.reverse();
    }
    entries.retain(|entry| {
        let time = entry.timestamp.0.as_millisecond();
        query.cursor.is_none_or(|cursor| if backward { time <= cursor } else { time >= cursor })
            && query.level.is_none_or(|level| entry.level >= level)
            && query.search.as_ref().is_none_or(|text| entry.message.contains(text))
    });
    entries.truncate(limit);
    Ok(entries)
}
