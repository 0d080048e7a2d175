//! What a node makes of a request: traffic for a guest, a gRPC call, or one of the control API.

use axum::Router;
use axum::body::Body;
use axum::http::Request;
use axum::response::Response;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use hyper::body::Incoming;

use crate::listener::{Handler, call, is_grpc};
use crate::proxy::Proxy;

pub struct Front {
    pub proxy: Proxy,
    pub api: Router,
    pub grpc: Router,
}

impl Handler for Front {
    fn answer(&self, request: Request<Incoming>) -> BoxFuture<'_, Response> {
        match self.proxy.route(&request) {
            Some(target) => self.proxy.forward(target, request).boxed(),
            None if is_grpc(request.headers()) => call(&self.grpc, request.map(Body::new)).boxed(),
            None => call(&self.api, request.map(Body::new)).boxed(),
        }
    }
}
