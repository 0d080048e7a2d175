//! Fails when an operation exists in only one of REST and gRPC.
//!
//! The test makes every call of `aenv.proto`, and a fake control plane records the operations that arrive.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use aenv_api_types::{self as api, OPERATIONS, Operation, RawResponse, ResponseBody};
use aenv_orchestrator::Team;
use aenv_proto::public::DESCRIPTORS;
use axum::body::Body;
use axum::http::{HeaderMap, Request, header};
use http_body_util::BodyExt;
use parking_lot::Mutex;
use prost::{Message, encoding};
use prost_types::field_descriptor_proto::Type;
use prost_types::{DescriptorProto, FileDescriptorSet};
use tower::ServiceExt;

use super::client::Client;
use super::{Backend, SERVICE_NAMES, services};
use crate::control::{self, Answer, ApiError, Caller, Download, Transfers, Upload};
use crate::telemetry::Meters;

/// Beside these, gRPC lacks E2B's older versions of operations, whose successors it has.
const ONLY_IN_REST: [(&str, &str); 6] = [
    ("CheckHealth", "gRPC has the standard service grpc.health.v1.Health"),
    ("GetOpenApi", "gRPC describes itself by reflection"),
    ("GetConsole", "it is a web page"),
    ("GetConsoleFile", "it is a part of a web page"),
    ("GetNodeMetrics", "Prometheus scrapes over HTTP"),
    ("GetAuthority", "a client needs the certificate before it can set up its channel"),
];

const IN_THE_GUEST: &str = "over HTTP the guest's agent serves it, behind the proxy";
const ONLY_IN_GRPC: [(&str, &str); 6] = [
    ("Sandboxes/Run", IN_THE_GUEST),
    ("Sandboxes/Exec", IN_THE_GUEST),
    ("Sandboxes/Attach", IN_THE_GUEST),
    ("Sandboxes/Upload", IN_THE_GUEST),
    ("Sandboxes/Download", IN_THE_GUEST),
    ("Sandboxes/WatchEvents", "it is an endless stream, and REST clients poll the listings or the logs"),
];

/// The names of the operations that have arrived.
#[derive(Default)]
struct Recorder(Mutex<Vec<&'static str>>);

impl Recorder {
    fn refuse<O: Operation, T>(&self) -> Answer<T> {
        self.0.lock().push(O::SPEC.name);
        Err(ApiError::bad_request("this control plane only records"))
    }

    /// An upload needs a link first, so that one operation must succeed.
    fn answer<O: Operation>(&self) -> Answer<O::Response> {
        let link = RawResponse::new(br#"{"present": false, "url": "http://localhost/uploads/token"}"#.into());
        self.refuse::<O, _>().or_else(|refusal| O::Response::decode(link).map_err(|_| refusal))
    }
}

macro_rules! record_operations {
    (
        control_plane { $($resource:ident $_tag:literal {
            $($(#[$_doc:meta])* $name:ident $method:ident $_row:tt)*
        })* }
        direct $_direct:tt
    ) => {$(
        #[async_trait::async_trait]
        impl control::$resource for Recorder {
            $(async fn $method(&self, _: &Caller, _: api::$name) -> Answer<<api::$name as Operation>::Response> {
                self.answer::<api::$name>()
            })*
        }
    )*};
}

api::with_operations!(record_operations);

#[async_trait::async_trait]
impl Transfers for Recorder {
    async fn upload_files(&self, _: &Caller, _: api::UploadFiles, _: Upload) -> Answer<()> {
        self.refuse::<api::UploadFiles, _>()
    }

    async fn read_volume_file(&self, _: &Caller, _: api::ReadVolumeFile) -> Answer<Download> {
        self.refuse::<api::ReadVolumeFile, _>()
    }

    async fn write_volume_file(&self, _: &Caller, _: api::WriteVolumeFile, _: Upload) -> Answer<api::VolumeEntry> {
        self.refuse::<api::WriteVolumeFile, _>()
    }
}

/// Adds the messages, with those nested in them, by their full names.
fn index(all: &mut HashMap<String, DescriptorProto>, scope: &str, messages: &[DescriptorProto]) {
    for message in messages {
        let name = format!("{scope}.{}", message.name());
        index(all, &name, &message.nested_type);
        all.insert(name, message.clone());
    }
}

/// Encodes a message whose strings, 32-bit numbers and nested messages are all set, so that nothing is missing.
fn sample(all: &HashMap<String, DescriptorProto>, name: &str) -> Vec<u8> {
    let mut bytes = Vec::new();
    for field in &all[name].field {
        let number = field.number() as u32;
        match field.r#type() {
            // This text passes for a name and for an address.
            Type::String => encoding::string::encode(number, &"192.0.2.1".to_owned(), &mut bytes),
            Type::Uint32 => encoding::uint32::encode(number, &1, &mut bytes),
            // A login with all its fields set contradicts itself.
            Type::Message if field.type_name() != ".aenv.v1.RegistryLogin" => {
                encoding::bytes::encode(number, &sample(all, field.type_name()), &mut bytes);
            }
            _ => {}
        }
    }
    bytes
}

/// Makes one call, reads its answer to the end, and returns the operations that it has caused.
async fn operations_of(path: &str, message: &[u8]) -> Vec<&'static str> {
    let (recorder, (events, _)) = (Arc::new(Recorder::default()), tokio::sync::broadcast::channel(1));
    let client = Client::new(recorder.clone(), Meters::new(), Team::Operator, &HeaderMap::new());
    // A message of gRPC has the same frame as one of Connect.
    let frame = aenv_proto::connect::encode(aenv_proto::connect::MESSAGE, message);
    let request = Request::post(path).header(header::CONTENT_TYPE, "application/grpc").extension(client);
    let request = request.body(Body::from(frame)).unwrap();
    // The services own the only sender of events, so a watch ends with them.
    let Ok(response) = services(Backend::Gateway(events)).into_axum_router().oneshot(request).await;
    response.into_body().collect().await.unwrap();
    std::mem::take(&mut *recorder.0.lock())
}

#[tokio::test]
async fn rest_and_grpc_have_the_same_operations() {
    let (files, mut messages) = (FileDescriptorSet::decode(DESCRIPTORS).unwrap().file, HashMap::new());
    for file in &files {
        index(&mut messages, &format!(".{}", file.package()), &file.message_type);
    }
    let (mut reached, mut only_in_grpc) = (BTreeSet::new(), BTreeSet::new());
    for service in files.iter().flat_map(|file| &file.service) {
        assert!(SERVICE_NAMES.contains(&format!("aenv.v1.{}", service.name()).as_str()));
        for method in &service.method {
            let name = format!("{}/{}", service.name(), method.name());
            let operations = operations_of(&format!("/aenv.v1.{name}"), &sample(&messages, method.input_type())).await;
            if operations.is_empty() {
                only_in_grpc.insert(name);
            }
            reached.extend(operations);
        }
    }

    let current = OPERATIONS.iter().filter(|spec| !spec.is_older_version()).map(|spec| spec.name);
    let only_in_rest = BTreeSet::from_iter(current.filter(|name| !reached.contains(name)));
    assert_eq!(only_in_rest, ONLY_IN_REST.map(|(name, _reason)| name).into(), "no gRPC call makes these operations");
    assert_eq!(
        only_in_grpc,
        ONLY_IN_GRPC.map(|(name, _reason)| name.to_owned()).into(),
        "these gRPC calls make no operation"
    );
}
