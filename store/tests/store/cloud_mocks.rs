//! Google's and Azure's object stores, in memory on loopback. Each honours only its own condition on a write.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use jiff::Timestamp;
use jiff::fmt::rfc2822::DateTimePrinter;
use object_store::azure::MicrosoftAzureBuilder;
use object_store::gcp::GoogleCloudStorageBuilder;
use object_store::prefix::PrefixStore;
use parking_lot::Mutex;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};

use crate::support::*;

const TOKEN: &str = "hunter2";

#[derive(Clone, Copy)]
pub enum Cloud {
    Google,
    Azure,
}

struct Object {
    bytes: Vec<u8>,
    modified: Timestamp,
}

struct Request {
    method: String,
    target: String,
    headers: HashMap<String, String>,
    body: Vec<u8>,
}

/// A status, header lines and a body.
type Reply = (u16, String, Vec<u8>);

struct Bucket {
    cloud: Cloud,
    objects: BTreeMap<String, Object>,
}

fn decoded(text: &str) -> String {
    url::form_urlencoded::parse(text.as_bytes()).map(|(name, _)| name).collect()
}

fn refusal(status: u16, code: &str) -> Reply {
    (status, String::new(), format!("<Error><Code>{code}</Code></Error>").into())
}

impl Object {
    fn tag(&self) -> i128 {
        self.modified.as_nanosecond()
    }

    fn http_date(&self) -> String {
        DateTimePrinter::new().timestamp_to_rfc9110_string(&self.modified).unwrap()
    }

    fn read(&self, range: Option<&String>) -> Reply {
        let (size, headers) =
            (self.bytes.len(), format!("etag: {}\r\nlast-modified: {}\r\n", self.tag(), self.http_date()));
        let Some((first, last)) = range.and_then(|range| range.strip_prefix("bytes=")?.split_once('-')) else {
            return (200, headers, self.bytes.clone());
        };
        let (first, end): (usize, _) = (first.parse().unwrap(), size.min(last.parse::<usize>().unwrap() + 1));
        if first >= end {
            return refusal(416, "InvalidRange");
        }
        (206, format!("{headers}content-range: bytes {first}-{}/{size}\r\n", end - 1), self.bytes[first..end].to_vec())
    }
}

impl Bucket {
    fn answer(&mut self, Request { method, target, headers, body }: Request) -> Reply {
        let (condition, conflict, no_bucket, no_object) = match self.cloud {
            Cloud::Google => (("x-goog-if-generation-match", "0"), 412, "NoSuchBucket", "NoSuchKey"),
            Cloud::Azure => (("if-none-match", "*"), 409, "ContainerNotFound", "BlobNotFound"),
        };
        if headers.get("authorization") != Some(&format!("Bearer {TOKEN}")) {
            return refusal(403, "AccessDenied");
        }
        let (path, query) = target.split_once('?').unwrap_or((&target, ""));
        let Some(name) = path.strip_prefix("/test") else { return refusal(404, no_bucket) };
        let name = decoded(name.trim_start_matches('/'));
        let is_conditional = headers.get(condition.0).is_some_and(|value| value == condition.1);
        match (method.as_str(), self.objects.get(&name)) {
            ("GET", _) if name.is_empty() => self.list(query),
            ("POST", _) => self.delete_batch(&String::from_utf8(body).unwrap()),
            ("PUT", Some(_)) if is_conditional => refusal(conflict, "Exists"),
            ("PUT", _) => {
                let object = Object { bytes: body, modified: Timestamp::now() };
                let headers = format!("etag: {}\r\n", object.tag());
                self.objects.insert(name, object);
                (200, headers, Vec::new())
            }
            (_, None) => refusal(404, no_object),
            ("DELETE", _) => {
                self.objects.remove(&name);
                (204, String::new(), Vec::new())
            }
            (_, Some(object)) => object.read(headers.get("range")),
        }
    }

    fn list(&self, query: &str) -> Reply {
        let (_, prefix) = url::form_urlencoded::parse(query.as_bytes()).find(|(name, _)| name == "prefix").unwrap();
        let entries = self.objects.iter().filter(|(name, _)| name.starts_with(&*prefix)).map(|(name, object)| {
            let (size, tag, time, date) = (object.bytes.len(), object.tag(), object.modified, object.http_date());
            match self.cloud {
                Cloud::Google => format!(
                    "<Contents><Key>{name}</Key><Size>{size}</Size><ETag>{tag}</ETag>\
                     <LastModified>{time:.3}</LastModified></Contents>"
                ),
                Cloud::Azure => format!(
                    "<Blob><Name>{name}</Name><Properties><Content-Length>{size}</Content-Length><Etag>{tag}</Etag>\
                     <Last-Modified>{date}</Last-Modified><Content-Type>a/b</Content-Type></Properties></Blob>"
                ),
            }
        });
        let entries = String::from_iter(entries);
        let page = match self.cloud {
            Cloud::Google => format!("<ListBucketResult>{entries}</ListBucketResult>"),
            Cloud::Azure => format!("<EnumerationResults><Blobs>{entries}</Blobs></EnumerationResults>"),
        };
        (200, String::new(), page.into())
    }

    fn delete_batch(&mut self, body: &str) -> Reply {
        let names = body.lines().filter_map(|line| line.strip_prefix("DELETE /test/")?.split(' ').next());
        let parts = names.enumerate().map(|(number, name)| {
            let status = if self.objects.remove(&decoded(name)).is_some() { 202 } else { 404 };
            format!("--part\r\ncontent-id: {number}\r\n\r\nHTTP/1.1 {status} -\r\n\r\n")
        });
        let body = String::from_iter(parts) + "--part--\r\n";
        (202, "content-type: multipart/mixed; boundary=part\r\n".to_owned(), body.into())
    }
}

async fn serve(mut stream: BufReader<TcpStream>, bucket: Arc<Mutex<Bucket>>) -> Option<()> {
    loop {
        let mut lines = (&mut stream).lines();
        let first = lines.next_line().await.ok()??;
        let mut words = first.split(' ').map(str::to_owned);
        let (method, target, mut headers) = (words.next()?, words.next()?, HashMap::new());
        while let Some((name, value)) = lines.next_line().await.ok()??.split_once(": ") {
            headers.insert(name.to_ascii_lowercase(), value.to_owned());
        }
        let mut body = vec![0; headers.get("content-length").map_or(0, |length| length.parse().unwrap())];
        stream.read_exact(&mut body).await.ok()?;
        let is_head = method == "HEAD";
        let (status, headers, body) = bucket.lock().answer(Request { method, target, headers, body });
        let head = format!("HTTP/1.1 {status} -\r\n{headers}content-length: {}\r\n\r\n", body.len());
        stream.write_all(&[head.as_bytes(), if is_head { &[] } else { &body }].concat()).await.ok()?;
    }
}

impl Cloud {
    /// Every client is given its endpoint and its token, so that none looks for them elsewhere.
    pub async fn place(self) -> Place {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let endpoint = format!("http://{}", listener.local_addr().unwrap());
        let bucket = Arc::new(Mutex::new(Bucket { cloud: self, objects: BTreeMap::new() }));
        tokio::spawn(async move {
            loop {
                tokio::spawn(serve(BufReader::new(listener.accept().await.unwrap().0), bucket.clone()));
            }
        });
        let options = object_store::ClientOptions::new().with_allow_http(true);
        let (scheme, variables, client): (_, Vec<(_, &str)>, Box<dyn object_store::ObjectStore>) = match self {
            Self::Google => {
                let client = GoogleCloudStorageBuilder::new().with_client_options(options).with_base_url(&endpoint);
                let client = client.with_bearer_token(TOKEN).with_bucket_name("test").build().unwrap();
                ("gs", vec![("GOOGLE_BASE_URL", &endpoint), ("GOOGLE_BEARER_TOKEN", TOKEN)], Box::new(client))
            }
            Self::Azure => {
                let client = MicrosoftAzureBuilder::new().with_client_options(options).with_endpoint(endpoint.clone());
                let client =
                    client.with_account("a").with_bearer_token_authorization(TOKEN).with_container_name("test");
                (
                    "az",
                    vec![
                        ("AZURE_STORAGE_ENDPOINT", &endpoint),
                        ("AZURE_STORAGE_ACCOUNT_NAME", "a"),
                        ("AZURE_STORAGE_TOKEN", TOKEN),
                    ],
                    Box::new(client.build().unwrap()),
                )
            }
        };
        Place {
            location: format!("{scheme}://test/a prefix"),
            variables: variables.iter().map(|(name, value)| (name.to_string(), value.to_string())).collect(),
            raw: Box::new(PrefixStore::new(client, "a prefix/v1")),
            _folder: None,
        }
    }
}

#[tokio::test]
async fn a_missing_bucket_is_no_missing_record_and_a_bad_token_is_not_quoted() {
    for (cloud, code) in [(Cloud::Google, "NoSuchBucket"), (Cloud::Azure, "ContainerNotFound")] {
        let mut place = cloud.place().await;
        place.node(1).check_conditional_writes().await.unwrap();
        place.location = place.location.replace("test", "absent");
        assert_fails(place.node(1).record("a").await, true, &[code]);

        let (name, token) = place.variables.last_mut().unwrap();
        let name = name.clone();
        *token += "\nx";
        let refused = aenv_store::Store::open_with(&place.location, &id(1), place.variables.clone());
        assert!(!format!("{refused:?}").contains(TOKEN));
        assert_fails(refused, false, &[&name]);
        place.variables.last_mut().unwrap().1 = "wrong".to_owned();
        assert_fails(place.node(1).record("a").await, true, &["denied"]);
    }
}
