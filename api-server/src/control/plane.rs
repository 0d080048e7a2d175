//! The traits that the table of operations makes: one for each resource, and [`ControlPlane`] for all together.
//!
//! The row `PauseSandbox pause_sandbox` in the group `Pauses` becomes this method:
//!
//! ```text
//! trait Pauses { async fn pause_sandbox(&self, caller: &Caller, request: PauseSandbox) -> Answer<()>; }
//! ```

use aenv_api_types::{self as api, Operation, RawRequest, RawResponse, ResponseBody, Spec};
use futures_util::future::BoxFuture;

use super::{Answer, Caller, Transfers};

/// An operation that has a method in [`ControlPlane`].
pub trait Callable: Operation {
    fn dispatch<'a>(self, plane: &'a dyn ControlPlane, caller: &'a Caller) -> BoxFuture<'a, Answer<Self::Response>>;
}

/// Checks that the caller may make this call, and makes it.
pub async fn call<O: Callable>(plane: &dyn ControlPlane, caller: &Caller, operation: O) -> Answer<O::Response> {
    caller.require(O::SPEC.access)?;
    operation.dispatch(plane, caller).await
}

/// An operation whose type is erased, for code that finds it by its route or its name.
pub struct Endpoint {
    pub spec: &'static Spec,
    /// Decodes the request, makes the [`call`], and encodes the response.
    pub call: for<'a> fn(&'a dyn ControlPlane, &'a Caller, RawRequest) -> BoxFuture<'a, Answer<RawResponse>>,
}

fn call_raw<'a, O: Callable>(
    plane: &'a dyn ControlPlane,
    caller: &'a Caller,
    raw: RawRequest,
) -> BoxFuture<'a, Answer<RawResponse>> {
    Box::pin(async move {
        // A caller without the right learns nothing of what is wrong with the request.
        caller.require(O::SPEC.access)?;
        Ok(call(plane, caller, O::decode(raw)?).await?.encode(O::SPEC.status))
    })
}

macro_rules! define_traits {
    (
        control_plane { $($resource:ident $_tag:literal {
            $($(#[$doc:meta])* $name:ident $method:ident $_row:tt)*
        })* }
        direct $_direct:tt
    ) => {
        $(
            #[async_trait::async_trait]
            pub trait $resource: Send + Sync {
                $(
                    $(#[$doc])*
                    async fn $method(&self, caller: &Caller, request: api::$name)
                    -> Answer<<api::$name as Operation>::Response>;
                )*
            }

            $(impl Callable for api::$name {
                fn dispatch<'a>(
                    self,
                    plane: &'a dyn ControlPlane,
                    caller: &'a Caller,
                ) -> BoxFuture<'a, Answer<Self::Response>> {
                    plane.$method(caller, self)
                }
            })*
        )*

        /// The whole control API. Use [`call`] rather than its methods, which do not check for the operator's key.
        pub trait ControlPlane: $($resource +)* Transfers {}

        impl<T: $($resource +)* Transfers> ControlPlane for T {}

        /// Every operation that has a method in one of the generated traits.
        pub const ENDPOINTS: &[Endpoint] = &[$($(Endpoint { spec: api::$name::SPEC, call: call_raw::<api::$name> },)*)*];
    };
}

api::with_operations!(define_traits);
