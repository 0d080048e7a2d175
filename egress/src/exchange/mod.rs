//! An HTTP/1 connection whose requests are checked one by one. Responses reach the guest byte for byte. They are
//! followed only to learn whether the protocol has been switched, and when a refusal may be sent.

use std::io::{self, ErrorKind};

use hyper::StatusCode;
use tokio::sync::{mpsc, oneshot};

use crate::http::{self, Request, Stop};
use crate::relay::{Outgoing, Peer, Pipe, both_ways};

/// Beyond this many unanswered requests, the guest's next one waits.
const MAX_PIPELINED: usize = 1024;

/// The node's own answer to a request, after which the connection ends.
pub struct Refusal(pub StatusCode, pub String);

/// The answer that the guest expects next.
enum Expected {
    Response { to_head: bool, switched: oneshot::Sender<()> },
    Refusal(Refusal),
}

impl Refusal {
    async fn send(self, guest: &mut Outgoing) -> io::Result<()> {
        let (status, body) = (self.0, format!("aenv: {}\n", self.1));
        let answer = format!("HTTP/1.1 {status}\r\nconnection: close\r\ncontent-length: {}\r\n\r\n{body}", body.len());
        guest.close_with(answer.as_bytes()).await
    }
}

/// Answers the guest's first request, whatever that is.
pub async fn refuse(mut guest: Peer, refusal: Refusal) -> io::Result<()> {
    guest.incoming.readable().await;
    refusal.send(&mut guest.outgoing).await?;
    // Closing with bytes unread would be a reset.
    guest.incoming.discard_rest().await;
    Ok(())
}

/// No byte of a request reaches the server before `check` has passed it, and perhaps changed its headers.
pub async fn proxy_requests(
    guest: Peer,
    server: Peer,
    check: impl Fn(&mut Request) -> Result<(), Refusal>,
) -> io::Result<()> {
    let (expectations, expected) = mpsc::channel(MAX_PIPELINED);
    both_ways(guest, server, |pipe| pass_requests(pipe, expectations, check), |pipe| pass_responses(pipe, expected))
        .await
}

async fn pass_requests(
    mut pipe: Pipe,
    expectations: mpsc::Sender<Expected>,
    check: impl Fn(&mut Request) -> Result<(), Refusal>,
) -> io::Result<()> {
    let refusal = loop {
        let mut request = match Request::read(&mut pipe).await {
            Ok(request) => request,
            Err(Stop::Unreadable) => {
                break Some(Refusal(StatusCode::BAD_REQUEST, "that is not HTTP/1 with a clear length".to_owned()));
            }
            Err(Stop::Ended) => break None,
            Err(Stop::Failed(error)) => return Err(error),
        };
        if let Err(refusal) = check(&mut request) {
            break Some(refusal);
        }
        let (switched, has_switched) = oneshot::channel();
        // This fails once responses are no longer followed, and then no switch counts.
        _ = expectations.send(Expected::Response { to_head: request.method == "HEAD", switched }).await;
        pipe.to.write(&request.head()).await?;
        match http::pass_body(&mut pipe, request.body).await {
            Ok(()) => pipe.to.flush().await?,
            Err(Stop::Ended) => break None,
            Err(Stop::Unreadable) => return Err(ErrorKind::InvalidData.into()),
            Err(Stop::Failed(error)) => return Err(error),
        }
        if request.values("upgrade").next().is_some() && has_switched.await.is_ok() {
            return pipe.pass_rest().await;
        }
    };
    if let Some(refusal) = refusal {
        expectations.send(Expected::Refusal(refusal)).await.map_err(|_| ErrorKind::PermissionDenied)?;
    }
    pipe.from.discard_rest().await;
    pipe.pass_rest().await
}

async fn pass_responses(mut pipe: Pipe, mut expected: mpsc::Receiver<Expected>) -> io::Result<()> {
    loop {
        pipe.to.flush().await?;
        let turn = tokio::select! {
            turn = expected.recv() => turn,
            // A server may also hang up, or say that it will, while it owes nothing.
            () = pipe.from.readable() => expected.try_recv().ok(),
        };
        match turn {
            Some(Expected::Response { to_head, switched }) => match pass_response(&mut pipe, to_head, switched).await {
                Ok(()) => {}
                Err(Stop::Ended | Stop::Unreadable) => break,
                Err(Stop::Failed(error)) => return Err(error),
            },
            Some(Expected::Refusal(refusal)) => return refusal.send(&mut pipe.to).await,
            None => break,
        }
    }
    drop(expected);
    pipe.pass_rest().await
}

/// Passes one response. A body that lasts until the connection ends counts as unreadable, as nothing can follow it.
async fn pass_response(pipe: &mut Pipe, to_head: bool, switched: oneshot::Sender<()>) -> Result<(), Stop> {
    loop {
        match http::pass_response_head(pipe).await? {
            (101, _) => {
                _ = switched.send(());
                return Err(Stop::Unreadable);
            }
            (100..=199, _) => {}
            (status, _) if to_head || matches!(status, 204 | 304) => return Ok(()),
            (_, body) => {
                drop(switched);
                return http::pass_body(pipe, body.ok_or(Stop::Unreadable)?).await;
            }
        }
    }
}

#[cfg(test)]
mod tests;
