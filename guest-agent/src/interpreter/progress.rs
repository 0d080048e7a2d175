//! Follows one cell through a kernel's messages.

use super::jupyter::{Content, Failure, Message};
use super::lines::Line;

#[derive(Default)]
pub struct Progress {
    /// What the cell's messages name as their parent.
    id: String,
    pub began: bool,
    pub idle: bool,
    pub concluded: bool,
    raised: bool,
    /// The failure from the kernel's reply, which may arrive before the error message that it repeats.
    failure: Option<Failure>,
}

impl Progress {
    pub fn new(id: String) -> Self {
        Self { id, ..Self::default() }
    }

    /// Output belongs to whichever cell is running. Some kernels credit a pool's threads to the cell that made them.
    pub fn advance(&mut self, Message { parent, content }: Message) -> Option<Line> {
        let ours = parent == self.id;
        match content {
            Content::Began { execution_count } if ours => {
                self.began = true;
                return Some(Line::NumberOfExecutions { execution_count });
            }
            Content::Idle if ours => self.idle = true,
            Content::Outcome(failure) if ours => (self.concluded, self.failure) = (true, failure),
            _ if !self.began && !ours => {}
            Content::Stream { is_stderr, text } => return Some(Line::stream(is_stderr, text)),
            Content::Display { is_main, data } => return Some(Line::result(is_main, data)),
            Content::Error(failure) => {
                self.raised = true;
                return Some(Line::raised(failure));
            }
            Content::Unreadable(reason) => return Some(Line::fault("OutputLost", reason)),
            _ => {}
        }
        None
    }

    /// Returns the error that no message has reported. Some errors, such as a misused magic, are in the reply alone.
    pub fn unreported_error(self) -> Option<Line> {
        match self.failure {
            _ if self.raised => None,
            None if self.concluded => None,
            Some(failure) if !failure.ename.is_empty() || !failure.evalue.is_empty() => Some(Line::raised(failure)),
            _ => Some(Line::fault("ExecutionAborted", "the kernel abandoned the cell without a result")),
        }
    }
}
