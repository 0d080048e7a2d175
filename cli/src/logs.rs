//! `aenv logs`.

use std::io::{self, Write};
use std::time::Duration;

use aenv_api_types::{LogEntry, MAX_LOG_ENTRIES};
use aenv_cli::api::Api;
use aenv_cli::error::{Error, Result};
use aenv_cli::table::printable;

const POLL: Duration = Duration::from_millis(500);

/// The position in a sandbox's log. The API's cursor is a millisecond, so the next page repeats the entries of that
/// millisecond that were already shown.
#[derive(Default)]
struct Position {
    millisecond: i64,
    shown: usize,
}

impl Position {
    /// Moves past a page that was requested from this position, and returns the page's new entries.
    fn advance<'a>(&mut self, page: &'a [LogEntry]) -> &'a [LogEntry] {
        let time = |entry: &LogEntry| entry.timestamp.0.as_millisecond();
        let repeated = page.iter().take(self.shown).take_while(|entry| time(entry) == self.millisecond).count();
        if let Some(millisecond) = page.last().map(time) {
            let shown = page.iter().rev().take_while(|entry| time(entry) == millisecond).count();
            *self = Self { millisecond, shown };
        }
        if self.shown >= MAX_LOG_ENTRIES {
            eprintln!("aenv: entries beyond {MAX_LOG_ENTRIES} in one millisecond are left out");
            *self = Self { millisecond: self.millisecond + 1, shown: 0 };
        }
        &page[repeated..]
    }
}

pub async fn run(api: &Api, id: &str, follow: bool, json: bool) -> Result<()> {
    let mut position = Position::default();
    catch_up(api, id, &mut position, json).await?;
    let mut following = follow;
    while following {
        tokio::time::sleep(POLL).await;
        // The log is read after the sandbox's state, so that the entries about the sandbox's end are not missed.
        following = found(api.get(id).await)? & found(catch_up(api, id, &mut position, json).await)?;
    }
    Ok(())
}

fn found<T>(answer: Result<T>) -> Result<bool> {
    match answer {
        Err(Error::Refused { status: 404, .. }) => Ok(false),
        answer => answer.map(|_| true),
    }
}

async fn catch_up(api: &Api, id: &str, position: &mut Position, json: bool) -> Result<()> {
    loop {
        let page = api.logs(id, position.millisecond).await?;
        for entry in position.advance(&page) {
            writeln!(io::stdout(), "{}", if json { serde_json::to_string(entry)? } else { line(entry) })?;
        }
        if page.len() < MAX_LOG_ENTRIES {
            return Ok(());
        }
    }
}

fn line(LogEntry { timestamp, level, message, fields }: &LogEntry) -> String {
    let field = |(name, value): (&String, &String)| format!(" {name}={}", serde_json::Value::from(value.as_str()));
    printable(&format!("{:.3} {level:5} {message}{}", timestamp.0, String::from_iter(fields.iter().map(field))))
}

#[cfg(test)]
mod tests {
    use aenv_api_types::{LogLevel, Time};

    use super::*;

    #[test]
    fn pages_that_overlap_show_each_entry_once() {
        let entry = |number: usize| LogEntry {
            timestamp: Time(jiff::Timestamp::from_millisecond(number as i64 / 7).unwrap()),
            level: LogLevel::Info,
            message: number.to_string(),
            fields: Default::default(),
        };
        let (mut position, mut shown) = (Position::default(), Vec::new());
        for written in [0, 3, 3, 5, 2500, 2500, 2500, 2500] {
            let later = (0..written).map(entry).filter(|one| one.timestamp.0.as_millisecond() >= position.millisecond);
            let page: Vec<LogEntry> = later.take(MAX_LOG_ENTRIES).collect();
            shown.extend(position.advance(&page).iter().map(|one| one.message.parse::<usize>().unwrap()));
        }
        assert_eq!(shown, Vec::from_iter(0..2500));
    }
}
