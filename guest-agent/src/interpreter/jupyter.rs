//! Jupyter's messages. The output of other kinds of kernel is translated into them.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::zmtp::{MAX_MESSAGE_BYTES, Received};
use crate::sandbox::Variables;

const DELIMITER: &[u8] = b"<IDS|MSG>";

#[derive(Default)]
pub struct Cell {
    pub code: String,
    /// These variables are set for this cell only.
    pub variables: Variables,
    /// Whether the cell is the user's, and so takes an execution count and a place in the history.
    pub counted: bool,
}

impl Cell {
    pub fn content(&self) -> Value {
        json!({
            "code": self.code, "silent": false, "store_history": self.counted, "user_expressions": {},
            "allow_stdin": false, "stop_on_error": false,
        })
    }
}

/// Returns a request's frames. An empty `key` leaves it unsigned.
pub fn request(key: &str, kind: &str, id: &str, metadata: &Value, content: &Value) -> Vec<Vec<u8>> {
    let header = json!({
        "msg_id": id, "msg_type": kind, "session": "aenv", "username": "aenv", "version": "5.3",
        "date": format!("{:.6}", Timestamp::now()),
    });
    let parts = [&header, &json!({}), metadata, content].map(|part| part.to_string().into_bytes());
    let signature = if key.is_empty() { String::new() } else { sign(key, &parts) };
    [DELIMITER.to_vec(), signature.into_bytes()].into_iter().chain(parts).collect()
}

/// HMAC-SHA256, for a key no longer than the hash's block.
fn sign(key: &str, parts: &[Vec<u8>]) -> String {
    let keyed = |pad: u8| {
        let block: [u8; 64] = std::array::from_fn(|index| key.as_bytes().get(index).unwrap_or(&0) ^ pad);
        Sha256::new_with_prefix(block)
    };
    let inner = parts.iter().fold(keyed(0x36), Digest::chain_update).finalize();
    hex::encode(keyed(0x5c).chain_update(inner).finalize())
}

/// Values stay as the kernel wrote them, so large integers and the order of keys survive.
pub type Bundle = BTreeMap<String, Box<RawValue>>;

#[derive(Deserialize, Default)]
#[serde(default)]
pub struct Failure {
    pub ename: String,
    pub evalue: String,
    pub traceback: Vec<String>,
}

pub enum Content {
    Began {
        execution_count: u64,
    },
    Stream {
        is_stderr: bool,
        text: String,
    },
    Display {
        is_main: bool,
        data: Bundle,
    },
    Error(Failure),
    /// The reply, or the launcher's copy of it.
    Outcome(Option<Failure>),
    Idle,
    /// Something was published that cannot be passed on, for this reason.
    Unreadable(String),
    Other,
}

pub struct Message {
    /// The id of the request that caused it.
    pub parent: String,
    pub content: Content,
}

impl Message {
    /// Returns a message without a parent, which belongs to whichever cell is running.
    pub fn orphan(content: Content) -> Self {
        Self { parent: String::new(), content }
    }

    pub fn oversized() -> Self {
        let limit = MAX_MESSAGE_BYTES >> 20;
        Self::orphan(Content::Unreadable(format!(
            "one piece of output was over {limit} MiB; write it to a file instead"
        )))
    }

    pub fn parse(received: &Received) -> Self {
        let unreadable = |reason| Self::orphan(Content::Unreadable(reason));
        if !received.whole {
            return Self::oversized();
        }
        let mut parts = received.frames.splitn(2, |frame| frame == DELIMITER);
        match parts.nth(1) {
            Some([_signature, header, parent, _metadata, content, ..]) => decode(header, parent, content)
                .unwrap_or_else(|error| unreadable(format!("the kernel published a malformed message: {error}"))),
            _ => unreadable("the kernel published an incomplete message".into()),
        }
    }
}

fn decode(header: &[u8], parent: &[u8], content: &[u8]) -> serde_json::Result<Message> {
    #[derive(Deserialize, Default)]
    #[serde(default)]
    struct Header {
        msg_id: String,
        msg_type: String,
    }
    #[derive(Deserialize, Default)]
    #[serde(default)]
    struct Fields {
        execution_count: u64,
        execution_state: String,
        status: String,
        name: String,
        text: String,
        data: Bundle,
    }
    let fields = || serde_json::from_slice::<Fields>(content);
    let content = match serde_json::from_slice::<Header>(header)?.msg_type.as_str() {
        "execute_input" => Content::Began { execution_count: fields()?.execution_count },
        "stream" => fields().map(|Fields { name, text, .. }| Content::Stream { is_stderr: name == "stderr", text })?,
        "execute_result" => Content::Display { is_main: true, data: fields()?.data },
        "display_data" | "update_display_data" => Content::Display { is_main: false, data: fields()?.data },
        "error" => Content::Error(serde_json::from_slice(content)?),
        "aenv_outcome" | "execute_reply" if fields()?.status == "ok" => Content::Outcome(None),
        "aenv_outcome" | "execute_reply" => Content::Outcome(Some(serde_json::from_slice(content)?)),
        "status" if fields()?.execution_state == "idle" => Content::Idle,
        _ => Content::Other,
    };
    Ok(Message { parent: serde_json::from_slice::<Option<Header>>(parent)?.unwrap_or_default().msg_id, content })
}
