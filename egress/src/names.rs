//! The names that have been resolved for one guest. They say which hosts an address is known to belong to.

use std::collections::VecDeque;
use std::net::Ipv4Addr;

use parking_lot::Mutex;

const REMEMBERED: usize = 4096;

/// The answers, oldest first.
#[derive(Default)]
pub struct Names(Mutex<VecDeque<(Ipv4Addr, String)>>);

impl Names {
    pub fn of(&self, address: Ipv4Addr) -> Vec<String> {
        self.0.lock().iter().filter(|answer| answer.0 == address).map(|answer| answer.1.clone()).collect()
    }

    pub fn remember(&self, address: Ipv4Addr, name: &str) {
        let mut answers = self.0.lock();
        answers.retain(|answer| answer.0 != address || answer.1 != name);
        if answers.len() == REMEMBERED {
            answers.pop_front();
        }
        answers.push_back((address, name.to_owned()));
    }
}
