//! SeaweedFS on loopback.

use std::fs::{self, File};
use std::io::Write;
use std::net::TcpListener;
use std::process::Stdio;
use std::time::Duration;

use aenv_store::Store;
use object_store::aws::AmazonS3Builder;
use object_store::prefix::PrefixStore;
use tempfile::TempDir;
use tokio::process::{Child, Command};

use crate::support::*;

const SECRET: &str = "hunter2";
const IDENTITIES: &str = r#"{"identities": [{"name": "tester", "actions": ["Admin", "Read", "Write", "List"],
    "credentials": [{"accessKey": "tester", "secretKey": "hunter2"}]}]}"#;

pub struct Server {
    endpoint: String,
    _process: Child,
    folder: TempDir,
}

impl Server {
    pub async fn start() -> Self {
        let program = std::env::var_os("AENV_WEED").expect("THIS TEST CANNOT RUN: set AENV_WEED to SeaweedFS's `weed`");
        let folder = TempDir::new().unwrap();
        fs::write(folder.path().join("s3.json"), IDENTITIES).unwrap();
        let log = File::create(folder.path().join("log")).unwrap();
        let mut command = Command::new(program);
        command.current_dir(folder.path()).stdin(Stdio::null()).stdout(log.try_clone().unwrap()).stderr(log);
        // The environment is cleared, because SeaweedFS would also use any keys that it found there.
        command.env_clear().env("HOME", folder.path()).env("TMPDIR", folder.path()).kill_on_drop(true);
        command.args(["server", "-dir=.", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false"]);
        command.args(["-master.volumeSizeLimitMB=256", "-volume.max=32", "-volume.minFreeSpace=0"]);
        command.arg("-master.peers=none");
        command.args(["-s3", "-s3.config=s3.json", "-s3.port.iceberg=0"]);
        command.args(["-s3.localSocket=s3.sock", "-filer.localSocket=filer.sock"]);
        let listeners = [(); 8].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
        let ports = listeners.map(|listener| listener.local_addr().unwrap().port());
        for (part, ports) in ["s3", "master", "volume", "filer"].iter().zip(ports.chunks(2)) {
            command.args([format!("-{part}.port={}", ports[0]), format!("-{part}.port.grpc={}", ports[1])]);
        }
        let process = command.spawn().expect("THIS TEST CANNOT RUN: AENV_WEED names no program");
        let server = Self { endpoint: format!("http://127.0.0.1:{}", ports[0]), _process: process, folder };

        // An administrator's first write makes the bucket.
        let store = server.place().node(1);
        for _ in 0..120 {
            if upload(&store, &id(1), &noise(1, 5000)).await.is_ok() {
                return server;
            }
            _ = store.put_record("a", &record(&[])).await;
            tokio::time::sleep(Duration::from_millis(250)).await;
        }
        panic!("SeaweedFS did not start: {:?}", store.identity().await);
    }

    pub fn place(&self) -> Place {
        let prefix = format!("a prefix/{:x}", rand::random::<u64>());
        let client = AmazonS3Builder::new().with_endpoint(&self.endpoint).with_allow_http(true);
        let client = client.with_bucket_name("test").with_access_key_id("tester").with_secret_access_key(SECRET);
        Place {
            location: format!("s3://test/{prefix}"),
            variables: s3_variables(&self.endpoint, SECRET),
            raw: Box::new(PrefixStore::new(client.build().unwrap(), format!("{prefix}/v1"))),
            _folder: None,
        }
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let log = fs::read(self.folder.path().join("log")).unwrap_or_default();
            _ = std::io::stderr().write_all(&log[log.len().saturating_sub(3000)..]);
        }
    }
}

pub async fn refusals_are_transient(server: &Server) {
    let open = |location, secret| Store::open_with(location, &id(1), s3_variables(&server.endpoint, secret)).unwrap();
    assert_fails(open("s3://test", "wrong").record("a").await, true, &["denied", "credentials"]);
    assert_fails(open("s3://absent", SECRET).record("a").await, true, &["NoSuchBucket"]);
    assert_fails(open("s3://absent", SECRET).load_recipe(&id(1)).await, true, &["NoSuchBucket"]);
}
