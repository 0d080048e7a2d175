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

pub use server::main;

#[cfg(test)]
mod tests {
    #[test]
    fn each_folder_imports_only_the_folders_below_it() {
        let order: &[&[&str]] = &[
            &["server"],
            &["gateway", "member"],
            &["rest", "grpc", "local", "dispatch"],
            &["proxy", "transport", "server_info"],
            &["auth", "telemetry"],
            &["control", "arguments"],
        ];
        assert_eq!(aenv_service::imports::violations(concat!(env!("CARGO_MANIFEST_DIR"), "/src"), order), [""; 0]);
    }
}
