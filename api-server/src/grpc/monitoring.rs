//! The calls about the metrics, logs and failures of sandboxes.

use aenv_api_types as api;
use aenv_proto::public as pb;

use super::Answer;
use super::client::Client;
use super::fields::{self, given, given_list, invalid, missing, read_time, time, unsorted};
use super::sandboxes::id;

fn sample(metric: api::Metric) -> pb::MetricsSample {
    let api::Metric {
        timestamp,
        timestamp_unix: _,
        cpu_count,
        cpu_used_pct,
        mem_used,
        mem_total,
        mem_cache,
        disk_used,
        disk_total,
    } = metric;
    pb::MetricsSample {
        time: Some(time(timestamp)),
        cpu_count,
        cpu_used_percent: cpu_used_pct,
        memory_used_bytes: mem_used,
        memory_total_bytes: mem_total,
        memory_cache_bytes: mem_cache,
        disk_used_bytes: disk_used,
        disk_total_bytes: disk_total,
    }
}

fn log_entry(api::LogEntry { timestamp, level, message, fields }: api::LogEntry) -> pb::LogEntry {
    let level = match level {
        api::LogLevel::Debug => pb::LogLevel::Debug,
        api::LogLevel::Info => pb::LogLevel::Info,
        api::LogLevel::Warn => pb::LogLevel::Warn,
        api::LogLevel::Error => pb::LogLevel::Error,
    };
    pb::LogEntry { time: Some(time(timestamp)), level: level.into(), message, fields: unsorted(fields) }
}

fn failed_sandbox(sandbox: api::FailedSandbox) -> pb::FailedSandbox {
    let api::FailedSandbox {
        sandbox_id,
        template_id,
        state: api::FailedState::Failed,
        team,
        metadata,
        started_at,
        failed_at,
        cause,
    } = sandbox;
    pb::FailedSandbox {
        sandbox_id,
        template_id,
        team: team.unwrap_or_default(),
        metadata: unsorted(metadata),
        started_at: Some(time(started_at)),
        failed_at: Some(time(failed_at)),
        cause,
    }
}

pub async fn metrics(client: Client, request: pb::GetMetricsRequest) -> Answer<pb::GetMetricsResponse> {
    let pb::GetMetricsRequest { sandbox_id, start, end } = request;
    let query = api::MetricsQuery {
        start: read_time("start", start)?.map(jiff::Timestamp::as_second),
        end: read_time("end", end)?.map(jiff::Timestamp::as_second),
    };
    let samples = client.call(api::GetMetrics { id: id(sandbox_id)?, query }).await?;
    Ok(pb::GetMetricsResponse { samples: samples.into_iter().map(sample).collect() })
}

pub async fn latest_metrics(
    client: Client,
    pb::GetLatestMetricsRequest { sandbox_ids }: pb::GetLatestMetricsRequest,
) -> Answer<pb::GetLatestMetricsResponse> {
    // A gateway would send such an id on as two.
    if sandbox_ids.iter().any(|id| id.contains(',')) {
        return Err(invalid("sandbox_ids", "an id has no comma; give each as an element of its own"));
    }
    let sandbox_ids = api::CommaSeparated(given_list(sandbox_ids).ok_or_else(|| missing("sandbox_ids"))?);
    let api::NewestMetrics { sandboxes } =
        client.call(api::GetNewestMetrics { query: api::NewestMetricsQuery { sandbox_ids } }).await?;
    Ok(pb::GetLatestMetricsResponse { samples: sandboxes.into_iter().map(|(id, one)| (id, sample(one))).collect() })
}

pub async fn logs(client: Client, request: pb::GetLogsRequest) -> Answer<pb::GetLogsResponse> {
    let pb::GetLogsRequest { sandbox_id, cursor, limit, newest_first, min_level, search } = request;
    let query = api::LogQuery {
        cursor: read_time("cursor", cursor)?.map(jiff::Timestamp::as_millisecond),
        limit: fields::limit(limit),
        direction: Some(if newest_first { api::Direction::Backward } else { api::Direction::Forward }),
        level: match fields::named("min_level", min_level)? {
            pb::LogLevel::Unspecified => None,
            pb::LogLevel::Debug => Some(api::LogLevel::Debug),
            pb::LogLevel::Info => Some(api::LogLevel::Info),
            pb::LogLevel::Warn => Some(api::LogLevel::Warn),
            pb::LogLevel::Error => Some(api::LogLevel::Error),
        },
        search: given(search),
    };
    let api::Logs { logs } = client.call(api::GetLogs { id: id(sandbox_id)?, query }).await?;
    Ok(pb::GetLogsResponse { entries: logs.into_iter().map(log_entry).collect() })
}

pub async fn list_failed(client: Client, request: pb::ListFailedRequest) -> Answer<pb::ListFailedResponse> {
    let pb::ListFailedRequest { metadata, page_size, page_token } = request;
    let query = api::FailedSandboxQuery {
        metadata: fields::metadata_filter(metadata),
        limit: fields::limit(page_size),
        next_token: given(page_token),
    };
    let page = client.call(api::ListFailedSandboxes { query }).await?;
    let (sandboxes, next_page_token) = fields::page(page, failed_sandbox);
    Ok(pb::ListFailedResponse { sandboxes, next_page_token })
}
