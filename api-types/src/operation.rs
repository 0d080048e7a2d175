//! What every operation has in common.

use http::{Method, StatusCode};
use schemars::{Schema, SchemaGenerator};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::response::ResponseBody;
use crate::strict::InvalidRequest;

/// A request of the API. Its fields are the placeholders of its path, and `query` and `body` if it takes them.
pub trait Operation: Clone + Serialize + DeserializeOwned + Send + Sync + 'static {
    const SPEC: &'static Spec;
    type Response: ResponseBody;

    fn encode(&self) -> RawRequest;

    /// Refuses, by name, each query parameter and field that the operation does not have.
    fn decode(raw: RawRequest) -> Result<Self, InvalidRequest>;
}

/// A request as it travels over HTTP, apart from its headers.
#[derive(Clone, Default)]
pub struct RawRequest {
    /// The decoded values of the path's placeholders, in order.
    pub path_values: Vec<String>,
    /// The query string, without its question mark.
    pub query: String,
    pub body: Vec<u8>,
}

/// Who may call an operation.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Access {
    /// No credential is needed.
    Anyone,
    /// Any API key will do: a team's or the operator's.
    Team,
    Operator,
    /// REST takes the volume's bearer token.
    VolumeToken,
}

pub(crate) type SchemaFn = fn(&mut SchemaGenerator) -> Schema;

#[derive(Clone, Copy)]
pub enum RequestBody {
    None,
    Json(SchemaFn),
    /// Bytes of any length, which are not part of the operation's struct.
    Stream,
}

/// One row of the table of operations.
pub struct Spec {
    /// The name of the operation's struct, such as `PauseSandbox`.
    pub name: &'static str,
    /// The lines of the row's doc comment. The first paragraph is the summary.
    pub docs: &'static [&'static str],
    /// The operation's group in the OpenAPI document.
    pub tag: &'static str,
    pub method: Method,
    pub path: &'static str,
    pub access: Access,
    /// Whether it takes an `Idempotency-Key`.
    pub is_idempotent: bool,
    pub query: Option<SchemaFn>,
    pub body: RequestBody,
    /// The status of a success.
    pub status: StatusCode,
    pub(crate) responses: fn(&mut SchemaGenerator, StatusCode) -> serde_json::Value,
}

impl Spec {
    /// Whether this is E2B's first version of an operation, whose successor has the same name without `V1`.
    pub fn is_older_version(&self) -> bool {
        self.name.ends_with("V1")
    }

    /// The names of the path's placeholders, in order.
    pub fn placeholders(&self) -> impl Iterator<Item = &'static str> {
        self.path.split('/').filter_map(|part| part.strip_prefix('{')?.strip_suffix('}'))
    }
}

/// Turns the table into a struct for each operation, and into [`crate::OPERATIONS`].
macro_rules! define_operations {
    ($($_section:ident { $($_group:ident $tag:literal {
        $($(#[doc = $doc:literal])* $name:ident $_function:ident { $($row:tt)* })*
    })* })*) => {
        $($($($crate::operation::define_operation!([$($doc),*] $name $tag $($row)*);)*)*)*

        /// Every operation, in the order of the table.
        pub const OPERATIONS: &[&Spec] = &[$($($($name::SPEC,)*)*)*];
    };
}

macro_rules! define_operation {
    (
        [$($doc:literal),*] $name:ident $tag:literal
        $method:ident $path:literal ($($placeholder:ident),*), $access:ident,
        $(idempotent: $idempotent:literal,)? $(query: $query:ty,)? $(body: $body:ty,)? $(stream: $stream:literal,)?
        => $status:ident $response:ty
    ) => {
        $(#[doc = $doc])*
        #[derive(Clone, Serialize, Deserialize)]
        pub struct $name {
            $(pub $placeholder: String,)*
            $(pub query: $query,)?
            $(pub body: $body,)?
        }

        // Which of the variables are used depends on the row.
        #[allow(unused_mut, unused_variables)]
        impl Operation for $name {
            const SPEC: &'static Spec = &Spec {
                name: stringify!($name),
                docs: &[$($doc),*],
                tag: $tag,
                method: Method::$method,
                path: $path,
                access: Access::$access,
                is_idempotent: first_of!($($idempotent,)? false),
                query: first_of!($(Some(<$query>::json_schema),)? None),
                body: first_of!(
                    $(RequestBody::Json(SchemaGenerator::subschema_for::<$body>),)?
                    $(if $stream { RequestBody::Stream } else { RequestBody::None },)?
                    RequestBody::None
                ),
                status: StatusCode::$status,
                responses: <$response>::describe,
            };
            type Response = $response;

            fn encode(&self) -> RawRequest {
                RawRequest {
                    path_values: vec![$(self.$placeholder.clone()),*],
                    query: first_of!($(client::encode_query::<$query>(&self.query),)? String::new()),
                    body: first_of!($(client::encode_body::<$body>(&self.body),)? Vec::new()),
                }
            }

            fn decode(raw: RawRequest) -> Result<Self, InvalidRequest> {
                strict::refuse_absent_parts(Self::SPEC, &raw)?;
                let mut path_values = raw.path_values.into_iter();
                Ok(Self {
                    $($placeholder: path_values.next().ok_or_else(|| InvalidRequest::missing(stringify!($placeholder)))?,)*
                    $(query: strict::parse_query::<$query>(&raw.query)?,)?
                    $(body: strict::parse_body::<$body>(&raw.body)?,)?
                })
            }
        }
    };
}

/// Gives an optional part of a row its default.
macro_rules! first_of {
    ($first:expr $(, $_other:expr)*) => {
        $first
    };
}

pub(crate) use {define_operation, define_operations, first_of};
