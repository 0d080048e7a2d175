//! Refuses the fields that this version of the API does not have. Protobuf's decoders drop them, so a client of a later
//! version would get something other than what it asked for.

use std::collections::HashMap;
use std::sync::LazyLock;

use aenv_proto::public::DESCRIPTORS;
use axum::body::{Body, Bytes};
use futures_util::StreamExt;
use prost::Message;
use prost::encoding::{DecodeContext, WireType, decode_key, decode_varint, skip_field};
use prost_types::{DescriptorProto, FileDescriptorSet};
use tonic::Status;

/// A flag and a length.
const PREFIX_BYTES: usize = 5;

#[derive(Default)]
struct Schema {
    /// The type of each call's requests, by its path.
    requests: HashMap<String, String>,
    /// For each type of message, the types of its fields by their numbers. A scalar's is empty.
    fields: HashMap<String, HashMap<u32, String>>,
}

static SCHEMA: LazyLock<Schema> = LazyLock::new(|| {
    let mut schema = Schema::default();
    for file in FileDescriptorSet::decode(DESCRIPTORS).expect("they were compiled with this program").file {
        for service in &file.service {
            for call in &service.method {
                let path = format!("/{}.{}/{}", file.package(), service.name(), call.name());
                schema.requests.insert(path, call.input_type().to_owned());
            }
        }
        schema.add(&format!(".{}", file.package()), &file.message_type);
    }
    schema
});

impl Schema {
    fn add(&mut self, scope: &str, messages: &[DescriptorProto]) {
        for message in messages {
            let name = format!("{scope}.{}", message.name());
            self.add(&name, &message.nested_type);
            let fields = message.field.iter().map(|field| (field.number() as u32, field.type_name().to_owned()));
            self.fields.insert(name, fields.collect());
        }
    }

    /// The first field that is neither known nor empty. What is malformed is left for the decoder to refuse.
    fn unknown_field(&self, type_name: &str, mut bytes: &[u8]) -> Option<String> {
        let fields = self.fields.get(type_name)?;
        while !bytes.is_empty() {
            let (number, wire_type) = decode_key(&mut bytes).ok()?;
            let content = if wire_type == WireType::LengthDelimited {
                let length = usize::try_from(decode_varint(&mut bytes).ok()?).ok()?;
                Some(bytes.split_off(..length)?)
            } else {
                skip_field(wire_type, number, &mut bytes, DecodeContext::default()).ok()?;
                None
            };
            let unknown = match (fields.get(&number), content) {
                (Some(inner), Some(content)) => self.unknown_field(inner, content),
                (Some(_), None) | (None, Some([])) => None,
                (None, _) => Some(format!("field {number} of {}", type_name.trim_start_matches('.'))),
            };
            if unknown.is_some() {
                return unknown;
            }
        }
        None
    }
}

/// The body of a call to `path`, which fails before any message with an unknown field is whole.
pub fn checked(path: &str, body: Body) -> Body {
    let Some(type_name) = SCHEMA.requests.get(path) else { return body };
    let mut unchecked = Vec::new();
    Body::from_stream(body.into_data_stream().map(move |chunk| -> Result<Bytes, Status> {
        // tonic takes a request that was cancelled for one that is complete, which would end a file or an input early.
        let chunk = chunk.map_err(|error| Status::aborted(format!("the request was cut: {error}")))?;
        unchecked.extend_from_slice(&chunk);
        let mut rest = &unchecked[..];
        while let Some(([is_compressed, length @ ..], after)) = rest.split_first_chunk::<PREFIX_BYTES>() {
            let length = u32::from_be_bytes(*length) as usize;
            let Some((message, later)) = after.split_at_checked(length) else { break };
            if *is_compressed == 0
                && let Some(field) = SCHEMA.unknown_field(type_name, message)
            {
                return Err(Status::invalid_argument(format!("{field} is not supported by this node; leave it out")));
            }
            rest = later;
        }
        let checked = unchecked.len() - rest.len();
        unchecked.drain(..checked);
        Ok(chunk)
    }))
}

#[cfg(test)]
mod tests {
    use aenv_proto::public::{BatchCreateRequest, CreateRequest};

    use super::*;

    #[test]
    fn an_unknown_field_is_found_at_any_depth_unless_it_is_empty() {
        let metadata = [("a".to_owned(), String::new())].into();
        let create = CreateRequest { metadata, cpu_count: Some(0), ..CreateRequest::default() };
        let find = |bytes: &[u8]| SCHEMA.unknown_field(&SCHEMA.requests["/aenv.v1.Sandboxes/BatchCreate"], bytes);
        let batch = BatchCreateRequest { requests: vec![create], copies: Some(2) }.encode_to_vec();
        let with = |more: &[u8]| find(&[&batch, more].concat());
        assert_eq!(with(&[]), None);
        // Field 99 as an empty string, as a number, and as a number inside a further request.
        assert_eq!(with(&[0x9a, 6, 0]), None);
        assert_eq!(with(&[0x98, 6, 1]).unwrap(), "field 99 of aenv.v1.BatchCreateRequest");
        assert_eq!(with(&[0x0a, 3, 0x98, 6, 1]).unwrap(), "field 99 of aenv.v1.CreateRequest");
        assert_eq!(with(&[0x0a, 0xff, 0xff, 0x7f]), None);
    }
}
