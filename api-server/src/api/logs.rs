//! A sandbox's log: its lifecycle, and what its agent says of its processes.

use std::collections::BTreeMap;

use aenv_orchestrator::{EventKind, Sandbox};
use axum::Json;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::extract::{Named, Parameters};
use super::{Answer, views};
use crate::error::ApiError;

const MAX_ENTRIES: usize = 1000;

#[derive(Clone, Copy, PartialEq, PartialOrd, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Level {
    Debug,
    Info,
    Warn,
    Error,
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Direction {
    Forward,
    Backward,
}

struct Entry {
    time: Timestamp,
    level: Level,
    message: String,
    fields: BTreeMap<String, String>,
}

#[derive(Deserialize)]
pub struct Selection {
    /// In Unix milliseconds.
    #[serde(alias = "start")]
    cursor: Option<i64>,
    limit: Option<usize>,
    direction: Option<Direction>,
    level: Option<Level>,
    search: Option<String>,
}

impl Selection {
    async fn of(&self, sandbox: &Sandbox) -> Answer<Vec<Entry>> {
        let limit = self.limit.unwrap_or(MAX_ENTRIES);
        if limit > MAX_ENTRIES {
            return Err(ApiError::bad_request(format!("limit must be at most {MAX_ENTRIES}")));
        }
        let of_node = sandbox.history().into_iter().map(|(time, kind, detail)| Entry {
            time,
            level: match kind {
                EventKind::Failed => Level::Error,
                EventKind::OutOfMemory => Level::Warn,
                _ => Level::Info,
            },
            message: kind.describe().to_owned(),
            fields: (!detail.is_empty()).then(|| ("detail".to_owned(), detail)).into_iter().collect(),
        });
        let of_guest = sandbox.guest_log().await?.into_iter().map(|line| Entry {
            time: Timestamp::from_nanosecond(line.unix_nanos.into()).unwrap_or_default(),
            level: if line.is_warning { Level::Warn } else { Level::Info },
            message: line.message,
            fields: line.fields,
        });
        // A guest also remembers its template's warm-up, and what its ancestors ran.
        let born = sandbox.info().started_at - jiff::SignedDuration::from_millis(250);
        let mut entries: Vec<Entry> = of_node.chain(of_guest.filter(|entry| entry.time >= born)).collect();
        entries.sort_by_key(|entry| entry.time);
        let backward = self.direction == Some(Direction::Backward);
        if backward {
            entries.reverse();
        }
        entries.retain(|entry| {
            let time = entry.time.as_millisecond();
            self.cursor.is_none_or(|cursor| if backward { time <= cursor } else { time >= cursor })
                && self.level.is_none_or(|level| entry.level >= level)
                && self.search.as_ref().is_none_or(|text| entry.message.contains(text))
        });
        entries.truncate(limit);
        Ok(entries)
    }
}

fn view(Entry { time, level, message, fields }: &Entry) -> Value {
    json!({"timestamp": views::time(*time), "level": level, "message": message, "fields": fields})
}

pub async fn v1(Named(sandbox): Named, Parameters(selection): Parameters<Selection>) -> Answer<Json<Value>> {
    let entries = selection.of(&sandbox).await?;
    let line = |Entry { time, level, message, fields }: &Entry| {
        let line = views::with(json!(fields), json!({"level": level, "message": message}));
        json!({"timestamp": views::time(*time), "line": line.to_string()})
    };
    let (lines, entries): (Vec<_>, Vec<_>) = entries.iter().map(|entry| (line(entry), view(entry))).unzip();
    Ok(Json(json!({"logs": lines, "logEntries": entries})))
}

pub async fn v2(Named(sandbox): Named, Parameters(selection): Parameters<Selection>) -> Answer<Json<Value>> {
    Ok(Json(json!({"logs": selection.of(&sandbox).await?.iter().map(view).collect::<Value>()})))
}
