//! The reply cache, which stores the replies to changes for clients that did not receive them and ask again.
//!
//! A reply is stored in the transaction that makes its change, so either both survive a killed server or neither does.

use rusqlite::params;

use crate::Result;
use crate::tree::Tree;

/// Identifies a call in the reply cache. A client has few slots, and each holds its latest reply.
pub struct ReplyKey<'a> {
    pub client: &'a str,
    pub slot: u32,
    /// The call's number and arguments.
    pub call: &'a [u8],
}

impl Tree<'_> {
    pub fn recall(&self, ReplyKey { client, slot, call }: &ReplyKey) -> Result<Option<Vec<u8>>> {
        let sql = "SELECT reply FROM replies WHERE client = ? AND slot = ? AND call = ?";
        self.row(sql, params![client, slot, call], |row| row.get(0))
    }

    pub fn remember(&self, ReplyKey { client, slot, call }: &ReplyKey, reply: &[u8]) -> Result<()> {
        let sql = "INSERT INTO replies VALUES (?, ?, ?, ?)
                   ON CONFLICT DO UPDATE SET call = excluded.call, reply = excluded.reply";
        self.execute(sql, params![client, slot, call, reply])
    }
}
