//! Converts the values that the messages of several services have.
//!
//! Protobuf cannot tell an empty string, an empty list or a zero from a missing one, so these count as not given.

use std::collections::HashMap;

use aenv_api_types as api;
use aenv_proto::public as pb;
use tonic::Status;

use super::Answer;

pub fn invalid(field: &str, problem: impl std::fmt::Display) -> Status {
    super::status::bounded(tonic::Code::InvalidArgument, &format!("{field}: {problem}"))
}

pub fn missing(field: &str) -> Status {
    Status::invalid_argument(format!("{field} is missing"))
}

pub fn given(text: String) -> Option<String> {
    (!text.is_empty()).then_some(text)
}

pub fn given_list<T>(items: Vec<T>) -> Option<Vec<T>> {
    (!items.is_empty()).then_some(items)
}

pub fn required(field: &str, text: String) -> Answer<String> {
    given(text).ok_or_else(|| missing(field))
}

pub fn limit(count: u32) -> Option<usize> {
    (count != 0).then_some(count as usize)
}

pub fn seconds(field: &str, seconds: Option<u32>) -> Answer<Option<api::Seconds>> {
    seconds.map(|seconds| u64::from(seconds).try_into()).transpose().map_err(|problem| invalid(field, problem))
}

/// Refuses a number that this version of the enum has no name for.
pub fn named<E: TryFrom<i32, Error = prost::UnknownEnumValue>>(field: &str, number: i32) -> Answer<E> {
    E::try_from(number).map_err(|error| invalid(field, error))
}

pub fn sorted(pairs: HashMap<String, String>) -> api::Strings {
    pairs.into_iter().collect()
}

pub fn unsorted(pairs: api::Strings) -> HashMap<String, String> {
    pairs.into_iter().collect()
}

pub fn metadata_filter(pairs: HashMap<String, String>) -> Option<api::MetadataFilter> {
    given_list(pairs.into_iter().collect()).map(api::MetadataFilter)
}

/// Returns the messages for a page's items, and the token of the next page, which is empty after the last.
pub fn page<T, M>(page: api::Page<T>, message: impl Fn(T) -> M) -> (Vec<M>, String) {
    let api::Page { items, next_token, sort_times: _ } = page;
    (items.into_iter().map(message).collect(), next_token.unwrap_or_default())
}

pub fn read_time(field: &str, time: Option<pb::Timestamp>) -> Answer<Option<jiff::Timestamp>> {
    let time = time.map(|pb::Timestamp { seconds, nanos }| jiff::Timestamp::new(seconds, nanos));
    time.transpose().map_err(|error| invalid(field, error))
}

pub fn exact_time(time: jiff::Timestamp) -> pb::Timestamp {
    pb::Timestamp { seconds: time.as_second(), nanos: time.subsec_nanosecond() }
}

/// The time has whole microseconds, as it has over HTTP and at a gateway.
pub fn time(api::Time(time): api::Time) -> pb::Timestamp {
    pb::Timestamp { seconds: time.as_second(), nanos: time.subsec_microsecond() * 1000 }
}

pub fn wait_for(number: i32) -> Answer<api::WaitFor> {
    match pb::Durability::try_from(number) {
        Ok(pb::Durability::Unspecified | pb::Durability::Captured) => Ok(api::WaitFor::Captured),
        Ok(pb::Durability::Disk) => Ok(api::WaitFor::Disk),
        Ok(pb::Durability::Store) => Ok(api::WaitFor::Store),
        Ok(pb::Durability::Lost) | Err(_) => {
            Err(Status::invalid_argument("wait_for must be DURABILITY_CAPTURED, DURABILITY_DISK or DURABILITY_STORE"))
        }
    }
}

pub fn durability(durability: Option<api::Durability>) -> i32 {
    i32::from(match durability {
        None => pb::Durability::Unspecified,
        Some(api::Durability::Captured) => pb::Durability::Captured,
        Some(api::Durability::Disk) => pb::Durability::Disk,
        Some(api::Durability::Store) => pb::Durability::Store,
        Some(api::Durability::Lost) => pb::Durability::Lost,
    })
}

pub fn state(state: api::SandboxState) -> i32 {
    i32::from(match state {
        api::SandboxState::Running => pb::State::Running,
        api::SandboxState::Paused => pb::State::Paused,
    })
}

pub fn registry(login: Option<pb::RegistryLogin>) -> Answer<Option<api::Registry>> {
    use pb::registry_login::Cloud;
    let Some(pb::RegistryLogin { username, password, cloud }) = login else { return Ok(None) };
    Ok(Some(match cloud {
        None => api::Registry::Login { username, password },
        Some(_) if !username.is_empty() || !password.is_empty() => {
            return Err(invalid("image_registry", "give either a username and a password, or a cloud's key"));
        }
        Some(Cloud::GcpServiceAccountJson(service_account_json)) => api::Registry::Gcp { service_account_json },
        Some(Cloud::Aws(pb::AwsKey { access_key_id, secret_access_key, region })) => api::Registry::Aws {
            aws_access_key_id: access_key_id,
            aws_secret_access_key: secret_access_key,
            aws_region: region,
        },
    }))
}

pub fn drives(drives: Vec<pb::Drive>) -> Answer<Option<Vec<api::Drive>>> {
    let drive = |pb::Drive { image, image_registry, mount_path, writable, size_mb }| {
        Ok(api::Drive {
            image: required("a drive's image", image)?,
            image_registry: registry(image_registry)?,
            mount_path: given(mount_path),
            read_only: Some(!writable),
            size_mb,
        })
    };
    drives.into_iter().map(drive).collect::<Answer<_>>().map(given_list)
}
