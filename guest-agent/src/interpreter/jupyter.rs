//! Jupyter's messages. They are unsigned, because only root can reach the kernel's sockets.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::json;
use serde_json::value::RawValue;

use super::zmtp::{MAX_MESSAGE_BYTES, Received};
use crate::sandbox::Variables;

const DELIMITER: &[u8] = b"<IDS|MSG>";

#[derive(Default)]
pub struct Cell {
    pub code: String,
    /// Set for this cell only.
    pub variables: Variables,
    /// Whether the cell is the user's, and so takes an execution count and a place in the history.
    pub counted: bool,
}

impl Cell {
    /// The launcher reads `generation` and `environment` to catch up with the sandbox before it runs the code.
    pub fn request(&self, id: &str, generation: u64, environment: &Variables) -> [Vec<u8>; 6] {
        let header = json!({
            "msg_id": id, "msg_type": "execute_request", "session": "aenv", "username": "aenv", "version": "5.3",
        });
        let metadata = json!({"aenv": {"generation": generation, "environment": environment, "once": self.variables}});
        let content = json!({
            "code": self.code, "silent": false, "store_history": self.counted, "allow_stdin": false,
            "stop_on_error": false,
        });
        let text = |value: serde_json::Value| value.to_string().into_bytes();
        [DELIMITER.to_vec(), Vec::new(), text(header), b"{}".to_vec(), text(metadata), text(content)]
    }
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
    /// The launcher's copy of the reply.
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
    pub fn parse(received: &Received) -> Self {
        let unreadable = |reason| Self { parent: String::new(), content: Content::Unreadable(reason) };
        if !received.whole {
            let limit = MAX_MESSAGE_BYTES >> 20;
            return unreadable(format!("one piece of output was over {limit} MiB; write it to a file instead"));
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
        "aenv_outcome" if fields()?.status == "ok" => Content::Outcome(None),
        "aenv_outcome" => Content::Outcome(Some(serde_json::from_slice(content)?)),
        "status" if fields()?.execution_state == "idle" => Content::Idle,
        _ => Content::Other,
    };
    Ok(Message { parent: serde_json::from_slice::<Header>(parent)?.msg_id, content })
}
