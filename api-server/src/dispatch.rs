//! Sends each request that reaches a node to the proxy, to gRPC or to REST.

use axum::Router;
use axum::body::Body;
use axum::http::Request;
use axum::response::Response;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use hyper::body::Incoming;

use crate::proxy::Proxy;
use crate::transport::listener::{Handler, call, is_grpc};

pub struct Dispatcher {
    pub proxy: Proxy,
    pub api: Router,
    pub grpc: Router,
}

impl Dispatcher {
    /// `control` answers what is neither for a guest nor gRPC.
    pub fn route<'a>(
        &'a self,
        request: Request<Incoming>,
        control: impl FnOnce(Request<Body>) -> BoxFuture<'a, Response>,
    ) -> BoxFuture<'a, Response> {
        match self.proxy.route(&request) {
            Some(target) => self.proxy.forward(target, request).boxed(),
            None if is_grpc(request.headers()) => call(&self.grpc, request.map(Body::new)).boxed(),
            None => control(request.map(Body::new)),
        }
    }
}

impl Handler for Dispatcher {
    fn answer(&self, request: Request<Incoming>) -> BoxFuture<'_, Response> {
        self.route(request, |request| call(&self.api, request).boxed())
    }
}
