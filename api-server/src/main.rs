//! `aenv-server`: E2B's control API and the proxy to sandboxes, on one port. It runs without privileges.

mod arguments;
mod auth;
mod control;
mod dispatch;
mod gateway;
mod grpc;
mod local;
mod member;
mod proxy;
mod rest;
mod server;
mod server_info;
mod telemetry;
mod transport;

// The former paths of the modules that have moved.
use self::transport::listener;

fn main() -> std::process::ExitCode {
    server::main()
}
