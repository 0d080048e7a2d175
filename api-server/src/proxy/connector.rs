//! Lets hyper's pooling client reach `<sandbox id>.<VM>:<port>`. The name of the VM keeps the pool from
//! offering a connection that a pause or a rollback has cut.

use std::io;
use std::net::IpAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use aenv_orchestrator::{Error, GuestStream, Node, VmError};
use aenv_proto::guest::GUEST_ADDRESS;
use hyper::Uri;
use hyper::rt::{Read, ReadBufCursor, Write};
use hyper_util::client::legacy::connect::{Connected, Connection};
use hyper_util::rt::TokioIo;
use tokio_rustls::client::TlsStream;
use tokio_util::either::Either;

use super::unverified;

#[derive(Clone)]
pub struct Connector(pub Arc<Node>);

impl tower::Service<Uri> for Connector {
    type Response = Guest;
    type Error = Error;
    type Future = Pin<Box<dyn Future<Output = Result<Guest, Error>> + Send>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Error>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, uri: Uri) -> Self::Future {
        let sandbox = self.0.sandboxes.get(uri.host().and_then(|host| host.split('.').next()).unwrap_or_default());
        Box::pin(async move {
            let (sandbox, port) = (sandbox?, uri.port_u16().unwrap_or(80));
            let stream = sandbox.connect(port).await?;
            if !sandbox.info().ingress.tls_ports.contains(&port) {
                return Ok(Guest(TokioIo::new(Either::Left(stream))));
            }
            let stream = unverified::CONNECTOR.connect(IpAddr::from(GUEST_ADDRESS).into(), stream).await;
            Ok(Guest(TokioIo::new(Either::Right(
                stream.map_err(|source| Error::Vm(VmError::Connect { port, source }))?.into(),
            ))))
        })
    }
}

pub struct Guest(TokioIo<Either<GuestStream, Box<TlsStream<GuestStream>>>>);

impl Connection for Guest {
    fn connected(&self) -> Connected {
        Connected::new()
    }
}

impl Read for Guest {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: ReadBufCursor<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_read(context, buffer)
    }
}

impl Write for Guest {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context<'_>, data: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.0).poll_write(context, data)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_shutdown(context)
    }
}
